//! A work request's way: onto the wire, into the peer's memory, and back as an acknowledgement.

use std::ops::Range;
use std::time::Duration;

use farblock_common::platform::Fd;
use farblock_common::platform::rdma::{Access, Atomic, QpEvent, RecvWr, SendOp, SendWr};
use farblock_common::wire::{ConnectData, IDENTIFY_SIZE, RemoteAddr, Sgl, Sqe};
use zerocopy::FromBytes;

use super::poll_group::key_of;
use super::{Link, Phase};
use crate::world::{Pinned, World};

/// The pauses after "receiver not ready", which grow only to save the run's time.
const NOT_READY_PAUSES: Range<Duration> = Duration::from_micros(100)..Duration::from_millis(50);

pub struct Posted {
    request: SendWr,
    source: Option<Pinned>,
}

pub enum Packet {
    Send(Vec<u8>),
    Write(Vec<u8>, RemoteAddr, Option<u32>),
    Read(usize, RemoteAddr),
    Atomic(Atomic, RemoteAddr),
    /// A local request, which only keeps its place in the order of completions.
    Nothing,
}

impl World {
    pub(super) fn post(&mut self, name: Fd, request: SendWr) {
        let link = self.link(name);
        assert!(link.phase >= Phase::Ready, "a send before the connection");
        assert!(
            link.sends.len() < link.shape.sends as usize,
            "a send queue is full"
        );
        assert!(
            link.sends.is_empty() || !matches!(request.work, SendOp::Bind(_)),
            "a bind follows a request that may be sent again"
        );
        let (machine, path, peer, live) = (link.machine, link.path, link.peer, link.phase);
        if let Some(local) = request.work.memory() {
            self.check_local(machine, local);
        }
        let packet = self.pack(name, &request.work);
        let source = match &request.work {
            SendOp::Send { body: from, .. } | SendOp::Write { from, .. } => from.clone(),
            _ => None,
        };
        let source = source.map(|local| Pinned::new(local.span, &self.disk));
        let link = self.link(name);
        link.sends.push_back(Posted { request, source });
        if link.sends.len() == link.shape.sends as usize {
            self.note("full send queues");
        }
        if let (Phase::Ready, Some(peer)) = (live, peer) {
            let delay = self.transmit(path, move |world| world.arrive(name, peer, packet));
            self.expect_answer(name, delay);
        }
    }

    fn pack(&mut self, name: Fd, work: &SendOp) -> Packet {
        let Link {
            machine, may_read, ..
        } = *self.link(name);
        let limits = self.limits(machine);
        let memory = work.memory().map(|local| &local.span);
        let payload = || memory.map(|span| span.to_vec()).unwrap_or_default();
        match *work {
            SendOp::Send { head, .. } => {
                // Any other body is a bundle's commands, which no checksum covers.
                let has_data = Sqe::read_from_bytes(head.as_bytes())
                    .is_ok_and(|command| matches!(command.sgl(), Ok(Sgl::InCapsule { .. })));
                let body = if has_data {
                    self.on_the_wire(name, payload())
                } else {
                    payload()
                };
                Packet::Send([head.as_bytes(), &body].concat())
            }
            SendOp::SendAndInvalidate { .. } => panic!("our initiator asks for no invalidation"),
            SendOp::Write { to, immediate, .. } => {
                assert!(limits.immediate || immediate.is_none(), "no immediates");
                Packet::Write(self.on_the_wire(name, payload()), to, immediate)
            }
            SendOp::Read { ref into, from } => {
                assert!(may_read, "an RDMA READ with a depth of 0 never completes");
                self.check_sink(machine, into);
                Packet::Read(into.span.len(), from)
            }
            SendOp::Atomic { ref into, at, op } => {
                assert!(may_read && limits.atomics, "the link has no atomics");
                assert!(into.span.len() == 8 && at.address.is_multiple_of(8));
                Packet::Atomic(op, at)
            }
            SendOp::Bind(window) => {
                self.rdma.keys.bind(name, key_of(window));
                Packet::Nothing
            }
        }
    }

    /// Checksums cover a volume's blocks only, so noise spares what could be anything else.
    fn on_the_wire(&mut self, name: Fd, mut payload: Vec<u8>) -> Vec<u8> {
        let len = payload.len();
        if len >= 512 && !len.is_multiple_of(ConnectData::SIZE) || len > IDENTIFY_SIZE {
            let path = self.link(name).path;
            self.damage(path, &mut payload);
        }
        payload
    }

    /// The sender gives up if a packet of its request takes this long.
    fn expect_answer(&mut self, sender: Fd, delay: Duration) {
        if delay > self.hardware.retry_time {
            self.at(self.now + self.hardware.retry_time, move |world| {
                world.fail_link(sender, "transport retry counter exceeded");
            });
        }
    }

    fn arrive(&mut self, sender: Fd, name: Fd, packet: Packet) {
        let Some(link) = self.live_link(name) else {
            return self.expect_answer(sender, Duration::MAX);
        };
        link.inbound.push_back(packet);
        if link.inbound.len() == 1 {
            self.respond(sender, name, NOT_READY_PAUSES.start);
        }
    }

    fn respond(&mut self, sender: Fd, name: Fd, pause: Duration) {
        loop {
            let Some(link) = self.live_link(name) else {
                return self.expect_answer(sender, Duration::MAX);
            };
            let path = link.path;
            let receive = match link.inbound.front() {
                None => return,
                Some(Packet::Send(_) | Packet::Write(_, _, Some(_))) => {
                    let Some(receive) = self.take_receive(name) else {
                        self.note("dry shared receive queues");
                        let next = (2 * pause).min(NOT_READY_PAUSES.end);
                        let again = move |world: &mut Self| world.respond(sender, name, next);
                        return self.at(self.now + pause, again);
                    };
                    Some(receive)
                }
                Some(_) => None,
            };
            let packet = self.link(name).inbound.pop_front().expect("just seen");
            let delay = if let Some(answer) = self.execute(name, packet, receive) {
                self.transmit(path, move |world| world.acknowledge(sender, &answer))
            } else {
                self.note("dead keys");
                self.fail_link(name, "the peer used a dead key");
                self.transmit(path, move |world| world.fail_link(sender, "access error"))
            };
            self.expect_answer(sender, delay);
        }
    }

    /// A queue of one's own must never be empty. Many hosts can outrun a shared one, and must wait.
    fn take_receive(&mut self, name: Fd) -> Option<RecvWr> {
        let link = self.link(name);
        if link.shape.receives.is_some() {
            link.unpolled += 1;
            return Some(link.receives.pop_front().expect("receiver not ready"));
        }
        let poll_group = link.poll_group;
        *self.seen.entry("shared receives").or_default() += 1;
        self.poll_group(poll_group).shared.pop_front()
    }

    /// Does what the packet says, and returns the data that answers it.
    fn execute(&mut self, name: Fd, packet: Packet, receive: Option<RecvWr>) -> Option<Vec<u8>> {
        let (len, immediate) = match packet {
            Packet::Send(bytes) => {
                let (RecvWr { head, body }, mut rest) = (receive.as_ref()?, &bytes[..]);
                for local in [head].into_iter().chain(body) {
                    let part = rest.split_off(..local.span.len().min(rest.len()))?;
                    local.span.write(0, part);
                }
                assert!(rest.is_empty(), "a SEND is longer than its receive");
                (bytes.len(), None)
            }
            Packet::Write(bytes, to, immediate) => {
                if !bytes.is_empty() {
                    (self.reach(name, to, bytes.len(), Access::WRITE)?).write(0, &bytes);
                }
                (bytes.len(), immediate)
            }
            Packet::Read(len, from) => {
                let bytes = self.reach(name, from, len, Access::READ)?.to_vec();
                return Some(self.on_the_wire(name, bytes));
            }
            Packet::Atomic(op, at) => {
                let (word, mut bytes) = (self.reach(name, at, 8, Access::ATOMIC)?, [0; 8]);
                word.read(0, &mut bytes);
                let new = match (op, u64::from_ne_bytes(bytes)) {
                    (Atomic::FetchAndAdd(addend), old) => old.wrapping_add(addend),
                    (Atomic::CompareAndSwap { expected, new }, old) if old == expected => new,
                    (Atomic::CompareAndSwap { .. }, old) => old,
                };
                word.write(0, &new.to_ne_bytes());
                return Some(bytes.into());
            }
            Packet::Nothing => (0, None),
        };
        if let Some(receive) = receive {
            let received = QpEvent::Received {
                receive,
                len,
                immediate,
            };
            self.enqueue(name, received);
        }
        Some(Vec::new())
    }

    fn acknowledge(&mut self, name: Fd, answer: &[u8]) {
        let Some(link) = self.live_link(name) else {
            return;
        };
        let index = usize::try_from(link.acknowledged - link.retired).expect("within the queue");
        link.acknowledged += 1;
        let Posted { request, source } = &link.sends[index];
        if let Some(source) = source {
            source.check(&request.work);
        } else if let Some(into) = request.work.memory() {
            into.span.write(0, answer);
        }
        if request.signaled {
            let count = link.acknowledged;
            self.enqueue(name, QpEvent::SendsCompleted(count));
        }
    }
}
