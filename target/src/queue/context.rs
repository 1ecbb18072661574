//! What the queues of one thread share.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::auth::AuthJob;
use crate::notify::Notifications;
use crate::shared::{TargetShared, ThreadId};
use crate::transport::Resources;

/// The longest between two checks of the queues' timers.
const MAX_TIMER_INTERVAL: Duration = Duration::from_secs(1);

/// A thread that has only throttled commands starts them in batches, and sleeps for this long between.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);

pub(crate) struct Context {
    pub(crate) thread: ThreadId,
    pub(crate) shared: Arc<TargetShared>,
    pub(crate) resources: Resources,
    pub(super) waker: Waker,
    pub(crate) notifications: Arc<Notifications>,
    /// The jobs that the thread must send to the control thread.
    pub(crate) auth_jobs: Vec<AuthJob>,
    next_timer: Instant,
    /// When a queue that ran in the last iteration must run again.
    next_poll: Option<Instant>,
}

impl Context {
    pub(crate) fn new(thread: ThreadId, shared: Arc<TargetShared>, resources: Resources) -> Self {
        Self {
            thread,
            shared,
            waker: resources.ring.waker(),
            notifications: Notifications::new(resources.ring.waker()),
            auth_jobs: Vec::new(),
            next_timer: resources.now,
            next_poll: None,
            resources,
        }
    }

    /// When this iteration of the event loop began.
    pub(crate) fn now(&self) -> Instant {
        self.resources.now
    }

    /// When the thread must next run an iteration.
    pub(crate) fn deadline(&self) -> Instant {
        self.next_poll.into_iter().fold(self.next_timer, Ord::min)
    }

    /// Makes the thread poll its queues at about this time. Each iteration must ask again.
    pub(crate) fn poll_at(&mut self, time: Instant) {
        let time = time.max(self.now() + MIN_POLL_INTERVAL);
        self.next_poll = Some(self.next_poll.into_iter().fold(time, Ord::min));
    }

    pub(crate) fn begin_iteration(&mut self) {
        (self.resources.now, self.next_poll) = (self.resources.ring.now(), None);
    }

    /// Makes the thread check its queues' timers no later than `deadline`.
    pub(crate) fn check_timers_by(&mut self, deadline: Instant) {
        self.next_timer = self.next_timer.min(deadline);
    }

    /// Returns true if the timers must be checked now. Each queue then sets its deadlines again.
    pub(crate) fn take_timer(&mut self) -> bool {
        let is_due = self.now() >= self.next_timer;
        if is_due {
            self.next_timer = self.now() + MAX_TIMER_INTERVAL;
        }
        is_due
    }
}
