//! One channel's I/O queues on one path. [`crate::volume::PathState`] has the protocol that they
//! follow with the path's controller.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use farblock_common::counters::Stats;
use farblock_common::units::format_duration;
use farblock_common::wire::extensions::{Access, Extensions};
use tracing::debug;

use super::connect::connect_io_queues;
use super::scheduler::Scheduler;
use crate::ConnectError;
use crate::ConnectErrorKind::Lost;
use crate::admin::CommandLimits;
use crate::fabrics::{CommandClient, Result, Task};
use crate::memory::ChannelMemory;
use crate::reactor::Reactor;
use crate::volume::{
    Association, AssociationId, ChannelId, PathId, QueueStatus, RangeLock, Volume, VolumeState,
};

/// An I/O command that takes longer fails the controller, like Linux's `nvme_core.io_timeout`.
/// Keep Alive does not cover this case: an I/O queue's connection can break on its own.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) struct PathQueues {
    volume: Arc<Volume>,
    path: PathId,
    channel: ChannelId,
    pub client: CommandClient,
    phase: Phase,
    made_progress: bool,
}

enum Phase {
    Disconnected,
    Connecting(Arc<Association>, Task<Result<Access>>),
    /// Waits for the other channels to connect.
    Connected(Arc<Association>),
    Live(LivePath),
    Draining,
}

/// A path on which the channel may submit commands.
pub(super) struct LivePath {
    pub association: Arc<Association>,
    /// The controller's limits, less any optional command that it has since rejected.
    pub limits: Cell<CommandLimits>,
    /// No command times out before this.
    next_timeout_check: Instant,
}

/// A change that the scheduler must act on.
pub(super) enum PathEvent {
    /// The path is live, and its fence has made these range locks unnecessary.
    Live(AssociationId, Vec<RangeLock>),
    /// The path was live, and none of its commands will complete. The channel must answer with
    /// [`PathQueues::report_loss`].
    Lost(Arc<Association>),
}

impl PathQueues {
    pub fn new(
        volume: &Arc<Volume>,
        path: PathId,
        channel: ChannelId,
        memory: &ChannelMemory,
        stats: &Arc<Stats>,
        now: Instant,
    ) -> Self {
        let params = Arc::clone(volume.params(path));
        Self {
            volume: Arc::clone(volume),
            path,
            channel,
            client: CommandClient::new(params, memory.pools(), Arc::clone(stats), now),
            phase: Phase::Disconnected,
            made_progress: false,
        }
    }

    pub fn live(&self) -> Option<&LivePath> {
        match &self.phase {
            Phase::Live(live) => Some(live),
            _ => None,
        }
    }

    pub fn is_live(&self) -> bool {
        self.live().is_some()
    }

    pub fn is_drained(&self) -> bool {
        matches!(self.phase, Phase::Disconnected)
    }

    /// Follows what the path's controller, or another channel, has published.
    pub fn sync(&mut self, volume: &mut VolumeState) -> Option<PathEvent> {
        let path = volume.path(self.path);
        match &self.phase {
            Phase::Disconnected => {
                let association = path.join(self.channel)?;
                let client = self.client.clone();
                let connect = connect_io_queues(client, Arc::clone(&association), self.channel);
                self.phase = Phase::Connecting(association, Task::new(connect));
                None
            }
            Phase::Draining => None,
            _ if !path.has_association() => self.disconnect(),
            Phase::Connected(association) if path.is_live() => {
                let id = association.id;
                self.phase = Phase::Live(LivePath {
                    limits: Cell::new(association.controller.limits),
                    association: Arc::clone(association),
                    next_timeout_check: self.client.now() + COMMAND_TIMEOUT,
                });
                Some(PathEvent::Live(id, path.take_fenced_locks(id.generation)))
            }
            _ => None,
        }
    }

    pub fn start_io(&self, reactor: &mut Reactor) -> bool {
        self.client.start_io(reactor)
    }

    /// Passes completed commands to the scheduler, and continues connecting or draining.
    pub fn finish_io(
        &mut self,
        reactor: &mut Reactor,
        scheduler: &mut Scheduler,
    ) -> Option<PathEvent> {
        let now = reactor.now();
        let responded = self.client.finish_io(reactor, |part, status, payload| {
            if let Phase::Live(live) = &self.phase {
                scheduler.complete_command(live, part, status, payload, now);
            }
        });
        let result = match &mut self.phase {
            Phase::Disconnected => Ok(()),
            Phase::Connecting(association, connect) => {
                let (result, association) = (connect.poll()?, Arc::clone(association));
                result.map(|access| {
                    self.set_phase(
                        Phase::Connected(association),
                        QueueStatus::Connected(access),
                    );
                })
            }
            Phase::Connected(_) => self.client.check(),
            Phase::Live(live) => {
                if responded {
                    live.association.record_response(self.channel, now);
                }
                (self.client.check()).and_then(|()| live.check_timeouts(&self.client, now))
            }
            Phase::Draining => {
                if self.client.try_reset() {
                    self.set_phase(Phase::Disconnected, QueueStatus::Disconnected);
                }
                Ok(())
            }
        };
        self.fail(result.err()?)
    }

    fn set_phase(&mut self, phase: Phase, status: QueueStatus) {
        (self.phase, self.made_progress) = (phase, true);
        (self.volume).update(|state| state.path(self.path).set_queue_status(self.channel, status));
    }

    /// Reports an error to the controller and to the other channels, and closes the queues.
    fn fail(&mut self, cause: ConnectError) -> Option<PathEvent> {
        debug!(parent: self.volume.span(), channel = self.channel.0, %cause, "I/O queues failed");
        (self.volume).update(|state| state.path(self.path).fail(cause));
        self.disconnect()
    }

    /// Fails the path because the channel is being dropped, unless it has no open queues there.
    pub fn abandon(&mut self) -> Option<PathEvent> {
        match self.phase {
            Phase::Disconnected | Phase::Draining => None,
            _ => self.fail(Lost.because("the connection was closed")),
        }
    }

    fn disconnect(&mut self) -> Option<PathEvent> {
        if self.client.queues().oldest_command().is_some() {
            self.client.abort();
        } else {
            self.client.close();
        }
        self.made_progress = true;
        match std::mem::replace(&mut self.phase, Phase::Draining) {
            Phase::Live(live) => Some(PathEvent::Lost(live.association)),
            _ => None,
        }
    }

    /// Tells the controller whether the lost association had writes of this channel in flight.
    pub fn report_loss(&self, association: &Arc<Association>, had_writes: bool, now: Instant) {
        let (span, channel) = (&association.controller.span, self.channel.0);
        debug!(parent: span, channel, had_writes, "I/O stopped");
        (self.volume).update(|state| {
            state
                .path(self.path)
                .record_loss(association, now, had_writes)
        });
    }

    /// True if anything was queued, handled or changed since the last call.
    pub fn take_progress(&mut self) -> bool {
        self.client.queues().take_progress() | std::mem::take(&mut self.made_progress)
    }

    pub fn deadline(&self) -> Option<Instant> {
        let timeout_check = self.live().map(|live| live.next_timeout_check);
        timeout_check
            .into_iter()
            .chain(self.client.deadline())
            .min()
    }
}

impl LivePath {
    fn check_timeouts(&mut self, client: &CommandClient, now: Instant) -> Result<()> {
        if now >= self.next_timeout_check {
            // Under a farblock target's rate limit, a command may wait long for those ahead of it.
            let extensions = self.association.controller.extensions;
            let since = if extensions.contains(Extensions::FENCE) {
                client.queues().stalled_since()
            } else {
                client.queues().oldest_command()
            };
            self.next_timeout_check = since.unwrap_or(now) + COMMAND_TIMEOUT;
            if now >= self.next_timeout_check {
                return Err(Lost.because(format_args!(
                    "the target did not answer a command within {}",
                    format_duration(COMMAND_TIMEOUT)
                )));
            }
        }
        Ok(())
    }
}
