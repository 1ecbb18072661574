//! The controller side of NVMe/RDMA.

mod accept;
mod memory_windows;
mod responses;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use farblock_common::counters::Stats;
use farblock_common::firmware::Pending;
use farblock_common::memory::{Pool, Region, RegionId, Span};
use farblock_common::platform::rdma::{
    self, Access, Device, DeviceAttr, MemoryRegion, PollGroup, QpEvent, QpId, RecvWr, SendOp, Sge,
};
use farblock_common::send_queue::SendQueue;
use farblock_common::slab::Key;
use farblock_common::wire::bundle::CapsuleRest;
use farblock_common::wire::extensions::{self, Advertisement, Extensions};
use farblock_common::wire::{PAGE_SIZE, QueueId, RemoteAddr, Sgl, Sqe, Status};

pub(crate) use self::accept::{Accepting, is_for_io_queue};
use self::memory_windows::{MemoryWindows, WindowSpec};
use self::responses::Responder;
use super::device::DevicePoller;
use super::device::recv_pool::{IN_CAPSULE, RecvPool};
use super::{
    CloseReason, Data, Event, RdmaTransport, Resources, Response, Transport, TransportCaps,
    TransportCompletion, TxState, check_in_capsule,
};

/// A device places a READ's data a packet at a time. No path in use has a smaller MTU than this.
const MIN_PATH_MTU: u32 = 512;

const NO_COMMAND: CloseReason =
    CloseReason::Violation("the host sent something that is no command");

/// The tag of a work request whose completion needs an action.
enum WrTag {
    Fetch(Key),
    Bind(extensions::Region),
    Probe,
    /// No later work request uses this earlier mapping of the volume.
    Unmap(RegionId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The queue pair may not be ready to send.
    Accepting,
    Open,
    Closing,
    Drained,
}

pub(crate) struct Rdma {
    /// The QID in the connection request's private data.
    queue: QueueId,
    poller: Key,
    device: Arc<dyn Device>,
    limits: DeviceAttr,
    sends: SendQueue<WrTag>,
    extensions: Extensions,
    responder: Responder,
    /// A probe is posted after the completions that the responder has kept.
    is_probe_due: bool,
    /// The queue pair's own receives, unless it uses the SRQ.
    own_receives: Option<RecvPool>,
    entries: u32,
    /// Holds in-capsule data while the receives have no spare pages.
    overflow: Option<Pool>,
    events: VecDeque<Event>,
    /// The memory regions that its work requests may use.
    registrations: Vec<MemoryRegion>,
    /// A region that will join them.
    registering: Option<Pending<rdma::Result<MemoryRegion>>>,
    registration_failed: bool,
    /// The volume's current mapping, if it is registered with the device.
    mapping: Option<MemoryRegion>,
    windows: MemoryWindows,
    state: State,
    /// Runs the queue when `registering` has ended.
    waker: Waker,
}

impl Rdma {
    fn qp(&self) -> QpId {
        self.sends.qp()
    }

    fn local(&self, span: Span) -> Sge {
        let registration = self.registrations.iter().find(|each| each.covers(&span));
        registration.expect("registered memory").local(span)
    }

    fn post_receives(&mut self, poll_group: &mut dyn PollGroup) -> rdma::Result<()> {
        let qp = self.qp();
        (self.own_receives.as_mut()).map_or(Ok(()), |own| own.post(poll_group, Some(qp)))
    }

    fn received(
        &mut self,
        poller: &mut DevicePoller,
        receive: RecvWr,
        len: usize,
        stats: &Stats,
    ) -> Result<(), CloseReason> {
        let receives = self.own_receives.as_mut().or(poller.srq.as_mut());
        let receives = receives.expect("a queue pair has its own receives or the SRQ");
        let copy_out = |data: Span| {
            if self.overflow.is_none() {
                self.overflow = Pool::new(self.entries as usize * IN_CAPSULE).ok();
            }
            let copy = Span::from(self.overflow.as_ref()?.take(data.len())?);
            copy.copy_from(0, &data, 0..data.len());
            stats.bytes_copied.add(data.len());
            Some(copy)
        };
        let (command, rest) = (receives.parse(receive, len, copy_out)).ok_or(NO_COMMAND)?;
        match rest {
            Some(rest) if self.extensions.contains(Extensions::BUNDLES) => {
                match CapsuleRest::decode(&command, rest).map_err(|_| NO_COMMAND)? {
                    CapsuleRest::Data(data) => self.deliver(command, Some(data)),
                    CapsuleRest::Commands(bundle) => {
                        self.deliver(command, None);
                        for command in bundle {
                            self.deliver(command, None);
                            stats.bundled_commands.increment();
                        }
                    }
                }
            }
            in_capsule => self.deliver(command, in_capsule),
        }
        Ok(())
    }

    /// Queues a command for [`Transport::next_event`], with its in-capsule data.
    fn deliver(&mut self, command: Sqe, in_capsule: Option<Span>) {
        let data = command.sgl().and_then(|sgl| match (sgl, in_capsule) {
            (Sgl::InCapsule { offset, length }, in_capsule) => {
                check_in_capsule(
                    &command,
                    offset,
                    length,
                    in_capsule.as_ref().map_or(0, Span::len),
                )?;
                Ok(in_capsule.map_or(Data::None, Data::Received))
            }
            (Sgl::None, None) => Ok(Data::None),
            (Sgl::Keyed { length, .. }, None) => Ok(Data::Remote(length as usize)),
            (Sgl::Slot { index, length }, None)
                if self.extensions.contains(Extensions::WRITE_SLOTS) =>
            {
                self.windows.slot(index, 0, length).map(Data::Slot)
            }
            (
                Sgl::Packed {
                    index,
                    page,
                    length,
                },
                None,
            ) if self.extensions.contains(Extensions::PACKED_WRITES) => {
                self.windows.slot(index, page, length).map(Data::Packed)
            }
            _ => Err(Status::SGL_TYPE_INVALID.permanent()),
        });
        self.events.push_back(Event::Command(command, data));
    }

    fn retire(&mut self, count: u64) {
        while let Some(tag) = self.sends.retire(count) {
            match tag {
                WrTag::Fetch(request) => self.events.push_back(Event::Fetched {
                    request,
                    intact: true,
                }),
                WrTag::Bind(region) => {
                    self.windows.set_bound(region);
                }
                WrTag::Probe => {}
                WrTag::Unmap(region) => self.drop_registration(region),
            }
        }
    }

    fn drop_registration(&mut self, region: RegionId) {
        let known = (self.registrations.iter()).position(|each| each.region.id() == region);
        if let Some(oldest) = known {
            self.registrations.remove(oldest);
        }
    }
}

/// The address and rkey in a command's keyed SGL, and whether the host wants the rkey invalidated.
fn keyed(command: &Sqe) -> (RemoteAddr, bool) {
    match command.sgl() {
        Ok(Sgl::Keyed {
            remote, invalidate, ..
        }) => (remote, invalidate),
        _ => (RemoteAddr::default(), false),
    }
}

impl Transport for Rdma {
    fn caps(&self) -> TransportCaps {
        let DeviceAttr {
            immediate,
            windows,
            atomics,
            ..
        } = self.limits;
        let exposable = windows && self.mapping.is_some();
        let mut extensions =
            Extensions::CHECKSUMS | Extensions::BUNDLES | Extensions::COMPLETION_BUNDLES;
        extensions.set(Extensions::IMMEDIATE, immediate);
        extensions.set(Extensions::WRITE_SLOTS | Extensions::PACKED_WRITES, windows);
        extensions.set(Extensions::ONE_SIDED_READ, exposable);
        extensions.set(Extensions::ATOMICS, exposable && atomics);
        TransportCaps {
            queue: Some(self.queue),
            in_capsule: PAGE_SIZE,
            entries: accept::max_entries(&self.limits),
            extensions,
            reaches_mapping: self.mapping.is_some(),
            max_whole_block: MIN_PATH_MTU,
            fetch_exposes: self.limits.reads_disclose_sink(),
        }
    }

    fn tx_state(&self) -> TxState {
        TxState {
            backlog: self.sends.backlog(),
            leased: self.sends.leased(),
            waiting: self.sends.is_waiting() || self.sends.backlog() > 0 || self.is_probe_due,
            progress: self.sends.retired(),
        }
    }

    fn complete(
        &mut self,
        resources: &mut Resources,
        completion: TransportCompletion,
        stats: &Stats,
    ) -> Result<(), CloseReason> {
        let TransportCompletion::Qp(qp_event) = completion else {
            unreachable!("a queue pair has no socket");
        };
        let poller = &mut resources.pollers[self.poller];
        if self.state == State::Accepting {
            self.state = State::Open;
        }
        match qp_event {
            QpEvent::Established(_) => {}
            QpEvent::SendsCompleted(count) => self.retire(count),
            QpEvent::Received {
                receive,
                len,
                immediate,
            } => {
                // A WRITE with immediate does not fill the receive, which holds an old command.
                let len = if immediate.is_some() { 0 } else { len };
                self.received(poller, receive, len, stats)?;
            }
            QpEvent::Lost(reason) => return Err(reason.into()),
            QpEvent::Drained => {
                self.state = State::Drained;
                if self.own_receives.is_none() {
                    poller.remove_from_srq(self.entries);
                }
                poller.queue_pairs -= 1;
                poller.closing -= 1;
            }
        }
        Ok(())
    }

    fn next_event(&mut self, _: &Stats) -> Result<Option<Event>, CloseReason> {
        Ok(self.events.pop_front())
    }

    fn fetch(&mut self, request: Key, command: &Sqe, into: Span, _: usize) {
        let (into, (from, _)) = (self.local(into), keyed(command));
        (self.sends).push(SendOp::Read { into, from }, Some(WrTag::Fetch(request)));
    }

    fn respond(&mut self, response: Response<'_>, stats: &Stats) {
        let from = response.data.map(|data| self.local(data));
        let (command, completion) = (response.command, response.completion);
        (self.responder).respond(command, completion, from, &mut self.sends, stats);
    }

    fn flush(&mut self, resources: &mut Resources, stats: &Stats) -> Result<(), CloseReason> {
        let poll_group = &mut *resources.pollers[self.poller].poll_group;
        self.windows.failure.take().map_or(Ok(()), Err)?;
        self.post_receives(poll_group)?;
        self.responder.flush(&mut self.sends, stats);
        if mem::take(&mut self.is_probe_due) {
            self.sends.push_marker(Some(WrTag::Probe));
        }
        Ok(self.sends.flush(poll_group, stats)?)
    }

    fn close(&mut self, resources: &mut Resources, _: &CloseReason, _: &Stats) {
        let poller = &mut resources.pollers[self.poller];
        poller.poll_group.close(self.qp());
        poller.closing += 1;
        self.state = State::Closing;
        self.events.clear();
    }

    fn is_drained(&self) -> bool {
        self.state == State::Drained
    }

    fn probe(&mut self) {
        self.is_probe_due = self.state == State::Open;
    }

    fn rdma(&mut self) -> Option<&mut dyn RdmaTransport> {
        Some(self)
    }
}

impl RdmaTransport for Rdma {
    fn set_extensions(&mut self, extensions: Extensions) {
        (self.extensions, self.responder.extensions) = (extensions, extensions);
    }

    fn set_mapping(&mut self, registrations: &[(Arc<dyn Device>, MemoryRegion)]) {
        let mut on_device = registrations.iter();
        let new = on_device.find_map(|(it, mr)| Arc::ptr_eq(it, &self.device).then_some(mr));
        let region = |mr: &MemoryRegion| mr.region.id();
        let old = self.mapping.as_ref().map(region);
        if old != new.map(region) {
            self.mapping = new.cloned();
            self.registrations.extend(new.cloned());
            if let Some(old) = old {
                self.sends.push_marker(Some(WrTag::Unmap(old)));
            }
        }
    }

    fn register(&mut self, region: &Region) -> Poll<bool> {
        if (self.registrations.iter()).any(|known| known.region.id() == region.id()) {
            return Poll::Ready(true);
        }
        let pending = self.registering.get_or_insert_with(|| {
            let mut access = Access::empty();
            access.set(Access::WRITE, self.limits.reads_disclose_sink());
            let (device, region) = (Arc::clone(&self.device), region.clone());
            // Otherwise each failure would start the next attempt at once.
            let waker = if self.registration_failed {
                Waker::noop()
            } else {
                &self.waker
            };
            Pending::start(waker.clone(), move || device.register(&region, access))
        });
        let registered = ready!(pending.poll());
        (self.registering, self.registration_failed) = (None, registered.is_err());
        Poll::Ready(registered.map(|new| self.registrations.push(new)).is_ok())
    }

    fn deregister(&mut self, region: &Region) {
        self.registering = None;
        self.drop_registration(region.id());
    }

    fn advertise(
        &mut self,
        resources: &mut Resources,
        region: extensions::Region,
    ) -> Poll<Result<Advertisement, Status>> {
        if let Some(current) = self.windows.advertisement(region, self.mapping.as_ref()) {
            return Poll::Ready(Ok(current));
        }
        ready!(self.withdraw(resources, region))?;
        let spec = |resources: &Resources| match region {
            extensions::Region::WriteSlots => {
                WindowSpec::write_slots(resources, self.poller, self.extensions)
            }
            extensions::Region::Volume => {
                WindowSpec::volume(self.mapping.as_ref(), self.extensions)
            }
        };
        let allocated = (self.windows).allocate(resources, self.poller, self.sends.qp(), spec);
        let (id, advertisement) = ready!(allocated)?;
        // The response is posted after the bind, so the rkey is valid when the host gets it.
        self.sends.push(SendOp::Bind(id), Some(WrTag::Bind(region)));
        Poll::Ready(Ok(advertisement))
    }

    fn withdraw(
        &mut self,
        resources: &mut Resources,
        region: extensions::Region,
    ) -> Poll<Result<(), Status>> {
        let (qp, poll_group) = (self.qp(), &mut *resources.pollers[self.poller].poll_group);
        self.windows.revoke(poll_group, qp, region)
    }
}
