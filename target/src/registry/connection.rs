//! The part of a connection that other threads can see.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::Waker;

use farblock_common::counters::{LatencyStats, Stats};
use farblock_common::mutex::lock;
use farblock_common::slab::Key;

use crate::notify::WaitList;
use crate::port::Peer;
use crate::status::{ByOperation, StatsSnapshot};

/// A connection stays in the registry until its last transfer and its last backend operation have
/// ended. Fencing waits for that.
pub(crate) struct ConnectionHandle {
    pub(super) key: Key,
    pub(crate) peer: Peer,
    /// Its own `latency` is not used.
    pub(crate) stats: Stats,
    pub(crate) latency: ByOperation<LatencyStats>,
    closing: AtomicBool,
    /// Notifies the queue on its present thread.
    waker: Mutex<Waker>,
}

impl ConnectionHandle {
    pub(super) fn new(key: Key, peer: Peer) -> Self {
        Self {
            key,
            peer,
            stats: Stats::default(),
            latency: ByOperation::default(),
            closing: AtomicBool::new(false),
            waker: Mutex::new(Waker::noop().clone()),
        }
    }

    /// Tells the connection's thread to close it, if it is not closing already.
    pub(super) fn request_close(&self) {
        if !self.closing.swap(true, AcqRel) {
            self.notify();
        }
    }

    /// A queue calls this when it arrives on a thread, and then checks the shared state.
    pub(crate) fn set_waker(&self, waker: Waker) {
        *lock(&self.waker) = waker;
    }

    /// Makes the queue check the shared state again.
    pub(crate) fn notify(&self) {
        lock(&self.waker).wake_by_ref();
    }

    /// Returns the result of `check`. If that is `None`, the queue is notified of the list's next
    /// change.
    pub(crate) fn poll<T>(
        &self,
        waiters: &WaitList,
        check: impl FnOnce() -> Option<T>,
    ) -> Option<T> {
        let waker = lock(&self.waker).clone();
        waiters.join(self.key, waker);
        check().inspect(|_| waiters.leave(self.key))
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.closing.load(Acquire)
    }

    pub(super) fn snapshot(&self) -> StatsSnapshot {
        let mut snapshot = StatsSnapshot {
            counters: self.stats.counters(),
            ..StatsSnapshot::default()
        };
        let parts = snapshot.latency_by_operation.each_mut().into_iter();
        for (part, (_, live)) in parts.zip(self.latency.fields()) {
            *part = live.histogram();
            snapshot.latency += *part;
        }
        snapshot
    }
}
