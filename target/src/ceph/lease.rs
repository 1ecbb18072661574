//! The time for which a gateway knows that no other has taken its images over.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use crate::limits;

/// The blocklist alone keeps writes safe. The lease covers what librbd answers without asking the
/// cluster, such as a read of an object that it believes to be missing. It also tells a gateway that
/// is cut off to send its hosts away.
pub(super) struct Lease {
    origin: Instant,
    /// In milliseconds from `origin`.
    expiry: AtomicU64,
    is_revoked: AtomicBool,
}

impl Lease {
    /// One that has expired.
    pub(super) fn new() -> Self {
        Self {
            origin: Instant::now(),
            expiry: AtomicU64::new(0),
            is_revoked: AtomicBool::new(false),
        }
    }

    /// Records that the cluster has taken a heartbeat which was sent at `sent`.
    pub(super) fn renew(&self, sent: Instant) {
        self.expiry
            .store(self.millis(sent + limits::LEASE), Release);
    }

    /// Ends it for good.
    pub(super) fn revoke(&self) {
        self.is_revoked.store(true, Release);
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Acquire)
    }

    pub(super) fn is_valid(&self) -> bool {
        !self.is_revoked() && self.millis(Instant::now()) < self.expiry.load(Acquire)
    }

    fn millis(&self, time: Instant) -> u64 {
        (time - self.origin)
            .as_millis()
            .try_into()
            .unwrap_or(u64::MAX)
    }
}
