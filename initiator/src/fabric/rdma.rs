//! The host's side of one NVMe/RDMA queue pair.

use std::time::Instant;

use farblock_common::counters::Meter;
use farblock_common::memory::{Region, Span};
use farblock_common::port::rdma::{
    Access, Endpoint, Happening, Lane, Loss, Message, Receive, Registration, Shape, Terms, Work,
};
use farblock_common::send_queue::SendQueue;
use farblock_common::slab::Key;
use farblock_common::wire::extensions::{self, Advertisement, Immediate};
use farblock_common::wire::rdma_cm::{Accept, Reject, Request};
use farblock_common::wire::{CommandId, Cqe, Remote, Sgl, Sqe, Status};
use zerocopy::IntoBytes;

use super::Settings;
use super::adapter::{Adapter, Keys, local, lost};
use super::bundles::Bundler;
use super::commands::{Action, Command, Commands, Data};
use super::slots::Slots;
use crate::ConnectError;
use crate::ConnectErrorKind::{Busy, Local, Lost, Protocol};

/// A write through a slot takes two requests, and some that are done have yet to be signalled.
const SENDS_PER_ENTRY: u32 = 2;
const UNSIGNALED: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open,
    Closing,
    Drained,
}

pub(super) struct RdmaLink {
    phase: Phase,
    /// One-sided operations are tagged: their own completion is their command's.
    sends: SendQueue<CommandId>,
    /// Receives to post again before the next command can be answered.
    spent: Vec<Receive>,
    bundler: Bundler,
    /// The memory of those receives, and then the bundler's.
    _messages: Registration,
    keys: Keys,
    settings: Settings,
    pub slots: Option<Slots>,
}

impl RdmaLink {
    /// Gives an endpoint its queue pair. [`Self::establish`] comes next.
    pub fn attach(
        adapter: &mut Adapter,
        endpoint: Box<dyn Endpoint>,
        entries: u16,
        owner: Key,
    ) -> Result<Self, ConnectError> {
        let responses = usize::from(entries) * Cqe::SIZE;
        let region =
            Region::anonymous(responses + Bundler::MEMORY).map_err(|error| Local.because(error))?;
        let messages = adapter.device.register(&region, Access::empty());
        let messages = messages.map_err(local)?;
        let receive = |start| Receive {
            head: messages.local(region.span(start..start + Cqe::SIZE)),
            body: None,
        };
        let spent = (0..responses).step_by(Cqe::SIZE).map(receive).collect();
        let most = adapter.device.limits().queue_entries;
        let shape = Shape {
            sends: most.min(u32::from(entries) * SENDS_PER_ENTRY + UNSIGNALED),
            receives: Some(entries.into()),
        };
        let link = adapter.lane.attach(endpoint, shape, owner).map_err(local)?;
        Ok(Self {
            phase: Phase::Connecting,
            sends: SendQueue::new(link, shape.sends),
            spent,
            bundler: Bundler::new(messages.local(region.span(responses..region.size()))),
            _messages: messages,
            keys: adapter.keys.clone(),
            settings: Settings::default(),
            slots: None,
        })
    }

    pub fn establish(&mut self, adapter: &mut Adapter, ask: Request) -> Result<(), ConnectError> {
        let (link, limits) = (self.sends.link(), adapter.device.limits());
        let terms = Terms {
            initiator_depth: limits.initiator_depth,
            responder_resources: limits.responder_resources,
            private_data: ask.encode().into(),
        };
        let lane = &mut adapter.lane;
        lane.post_receives(Some(link), &mut self.spent)
            .and_then(|()| lane.establish(link, &terms))
            .map_err(local)
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn configure(&mut self, settings: Settings, now: Instant) {
        self.slots = settings.write_slots.then(|| Slots::new(now));
        self.settings = settings;
    }

    /// Where these bytes of the volume are, if we may reach them ourselves in this way.
    pub fn reach(&self, offset: u64, len: usize, access: extensions::Access) -> Option<Remote> {
        let volume: &Advertisement = self.settings.volume.as_ref()?;
        (volume.access.contains(access) && offset + len as u64 <= volume.length.get())
            .then(|| volume.remote().advanced(offset))
    }

    pub fn send(&mut self, id: CommandId, action: Action, command: &mut Command, meter: &Meter) {
        let len = command.data.len();
        match (action, command.data.span()) {
            (Action::Read { sqe, offset }, Some(span)) => {
                if let Some(from) = self.reach(offset, len, extensions::Access::READ) {
                    let into = self.keys.local(span);
                    self.sends.push(Work::Read { into, from }, Some(id));
                    command.one_sided = true;
                    meter.one_sided_reads.bump();
                } else {
                    command.summed = self.settings.checksums;
                    self.capsule(id, sqe, &command.data, None, meter);
                }
            }
            (Action::Write(sqe), Some(span)) if len > self.settings.in_capsule as usize => {
                let slots = self.slots.as_mut();
                let slot =
                    slots.and_then(|slots| slots.take(command.data.length(), command.issued));
                if let Some((index, to)) = slot {
                    self.fill_slot(span, to);
                    command.slot = Some(index);
                    meter.slot_writes.bump();
                }
                self.capsule(id, sqe, &command.data, command.slot, meter);
            }
            (Action::Atomic { offset, op }, span) => {
                let at = self.reach(offset, len, extensions::Access::ATOMIC);
                let (at, span) = at
                    .zip(span)
                    .expect("an atomic was checked and has a result");
                let into = self.keys.local(span);
                self.sends.push(Work::Atomic { into, at, op }, Some(id));
                command.one_sided = true;
                meter.atomics.bump();
            }
            (Action::Command(sqe) | Action::Write(sqe) | Action::Read { sqe, .. }, _) => {
                self.capsule(id, sqe, &command.data, None, meter);
            }
        }
    }

    /// The queue pair keeps order, so the data is in place when the command behind it arrives.
    fn fill_slot(&mut self, span: &Span, to: Remote) {
        let write = Work::Write {
            from: Some(self.keys.local(span)),
            to,
            immediate: None,
        };
        self.sends.push(write, None);
    }

    fn capsule(
        &mut self,
        id: CommandId,
        mut sqe: Sqe,
        data: &Data,
        slot: Option<u32>,
        meter: &Meter,
    ) {
        let length = data.length();
        let (sgl, body) = match (data, slot) {
            (Data::None, _) => (Sgl::None, None),
            (_, Some(index)) => (Sgl::Slot { index, length }, None),
            (Data::ToTarget(span), None) if length <= self.settings.in_capsule => (
                Sgl::InCapsule { offset: 0, length },
                Some(self.keys.local(span)),
            ),
            (Data::ToTarget(span) | Data::FromTarget(span), None) => {
                let keyed = Sgl::Keyed {
                    remote: self.keys.remote(span),
                    length,
                    invalidate: false,
                };
                (keyed, None)
            }
        };
        if let (Data::ToTarget(span), true) = (data, self.settings.checksums) {
            sqe.set_checksum(span.crc32());
        }
        sqe.set_id(id);
        sqe.set_sgl(sgl);
        // A slot's command must not wait behind the next slot's data.
        if self.settings.bundles && body.is_none() && slot.is_none() {
            self.bundler.push(sqe, &mut self.sends, meter);
        } else {
            let head = Message::new(sqe.as_bytes());
            self.sends.push(Work::Send { head, body }, None);
        }
    }

    pub fn flush(&mut self, lane: &mut dyn Lane, meter: &Meter) -> Result<(), ConnectError> {
        self.bundler.seal(&mut self.sends, meter);
        if self.sends.backlog() == 0 {
            return Ok(());
        }
        if !self.spent.is_empty() {
            let link = Some(self.sends.link());
            lane.post_receives(link, &mut self.spent).map_err(lost)?;
        }
        self.sends.flush(lane, meter).map_err(lost)
    }

    pub fn happened(
        &mut self,
        happening: Happening,
        commands: &mut Commands,
        meter: &Meter,
    ) -> Result<(), ConnectError> {
        match happening {
            Happening::Drained => self.phase = Phase::Drained,
            _ if self.phase == Phase::Closing => {}
            Happening::Received {
                receive,
                len,
                immediate,
            } => {
                let answer = answer(&receive, len, immediate, meter);
                self.spent.push(receive);
                let (id, status, result) = answer?;
                let command = commands.get(id)?;
                if let (Data::FromTarget(span), true) = (&command.data, command.summed) {
                    command.damaged = u64::from(span.crc32()) != result & u64::from(u32::MAX);
                }
                commands.finish(id, status, result)?;
            }
            Happening::Retired(count) => {
                while let Some(id) = self.sends.retire(count) {
                    commands.finish(id, Status::SUCCESS, 0)?;
                }
            }
            Happening::Established(private_data) => {
                self.phase = Phase::Open;
                // No target has fewer receives than the admin queue's three commands, unless it
                // leaves the field empty.
                match Accept::decode(&private_data) {
                    Some(accept) if accept.receive_entries >= 3 => {
                        commands.restrict(accept.receive_entries);
                    }
                    _ => {}
                }
            }
            Happening::Lost(loss) => return Err(explain(loss)),
        }
        Ok(())
    }

    pub fn close(&mut self, lane: &mut dyn Lane) {
        if matches!(self.phase, Phase::Connecting | Phase::Open) {
            self.phase = Phase::Closing;
            lane.close(self.sends.link());
        }
    }

    pub fn is_drained(&self) -> bool {
        self.phase == Phase::Drained
    }
}

/// The command that a message ends, its status and its result.
fn answer(
    receive: &Receive,
    len: usize,
    immediate: Option<u32>,
    meter: &Meter,
) -> Result<(CommandId, Status, u64), ConnectError> {
    if let Some(value) = immediate {
        meter.immediate_completions.bump();
        return Ok((Immediate::decode(value).command, Status::SUCCESS, 0));
    } else if len != Cqe::SIZE {
        return Err(Protocol.because("the peer sent something that is no NVMe completion"));
    }
    let mut cqe = Cqe::default();
    receive.head.span.read(0, cqe.as_mut_bytes());
    Ok((cqe.id(), cqe.status(), cqe.result()))
}

fn explain(loss: Loss) -> ConnectError {
    match loss {
        Loss::Refused => ConnectError::refused(),
        Loss::Rejected(data) => match Reject::decode(&data) {
            Some(why @ Reject::NO_RESOURCES) => {
                Busy.because(format_args!("{why}; try again later"))
            }
            Some(why) => Protocol.because(format_args!("the NVMe target refused: {why}")),
            None => {
                Protocol.because("connection refused by what is no NVMe target; check the port")
            }
        },
        Loss::Disconnected => Lost.because(loss),
        Loss::Failed(error) => lost(error),
    }
}
