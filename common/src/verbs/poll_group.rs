//! One thread's connections on one device, with one epoll descriptor for all their events.

use std::any::Any;
use std::io::ErrorKind;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use std::sync::Arc;
use std::time::Instant;

use rustix::event::{Timespec, epoll};

use super::async_events::{AsyncEvent, AsyncEventQueue};
use super::cm::{CmChannel, CmEvent};
use super::completions::{Completions, CqAllocator, WrId};
use super::connection::Connection;
use super::device::Device;
use super::endpoint::Endpoint;
use super::error::{device_gone, failure};
use super::qp_commands::{Outcome, QpCommands};
use super::qp_factory::QpFactory;
use super::queue_pair::QueuePair;
use super::receives::{RecvWrList, SharedReceiveQueue};
use super::send_wr::SendWrList;
use super::window::Window;
use crate::memory::Span;
use crate::platform::Fd;
use crate::platform::rdma::{
    self, Access, Command, ConnParam, Device as _, DisconnectReason, Error, Event, MemoryRegion,
    NewQp, NewWindow, QpCaps, QpEvent, QpId, RecvWr, Result, SendWr, WindowId,
};
use crate::slab::{Key, Slab};
use crate::wire::RemoteAddr;

bitflags::bitflags! {
    /// The sources of events in the epoll set.
    #[derive(Clone, Copy)]
    struct Sources: u64 {
        const COMPLETIONS = 1;
        const CM_EVENTS = 1 << 1;
        const DEVICE = 1 << 2;
        const ASYNC_EVENTS = 1 << 3;
    }
}

pub(super) struct PollGroup {
    connections: Slab<Connection>,
    /// The connections sorted by QP number, which is how a work completion identifies its QP.
    numbers: Vec<(u32, QpId)>,
    closing: Vec<QpId>,
    /// How many QPs are being destroyed.
    destroying: usize,
    /// Events that arose in a call which cannot report any.
    unreported: Vec<Event>,
    chain: SendWrList,
    list: RecvWrList,
    shared: Option<SharedReceiveQueue>,
    completions: Completions,
    factory: Arc<QpFactory>,
    commands: QpCommands,
    async_events: Arc<AsyncEventQueue>,
    epoll: OwnedFd,
    /// True once every connection has been failed for the device's removal.
    device_removed: bool,
    device: Arc<Device>,
}

fn epoll_error(errno: rustix::io::Errno) -> Error {
    Error {
        call: "epoll",
        cause: errno.into(),
    }
}

fn removal() -> DisconnectReason {
    DisconnectReason::Failed(device_gone("RDMA_CM_EVENT_DEVICE_REMOVAL"))
}

/// The connection, unless it has been closed.
fn open<'a>(
    connections: &'a mut Slab<Connection>,
    qp: QpId,
    call: &'static str,
) -> Result<&'a mut Connection> {
    let qp = connections.get_mut(qp.0).filter(|qp| !qp.is_closed());
    qp.ok_or_else(|| failure(call, ErrorKind::NotConnected, "the connection is closed"))
}

impl PollGroup {
    pub(super) fn new(device: Arc<Device>, shared_receives: u32) -> Result<Self> {
        let async_events = AsyncEventQueue::new()?;
        let shared = (shared_receives > 0)
            .then(|| SharedReceiveQueue::new(&device, &async_events, shared_receives));
        let shared = shared.transpose()?;
        let factory = QpFactory {
            srq: shared.as_ref().map(|queue| Arc::clone(&queue.srq)),
            cqs: CqAllocator::new(&device, &async_events, shared_receives)?,
            cm_channel: CmChannel::new()?,
            device: Arc::clone(&device),
        };
        let mut poll_group = Self {
            connections: Slab::default(),
            numbers: Vec::new(),
            closing: Vec::new(),
            destroying: 0,
            unreported: Vec::new(),
            chain: SendWrList::default(),
            list: RecvWrList::default(),
            shared,
            completions: Completions::new(&factory.cqs),
            factory: Arc::new(factory),
            commands: QpCommands::new(Arc::clone(&async_events)),
            async_events,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(epoll_error)?,
            device_removed: false,
            device,
        };
        poll_group.list.reserve(shared_receives as usize);
        for (descriptor, source) in poll_group.sources() {
            let data = epoll::EventData::new_u64(source.bits());
            epoll::add(&poll_group.epoll, descriptor, data, epoll::EventFlags::IN)
                .map_err(epoll_error)?;
        }
        Ok(poll_group)
    }

    fn sources(&self) -> impl Iterator<Item = (BorrowedFd<'_>, Sources)> {
        let device = self.device.event_router.descriptors();
        device
            .map(|descriptor| (descriptor, Sources::DEVICE))
            .chain([
                (self.device.context.as_fd(), Sources::DEVICE),
                (self.completions.as_fd(), Sources::COMPLETIONS),
                (self.factory.cm_channel.as_fd(), Sources::CM_EVENTS),
                (self.async_events.as_fd(), Sources::ASYNC_EVENTS),
            ])
    }

    fn readable(&self) -> Sources {
        let mut buffer = [MaybeUninit::uninit(); 8];
        // After EINTR, the events stay pending for the next call.
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default()))
        else {
            return Sources::empty();
        };
        let sources = ready.iter().map(|event| event.data.u64());
        sources.map(Sources::from_bits_retain).collect()
    }

    /// Handles a batch of completions. Returns whether more may be waiting, and whether a drain
    /// ended.
    fn take_completions(&mut self, events: &mut Vec<Event>) -> (bool, bool) {
        events.append(&mut self.unreported);
        let mut drained = false;
        let more = self.completions.poll(|completion| {
            let shared = match (completion.work, &mut self.shared) {
                (WrId::Shared(slot), Some(queue)) => queue.take(slot),
                _ => None,
            };
            match self
                .numbers
                .binary_search_by_key(&completion.queue_pair, |entry| entry.0)
            {
                Ok(index) => {
                    let qp = &mut self.connections[self.numbers[index].1.0];
                    drained |= qp.complete(completion, shared, events);
                }
                Err(_) => events.extend(shared.map(Event::ReceiveReturned)),
            }
        });
        (more, drained)
    }

    /// Handles completions until the CQ is empty. This terminates because nothing is posted
    /// meanwhile.
    fn take_all_completions(&mut self, events: &mut Vec<Event>) {
        while self.take_completions(events).0 {}
    }

    fn handle_cm_events(&mut self, events: &mut Vec<Event>) {
        // Report the messages that arrived before a disconnect first.
        self.take_all_completions(events);
        while let Ok(Some((name, cm_event))) = self.factory.cm_channel.next() {
            if matches!(cm_event, CmEvent::DeviceRemoved) {
                self.device.mark_gone();
            } else if let Some((_, qp)) = self
                .connections
                .iter_mut()
                .find(|(_, qp)| qp.queue_pair.context.id.name() == name)
            {
                qp.handle_cm_event(cm_event, events);
            }
        }
    }

    fn handle_async_events(&mut self, events: &mut Vec<Event>) {
        // A failed completion has a more precise error than the accompanying event.
        self.take_all_completions(events);
        for (recipient, async_event) in self.async_events.take() {
            let connections = self.connections.iter_mut();
            for (_, qp) in
                connections.filter(|&(key, _)| recipient.is_none_or(|recipient| recipient.0 == key))
            {
                match async_event {
                    AsyncEvent::CommEstablished => qp.queue_pair.context.id.notify_established(),
                    AsyncEvent::LastWqeReached => qp.last_wqe_reached(&mut self.chain),
                    AsyncEvent::Fatal(event, cause) => {
                        qp.fail(
                            || DisconnectReason::Failed(failure(event, ErrorKind::Other, cause)),
                            events,
                        );
                    }
                }
            }
        }
    }

    fn handle_outcomes(&mut self, events: &mut Vec<Event>) {
        while let Some((id, outcome)) = self.commands.next_outcome() {
            match (outcome, self.connections.get_mut(id.0)) {
                (Outcome::Accepted(Err(error)), Some(qp)) => {
                    qp.fail(|| DisconnectReason::Failed(error), events);
                }
                (Outcome::InErrorState(moved), Some(qp)) => {
                    qp.start_draining(moved.is_ok(), &mut self.chain);
                }
                (Outcome::Destroyed(owner), _) => {
                    self.take_all_completions(events);
                    self.destroying -= 1;
                    events.push(Event::Qp(owner, QpEvent::Drained));
                }
                _ => {}
            }
        }
    }

    /// Fails every connection, and stops watching the device's file descriptors, which now stay
    /// readable.
    fn handle_device_removal(&mut self, events: &mut Vec<Event>) {
        self.device_removed = true;
        for (descriptor, _) in self
            .sources()
            .filter(|it| !it.1.contains(Sources::ASYNC_EVENTS))
        {
            // This cannot fail: `new` added each of them.
            let _ = epoll::delete(&self.epoll, descriptor);
        }
        for (_, qp) in self.connections.iter_mut() {
            qp.fail(removal, events);
        }
    }

    /// Destroys the closed QPs that have drained or whose drain has timed out.
    fn reap(&mut self, events: &mut Vec<Event>) {
        let now = Instant::now();
        while let Some(index) = self
            .closing
            .iter()
            .position(|qp| self.device_removed || self.connections[qp.0].is_done(now))
        {
            let id = self.closing.swap_remove(index);
            // A driver may discard the completions of a QP that is destroyed.
            self.take_all_completions(events);
            self.numbers.retain(|entry| entry.1 != id);
            let connection = self.connections.remove(id.0).expect("a closing QP");
            self.destroying += 1;
            self.commands.start(id, move || {
                let owner = connection.owner;
                drop(connection);
                Outcome::Destroyed(owner)
            });
        }
    }
}

impl rdma::PollGroup for PollGroup {
    fn fd(&self) -> Fd {
        Fd::of(&self.epoll)
    }

    fn service(&mut self, events: &mut Vec<Event>) {
        let readable = self.readable();
        if readable.contains(Sources::COMPLETIONS) {
            self.completions.take_event();
        }
        if readable.contains(Sources::DEVICE) {
            self.device.event_router.dispatch(&self.device.context);
        }
        if readable.contains(Sources::CM_EVENTS) {
            self.handle_cm_events(events);
        }
        if readable.intersects(Sources::DEVICE | Sources::ASYNC_EVENTS) {
            self.handle_async_events(events);
            self.handle_outcomes(events);
        }
        if !self.device_removed && self.device.is_gone() {
            self.handle_device_removal(events);
        }
        if !self.closing.is_empty() {
            self.reap(events);
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let (_, drained) = self.take_completions(events);
        if drained || self.device_removed {
            self.reap(events);
        }
    }

    fn arm(&mut self) {
        // A poll group that cannot be armed would never wake, so treat the device as failed.
        if !self.device_removed
            && let Err(error) = self.completions.arm()
        {
            tracing::warn!("{}: {error}", self.device.name());
            self.device.mark_gone();
        }
    }

    fn create_qp(&self, endpoint: Box<dyn rdma::Endpoint>, caps: QpCaps) -> Command<NewQp> {
        let endpoint = (endpoint as Box<dyn Any + Send>).downcast::<Endpoint>();
        let (endpoint, factory) = (
            endpoint.expect("a real endpoint"),
            Arc::clone(&self.factory),
        );
        Box::new(move || Ok(NewQp(Box::new(factory.create(*endpoint, caps)?))))
    }

    fn add_qp(&mut self, NewQp(new): NewQp, owner: Key) -> QpId {
        let (queue_pair, is_active): (QueuePair, _) = *new.downcast().expect("a real QP");
        let mut events = mem::take(&mut self.unreported);
        // A driver may keep the completions of a destroyed QP, whose number this one may have.
        if self.destroying > 0 {
            self.take_all_completions(&mut events);
            self.reap(&mut events);
        }
        let (qp, QueuePair { context, caps, .. }) =
            (QpId(self.connections.next_key()), &queue_pair);
        let entry = (context.number(), qp);
        self.numbers
            .insert(self.numbers.partition_point(|&other| other < entry), entry);
        (self.device.event_router).subscribe(context.as_ptr(), &self.async_events, Some(qp));
        self.chain.clear();
        self.chain.reserve(caps.sends as usize);
        self.list.reserve(caps.receives.unwrap_or(0) as usize);
        // The poll group may have been armed before this CQ existed.
        if self.completions.add(&context.reservation) {
            self.arm();
        }
        let mut connection = Connection::new(queue_pair, owner, is_active);
        if self.device_removed {
            connection.fail(removal, &mut events);
        }
        self.connections.insert(connection);
        self.unreported = events;
        qp
    }

    fn establish(&mut self, qp: QpId, param: &ConnParam) -> Result<()> {
        open(&mut self.connections, qp, "rdma_connect")?.establish(qp, param, &self.commands)
    }

    fn post(&mut self, qp: QpId, chain: &mut Vec<SendWr>) -> Result<usize> {
        let outcome = open(&mut self.connections, qp, "ibv_post_send")
            .and_then(|qp| qp.queue_pair.post(chain, &mut self.chain));
        chain.clear();
        outcome
    }

    fn post_receives(&mut self, qp: Option<QpId>, receives: &mut Vec<RecvWr>) -> Result<()> {
        let outcome = match (qp, &mut self.shared) {
            (Some(qp), _) => open(&mut self.connections, qp, "ibv_post_recv")
                .and_then(|qp| qp.queue_pair.post_receives(receives, &mut self.list)),
            (None, Some(shared)) => shared.post(receives, &mut self.list),
            (None, None) => {
                let cause = "the poll group has no shared receive queue";
                Err(failure("ibv_post_srq_recv", ErrorKind::InvalidInput, cause))
            }
        };
        receives.clear();
        outcome
    }

    fn create_window(&self, mr: &MemoryRegion, span: Span, access: Access) -> Command<NewWindow> {
        let (device, mr) = (Arc::clone(&self.device), mr.clone());
        Box::new(move || {
            Ok(NewWindow(Box::new(Window::new(
                &device, &mr, span, access,
            )?)))
        })
    }

    fn add_window(&mut self, qp: QpId, NewWindow(new): NewWindow) -> (WindowId, RemoteAddr) {
        let window: Window = *new.downcast().expect("a real window");
        let (remote, windows) = (
            window.remote(),
            &mut self.connections[qp.0].queue_pair.windows,
        );
        (WindowId(windows.insert(window)), remote)
    }

    fn revoke(&mut self, qp: QpId, window: WindowId) -> Command<()> {
        let window = self.connections[qp.0].queue_pair.windows.remove(window.0);
        Box::new(move || window.map_or(Ok(()), |mut window| window.revoke()))
    }

    fn close(&mut self, id: QpId) {
        if let Some(qp) = self.connections.get_mut(id.0).filter(|qp| !qp.is_closed()) {
            qp.close(id, &self.commands);
            self.closing.push(id);
        }
    }
}
