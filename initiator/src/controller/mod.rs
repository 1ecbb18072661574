//! Keeps one path connected: the first connection, recovery after each loss, and the shutdown.

mod backoff;
mod connect;
mod fencer;
mod live;
mod log;
mod refresh;
mod survey;

use std::sync::Arc;
use std::time::Instant;

use farblock_common::wire::extensions::Extensions;
use tracing::{Instrument, Span, debug, debug_span, error, info};

use self::backoff::Backoff;
use self::connect::{Attempt, close_io_queues, disconnect};
use self::live::LiveController;
use self::log::PathLog;
use self::refresh::Refresher;
use crate::admin::{AdminQueue, LastLocation};
use crate::fabrics::{ConnectParams, Result, Task};
use crate::reactor::{Poller, Reactor};
use crate::volume::{AssociationId, PathId, Survey, Verdict, Volume};
use crate::{ConnectError, ConnectErrorKind, State, Url};

/// The host's side of one path: the admin queue, Keep Alive, AERs, ANA, reconnecting and fencing.
///
/// A controller is a [`Poller`], and may share a reactor with a channel or have a thread of its
/// own. It shuts down once every channel of its volume is closed. Dropping it closes the path.
pub struct Controller {
    volume: Arc<Volume>,
    /// The path, and the generation of the current connection or attempt.
    id: AssociationId,
    admin: AdminQueue,
    phase: Phase,
    /// When the current connection was made.
    since: Instant,
    log: PathLog,
    /// The volume's [`outage_since`](crate::volume::VolumeState::outage_since) at the last notification.
    outage_since: Option<Instant>,
    /// `None` until the first connection has been made.
    last: Option<LastLocation>,
    refresher: Refresher,
    backoff: Backoff,
    span: Span,
}

enum Phase {
    Connecting(Task<Result<(LiveController, Survey)>>),
    Live(LiveController),
    /// With the task that closes the queues, until that has ended. No attempt follows.
    Displaced(Option<Task<()>>),
    ShuttingDown(Task<()>),
    Closed,
}

impl Controller {
    /// Creates the one controller of `path`, which connects as `reactor` polls it.
    pub fn new(volume: &Arc<Volume>, path: PathId, reactor: &Reactor) -> Result<Self> {
        let (params, now) = (volume.params(path), reactor.now());
        let mut controller = Self {
            volume: Arc::clone(volume),
            id: AssociationId {
                path,
                generation: 0,
            },
            admin: AdminQueue::new(Arc::clone(params), now)?,
            phase: Phase::Closed,
            since: now,
            log: PathLog::new(params.url.clone()),
            outage_since: None,
            last: None,
            refresher: Refresher::default(),
            backoff: Backoff::new(volume.session_id(), path),
            span: debug_span!(parent: volume.span(), "path", url = %params.url),
        };
        volume.controller_notifier(path).subscribe(reactor.waker());
        controller.start_attempt(now);
        Ok(controller)
    }

    fn params(&self) -> &ConnectParams {
        self.admin.client.params()
    }

    fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::ShuttingDown(_) | Phase::Closed)
    }

    /// Acts on what the channels and the other paths have reported.
    fn handle_notification(&mut self, now: Instant) {
        let mut state = self.volume.lock();
        if let Some(error) = state.path(self.id.path).error() {
            self.admin.client.queues().fail(error.clone());
        }
        self.outage_since = state.outage_since();
        let is_displaced = state.state() == State::Displaced;
        let has_failed_to_start = state.connect_error.is_some();
        drop(state);
        match &mut self.phase {
            Phase::ShuttingDown(_) | Phase::Closed => {}
            _ if has_failed_to_start || self.volume.all_channels_closed() => self.shut_down(),
            Phase::Connecting(_) | Phase::Live(_) if is_displaced => self.displaced(),
            Phase::Live(live) => live.notify(now),
            Phase::Connecting(_) | Phase::Displaced(_) => {}
        }
    }

    /// Polls the current phase. Returns true if that changed anything.
    fn poll_phase(&mut self, now: Instant) -> bool {
        match &mut self.phase {
            Phase::Connecting(attempt) => match attempt.poll() {
                Some(Ok((live, survey))) => self.connected(live, survey, now),
                Some(Err(error)) => self.attempt_failed(&error, now),
                None => return false,
            },
            Phase::Live(live) => match live.poll(now) {
                Ok(Some(survey)) => self.apply(survey, now),
                Ok(None) => return false,
                Err(cause) => {
                    let (path, association) = (self.id.path, &live.association);
                    (self.volume.lock().path(path)).record_loss(association, now, false);
                    let was_used = association.has_responded();
                    self.lost(&cause, was_used, now);
                }
            },
            Phase::Displaced(closing) => {
                return closing.take_if(|task| task.poll().is_some()).is_some();
            }
            Phase::ShuttingDown(task) => match task.poll() {
                Some(()) => {
                    self.phase = Phase::Closed;
                    self.set_state(State::Closed);
                }
                None => return false,
            },
            Phase::Closed => return false,
        }
        true
    }

    fn start_attempt(&mut self, now: Instant) {
        self.id.generation += 1;
        let delay = self.backoff.next_delay();
        debug!(parent: &self.span, generation = self.id.generation, ?delay, "connecting");
        let attempt = Attempt {
            volume: Arc::clone(&self.volume),
            id: self.id,
            admin: self.admin.clone(),
            last: self.last.clone(),
            refresher: self.refresher.clone(),
            start: now + delay,
        };
        self.phase = Phase::Connecting(Task::new(attempt.run().instrument(self.span.clone())));
    }

    fn attempt_failed(&mut self, error: &ConnectError, now: Instant) {
        debug!(parent: &self.span, %error, "attempt failed");
        self.volume.monitor().lock().last_error = Some(error.to_string());
        let state = self.volume.update(|state| {
            state.record_failure(self.id.path, error, now);
            state.connect_error.is_none().then(|| state.state())
        });
        match state {
            None => return self.shut_down(),
            // The error is the caller's to report, if the other paths fail too.
            Some(State::Connecting) => {}
            // While another path is active, this one may lead to a copy. A session that is displaced
            // soon loses that path too.
            Some(state)
                if error.kind() == ConnectErrorKind::Displaced && state != State::Connected =>
            {
                error!("displaced, so all I/O fails: {error}");
                return self.displaced();
            }
            Some(_) => self.log.attempt_failed(error),
        }
        self.start_attempt(now);
    }

    /// The target ended all of the session's controllers before it gave the volume to another host.
    fn displaced(&mut self) {
        let (volume, path, admin) = (Arc::clone(&self.volume), self.id.path, self.admin.clone());
        volume.lock().path(path).set_fenced(self.id.generation);
        self.set_state(State::Displaced);
        let close = async move { disconnect(&volume, path, &admin).await };
        self.phase = Phase::Displaced(Some(Task::new(close)));
    }

    fn connected(&mut self, live: LiveController, survey: Survey, now: Instant) {
        let (url, info) = (&self.params().url, &live.association.controller);
        let transport_id = info.transport_id.clone();
        let is_referral = !self.params().addresses().contains(&transport_id.peer);
        if is_referral {
            let address = Url::new(url.transport, transport_id.peer);
            info!("{url} does not serve the volume, and has referred this host to {address}");
        }
        debug!(parent: &info.span, generation = self.id.generation, "path is live");
        self.last = Some(LastLocation {
            transport_id,
            is_referral,
        });
        (self.phase, self.since) = (Phase::Live(live), now);
        self.apply(survey, now);
    }

    /// Makes the path active or a standby, or has it survey the volume again.
    fn apply(&mut self, survey: Survey, now: Instant) {
        let Phase::Live(live) = &mut self.phase else {
            unreachable!("a survey is a live controller's");
        };
        let must_poll = live.must_poll(&survey);
        let (path, monitor) = (self.id.path, self.volume.monitor());
        let allocated = survey.namespaces.first().and_then(|first| first.allocated);
        let (verdict, ana_state) = self.volume.update(|state| {
            let verdict = state.apply(path, survey, now);
            if let Verdict::Activated { ends_outage } = verdict {
                state.path(path).set_fenced(self.id.generation - 1);
                monitor.lock().allocated = allocated;
                if ends_outage || self.log.was_lost {
                    monitor.record_reconnect();
                }
            }
            (verdict, state.path(path).ana_state())
        });
        if must_poll || matches!(verdict, Verdict::OtherCache | Verdict::Inconclusive) {
            live.survey_again(now);
        } else {
            live.survey_succeeded();
        }
        debug!(parent: &self.span, ?verdict, ?ana_state, "volume surveyed");
        match (verdict, ana_state) {
            (Verdict::Activated { .. }, _) => self.log.activated(),
            (Verdict::Inaccessible, Some(state)) => self.log.inaccessible(state),
            (Verdict::OtherCache, _) => self.log.unusable(&ConnectError::other_cache()),
            _ => {}
        }
    }

    fn lost(&mut self, cause: &ConnectError, was_used: bool, now: Instant) {
        self.log.lost(cause);
        let monitor = self.volume.monitor();
        monitor.lock().last_error = Some(cause.to_string());
        self.volume.lock().path(self.id.path).last_error = Some(cause.clone());
        let (counters, lifetime) = (monitor.counters(), now - self.since);
        (self.backoff).connection_lost(lifetime, counters.reads + counters.writes, was_used);
        self.set_state(State::Reconnecting);
        self.start_attempt(now);
    }

    /// When waiting requests fail unless a path has become active, like Linux's `ctrl_loss_tmo`.
    fn loss_deadline(&self) -> Option<Instant> {
        let since = self.outage_since.filter(|_| !self.is_closing())?;
        since.checked_add(self.params().options.loss_timeout?)
    }

    fn shut_down(&mut self) {
        debug!(parent: &self.span, "closing");
        let live = match std::mem::replace(&mut self.phase, Phase::Closed) {
            Phase::Live(live) => Some(live.controller),
            _ => None,
        };
        let (volume, path, admin) = (Arc::clone(&self.volume), self.id.path, self.admin.clone());
        self.phase = Phase::ShuttingDown(Task::new(async move {
            if let Some(controller) = live {
                // The order of Linux's host. A target logs errors for queues that outlast a shutdown.
                close_io_queues(&volume, path).await;
                controller.shut_down().await;
            }
            disconnect(&volume, path, &admin).await;
        }));
    }

    /// Enters a state in which the path has no live controller.
    fn set_state(&mut self, state: State) {
        debug!(parent: &self.span, %state, "state changed");
        let (path, now) = (self.id.path, self.admin.client.now());
        self.volume.update(|volume| {
            volume.path(path).withdraw();
            volume.set_path_state(path, state, now);
        });
    }
}

impl Poller for Controller {
    fn start_io(&mut self, reactor: &mut Reactor) -> bool {
        self.admin.client.start_io(reactor)
    }

    fn finish_io(&mut self, reactor: &mut Reactor) -> bool {
        let now = reactor.now();
        self.admin.finish_io(reactor, || match &self.phase {
            Phase::Live(live) => Some(live.association.last_response()),
            _ => None,
        });
        if let Some(allocated) = self.admin.take_keep_alive_result()
            && let Phase::Live(live) = &self.phase
            && (live.association.controller.extensions).contains(Extensions::ALLOCATION)
            && self.volume.lock().path(self.id.path).is_active()
        {
            self.volume.monitor().lock().allocated = Some(allocated);
        }
        let mut progress = self.volume.controller_notifier(self.id.path).take();
        if progress {
            self.handle_notification(now);
        }
        progress |= self.poll_phase(now);
        if self.loss_deadline().is_some_and(|deadline| deadline <= now)
            && let Some(since) = self.outage_since.take()
        {
            if self.volume.update(|state| state.time_out(since)) {
                error!("the target is still away; I/O fails until it is back");
            }
            progress = true;
        }
        self.admin.client.queues().take_progress() || progress
    }

    fn next_deadline(&self) -> Option<Instant> {
        let is_notified = self.volume.controller_notifier(self.id.path).is_pending();
        let notified = is_notified.then(|| self.admin.client.now());
        let live = match &self.phase {
            Phase::Live(live) => live.deadline(),
            _ => None,
        };
        let deadlines = [notified, live, self.admin.deadline(), self.loss_deadline()];
        deadlines.into_iter().flatten().min()
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if !matches!(self.phase, Phase::Closed) {
            self.set_state(State::Closed);
        }
    }
}
