//! One NVMe submission and completion queue pair, over either transport.

use std::time::{Duration, Instant};

use farblock_common::counters::Stats;
use farblock_common::memory::{Pool, Span};
use farblock_common::wire::extensions::{Access, Advertisement};
use farblock_common::wire::{CommandId, IoCommand, NamespaceId, Status};
use tracing::{debug, trace};
use zerocopy::IntoBytes;

use super::QueueConfig;
use super::commands::{Command, CommandOwner, CommandTable, CompletedCommand, Operation, Payload};
use super::rdma::RdmaConnection;
use super::tcp::TcpConnection;
use crate::ConnectError;
use crate::reactor::{Event, EventQueueId, Reactor};

/// New commands are held until they make up one in this many of the outstanding commands, so that
/// on a busy queue they share a doorbell or a system call.
const BATCH_DIVISOR: usize = 8;
/// Commands are held for at most a quarter of the last command's latency, and at most this long.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(10);

pub(super) enum Connection {
    Tcp(Box<TcpConnection>),
    Rdma(Box<RdmaConnection>),
}

pub(crate) struct Queue {
    connection: Connection,
    pub(super) event_queue: EventQueueId,
    pub(super) commands: CommandTable,
    /// Commands that have not been passed to the connection yet.
    batch: Vec<(CommandId, Operation)>,
    batch_deadline: Instant,
    last_latency: Duration,
    /// When the last command of a job completed.
    last_completion: Instant,
    span: tracing::Span,
}

impl Queue {
    /// A queue of `entries` holds one command fewer (NVMe Base 2.0, "Full Queue").
    pub(super) fn new(
        connection: Connection,
        event_queue: EventQueueId,
        entries: u16,
        span: tracing::Span,
        now: Instant,
    ) -> Self {
        Self {
            connection,
            event_queue,
            commands: CommandTable::new(entries - 1),
            batch: Vec::with_capacity(entries.into()),
            batch_deadline: now,
            last_latency: Duration::ZERO,
            last_completion: now,
            span,
        }
    }

    /// Sends the RDMA CM connect request. A TCP socket connects at its first flush.
    pub(super) fn establish(&mut self, reactor: &mut Reactor) -> Result<(), ConnectError> {
        debug!(parent: &self.span, "connecting the transport");
        match &mut self.connection {
            Connection::Tcp(_) => Ok(()),
            Connection::Rdma(rdma) => rdma.establish(reactor),
        }
    }

    /// True if the peer has accepted the connection, whether or not it is an NVMe target.
    pub fn is_accepted(&self) -> bool {
        match &self.connection {
            Connection::Tcp(tcp) => tcp.has_connected(),
            Connection::Rdma(rdma) => rdma.is_open(),
        }
    }

    /// True if the connection can carry commands.
    pub fn is_open(&self) -> bool {
        match &self.connection {
            Connection::Tcp(tcp) => tcp.is_open(),
            Connection::Rdma(rdma) => rdma.is_open(),
        }
    }

    /// True if the queue can take both commands of a fused operation.
    pub fn has_room_for_pair(&self) -> bool {
        self.commands.room() >= 2
    }

    /// True if the queue can run an RDMA atomic on the word at `offset`.
    pub fn supports_atomic(&self, offset: u64) -> bool {
        match &self.connection {
            Connection::Tcp(_) => false,
            Connection::Rdma(rdma) => {
                let address = rdma.volume_address(offset, size_of::<u64>(), Access::ATOMIC);
                address.is_some()
            }
        }
    }

    pub(super) fn configure(&mut self, config: QueueConfig, now: Instant) {
        match &mut self.connection {
            Connection::Tcp(tcp) => tcp.in_capsule = config.in_capsule,
            Connection::Rdma(rdma) => rdma.configure(config, now),
        }
    }

    pub(super) fn submit(
        &mut self,
        owner: CommandOwner,
        operation: Operation,
        payload: Payload,
        now: Instant,
    ) {
        if self.batch.is_empty() {
            self.batch_deadline = now + MAX_BATCH_DELAY.min(self.last_latency / 4);
        }
        let length = payload.len();
        let id = self.commands.insert(Command::new(owner, payload, now));
        trace!(
            parent: &self.span,
            job = owner.job(),
            cid = id.0,
            opcode = operation.opcode(),
            length,
            "command submitted"
        );
        self.batch.push((id, operation));
    }

    /// Passes the batch to the connection if it is due, and starts the connection's sends.
    pub(super) fn flush(
        &mut self,
        reactor: &mut Reactor,
        stats: &Stats,
    ) -> Result<(), ConnectError> {
        let is_full = self.batch.len() * BATCH_DIVISOR >= self.commands.len();
        if !self.batch.is_empty() && (is_full || reactor.now() >= self.batch_deadline) {
            let batch = self.batch.len();
            for (id, operation) in self.batch.drain(..) {
                let command = self.commands.get(id)?;
                match &mut self.connection {
                    Connection::Tcp(tcp) => tcp.send(id, operation, command),
                    Connection::Rdma(rdma) => rdma.send(id, operation, command, batch, stats),
                }
            }
        }
        match &mut self.connection {
            Connection::Tcp(tcp) => tcp.flush(reactor.ring(), stats)?,
            Connection::Rdma(rdma) => rdma.flush(reactor, stats)?,
        }
        Ok(())
    }

    /// Submits an Advertise or a Withdraw for write slots, if either is due.
    pub(super) fn update_write_slots(&mut self, scratch: &Pool, now: Instant) {
        if let Connection::Rdma(rdma) = &mut self.connection
            && let Some(slots) = &mut rdma.slots
            && let Some(command) = slots.pending_command(now)
            && self.commands.has_room()
        {
            let payload = match command {
                IoCommand::Advertise(_) => match scratch.take(Advertisement::SIZE) {
                    Some(buffer) => Payload::FromTarget(buffer.into()),
                    None => return,
                },
                _ => Payload::None,
            };
            slots.command_submitted();
            let operation = Operation::Command(command.encode(NamespaceId::FIRST));
            self.submit(CommandOwner::WriteSlots, operation, payload, now);
        }
    }

    pub(super) fn handle_event(&mut self, event: Event, stats: &Stats) -> Result<(), ConnectError> {
        let commands = &mut self.commands;
        match (&mut self.connection, event) {
            (Connection::Tcp(tcp), Event::Ring(completion)) => {
                tcp.handle_completion(completion.token.detail, completion.result, commands, stats)
            }
            (Connection::Rdma(rdma), Event::Qp(event)) => rdma.handle_event(event, commands, stats),
            _ => unreachable!("an event queue serves one connection"),
        }
    }

    pub(super) fn next_completed(
        &mut self,
        now: Instant,
        stats: &Stats,
    ) -> Option<CompletedCommand> {
        let completed = self.commands.next_completed()?;
        let (command, status) = (&completed.command, completed.status);
        trace!(
            parent: &self.span,
            job = command.owner.job(),
            cid = completed.id.0,
            %status,
            "command completed"
        );
        if let CommandOwner::Job(_) = command.owner {
            (self.last_latency, self.last_completion) = (now - command.submitted, now);
            stats.latency.record(self.last_latency);
            stats.commands.increment();
            if status.code() == Status::TRANSIENT_TRANSPORT_ERROR {
                stats.checksum_errors.increment();
            }
        }
        if let Connection::Rdma(rdma) = &mut self.connection
            && let Some(slots) = &mut rdma.slots
        {
            if let Some(index) = command.slot {
                slots.release(index);
            } else if command.owner == CommandOwner::WriteSlots {
                let granted = command.payload.span().map(read_advertisement);
                slots.command_completed(status, granted, now);
            }
        }
        Some(completed)
    }

    /// Since when the queue has had commands outstanding, and has completed none.
    pub(super) fn stalled_since(&self) -> Option<Instant> {
        Some(self.commands.oldest()?.max(self.last_completion))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.connection {
            _ if !self.batch.is_empty() => Some(self.batch_deadline),
            Connection::Rdma(rdma) if self.commands.has_room() => rdma.slots.as_ref()?.deadline(),
            _ => None,
        }
    }

    pub(super) fn close(&mut self, reactor: &mut Reactor) {
        match &mut self.connection {
            Connection::Tcp(tcp) => tcp.close(reactor.ring()),
            Connection::Rdma(rdma) => rdma.close(reactor),
        }
    }

    pub(super) fn close_in_order(&self) {
        if let Connection::Tcp(tcp) = &self.connection {
            tcp.close_in_order();
        }
    }

    pub(super) fn is_drained(&self) -> bool {
        match &self.connection {
            Connection::Tcp(tcp) => tcp.is_drained(),
            Connection::Rdma(rdma) => rdma.is_drained(),
        }
    }

    /// Frees a drained queue, and the payloads of the commands that never completed.
    pub(super) fn destroy(self, reactor: &mut Reactor) {
        debug!(parent: &self.span, outstanding = self.commands.len(), "queue closed");
        reactor.destroy_event_queue(self.event_queue);
    }
}

fn read_advertisement(span: &Span) -> Advertisement {
    let mut advertisement = Advertisement::default();
    span.read(0, advertisement.as_mut_bytes());
    advertisement
}
