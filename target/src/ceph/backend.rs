//! The backend for an RBD image.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use farblock_common::ceph::Image;
use farblock_common::helper::Helper;
use farblock_common::mutex::lock;

use super::lease::Lease;
use super::url::ImageUrl;
use crate::backend::{BackendInfo, inaccessible};

/// What an RBD image's channels share.
pub(super) struct RbdBackend {
    pub(super) url: ImageUrl,
    pub(super) info: BackendInfo,
    /// `None` once it has been closed.
    image: Mutex<Option<Arc<Image>>>,
    lease: Arc<Lease>,
    pub(super) size: AtomicU64,
    pub(super) allocated: AtomicU64,
    has_lock: AtomicBool,
    is_abandoned: AtomicBool,
    has_shrunk: AtomicBool,
    /// Searches for extents.
    pub(super) mapper: Helper,
}

impl RbdBackend {
    pub(super) fn new(
        url: ImageUrl,
        info: BackendInfo,
        image: Image,
        size: u64,
        lease: Arc<Lease>,
    ) -> Self {
        Self {
            url,
            info,
            image: Mutex::new(Some(Arc::new(image))),
            lease,
            size: AtomicU64::new(size),
            allocated: AtomicU64::new(size),
            has_lock: AtomicBool::new(false),
            is_abandoned: AtomicBool::new(false),
            has_shrunk: AtomicBool::new(false),
            mapper: Helper::default(),
        }
    }

    pub(super) fn image(&self) -> io::Result<Arc<Image>> {
        lock(&self.image).clone().ok_or_else(inaccessible)
    }

    pub(super) fn close(&self) {
        self.abandon();
        lock(&self.image).take();
    }

    pub(super) fn has_lock(&self) -> bool {
        self.has_lock.load(Acquire)
    }

    pub(super) fn set_has_lock(&self, has_lock: bool) {
        self.has_lock.store(has_lock, Release);
    }

    /// Makes it inaccessible until the image is opened anew.
    pub(super) fn abandon(&self) {
        self.is_abandoned.store(true, Release);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Acquire) || self.lease.is_revoked()
    }

    /// True if this gateway may do I/O now. Any number may read an image that none writes.
    pub(super) fn is_accessible(&self) -> bool {
        (self.info.read_only || self.has_lock()) && !self.is_abandoned() && self.lease.is_valid()
    }

    /// Returns true the first time.
    pub(super) fn record_shrink(&self) -> bool {
        !self.has_shrunk.swap(true, Relaxed)
    }

    pub(super) fn has_shrunk(&self) -> bool {
        self.has_shrunk.load(Relaxed)
    }
}
