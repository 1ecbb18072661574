//! What a device's threads tell each other, and how another thread removes the disk.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use farblock_common::mutex::lock;

use super::{DeviceError, DeviceId, Driver};

/// Removes a [`Device`](super::Device)'s disk, from any thread that does not serve it.
#[derive(Clone, Debug)]
pub struct DeviceHandle(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    id: DeviceId,
    wakers: Vec<Waker>,
    /// To the supervisor.
    sizes: Sender<u64>,
    is_aborted: AtomicBool,
    has_failed: AtomicBool,
    failure: Mutex<Option<DeviceError>>,
}

impl DeviceHandle {
    pub(super) fn new(id: DeviceId, wakers: Vec<Waker>, sizes: Sender<u64>) -> Self {
        Self(Arc::new(Shared {
            id,
            wakers,
            sizes,
            is_aborted: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            failure: Mutex::default(),
        }))
    }

    /// The device's number.
    pub fn id(&self) -> DeviceId {
        self.0.id
    }

    /// Removes the disk once its requests in flight have ended. What the kernel has cached above it
    /// is lost. [`Device::run`](super::Device::run) then gives the result of the last flush.
    pub fn stop(&self) -> Result<(), DeviceError> {
        Driver::open()?.stop(self.id())
    }

    /// Fails every request from now on, so that [`Self::stop`] need not wait for the target.
    pub fn abort(&self) {
        self.raise(&self.0.is_aborted);
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.0.is_aborted.load(Acquire)
    }

    /// Makes every I/O thread give up serving. The first error is kept.
    pub(super) fn fail(&self, error: DeviceError) {
        lock(&self.0.failure).get_or_insert(error);
        self.raise(&self.0.has_failed);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.0.has_failed.load(Acquire)
    }

    pub(super) fn take_failure(&self) -> Option<DeviceError> {
        lock(&self.0.failure).take()
    }

    /// Tells the supervisor the volume's size, without blocking.
    pub(super) fn announce_size(&self, size: u64) {
        let _ = self.0.sizes.send(size);
    }

    fn raise(&self, flag: &AtomicBool) {
        flag.store(true, Release);
        self.0.wakers.iter().for_each(Waker::wake_by_ref);
    }
}
