//! Posts to a queue pair (QP), and keeps the spans of its work requests until they complete.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::sync::Arc;
use std::{mem, ptr};

use rdma_sys::*;

use super::completions::WrId;
use super::error::{check, failure};
use super::qp_context::QpContext;
use super::receives::{RecvWrList, queue_overflow};
use super::send_wr::{Head, SendWrList};
use super::window::Window;
use crate::memory::{Region, Span};
use crate::platform::rdma::{
    Access, Device as _, Error, MemoryRegion, Message, QpCaps, RecvWr, Result, SendOp, SendWr,
};
use crate::slab::Slab;
use crate::wire::RemoteAddr;

pub(super) struct QueuePair {
    // Before the context, because a bound window can make `ibv_destroy_qp` fail.
    pub(super) windows: Slab<Window>,
    pub(super) context: Arc<QpContext>,
    pub(super) caps: QpCaps,
    /// One slot for each send queue entry, for messages that cannot be sent inline.
    staging: Option<MemoryRegion>,
    posted: u64,
    retired: u64,
    /// The span of each incomplete send work request, with the request's sequence number.
    claims: VecDeque<(u64, Span)>,
    receives: VecDeque<RecvWr>,
}

impl QueuePair {
    /// The most completions that such a QP can have pending, including the drain work request's.
    pub(super) fn completions(caps: QpCaps) -> u32 {
        caps.sends + 1 + caps.receives.unwrap_or(0)
    }

    pub(super) fn new(context: QpContext, caps: QpCaps) -> Self {
        Self {
            windows: Slab::default(),
            context: Arc::new(context),
            caps,
            staging: None,
            posted: 0,
            retired: 0,
            claims: VecDeque::with_capacity(caps.sends as usize),
            receives: VecDeque::with_capacity(caps.receives.unwrap_or(0) as usize),
        }
    }

    /// False on iWARP, where siw completes nothing that is posted in the error state.
    pub(super) fn can_drain(&self) -> bool {
        self.context.reservation.device().limits().immediate
    }

    /// The staging buffer for messages that cannot be sent inline, registered at first use.
    pub(super) fn staging(&mut self) -> Result<&MemoryRegion> {
        let staging = match self.staging.take() {
            Some(staging) => staging,
            None => {
                let region = Region::anonymous(self.caps.sends as usize * Message::MAX).map_err(
                    |cause| Error {
                        call: "mmap",
                        cause,
                    },
                )?;
                self.context
                    .reservation
                    .device()
                    .register(&region, Access::empty())?
            }
        };
        Ok(self.staging.insert(staging))
    }

    /// Chooses how to send a message. A short SEND without a body goes inline. Any other message is
    /// copied to its staging slot, which is not reused until the request is retired.
    fn place<'a>(&mut self, number: u64, message: &'a Message, alone: bool) -> Result<Head<'a>> {
        let message = message.as_bytes();
        if alone && message.len() <= self.context.inline {
            return Ok(Head::Inline(message));
        }
        let slot = u32::try_from(number % u64::from(self.caps.sends)).expect("a remainder");
        let start = slot as usize * Message::MAX;
        let staging = self.staging()?;
        let place = staging.local(staging.region.span(start..start + message.len()));
        place.span.write(0, message);
        Ok(Head::Staged(place))
    }

    /// Posts and empties `requests`, and returns how many work requests they made. After a failure
    /// some may have been posted, so the spans of all are kept.
    pub(super) fn post(
        &mut self,
        requests: &mut Vec<SendWr>,
        chain: &mut SendWrList,
    ) -> Result<usize> {
        if self.posted - self.retired + requests.len() as u64 > self.caps.sends.into() {
            return Err(queue_overflow("ibv_post_send"));
        }
        chain.clear();
        for (number, request) in (self.posted + 1..).zip(&*requests) {
            self.build_wr(number, request, chain)?;
        }
        let outcome = self.post_send(chain).map(|()| chain.len());
        for request in requests.drain(..) {
            self.posted += 1;
            let memory = match request.work {
                SendOp::Send { body: local, .. } | SendOp::Write { from: local, .. } => local,
                SendOp::Read { into, .. } | SendOp::Atomic { into, .. } => Some(into),
                SendOp::SendAndInvalidate { .. } | SendOp::Bind(_) => None,
            };
            self.claims
                .extend(memory.map(|local| (self.posted, local.span)));
        }
        outcome
    }

    fn build_wr(&mut self, number: u64, request: &SendWr, chain: &mut SendWrList) -> Result<()> {
        let id = WrId::Send(number);
        if let SendOp::Write {
            from: Some(from),
            to,
            immediate: None,
        } = &request.work
            && let Some(last) = chain.write_ending_at(*to, self.context.send_sges)
        {
            last.gather(from, id, request.signaled);
            return Ok(());
        }
        let builder = chain.push(id, request.signaled);
        match &request.work {
            SendOp::Send { head, body } => {
                builder.send(
                    self.place(number, head, body.is_none())?,
                    body.as_ref(),
                    None,
                );
            }
            SendOp::SendAndInvalidate { head, key } => {
                builder.send(self.place(number, head, true)?, None, Some(*key));
            }
            SendOp::Write {
                from,
                to,
                immediate,
            } => builder.write(from.as_ref(), *to, *immediate),
            SendOp::Read { into, from } => builder.read(into, *from),
            SendOp::Atomic { into, at, op } => builder.atomic(into, *at, *op),
            SendOp::Bind(window) => {
                let bind_info = self.windows.get(window.0).and_then(Window::bind_info);
                let revoked = || failure("ibv_post_send", ErrorKind::NotFound, "no such window");
                builder.bind(bind_info.ok_or_else(revoked)?);
            }
        }
        Ok(())
    }

    /// Posts the drain work request, whose completion shows that the send queue has been flushed.
    pub(super) fn post_drain(&mut self, chain: &mut SendWrList) -> Result<()> {
        chain.clear();
        chain
            .push(WrId::Drain, true)
            .write(None, RemoteAddr::NOWHERE, None);
        self.post_send(chain)
    }

    fn post_send(&self, chain: &mut SendWrList) -> Result<()> {
        let first = chain.link();
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list is linked and initialised. Its inline bytes and windows outlive the
        // call, and its spans are kept until the requests are retired or the QP is destroyed.
        let status = unsafe { ibv_post_send(self.context.as_ptr(), first, &mut ptr::null_mut()) };
        check("ibv_post_send", status)
    }

    /// Drops the spans of the first `count` requests, which have completed.
    pub(super) fn retire(&mut self, count: u64) {
        self.retired = count;
        while self.claims.front().is_some_and(|claim| claim.0 <= count) {
            self.claims.pop_front();
        }
        // `clear` resets the deque's head, so that a lightly used queue touches only its first
        // page.
        if self.claims.is_empty() {
            self.claims.clear();
        }
    }

    pub(super) fn post_receives(
        &mut self,
        receives: &mut Vec<RecvWr>,
        list: &mut RecvWrList,
    ) -> Result<()> {
        const CALL: &str = "ibv_post_recv";
        if self.receives.len() + receives.len() > self.caps.receives.unwrap_or(0) as usize {
            return Err(queue_overflow(CALL));
        }
        for receive in receives.drain(..) {
            list.push(WrId::Receive, &receive);
            self.receives.push_back(receive);
        }
        // SAFETY: the list is linked and initialised, and its spans are kept until they complete.
        let status =
            list.post(|first, bad| unsafe { ibv_post_recv(self.context.as_ptr(), first, bad) });
        check(CALL, status)
    }

    /// The oldest posted receive. Receives complete in order.
    pub(super) fn take_receive(&mut self) -> Option<RecvWr> {
        self.receives.pop_front()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let Self {
            claims,
            receives,
            staging,
            ..
        } = self;
        (self.context).retain((mem::take(claims), mem::take(receives), staging.take()));
    }
}
