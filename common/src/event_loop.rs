//! Decides when an event loop busy-polls and when it sleeps.

use std::time::{Duration, Instant};

use crate::platform::Ring;

/// The longest that a thread polls for work before it sleeps, unless `FARBLOCK_POLL_US` is set.
const DEFAULT_MAX_POLL: Duration = Duration::from_micros(100);

/// A yield that takes this long gave the CPU to a thread that uses whole time slices. The scheduler
/// runs a woken thread ahead of such threads, but queues a yielding thread behind them, so polling
/// then adds latency.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// After a slow yield, polling stops for a back-off period, which grows by this factor while slow
/// yields recur. Brief contention then costs little polling, and sustained contention costs few
/// time slices.
const BACKOFF_FACTOR: u32 = 4;
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// If another slow yield comes within this time after a back-off ends, the back-off grows.
const BACKOFF_RESET: Duration = Duration::from_millis(10);

/// Work can arrive just as a sleep times out. After a sleep this long, that is too rare to matter.
const LONG_SLEEP: Duration = Duration::from_millis(50);

/// One thread's event loop.
pub trait EventLoop {
    /// Runs one iteration without blocking. Returns true if it did any work.
    fn run_once(&mut self) -> bool;

    /// Arms each RDMA completion queue, so that its next completion ends the coming sleep.
    fn arm(&mut self);

    /// When the next iteration is due if no event comes first.
    fn deadline(&self) -> Instant;

    /// The ring that the thread sleeps in.
    fn ring(&mut self) -> &mut dyn Ring;
}

/// What a thread does after an iteration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollState {
    /// There was work: iterate again.
    Busy,
    /// There was no work, but some is likely soon: yield the CPU, then iterate again.
    Poll,
    /// Sleep in the ring until this time.
    Sleep(Instant),
}

/// Busy-polls for a time that adapts to how soon work has recently arrived, then sleeps.
#[derive(Debug)]
pub struct AdaptivePoller {
    max_poll: Duration,
    poll_budget: Duration,
    idle_since: Option<Instant>,
    backoff_until: Option<Instant>,
    backoff: Duration,
    /// How long the last sleep was, if it timed out and no iteration has run since.
    timed_out: Option<Duration>,
}

impl AdaptivePoller {
    /// A poller that never polls for longer than `max_poll`.
    pub fn new(max_poll: Duration) -> Self {
        Self {
            max_poll,
            poll_budget: max_poll,
            idle_since: None,
            backoff_until: None,
            backoff: Duration::ZERO,
            timed_out: None,
        }
    }

    /// A poller whose limit is `FARBLOCK_POLL_US`, or the default.
    pub fn from_environment() -> Self {
        let micros = std::env::var("FARBLOCK_POLL_US")
            .ok()
            .and_then(|text| text.parse().ok());
        Self::new(micros.map_or(DEFAULT_MAX_POLL, Duration::from_micros))
    }

    /// Runs the event loop once, and returns what the thread should do next.
    pub fn step(&mut self, event_loop: &mut impl EventLoop) -> PollState {
        let timed_out = self.timed_out.take();
        if event_loop.run_once() {
            if let Some(slept) = timed_out.filter(|&slept| slept >= LONG_SLEEP) {
                // A timer's own work, such as a Keep Alive, or else a wake-up was lost.
                tracing::debug!(?slept, "a sleep timed out, and then there was work");
            }
            return self.found_work(event_loop);
        }
        let now = event_loop.ring().now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle < self.poll_budget && self.backoff_until.is_none_or(|until| until <= now) {
            return PollState::Poll;
        }
        event_loop.arm();
        // A completion that arrived between the last poll and arming causes no wake-up.
        if event_loop.run_once() {
            return self.found_work(event_loop);
        }
        PollState::Sleep(event_loop.deadline())
    }

    /// Calls [`Self::step`], then yields or sleeps as that decides. A sleep ends by `limit`.
    pub fn run(&mut self, event_loop: &mut impl EventLoop, limit: Option<Instant>) -> PollState {
        let state = self.step(event_loop);
        match state {
            PollState::Busy => {}
            PollState::Poll => self.yield_cpu(event_loop.ring()),
            PollState::Sleep(until) => {
                let (ring, until) = (event_loop.ring(), limit.map_or(until, |it| it.min(until)));
                let planned = until.saturating_duration_since(ring.now());
                self.timed_out = ring.sleep(until).then_some(planned);
            }
        }
        state
    }

    /// On a machine with few cores, the thread that produces our work may need this one.
    fn yield_cpu(&mut self, ring: &dyn Ring) {
        let before = ring.now();
        std::thread::yield_now();
        self.yielded(before, ring.now());
    }

    fn yielded(&mut self, before: Instant, after: Instant) {
        if after - before < SLOW_YIELD {
            return;
        }
        self.backoff = match self.backoff_until {
            Some(until) if before < until + BACKOFF_RESET => self.backoff * BACKOFF_FACTOR,
            _ => SLOW_YIELD,
        }
        .min(MAX_BACKOFF);
        self.backoff_until = Some(after + self.backoff);
    }

    fn found_work(&mut self, event_loop: &mut impl EventLoop) -> PollState {
        if let Some(since) = self.idle_since.take() {
            let worth_polling = event_loop.ring().now() - since < self.max_poll;
            self.poll_budget = if worth_polling {
                self.max_poll
            } else {
                self.poll_budget / 2
            };
        }
        PollState::Busy
    }
}

/// Work that is deferred while the event loop is busy, for a bounded number of iterations.
///
/// For example, reading the event that woke a thread takes system calls, while polling its
/// completions takes none.
#[derive(Debug, Default)]
pub struct DeferredWork {
    /// How many more iterations the work may be deferred, or `None` if none is pending.
    deferrals_left: Option<u8>,
}

impl DeferredWork {
    const MAX_DEFERRALS: u8 = 8;

    /// Marks the work as pending.
    pub fn raise(&mut self) {
        self.deferrals_left.get_or_insert(Self::MAX_DEFERRALS);
    }

    /// Returns true, once, when the work must be done at the end of this iteration.
    pub fn is_due(&mut self, busy: bool) -> bool {
        let Some(deferrals_left) = self.deferrals_left.take() else {
            return false;
        };
        self.deferrals_left = deferrals_left.checked_sub(1).filter(|_| busy);
        self.deferrals_left.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The back-off after each of a series of slow yields, with `between` of polling before the
    /// next.
    fn backoffs(between: Duration) -> [u128; 7] {
        let (mut poller, mut now) = (AdaptivePoller::new(DEFAULT_MAX_POLL), Instant::now());
        std::array::from_fn(|_| {
            let after = now + 3 * SLOW_YIELD;
            poller.yielded(now, after);
            let until = poller.backoff_until.unwrap();
            now = until + between;
            (until - after).as_millis()
        })
    }

    #[test]
    fn deferred_work_runs_when_idle_or_after_a_bounded_wait() {
        let mut work = DeferredWork::default();
        work.raise();
        let due = [true, false, false].map(|busy| work.is_due(busy));
        assert_eq!(due, [false, true, false]);
        work.raise();
        let waited = (0..100).position(|_| work.is_due(true));
        assert_eq!(waited, Some(DeferredWork::MAX_DEFERRALS.into()));
    }

    #[test]
    fn only_sustained_contention_lengthens_the_backoff() {
        assert_eq!(backoffs(Duration::ZERO), [1, 4, 16, 64, 256, 1000, 1000]);
        assert_eq!(backoffs(BACKOFF_RESET), [1; 7]);
    }
}
