//! The host's side of one NVMe/RDMA queue pair.

use std::time::Instant;

use farblock_common::counters::Stats;
use farblock_common::memory::{PAGE, Region, Span};
use farblock_common::platform::rdma::{
    Access, ConnParam, DisconnectReason, Endpoint, MemoryRegion, Message, QpCaps, QpEvent, RecvWr,
    SendOp,
};
use farblock_common::send_queue::SendQueue;
use farblock_common::slab::Key;
use farblock_common::wire::bundle::CompletionBundle;
use farblock_common::wire::extensions::{self, Advertisement, Extensions, Immediate};
use farblock_common::wire::rdma_cm::{Accept, Reject, Request};
use farblock_common::wire::{CommandId, Cqe, PAGE_SIZE, RemoteAddr, Sgl, Sqe, Status};
use zerocopy::IntoBytes;

use super::bundles::Bundler;
use super::commands::{Command, CommandTable, Operation, Payload};
use super::rdma_context::{MemoryKeys, RdmaContext, connection_error, setup_error};
use super::write_slots::WriteSlots;
use super::{QueueConfig, QueueConnectParams};
use crate::ConnectError;
use crate::ConnectErrorKind::{Busy, Local, Lost, Protocol};
use crate::reactor::{PollGroupId, Reactor};

/// A write through a slot takes two work requests, and completed unsignaled requests still occupy
/// the send queue.
const SENDS_PER_ENTRY: u32 = 2;
const UNSIGNALED: u32 = 16;
const RECEIVE_SIZE: usize = CompletionBundle::MAX_SIZE;
/// Packed writes share a WRITE and a SEND, so fewer commands than this would save no work request.
const MIN_PACKED_BATCH: usize = 3;

fn qp_caps(entries: u16, max_sends: u32) -> QpCaps {
    QpCaps {
        sends: max_sends.min(u32::from(entries) * SENDS_PER_ENTRY + UNSIGNALED),
        receives: Some(entries.into()),
    }
}

/// The most that a queue of this many entries pins: its queue pair, and the memory of its messages.
pub(crate) fn pinned_by_queue(entries: u16) -> usize {
    let caps = qp_caps(entries, u32::MAX);
    let messages = caps.sends as usize * Message::MAX + usize::from(entries) * RECEIVE_SIZE;
    caps.pinned_bytes() + messages + Bundler::MEMORY + 2 * PAGE
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open,
    Closing,
    Drained,
}

pub(super) struct RdmaConnection {
    phase: Phase,
    poll_group: PollGroupId,
    /// The parameters of `rdma_connect`.
    param: ConnParam,
    /// One-sided operations are tagged with their command id, which their work completion
    /// completes.
    sends: SendQueue<CommandId>,
    /// Receives that must be posted again before the next commands are sent.
    free_receives: Vec<RecvWr>,
    bundler: Bundler,
    /// The memory of the receives, followed by the bundler's.
    _messages: MemoryRegion,
    keys: MemoryKeys,
    config: QueueConfig,
    pub slots: Option<WriteSlots>,
}

impl RdmaConnection {
    /// Creates the endpoint's queue pair. Call [`Self::establish`] next.
    pub fn new(
        context: &RdmaContext,
        reactor: &mut Reactor,
        endpoint: Box<dyn Endpoint>,
        owner: Key,
        params: &QueueConnectParams,
    ) -> Result<Self, ConnectError> {
        let entries = params.entries;
        // The CM's private data (NVMe/RDMA 1.3, section 3.1.4).
        let request = Request::new(params.queue_id, entries, params.controller);
        let responses = usize::from(entries) * RECEIVE_SIZE;
        let region =
            Region::anonymous(responses + Bundler::MEMORY).map_err(|error| Local.because(error))?;
        let messages = context.device.register(&region, Access::empty());
        let messages = messages.map_err(setup_error)?;
        let receive = |start| RecvWr {
            head: messages.local(region.span(start..start + RECEIVE_SIZE)),
            body: None,
        };
        let free_receives = (0..responses).step_by(RECEIVE_SIZE).map(receive).collect();
        let limits = context.device.limits();
        let caps = qp_caps(entries, limits.queue_entries);
        let poll_group = reactor.poll_groups().get(context.poll_group);
        let created = poll_group.create_qp(endpoint, caps)().map_err(setup_error)?;
        let qp = poll_group.add_qp(created, owner);
        Ok(Self {
            phase: Phase::Connecting,
            poll_group: context.poll_group,
            param: ConnParam {
                initiator_depth: if params.is_one_sided {
                    limits.initiator_depth
                } else {
                    0
                },
                responder_resources: limits.responder_resources,
                private_data: request.encode().into(),
            },
            sends: SendQueue::new(qp, caps.sends),
            free_receives,
            bundler: Bundler::new(messages.local(region.span(responses..region.size()))),
            _messages: messages,
            keys: context.keys.clone(),
            config: QueueConfig::default(),
            slots: None,
        })
    }

    /// Posts the receives, and sends the CM connect request.
    pub fn establish(&mut self, reactor: &mut Reactor) -> Result<(), ConnectError> {
        let (qp, poll_group) = (self.sends.qp(), reactor.poll_groups().get(self.poll_group));
        poll_group
            .post_receives(Some(qp), &mut self.free_receives)
            .and_then(|()| poll_group.establish(qp, &self.param))
            .map_err(setup_error)
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn configure(&mut self, config: QueueConfig, now: Instant) {
        let has_slots =
            (config.extensions).intersects(Extensions::WRITE_SLOTS | Extensions::PACKED_WRITES);
        self.slots = has_slots.then(|| WriteSlots::new(now));
        self.config = config;
    }

    fn has(&self, extension: Extensions) -> bool {
        self.config.extensions.contains(extension)
    }

    /// The remote address of these bytes of the volume, if the target has granted `access` to them.
    pub fn volume_address(
        &self,
        offset: u64,
        len: usize,
        access: extensions::Access,
    ) -> Option<RemoteAddr> {
        let volume: &Advertisement = self.config.volume.as_ref()?;
        (volume.access.contains(access) && offset + len as u64 <= volume.length.get())
            .then(|| volume.remote().advanced(offset))
    }

    /// Queues one of the `batch` commands that the next flush sends.
    pub fn send(
        &mut self,
        id: CommandId,
        operation: Operation,
        command: &mut Command,
        batch: usize,
        stats: &Stats,
    ) {
        let len = command.payload.len();
        match (operation, command.payload.span()) {
            (Operation::Read { sqe, offset }, Some(span)) => {
                if let Some(offset) = offset
                    && let Some(from) = self.volume_address(offset, len, extensions::Access::READ)
                {
                    let into = self.keys.local(span);
                    self.sends.push(SendOp::Read { into, from }, Some(id));
                    command.one_sided = true;
                    stats.one_sided_reads.increment();
                } else {
                    command.has_checksum = self.has(Extensions::CHECKSUMS);
                    self.send_capsule(id, sqe, &command.payload, None, stats);
                }
            }
            (Operation::Write(sqe), Some(_)) => {
                let in_slot = self.fill_slot(command, batch, stats);
                self.send_capsule(id, sqe, &command.payload, in_slot, stats);
            }
            (Operation::Atomic { offset, op }, span) => {
                let at = self.volume_address(offset, len, extensions::Access::ATOMIC);
                let (at, span) = at
                    .zip(span)
                    .expect("an atomic was checked and has a result");
                let into = self.keys.local(span);
                self.sends.push(SendOp::Atomic { into, at, op }, Some(id));
                command.one_sided = true;
                stats.atomics.increment();
            }
            (Operation::Command(sqe) | Operation::Write(sqe) | Operation::Read { sqe, .. }, _) => {
                self.send_capsule(id, sqe, &command.payload, None, stats);
            }
        }
    }

    /// Writes a command's data to a slot if that suits it, and returns its descriptor. RC queue pairs
    /// keep order, so the data is there before the command's SEND arrives.
    fn fill_slot(&mut self, command: &mut Command, batch: usize, stats: &Stats) -> Option<Sgl> {
        let (length, now) = (command.payload.length(), command.submitted);
        let (sgl, index, to);
        if length == PAGE_SIZE && batch >= MIN_PACKED_BATCH && self.has(Extensions::PACKED_WRITES) {
            let page;
            (index, page, to) = self.slots.as_mut()?.take_page(now)?;
            sgl = Sgl::Packed {
                index,
                page,
                length,
            };
            stats.packed_writes.increment();
        } else if length > self.config.in_capsule && self.has(Extensions::WRITE_SLOTS) {
            (index, to) = self.slots.as_mut()?.take(length, now)?;
            sgl = Sgl::Slot { index, length };
            stats.slot_writes.increment();
        } else {
            return None;
        }
        let write = SendOp::Write {
            from: command.payload.span().map(|span| self.keys.local(span)),
            to,
            immediate: None,
        };
        self.sends.push(write, None);
        command.slot = Some(index);
        Some(sgl)
    }

    fn send_capsule(
        &mut self,
        id: CommandId,
        mut sqe: Sqe,
        payload: &Payload,
        in_slot: Option<Sgl>,
        stats: &Stats,
    ) {
        let length = payload.length();
        let (sgl, body) = match (payload, in_slot) {
            (Payload::None, _) => (Sgl::None, None),
            (_, Some(sgl)) => (sgl, None),
            (Payload::ToTarget(span), None) if length <= self.config.in_capsule => (
                Sgl::InCapsule { offset: 0, length },
                Some(self.keys.local(span)),
            ),
            (Payload::ToTarget(span) | Payload::FromTarget(span), None) => {
                let keyed = Sgl::Keyed {
                    remote: self.keys.remote(span),
                    length,
                    invalidate: false,
                };
                (keyed, None)
            }
        };
        if let (Payload::ToTarget(span), true) = (payload, self.has(Extensions::CHECKSUMS)) {
            sqe.set_checksum(span.crc32());
        }
        sqe.set_id(id);
        sqe.set_sgl(sgl);
        // The command of a whole slot is not bundled, since it would then wait behind the next slot's data.
        // Nor is a fused command, which another could otherwise overtake and separate from its partner.
        let goes_alone = body.is_some() || matches!(sgl, Sgl::Slot { .. }) || sqe.fuse().is_some();
        if self.has(Extensions::BUNDLES) && !goes_alone {
            self.bundler.push(sqe, &mut self.sends, stats);
        } else {
            let head = Message::new(sqe.as_bytes());
            self.sends.push(SendOp::Send { head, body }, None);
        }
    }

    pub fn flush(&mut self, reactor: &mut Reactor, stats: &Stats) -> Result<(), ConnectError> {
        self.bundler.flush(&mut self.sends, stats);
        if self.sends.backlog() == 0 {
            return Ok(());
        }
        let poll_group = reactor.poll_groups().get(self.poll_group);
        if !self.free_receives.is_empty() {
            let qp = Some(self.sends.qp());
            poll_group
                .post_receives(qp, &mut self.free_receives)
                .map_err(connection_error)?;
        }
        self.sends
            .flush(poll_group, stats)
            .map_err(connection_error)
    }

    pub fn handle_event(
        &mut self,
        qp_event: QpEvent,
        commands: &mut CommandTable,
        stats: &Stats,
    ) -> Result<(), ConnectError> {
        match qp_event {
            QpEvent::Drained => self.phase = Phase::Drained,
            _ if self.phase == Phase::Closing => {}
            QpEvent::Received {
                receive,
                len,
                immediate,
            } => {
                let outcome = match immediate {
                    Some(value) => {
                        stats.immediate_completions.increment();
                        complete(
                            commands,
                            Immediate::decode(value).command,
                            Status::SUCCESS,
                            0,
                        )
                    }
                    None => self.handle_capsule(&receive.head.span, len, commands, stats),
                };
                self.free_receives.push(receive);
                outcome?;
            }
            QpEvent::SendsCompleted(count) => {
                while let Some(id) = self.sends.retire(count) {
                    commands.complete(id, Status::SUCCESS, 0)?;
                }
            }
            QpEvent::Established(private_data) => {
                self.phase = Phase::Open;
                // Limit the depth to CRQSIZE. The admin queue needs three commands, so a smaller
                // value means that the target left the field empty.
                match Accept::decode(&private_data) {
                    Some(accept) if accept.receive_entries >= 3 => {
                        commands.restrict(accept.receive_entries);
                    }
                    _ => {}
                }
            }
            QpEvent::Lost(reason) => return Err(disconnect_error(reason)),
        }
        Ok(())
    }

    /// Completes the commands of a response capsule, which is the first `len` bytes of `buffer`.
    fn handle_capsule(
        &self,
        buffer: &Span,
        len: usize,
        commands: &mut CommandTable,
        stats: &Stats,
    ) -> Result<(), ConnectError> {
        let mut bytes = [0; RECEIVE_SIZE];
        buffer.read(0, &mut bytes);
        let bundle = (bytes.get(..len).and_then(CompletionBundle::decode))
            .filter(|_| len == Cqe::SIZE || self.has(Extensions::COMPLETION_BUNDLES))
            .ok_or_else(|| {
                Protocol.because("the peer sent something that is no NVMe completion")
            })?;
        let cqe = bundle.first();
        complete(commands, cqe.id(), cqe.status(), cqe.result())?;
        stats.bundled_completions.add(bundle.further().len());
        (bundle.further()).try_for_each(|id| complete(commands, id, Status::SUCCESS, 0))
    }

    pub fn close(&mut self, reactor: &mut Reactor) {
        if matches!(self.phase, Phase::Connecting | Phase::Open) {
            self.phase = Phase::Closing;
            reactor
                .poll_groups()
                .get(self.poll_group)
                .close(self.sends.qp());
        }
    }

    pub fn is_drained(&self) -> bool {
        self.phase == Phase::Drained
    }
}

/// Completes a command for which a response has arrived.
fn complete(
    commands: &mut CommandTable,
    id: CommandId,
    status: Status,
    result: u64,
) -> Result<(), ConnectError> {
    let command = commands.get(id)?;
    if let (Payload::FromTarget(span), true) = (&command.payload, command.has_checksum) {
        command.damaged = u64::from(span.crc32()) != result & u64::from(u32::MAX);
    }
    commands.complete(id, status, result)
}

fn disconnect_error(reason: DisconnectReason) -> ConnectError {
    match reason {
        DisconnectReason::Refused => ConnectError::refused(),
        DisconnectReason::Rejected(data) => match Reject::decode(&data) {
            Some(why @ Reject::NO_RESOURCES) => {
                Busy.because(format_args!("{why}; try again later"))
            }
            Some(why) => Protocol.because(format_args!("the NVMe target refused: {why}")),
            None => {
                Protocol.because("connection refused by what is no NVMe target; check the port")
            }
        },
        DisconnectReason::Disconnected => Lost.because(reason),
        DisconnectReason::Failed(error) => connection_error(error),
    }
}
