//! Posts a queue pair's send work requests in chains, with selective signalling.

use std::collections::VecDeque;

use crate::counters::Stats;
use crate::platform::rdma::{PollGroup, QpId, Result, SendOp, SendWr};
use crate::wire::RemoteAddr;

/// The most consecutive work requests that are posted unsignalled.
const SIGNAL_INTERVAL: u64 = 16;
/// A request is signalled once this many awaited bytes have been posted since the last that was. A
/// write's disk I/O then starts while the next write is fetched.
const SIGNAL_BYTES: usize = 128 << 10;
/// The capacity of the backlog until the queue first gets busy, so that an idle queue uses little
/// memory.
const INITIAL_CAPACITY: usize = 4;

/// A queue pair's send queue, and the work requests that wait for a free entry.
///
/// An unsignalled request is known to be complete only when a later signalled one completes. So the
/// last request of a chain is signalled if any earlier request has a tag or holds a pool buffer.
/// The signal interval ensures that a full queue always has a signalled request outstanding.
///
/// A bind is posted only when every earlier request has completed. When Soft-RoCE sends a request
/// again, it also repeats a bind that follows, and that fails the queue pair.
pub struct SendQueue<T> {
    qp: QpId,
    size: usize,
    backlog: VecDeque<(SendOp, Option<T>)>,
    chain: Vec<SendWr>,
    /// The sequence number, leased bytes and tag of each request that holds a pool buffer or has a
    /// tag.
    awaited: VecDeque<(u64, usize, Option<T>)>,
    posted: u64,
    signaled: u64,
    retired: u64,
    leased: usize,
}

impl<T> SendQueue<T> {
    /// The state of a queue pair whose send queue has `size` entries.
    pub fn new(qp: QpId, size: u32) -> Self {
        Self {
            qp,
            size: size as usize,
            backlog: VecDeque::with_capacity(INITIAL_CAPACITY),
            chain: Vec::with_capacity(INITIAL_CAPACITY),
            awaited: VecDeque::with_capacity(size as usize),
            posted: 0,
            signaled: 0,
            retired: 0,
            leased: 0,
        }
    }

    /// The queue pair.
    pub fn qp(&self) -> QpId {
        self.qp
    }

    /// Queues a request, in order. [`Self::retire`] returns its tag once it has completed.
    pub fn push(&mut self, work: SendOp, tag: Option<T>) {
        if matches!(work, SendOp::Bind(_)) {
            self.push_marker(None);
        }
        // `clear` resets the deque's head, so that a lightly used queue touches only its first
        // page.
        if self.backlog.is_empty() {
            self.backlog.clear();
        } else if self.backlog.len() == INITIAL_CAPACITY {
            self.backlog
                .reserve(self.size.saturating_sub(INITIAL_CAPACITY));
            self.chain.reserve(self.size);
        }
        self.leased += leased_bytes(&work);
        self.backlog.push_back((work, tag));
    }

    /// Queues a zero-length WRITE, whose completion shows that all earlier requests have completed.
    pub fn push_marker(&mut self, tag: Option<T>) {
        let nothing = SendOp::Write {
            from: None,
            to: RemoteAddr::NOWHERE,
            immediate: None,
        };
        self.push(nothing, tag);
    }

    fn is_bind(&self, index: usize) -> bool {
        matches!(self.backlog.get(index), Some((SendOp::Bind(_), _)))
    }

    /// Posts as much of the backlog as fits the send queue, as one chain.
    pub fn flush(&mut self, poll_group: &mut dyn PollGroup, stats: &Stats) -> Result<()> {
        let fitting = self.backlog.len().min(self.size - self.in_use());
        let mut after_others = usize::from(self.in_use() == 0)..fitting;
        let count = after_others.find(|&it| self.is_bind(it)).unwrap_or(fitting);
        if count == 0 {
            return Ok(());
        } else if fitting < self.backlog.len() {
            stats.send_stalls.increment();
        }
        let precedes_bind = self.is_bind(count);
        let interval = SIGNAL_INTERVAL.min(self.size.div_ceil(2) as u64);
        let last = self.posted + count as u64;
        let mut unsignaled_bytes = 0;
        for (work, tag) in self.backlog.drain(..count) {
            self.posted += 1;
            let leased = leased_bytes(&work);
            if leased > 0 || tag.is_some() {
                unsignaled_bytes += work.memory().map_or(0, |local| local.span.len());
                self.awaited.push_back((self.posted, leased, tag));
            }
            let needs_signal = self
                .awaited
                .back()
                .is_some_and(|awaited| awaited.0 > self.signaled);
            let signaled = self.posted - self.signaled >= interval
                || unsignaled_bytes >= SIGNAL_BYTES
                || ((needs_signal || precedes_bind) && self.posted == last);
            if signaled {
                (self.signaled, unsignaled_bytes) = (self.posted, 0);
                stats.signaled.increment();
            }
            if matches!(work, SendOp::Read { .. }) {
                stats.rdma_reads.increment();
            }
            self.chain.push(SendWr { work, signaled });
        }
        (stats.work_requests).add(poll_group.post(self.qp, &mut self.chain)?);
        stats.doorbells.increment();
        Ok(())
    }

    /// Records that the first `count` requests have completed, and returns the next of their tags.
    /// Call this until it returns `None`.
    pub fn retire(&mut self, count: u64) -> Option<T> {
        self.retired = count;
        while self.awaited.front()?.0 <= count {
            let (_, leased, tag) = self.awaited.pop_front()?;
            self.leased -= leased;
            if tag.is_some() {
                return tag;
            }
        }
        None
    }

    /// How many requests wait for a free entry.
    pub fn backlog(&self) -> usize {
        self.backlog.len()
    }

    /// How many requests have been queued so far.
    pub fn pushed(&self) -> u64 {
        self.posted + self.backlog.len() as u64
    }

    fn in_use(&self) -> usize {
        usize::try_from(self.posted - self.retired).expect("within the queue's size")
    }

    /// How many bytes of pool buffers the queued and posted requests hold.
    pub fn leased(&self) -> usize {
        self.leased
    }

    /// How many requests are known to be complete. If this stops rising while [`Self::is_waiting`],
    /// the peer has stalled.
    pub fn retired(&self) -> u64 {
        self.retired
    }

    /// Whether a signalled request has yet to complete.
    pub fn is_waiting(&self) -> bool {
        self.signaled > self.retired
    }
}

fn leased_bytes(work: &SendOp) -> usize {
    work.memory()
        .filter(|local| local.span.is_leased())
        .map_or(0, |local| local.span.len())
}
