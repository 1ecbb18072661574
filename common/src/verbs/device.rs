//! An open device, its protection domain and its memory regions.

use std::ffi::CStr;
use std::io::ErrorKind;
use std::mem;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, Weak};

use rdma_sys::*;

use super::async_events::AsyncEventRouter;
use super::capabilities::{self, MELLANOX, SOFT_ROCE, count};
use super::cm::CmId;
use super::device_list::local_cpus;
use super::device_removal::RemovalWatcher;
use super::error::{check, check_created, check_destroyed, device_gone, explain_memlock, failure};
use super::poll_group::PollGroup;
use crate::firmware;
use crate::memory::{PAGE, Region};
use crate::platform::rdma::{self, Access, DeviceAttr, LocalKey, MemoryRegion, Result};
use crate::wire::RemoteKey;

/// `IBV_ACCESS_RELAXED_ORDERING`, which libibverbs drops where the kernel does not know it. Work
/// completions still follow their data.
const RELAXED_ORDERING: ibv_access_flags = ibv_access_flags(1 << 20);

/// An `ibv_context` separate from librdmacm's. Its file descriptor delivers asynchronous events.
pub(super) struct Context(NonNull<ibv_context>);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// `device` is in a list that has not been freed, or is that of an open context.
    pub(super) unsafe fn open(device: *mut ibv_device) -> Result<Self> {
        // SAFETY: the caller guarantees that `device` is valid. The context takes its own
        // reference.
        check_created("ibv_open_device", unsafe { ibv_open_device(device) }).map(Self)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_context {
        self.0.as_ptr()
    }

    pub(super) fn device(&self) -> &ibv_device {
        // SAFETY: the context keeps its device alive, and neither changes this part.
        unsafe { &*(*self.as_ptr()).device }
    }

    pub(super) fn attributes(&self) -> Result<ibv_device_attr> {
        // SAFETY: the attributes are plain numbers.
        let mut attributes = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `attributes` can be written.
        let status = unsafe { ibv_query_device(self.as_ptr(), &raw mut attributes) };
        check("ibv_query_device", status).map(|()| attributes)
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every object of the context holds a reference to it, so none is left.
        check_destroyed("ibv_close_device", unsafe {
            ibv_close_device(self.as_ptr())
        });
    }
}

/// A protection domain. It must be dropped before its context, and after its objects.
pub(super) struct Domain(NonNull<ibv_pd>);

impl Domain {
    pub(super) fn new(context: &Context) -> Result<Self> {
        // SAFETY: the context is open.
        check_created("ibv_alloc_pd", unsafe { ibv_alloc_pd(context.as_ptr()) }).map(Self)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_pd {
        self.0.as_ptr()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its owner keeps the context open, and every object of the domain keeps that owner alive.
        check_destroyed("ibv_dealloc_pd", unsafe { ibv_dealloc_pd(self.as_ptr()) });
    }
}

pub(super) fn name_of(device: &ibv_device) -> String {
    // SAFETY: the library ends the name with a zero.
    let name = unsafe { CStr::from_ptr(device.name.as_ptr()) };
    name.to_string_lossy().into_owned()
}

pub(super) struct Device {
    this: Weak<Self>,
    name: String,
    limits: DeviceAttr,
    /// The most entries in a completion queue.
    pub(super) completion_entries: u32,
    /// The most SGEs in a WRITE.
    pub(super) send_sges: usize,
    /// The most bytes in a window.
    pub(super) window_bytes: usize,
    /// True if the device checks a peer's access against the memory window's bounds. Soft-RoCE
    /// checks only the bounds of the underlying memory region.
    pub(super) bounds_windows: bool,
    /// How many of the first completion vectors to use. Drivers give those to the device's own NUMA node.
    pub(super) vectors: u32,
    domain: Domain,
    pub(super) context: Context,
    pub(super) event_router: AsyncEventRouter,
}

// SAFETY: libibverbs is thread-safe, and the domain is only passed to it.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the device that an identifier is bound to.
    pub(super) fn open(id: &CmId, watcher: Option<Arc<RemovalWatcher>>) -> Result<Arc<Self>> {
        let theirs = id.context().ok_or_else(|| device_gone("ibv_open_device"))?;
        // SAFETY: the identifier keeps the connection manager's context open.
        let context = unsafe { Context::open((*theirs.as_ptr()).device) }?;
        let attributes = context.attributes()?;
        let event_router = AsyncEventRouter::new(&context, watcher)?;
        let (domain, name) = (Domain::new(&context)?, name_of(context.device()));
        // SAFETY: the context is open.
        let vectors = count(unsafe { (*context.as_ptr()).num_comp_vectors });
        let local = local_cpus(&name).and_then(|cpus| cpus.len().try_into().ok());
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            name,
            limits: capabilities::choose(&context, &domain, &attributes),
            vectors: local.map_or(vectors, |local| vectors.min(local)).max(1),
            completion_entries: count(attributes.max_cqe),
            send_sges: count(attributes.max_sge) as usize,
            // No attribute reports this limit, and a failed bind moves the QP to the error state.
            window_bytes: match attributes.vendor_id {
                MELLANOX => 1 << 31,
                _ => usize::MAX,
            },
            bounds_windows: attributes.vendor_id != SOFT_ROCE,
            domain,
            context,
            event_router,
        }))
    }

    /// Whether an identifier is bound to this device, and the device still works.
    pub(super) fn serves(&self, id: &CmId) -> bool {
        // SAFETY: the identifier keeps the connection manager's context open.
        let theirs = id
            .context()
            .map(|context| unsafe { (*context.as_ptr()).device });
        theirs.is_some_and(|theirs| std::ptr::eq(theirs, self.context.device()))
            && !self.event_router.is_gone()
    }

    pub(super) fn domain(&self) -> *mut ibv_pd {
        self.domain.as_ptr()
    }

    pub(super) fn mark_gone(&self) {
        self.event_router.mark_gone();
    }

    /// Registers part of a region.
    pub(super) fn pin(
        &self,
        region: &Region,
        range: Range<usize>,
        remote: Access,
    ) -> Result<Arc<Mr>> {
        const CALL: &str = "ibv_reg_mr";
        check_access(CALL, region, remote)?;
        let mut flags = remote_flags(remote);
        if region.is_writable() {
            flags |= ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        }
        if self.limits.relaxed_ordering {
            flags |= RELAXED_ORDERING;
        }
        // The kernel pins memory for writing if a window may be bound to it.
        let bindable = self.limits.windows && (region.is_writable() || region.is_private_copy());
        if bindable {
            flags |= ibv_access_flags::IBV_ACCESS_MW_BIND;
        }
        assert!(range.end <= region.size());
        let (start, len) = (
            region.as_ptr().wrapping_add(range.start).cast(),
            range.len(),
        );
        // SAFETY: the memory region keeps the mapping alive, and nobody holds references into it.
        let raw = unsafe { ibv_reg_mr(self.domain(), start, len, flags.0.cast_signed()) };
        let raw = check_created(CALL, raw).map_err(explain_memlock(len.next_multiple_of(PAGE)))?;
        Ok(Arc::new(Mr {
            raw,
            bindable,
            region: region.clone(),
            device: self.share(),
        }))
    }

    fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("a device lives in its Arc")
    }
}

pub(super) fn remote_flags(access: Access) -> ibv_access_flags {
    let flags = [
        (Access::READ, ibv_access_flags::IBV_ACCESS_REMOTE_READ),
        (Access::WRITE, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE),
        (Access::ATOMIC, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC),
    ];
    let granted = flags.into_iter().filter(|&(ours, _)| access.contains(ours));
    granted.fold(ibv_access_flags(0), |all, (_, flag)| all | flag)
}

/// Fails if `access` would let a peer modify a read-only region.
pub(super) fn check_access(call: &'static str, region: &Region, access: Access) -> Result<()> {
    if region.is_writable() || Access::READ.contains(access) {
        return Ok(());
    }
    let cause = "the memory is read-only";
    Err(failure(call, ErrorKind::PermissionDenied, cause))
}

impl rdma::Device for Device {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> DeviceAttr {
        self.limits
    }

    fn is_gone(&self) -> bool {
        self.event_router.is_gone()
    }

    fn register(&self, region: &Region, remote: Access) -> Result<MemoryRegion> {
        let memory = self.pin(region, 0..region.size(), remote)?;
        // SAFETY: the memory region is alive.
        let keys = unsafe { memory.raw.as_ref() };
        Ok(MemoryRegion {
            region: region.clone(),
            local_key: LocalKey(keys.lkey),
            remote_key: RemoteKey(keys.rkey),
            handle: memory,
        })
    }

    fn poll_group(&self, shared_receives: u32) -> Result<Box<dyn rdma::PollGroup>> {
        Ok(Box::new(PollGroup::new(self.share(), shared_receives)?))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // A listener may have seen a removal that the `RemovalWatcher` has not yet handled.
        self.event_router.dispatch(&self.context);
    }
}

/// An `ibv_mr`: the `handle` of a [`MemoryRegion`].
pub(super) struct Mr {
    pub(super) raw: NonNull<ibv_mr>,
    pub(super) bindable: bool,
    pub(super) region: Region,
    pub(super) device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe, and a memory region never changes.
unsafe impl Send for Mr {}
// SAFETY: as above.
unsafe impl Sync for Mr {}

impl Drop for Mr {
    fn drop(&mut self) {
        let raw = AtomicPtr::new(self.raw.as_ptr());
        let parents = (self.region.clone(), Arc::clone(&self.device));
        firmware::run(move || {
            // SAFETY: the device is still open. Every window holds a reference to its memory region,
            // so no window is left. A work request that still uses the key fails without accessing
            // memory.
            check_destroyed("ibv_dereg_mr", unsafe { ibv_dereg_mr(raw.into_inner()) });
            drop(parents);
        });
    }
}
