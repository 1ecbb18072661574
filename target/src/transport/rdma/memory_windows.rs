//! The memory that a host may access directly: write slots, and a mapped volume.
//!
//! Each is exposed by a type-2 memory window, whose rkey is valid on one queue pair only.

use std::task::{Poll, Waker, ready};

use farblock_common::firmware::Pending;
use farblock_common::memory::Span;
use farblock_common::platform::rdma::{
    self, Access, MemoryRegion, NewWindow, PollGroup, QpId, WindowId,
};
use farblock_common::slab::Key;
use farblock_common::wire::extensions::{self, Advertisement, Extensions, Region};
use farblock_common::wire::{PAGE_SIZE, Status};
use tracing::warn;

use crate::transport::Resources;

/// Larger writes gain little from saving a round trip.
const SLOT_SIZE: u32 = 128 << 10;
const MAX_SLOTS: u32 = 8;
/// For a host that only packs. They have a page for each command of farblock's default queue.
const MAX_PACKED_SLOTS: u32 = 4;
const INTERNAL_ERROR: Status = Status::INTERNAL_ERROR.permanent();

/// The memory for a window, and the access to it.
pub(super) struct WindowSpec {
    mr: MemoryRegion,
    memory: Span,
    access: Access,
    layout: Layout,
}

enum Layout {
    Slots { size: u32, count: u32 },
    Volume(extensions::Access),
}

impl WindowSpec {
    /// Leases write slots from the thread's pool.
    pub(super) fn write_slots(
        resources: &Resources,
        poller: Key,
        negotiated: Extensions,
    ) -> Result<Self, Status> {
        // Slots stay leased while they are idle, so they never take the pool's last half.
        let pool = &resources.pool;
        let spare = pool.free().saturating_sub(pool.size() / 2);
        let size = SLOT_SIZE.min(resources.max_transfer);
        let max = if negotiated.contains(Extensions::WRITE_SLOTS) {
            MAX_SLOTS
        } else {
            MAX_PACKED_SLOTS
        };
        let count = u32::try_from(spare / size as usize).map_or(max, |n| n.min(max));
        let lease = (count > 0).then(|| pool.take(count as usize * size as usize));
        let memory = Span::from(lease.flatten().ok_or(Status::INTERRUPTED)?);
        // A host may name a slot without filling it, and must not get another host's data that way.
        memory.fill(0);
        Ok(Self {
            mr: resources.pollers[poller].pool.clone(),
            memory,
            access: Access::WRITE,
            layout: Layout::Slots { size, count },
        })
    }

    /// The whole mapping, with the access that the negotiated extensions give.
    pub(super) fn volume(
        mapping: Option<&MemoryRegion>,
        negotiated: Extensions,
    ) -> Result<Self, Status> {
        let mr = mapping.ok_or(Status::INVALID_FIELD.permanent())?.clone();
        let (mut access, mut stated) = (Access::empty(), extensions::Access::empty());
        if negotiated.contains(Extensions::ONE_SIDED_READ) {
            (access, stated) = (Access::READ, extensions::Access::READ);
        }
        if negotiated.contains(Extensions::ATOMICS) {
            (access, stated) = (access | Access::ATOMIC, stated | extensions::Access::ATOMIC);
        }
        Ok(Self {
            memory: mr.region.span(0..mr.region.size()),
            mr,
            access,
            layout: Layout::Volume(stated),
        })
    }
}

struct Window {
    id: WindowId,
    memory: Span,
    advertisement: Advertisement,
    /// True once the bind has completed.
    bound: bool,
}

/// The windows of one queue pair. While a call is pending, only that call may be made.
pub(super) struct MemoryWindows {
    slots: Option<Window>,
    volume: Option<Window>,
    allocating: Option<(WindowSpec, Pending<rdma::Result<NewWindow>>)>,
    revoking: Option<Pending<rdma::Result<()>>>,
    /// Why an rkey could not be revoked, which only closing the connection then does.
    pub(super) failure: Option<rdma::Error>,
    waker: Waker,
}

impl MemoryWindows {
    /// `waker` is woken when a pending call can go on.
    pub(super) fn new(waker: Waker) -> Self {
        Self {
            slots: None,
            volume: None,
            allocating: None,
            revoking: None,
            failure: None,
            waker,
        }
    }
    fn of(&mut self, region: Region) -> &mut Option<Window> {
        match region {
            Region::WriteSlots => &mut self.slots,
            Region::Volume => &mut self.volume,
        }
    }

    /// The advertisement of a region's window, unless it has none or the volume has a new mapping.
    pub(super) fn advertisement(
        &mut self,
        region: Region,
        mapping: Option<&MemoryRegion>,
    ) -> Option<Advertisement> {
        let window = self.of(region).as_ref()?;
        let is_current =
            region == Region::WriteSlots || mapping.is_some_and(|mr| mr.covers(&window.memory));
        is_current.then_some(window.advertisement)
    }

    /// Allocates a window as `spec` says. The caller must post its bind.
    pub(super) fn allocate(
        &mut self,
        resources: &mut Resources,
        poller: Key,
        qp: QpId,
        spec: impl FnOnce(&Resources) -> Result<WindowSpec, Status>,
    ) -> Poll<Result<(WindowId, Advertisement), Status>> {
        let (spec, mut pending) = match self.allocating.take() {
            Some(allocating) => allocating,
            None => {
                let (spec, poll_group) = (spec(resources)?, &resources.pollers[poller].poll_group);
                let create = poll_group.create_window(&spec.mr, spec.memory.clone(), spec.access);
                (spec, Pending::start(self.waker.clone(), create))
            }
        };
        let Poll::Ready(created) = pending.poll() else {
            self.allocating = Some((spec, pending));
            return Poll::Pending;
        };
        let created = created.map_err(|error| {
            warn!("a memory window failed: {error}");
            INTERNAL_ERROR
        })?;
        let (id, at) = resources.pollers[poller].poll_group.add_window(qp, created);
        let (region, advertisement) = match spec.layout {
            Layout::Slots { size, count } => {
                (Region::WriteSlots, Advertisement::slots(at, size, count))
            }
            Layout::Volume(access) => {
                let size = spec.memory.len() as u64;
                (Region::Volume, Advertisement::volume(at, size, access))
            }
        };
        *self.of(region) = Some(Window {
            id,
            memory: spec.memory,
            advertisement,
            bound: false,
        });
        Poll::Ready(Ok((id, advertisement)))
    }

    pub(super) fn set_bound(&mut self, region: Region) {
        if let Some(window) = self.of(region) {
            window.bound = true;
        }
    }

    /// Invalidates a region's window, if it has one. Fails while the window's bind is in flight.
    pub(super) fn revoke(
        &mut self,
        poll_group: &mut dyn PollGroup,
        qp: QpId,
        region: Region,
    ) -> Poll<Result<(), Status>> {
        match self.of(region).take_if(|window| window.bound) {
            Some(Window { id, .. }) => {
                self.revoking = Some(Pending::start(
                    self.waker.clone(),
                    poll_group.revoke(qp, id),
                ));
            }
            None if self.of(region).is_some() => return Poll::Ready(Err(Status::SEQUENCE_ERROR)),
            None => {}
        }
        if let Some(pending) = &mut self.revoking {
            self.failure = ready!(pending.poll()).err();
            self.revoking = None;
        }
        Poll::Ready(
            self.failure
                .as_ref()
                .map_or(Ok(()), |_| Err(INTERNAL_ERROR)),
        )
    }

    /// `length` bytes of a write slot, from the start of one of its pages.
    pub(super) fn slot(&self, index: u32, page: u32, length: u32) -> Result<Span, Status> {
        let window = (self.slots.as_ref()).ok_or(Status::SGL_TYPE_INVALID.permanent())?;
        let size = window.advertisement.slot_size.get();
        if index >= window.advertisement.slot_count.get() || page >= size / PAGE_SIZE {
            return Err(Status::SGL_OFFSET_INVALID.permanent());
        } else if length > size - page * PAGE_SIZE {
            return Err(Status::SGL_LENGTH_INVALID.permanent());
        }
        let start = (index * size + page * PAGE_SIZE) as usize;
        Ok(window.memory.slice(start..start + length as usize))
    }
}
