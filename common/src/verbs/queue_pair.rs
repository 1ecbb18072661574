//! A reliable-connected queue pair: its states, and the claims on the memory that is posted to it.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io::ErrorKind;
use std::mem;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;

use rdma_sys::ibv_qp_state::*;
use rdma_sys::*;

use super::chain::{Chain, Head};
use super::cm::Id;
use super::completions::{ENTRY_BYTES, Room, WorkId};
use super::error::{check, created, destroyed, failure, pinning};
use super::notices::Inbox;
use super::receives::{ReceiveList, SharedQueue, overfull};
use super::window::Window;
use crate::memory::{Region, Span};
use crate::port::rdma::{
    Access, Device as _, Error, LinkId, Message, Receive, Registration, Request, Result, Shape,
    Terms, Work,
};
use crate::slab::Slab;
use crate::wire::Remote;

/// A sender that finds no receive tries again after 0.64 ms. The default is 655 ms.
const RNR_TIMER: u8 = 12;

pub(super) struct QueuePair {
    raw: NonNull<ibv_qp>,
    shape: Shape,
    /// The longest message that can be sent inline.
    inline: usize,
    /// A place for each send queue entry's message, for those that cannot.
    staging: Option<Registration>,
    posted: u64,
    retired: u64,
    /// The memory of unfinished requests, each with its number.
    claims: VecDeque<(u64, Span)>,
    receives: VecDeque<Receive>,
    pub(super) windows: Slab<Window>,
    shared: Option<Rc<SharedQueue>>,
    room: Room,
}

impl QueuePair {
    /// The completions that one of this shape can have waiting, the marker's among them.
    pub(super) fn completions(shape: Shape) -> u32 {
        shape.sends + 1 + shape.receives.unwrap_or(0)
    }

    /// A queue pair that sends up to `inline` bytes inline, if the device can.
    pub(super) fn new(
        room: Room,
        shared: Option<Rc<SharedQueue>>,
        shape: Shape,
        inline: u32,
    ) -> Result<Self> {
        let create = |max_inline_data| {
            let mut attributes = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: room.queue(),
                recv_cq: room.queue(),
                srq: shared
                    .as_ref()
                    .map_or(ptr::null_mut(), |queue| queue.as_ptr()),
                cap: ibv_qp_cap {
                    max_send_wr: shape.sends + 1,
                    max_recv_wr: shape.receives.unwrap_or(0),
                    max_send_sge: 2,
                    max_recv_sge: shape.receives.map_or(0, |_| 2),
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the queue pair keeps the domain and both kinds of queue alive.
            let raw = unsafe { ibv_create_qp(room.device().domain(), &raw mut attributes) };
            created("ibv_create_qp", raw).map(|raw| (raw, attributes.cap.max_inline_data))
        };
        // No attribute tells how much a device takes inline, so the way to know is to ask.
        let (raw, inline) = create(inline)
            .or_else(|_| create(0))
            .map_err(pinning(Self::completions(shape) as usize * 2 * ENTRY_BYTES))?;
        Ok(Self {
            raw,
            shape,
            inline: inline as usize,
            staging: None,
            posted: 0,
            retired: 0,
            claims: VecDeque::with_capacity(shape.sends as usize),
            receives: VecDeque::with_capacity(shape.receives.unwrap_or(0) as usize),
            windows: Slab::default(),
            shared,
            room,
        })
    }

    /// Sends its asynchronous events to a lane.
    pub(super) fn subscribe(&self, inbox: &Arc<Inbox>, link: LinkId) {
        let switchboard = &self.room.device().switchboard;
        switchboard.subscribe(self.raw.as_ptr(), inbox, Some(link));
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.raw.as_ptr()).qp_num }
    }

    pub(super) fn shares_receives(&self) -> bool {
        self.shared.is_some()
    }

    /// Lets receives be posted.
    pub(super) fn initialise(&self, id: &Id) -> Result<()> {
        let (attributes, mask) = id.attributes(IBV_QPS_INIT)?;
        self.modify(attributes, mask)
    }

    /// Lets it send and receive, on our own terms, or else on those that the peer has granted.
    pub(super) fn make_ready(&self, id: &Id, terms: Option<&Terms>) -> Result<()> {
        // Once more, because what the peer may do is known only now.
        self.initialise(id)?;
        let (mut receiving, mask) = id.attributes(IBV_QPS_RTR)?;
        receiving.min_rnr_timer = RNR_TIMER;
        if let Some(terms) = terms {
            receiving.max_dest_rd_atomic = terms.responder_resources;
        }
        self.modify(receiving, mask)?;
        let (mut sending, mask) = id.attributes(IBV_QPS_RTS)?;
        if let Some(terms) = terms {
            sending.max_rd_atomic = terms.initiator_depth;
        }
        self.modify(sending, mask)
    }

    /// Moves it to the error state, which shuts the peer out and flushes all that is posted.
    pub(super) fn halt(&self) -> Result<()> {
        // SAFETY: the attributes are plain numbers.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = IBV_QPS_ERR;
        self.modify(attributes, ibv_qp_attr_mask::IBV_QP_STATE.0.cast_signed())
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the queue pair is alive.
        let status = unsafe { ibv_modify_qp(self.raw.as_ptr(), &raw mut attributes, mask) };
        check("ibv_modify_qp", status)
    }

    /// The memory for messages that cannot go inline, which is pinned when first asked for.
    pub(super) fn staging(&mut self) -> Result<&Registration> {
        let staging = match self.staging.take() {
            Some(staging) => staging,
            None => {
                let region = Region::anonymous(self.shape.sends as usize * Message::MAX).map_err(
                    |cause| Error {
                        call: "mmap",
                        cause,
                    },
                )?;
                self.room.device().register(&region, Access::empty())?
            }
        };
        Ok(self.staging.insert(staging))
    }

    /// Where the device will find a request's message. Unless it goes inline, as only a whole SEND
    /// can, it is copied to a place that is its own until it has been retired.
    fn place<'a>(&mut self, number: u64, message: &'a Message, alone: bool) -> Result<Head<'a>> {
        let message = message.as_bytes();
        if alone && message.len() <= self.inline {
            return Ok(Head::Inline(message));
        }
        let slot = u32::try_from(number % u64::from(self.shape.sends)).expect("a remainder");
        let start = slot as usize * Message::MAX;
        let staging = self.staging()?;
        let place = staging.local(staging.region.span(start..start + message.len()));
        place.span.write(0, message);
        Ok(Head::Staged(place))
    }

    /// Posts and empties `requests`. After a failure some may have been posted, so all keep their
    /// claims.
    pub(super) fn post(&mut self, requests: &mut Vec<Request>, chain: &mut Chain) -> Result<()> {
        if self.posted - self.retired + requests.len() as u64 > self.shape.sends.into() {
            return Err(overfull("ibv_post_send"));
        }
        chain.clear();
        for (number, request) in (self.posted + 1..).zip(&*requests) {
            self.spell(number, request, chain)?;
        }
        let outcome = self.ring(chain);
        for request in requests.drain(..) {
            self.posted += 1;
            let memory = match request.work {
                Work::Send { body: local, .. } | Work::Write { from: local, .. } => local,
                Work::Read { into, .. } | Work::Atomic { into, .. } => Some(into),
                Work::SendAndInvalidate { .. } | Work::Bind(_) => None,
            };
            self.claims
                .extend(memory.map(|local| (self.posted, local.span)));
        }
        outcome
    }

    fn spell(&mut self, number: u64, request: &Request, chain: &mut Chain) -> Result<()> {
        let draft = chain.push(WorkId::Send(number), request.signaled);
        match &request.work {
            Work::Send { head, body } => {
                draft.send(
                    self.place(number, head, body.is_none())?,
                    body.as_ref(),
                    None,
                );
            }
            Work::SendAndInvalidate { head, key } => {
                draft.send(self.place(number, head, true)?, None, Some(*key));
            }
            Work::Write {
                from,
                to,
                immediate,
            } => draft.write(from.as_ref(), *to, *immediate),
            Work::Read { into, from } => draft.read(into, *from),
            Work::Atomic { into, at, op } => draft.atomic(into, *at, *op),
            Work::Bind(window) => {
                let binding = self.windows.get(window.0).and_then(Window::binding);
                let revoked = || failure("ibv_post_send", ErrorKind::NotFound, "no such window");
                draft.bind(binding.ok_or_else(revoked)?);
            }
        }
        Ok(())
    }

    /// Posts the request whose completion shows that the send queue has been flushed.
    pub(super) fn post_marker(&mut self, chain: &mut Chain) -> Result<()> {
        chain.clear();
        chain
            .push(WorkId::Marker, true)
            .write(None, Remote::default(), None);
        self.ring(chain)
    }

    fn ring(&self, chain: &mut Chain) -> Result<()> {
        let first = chain.link();
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the chain is whole. Its inline bytes and windows outlive the call, and the rest
        // of its memory is claimed until it is retired or the queue pair destroyed.
        let status = unsafe { ibv_post_send(self.raw.as_ptr(), first, &mut ptr::null_mut()) };
        check("ibv_post_send", status)
    }

    /// Drops the claims of the first `count` requests, which have completed.
    pub(super) fn retire(&mut self, count: u64) {
        self.retired = count;
        while self.claims.front().is_some_and(|claim| claim.0 <= count) {
            self.claims.pop_front();
        }
        // Going back to the ring buffer's start keeps a quiet queue within its first page.
        if self.claims.is_empty() {
            self.claims.clear();
        }
    }

    pub(super) fn post_receives(
        &mut self,
        receives: &mut Vec<Receive>,
        list: &mut ReceiveList,
    ) -> Result<()> {
        const CALL: &str = "ibv_post_recv";
        if self.receives.len() + receives.len() > self.shape.receives.unwrap_or(0) as usize {
            return Err(overfull(CALL));
        }
        for receive in receives.drain(..) {
            list.push(WorkId::Receive, &receive);
            self.receives.push_back(receive);
        }
        // SAFETY: the list is whole, and its memory is claimed until it completes.
        let status =
            list.post(|first, bad| unsafe { ibv_post_recv(self.raw.as_ptr(), first, bad) });
        check(CALL, status)
    }

    /// The receive that has completed: they do so in order.
    pub(super) fn take_receive(&mut self) -> Option<Receive> {
        self.receives.pop_front()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.room
            .device()
            .switchboard
            .unsubscribe(self.raw.as_ptr());
        // A bound window can hold on to its queue pair.
        self.windows = Slab::default();
        // SAFETY: the queue pair is ours, and its events are acknowledged as they are read.
        if !destroyed("ibv_destroy_qp", unsafe {
            ibv_destroy_qp(self.raw.as_ptr())
        }) {
            // The device may yet use this memory, so it must never be reused.
            mem::forget((mem::take(&mut self.claims), mem::take(&mut self.receives)));
        }
    }
}
