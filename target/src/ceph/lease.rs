//! The time for which a gateway knows that no other has taken its images over.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicI64};

use rustix::time::{ClockId, clock_gettime};

use crate::limits;

/// The blocklist alone keeps writes safe. The lease covers what librbd answers without asking the
/// cluster, such as a read of an object that it believes to be missing. It also tells a gateway that
/// is cut off to send its hosts away. The default has expired.
#[derive(Default)]
pub(super) struct Lease {
    expiry: AtomicI64,
    is_revoked: AtomicBool,
}

/// Milliseconds since the machine started. Unlike an `Instant`, they count a suspend.
#[derive(Clone, Copy)]
pub(super) struct BootTime(i64);

impl BootTime {
    pub(super) fn now() -> Self {
        let time = clock_gettime(ClockId::Boottime);
        Self(time.tv_sec * 1000 + time.tv_nsec / 1_000_000)
    }
}

impl Lease {
    /// Records that the cluster has taken a heartbeat which was sent at `sent`.
    pub(super) fn renew(&self, sent: BootTime) {
        self.expiry.store(
            sent.0 + limits::LEASE.as_secs().cast_signed() * 1000,
            Release,
        );
    }

    /// Ends it for good.
    pub(super) fn revoke(&self) {
        self.is_revoked.store(true, Release);
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked.load(Acquire)
    }

    pub(super) fn is_valid(&self) -> bool {
        !self.is_revoked() && BootTime::now().0 < self.expiry.load(Acquire)
    }
}
