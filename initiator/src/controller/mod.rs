//! Keeps one path connected: the first connection, recovery after each loss, and the shutdown.

mod backoff;
mod connect;
mod live;
mod refresh;

use std::sync::Arc;
use std::time::Instant;

use farblock_common::wire::extensions::Extensions;
use tracing::{Instrument, Span, debug, debug_span, error, info, warn};

use self::backoff::Backoff;
use self::connect::{Attempt, close_io_queues, disconnect};
use self::live::LiveController;
use self::refresh::Refresher;
use crate::admin::{AdminQueue, LastLocation, NamespaceInfo};
use crate::fabrics::{ConnectParams, Result, Task};
use crate::reactor::{Poller, Reactor};
use crate::volume::{AssociationId, PathId, Volume};
use crate::{ConnectError, ConnectErrorKind, State, Url};

/// The host's side of one path: the admin queue, Keep Alive, AERs, reconnecting and fencing.
///
/// A controller is a [`Poller`], and may share a reactor with a channel or have a thread of its
/// own. It shuts down once every channel of its volume is closed. Dropping it closes the path.
pub struct Controller {
    volume: Arc<Volume>,
    /// The path, and the generation of the current connection or attempt.
    id: AssociationId,
    admin: AdminQueue,
    phase: Phase,
    state: State,
    /// When the current connection was made, or the last one was lost.
    since: Instant,
    /// `None` until the first connection has been made.
    last: Option<LastLocation>,
    refresher: Refresher,
    backoff: Backoff,
    span: Span,
}

enum Phase {
    Connecting(Task<Result<(LiveController, Vec<NamespaceInfo>)>>),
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
            state: State::Connecting,
            since: now,
            last: None,
            refresher: Refresher::default(),
            backoff: Backoff::new(volume.session_id()),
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

    /// Acts on what the channels have reported.
    fn handle_notification(&mut self) {
        if let Some(error) = self.volume.lock().path(self.id.path).error() {
            self.admin.client.queues().fail(error.clone());
        }
        if !self.is_closing() && self.volume.all_channels_closed() {
            self.shut_down();
        }
    }

    /// Polls the current phase. Returns true if that changed anything.
    fn poll_phase(&mut self, now: Instant) -> bool {
        match &mut self.phase {
            Phase::Connecting(attempt) => match attempt.poll() {
                Some(Ok((live, namespaces))) => self.connected(live, namespaces, now),
                Some(Err(error)) => self.attempt_failed(error, now),
                None => return false,
            },
            Phase::Live(live) => match live.poll(&self.admin.client) {
                Ok(Some(found)) => self.volume.update(|state| state.namespaces.update(found)),
                Ok(None) => return false,
                Err(cause) => {
                    let (path, association) = (self.id.path, &live.association);
                    (self.volume.lock().path(path)).record_loss(association, now, false);
                    self.lost(&cause, now);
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

    fn attempt_failed(&mut self, error: ConnectError, now: Instant) {
        debug!(parent: &self.span, %error, "attempt failed");
        if self.last.is_none() {
            self.volume.lock().connect_error = Some(error);
            return self.shut_down();
        }
        let cause = Some(error.to_string());
        let monitor = self.volume.monitor();
        let is_new = std::mem::replace(&mut monitor.lock().last_error, cause.clone()) != cause;
        if error.kind() == ConnectErrorKind::Displaced {
            error!("displaced, so all I/O fails: {error}");
            return self.displaced();
        } else if is_new {
            warn!("cannot reconnect yet: {error}");
        }
        self.start_attempt(now);
    }

    /// The attempt that found this out had fenced the lost controller, or had outwaited it.
    fn displaced(&mut self) {
        let (volume, path, admin) = (Arc::clone(&self.volume), self.id.path, self.admin.clone());
        volume.lock().path(path).set_fenced();
        self.set_state(State::Displaced);
        let close = async move { disconnect(&volume, path, &admin).await };
        self.phase = Phase::Displaced(Some(Task::new(close)));
    }

    fn connected(&mut self, live: LiveController, namespaces: Vec<NamespaceInfo>, now: Instant) {
        let (monitor, info) = (self.volume.monitor(), &live.association.controller);
        let (url, peer) = (self.params().url.clone(), info.transport_id.peer);
        let (address, is_referral) = (
            Url::new(url.transport, peer),
            !self.params().addresses().contains(&peer),
        );
        if is_referral {
            info!("{url} does not serve the volume, and has referred this host to {address}");
        }
        let transport_id = info.transport_id.clone();
        if self
            .last
            .replace(LastLocation {
                transport_id,
                is_referral,
            })
            .is_some()
        {
            info!("reconnected to {url}");
            monitor.record_reconnect();
        }
        let mut status = monitor.lock();
        (status.address, status.nqn) = (Some(address), info.transport_id.subsystem.clone());
        status.other_writer = info.claimed.is_some_and(|claimed| claimed.has_other_writer);
        (status.extensions, status.device) = (live.extensions, info.device.clone());
        status.io_queues = info.queues_per_channel * self.volume.channel_count();
        status.queue_size = info.queue_size;
        status.allocated = namespaces.first().and_then(|first| first.allocated);
        drop(status);

        debug!(parent: &info.span, generation = self.id.generation, "path is live");
        (self.state, self.since) = (State::Connected, now);
        self.volume.update(|state| {
            let claimed = info.claimed.map(|claimed| claimed.generation);
            state.namespaces.update(namespaces);
            let mut entries = state.namespaces.entries().iter();
            let may_write = entries.any(|entry| !entry.info.namespace.read_only);
            state.generation = claimed.or(state.generation).or(may_write.then_some(0));
            let path = state.path(self.id.path);
            path.set_live();
            path.state = State::Connected;
        });
        self.phase = Phase::Live(live);
    }

    fn lost(&mut self, cause: &ConnectError, now: Instant) {
        warn!("lost {}: {cause}; reconnecting", self.params().url);
        let monitor = self.volume.monitor();
        monitor.lock().last_error = Some(cause.to_string());
        let (counters, lifetime) = (monitor.counters(), now - self.since);
        (self.backoff).connection_lost(lifetime, counters.reads + counters.writes);
        self.since = now;
        self.set_state(State::Reconnecting);
        self.start_attempt(now);
    }

    /// When waiting requests fail unless the path has reconnected, like Linux's `ctrl_loss_tmo`.
    fn loss_deadline(&self) -> Option<Instant> {
        let is_reconnecting = self.state == State::Reconnecting && !self.is_closing();
        let timeout = is_reconnecting.then(|| self.params().options.loss_timeout)?;
        self.since.checked_add(timeout?)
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
        let was_live = std::mem::replace(&mut self.state, state) == State::Connected;
        self.volume.update(|volume| {
            let path = volume.path(self.id.path);
            path.state = state;
            if was_live || state == State::Closed {
                path.withdraw();
            }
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
        {
            self.volume.monitor().lock().allocated = Some(allocated);
        }
        let mut progress = self.volume.controller_notifier(self.id.path).take();
        if progress {
            self.handle_notification();
        }
        progress |= self.poll_phase(now);
        if self.loss_deadline().is_some_and(|deadline| deadline <= now) {
            error!("the target is still away; I/O fails until it is back");
            self.set_state(State::Failed);
            progress = true;
        }
        self.admin.client.queues().take_progress() || progress
    }

    fn next_deadline(&self) -> Option<Instant> {
        let is_notified = self.volume.controller_notifier(self.id.path).is_pending();
        let notified = is_notified.then(|| self.admin.client.now());
        let deadlines = [notified, self.admin.deadline(), self.loss_deadline()];
        deadlines.into_iter().flatten().min()
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if self.state != State::Closed {
            self.set_state(State::Closed);
        }
    }
}
