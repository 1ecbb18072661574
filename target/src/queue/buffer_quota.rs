//! Limits a queue's share of its thread's pool, so that a stalled host or volume cannot take all.
//!
//! A queue may hold as much of the pool as it leaves free: one queue gets half, and two get a third
//! each. If stalled queues still exhaust the pool, a queue that holds less than MDTS maps a private
//! reserve for as long as it needs one.

use std::task::Poll;

use farblock_common::memory::{Pool, Span};

use crate::transport::{Resources, Transport};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum BufferUse {
    Normal,
    /// For in-capsule data that blocks the stream until it is read.
    Inline,
    /// For a fetch that gives the host access to the buffer's whole region.
    Exposed,
    /// For a fetch whose data may be behind in-capsule data that a rate limit holds up.
    Throttled,
}

#[derive(Default)]
pub(super) struct BufferQuota {
    /// The bytes that the queue's requests hold.
    held: usize,
    reserve: Option<Pool>,
    /// A second reserve, for [`BufferUse::Inline`]. The queue's other buffers may all be waiting for
    /// data that is later on the stream.
    inline_reserve: Option<Pool>,
}

impl BufferQuota {
    pub(super) fn take(
        &mut self,
        resources: &Resources,
        transport: &mut dyn Transport,
        len: usize,
        usage: BufferUse,
    ) -> Option<Span> {
        let total = self.held + transport.tx_state().leased + len;
        let (pool, max_transfer) = (&resources.pool, resources.max_transfer as usize);
        let mut take_from = |reserve: &mut Option<Pool>| {
            if reserve.is_none() {
                *reserve = Pool::new(max_transfer).ok();
            }
            let region = reserve.as_ref()?.region();
            match transport.rdma().map(|it| it.register(region)) {
                None | Some(Poll::Ready(true)) => reserve.as_ref()?.take(len),
                Some(Poll::Ready(false) | Poll::Pending) => None,
            }
        };
        let is_small = total <= max_transfer;
        let is_fair = is_small || total <= pool.free();
        let buffer = if matches!(usage, BufferUse::Exposed | BufferUse::Throttled) {
            take_from(&mut self.reserve)?
        } else {
            (is_fair.then(|| pool.take(len)).flatten())
                .or_else(|| is_small.then(|| take_from(&mut self.reserve))?)
                .or_else(|| {
                    (usage == BufferUse::Inline).then(|| take_from(&mut self.inline_reserve))?
                })?
        };
        self.held += len;
        Some(buffer.into())
    }

    /// Records that a request which took `len` bytes has ended.
    pub(super) fn release(&mut self, len: usize) {
        self.held -= len;
    }

    /// Unmaps the reserves that are not in use.
    pub(super) fn trim(&mut self, transport: &mut dyn Transport) {
        for reserve in [&mut self.reserve, &mut self.inline_reserve] {
            if let Some(unused) = reserve.take_if(|pool| pool.free() == pool.size())
                && let Some(rdma) = transport.rdma()
            {
                rdma.deregister(unused.region());
            }
        }
    }
}
