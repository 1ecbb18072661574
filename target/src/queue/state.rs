//! What a queue knows once its Connect command has succeeded.

use std::sync::Arc;
use std::time::Instant;

use farblock_common::auth::ControllerAuth;
use farblock_common::counters::Stats;
use farblock_common::wire::extensions::Extensions;
use farblock_common::wire::{ControllerId, Cqe, IoOpcode, QueueId, Sqe, Status};

use super::context::Context;
use super::gate::Gate;
use crate::limits;
use crate::registry::{
    ConnectionHandle, Controller, ErrorLog, HostIdentity, KeepAliveTimer, Registry,
};
use crate::subsystem::Subsystem;
use crate::transport::Transport;

/// Which commands a connected queue accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Only Authentication Send and Receive.
    Unauthenticated,
    /// An admin queue while CC.EN is clear: only Fabrics commands and Keep Alive.
    Disabled,
    Ready,
}

pub(super) enum Authentication {
    /// The host has no secret, or has been refused.
    None,
    Idle(Box<ControllerAuth>),
    /// The state is lent to the control thread.
    Running,
}

pub(super) struct QueueState {
    pub(super) identity: HostIdentity,
    /// `None` for a discovery controller.
    pub(super) subsystem: Option<Arc<Subsystem>>,
    pub(super) controller: ControllerId,
    pub(super) keep_alive: Arc<KeepAliveTimer>,
    /// Until when an I/O queue's commands need not restart that timer.
    pub(super) kept_alive_until: Instant,
    pub(super) errors: Arc<ErrorLog>,
    pub(super) id: QueueId,
    pub(super) entries: u16,
    /// SQHD, or `None` if the host has disabled SQ flow control.
    pub(super) head: Option<u16>,
    pub(super) phase: Phase,
    pub(super) authentication: Authentication,
    pub(super) gate: Gate,
    /// On an I/O queue, the extensions that its controller negotiated.
    pub(super) extensions: Extensions,
}

impl QueueState {
    /// True for an I/O queue that has joined its controller.
    pub(super) fn serves_io(&self) -> bool {
        !self.id.is_admin() && self.phase == Phase::Ready
    }

    pub(super) fn is_discovery(&self) -> bool {
        self.subsystem.is_none()
    }

    /// Restarts the Keep Alive Timer for a command that has been read. An I/O queue does so once for all the
    /// commands within the timer's granularity, as of the end of that time.
    ///
    /// It counts from when the host last sent anything. A backlog on the stream would otherwise keep the
    /// controller executing commands after its host has waited it out, and has resent them elsewhere.
    pub(super) fn restart_keep_alive(&mut self, now: Instant, transport: &dyn Transport) {
        if self.id.is_admin() {
            self.keep_alive.restart(now);
        } else if now >= self.kept_alive_until
            && self.phase == Phase::Ready
            && let Some(heard) = now.checked_sub(transport.silence())
        {
            self.kept_alive_until = heard + limits::KEEP_ALIVE_GRANULARITY;
            self.keep_alive.restart(self.kept_alive_until);
        }
    }

    /// Logs and counts a command that has failed.
    #[cold]
    pub(super) fn record_error(&self, command: &Sqe, completion: &mut Cqe, stats: &Stats) {
        let status = completion.status().code();
        // Any busy host asks for slots, and does without them.
        if IoOpcode(command.opcode()) == IoOpcode::ADVERTISE
            && !self.id.is_admin()
            && status != Status::INVALID_OPCODE
        {
            return;
        }
        // A queue that has not authenticated may be anybody's. Conflicts would crowd out all else.
        if self.phase != Phase::Unauthenticated && status != Status::RESERVATION_CONFLICT {
            completion.set_logged();
            self.errors.record(command, completion);
        }
        // A miscompare is an answer, and a fused command's partner has the failure's cause.
        let is_answer = matches!(status, Status::COMPARE_FAILURE | Status::FAILED_FUSED);
        stats.errors.add((!self.id.is_admin() && !is_answer).into());
    }

    /// The SQHD for the next completion.
    pub(super) fn advance_head(&mut self) -> u16 {
        self.head = self.head.map(|head| (head + 1) % self.entries);
        self.head.unwrap_or(Cqe::NO_FLOW_CONTROL)
    }

    pub(super) fn refresh_gate(&mut self, registry: &Registry, handle: &ConnectionHandle) {
        // A controller that has ended has lost its role.
        if let Some(subsystem) = self.subsystem.as_ref().filter(|_| !handle.is_closing()) {
            handle.poll(&subsystem.waiters, || {
                self.gate = Gate::of(registry, &registry.controllers[self.controller], subsystem);
                (!self.gate.needs_refresh()).then_some(())
            });
        }
    }

    /// Locks the registry, and calls `act` with the queue's controller.
    pub(super) fn with_controller<T>(
        &self,
        cx: &Context,
        act: impl FnOnce(&mut Controller) -> T,
    ) -> T {
        (cx.shared).with_registry(|registry| act(&mut registry.controllers[self.controller]))
    }
}
