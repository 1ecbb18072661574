//! One thread's links on one device, and the one descriptor that stands for all their events.

use std::any::Any;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{Timespec, epoll};

use super::chain::Chain;
use super::cm::{Channel, News};
use super::completions::{Completions, WorkId};
use super::device::Device;
use super::endpoint::Endpoint;
use super::error::{device_gone, failure};
use super::link::Link;
use super::notices::{Inbox, Notice};
use super::queue_pair::QueuePair;
use super::receives::{ReceiveList, SharedQueue};
use super::window::Window;
use crate::memory::Span;
use crate::port::Descriptor;
use crate::port::rdma::{
    self, Access, Device as _, Error, Event, Happening, LinkId, Loss, Receive, Registration,
    Request, Result, Shape, Terms, WindowId,
};
use crate::slab::{Key, Slab};
use crate::wire::Remote;

/// The bytes to send inline. Room for more than is used makes every send queue entry larger.
const COMMAND_BYTES: u32 = 64;
const RESPONSE_BYTES: u32 = 16;

bitflags::bitflags! {
    /// What can make the descriptor readable.
    #[derive(Clone, Copy)]
    struct Sources: u64 {
        const COMPLETIONS = 1;
        const CONNECTIONS = 1 << 1;
        const DEVICE = 1 << 2;
        const INBOX = 1 << 3;
    }
}

pub(super) struct Lane {
    links: Slab<Link>,
    /// The links in the order of their queue pairs' numbers, which is all that a completion names.
    numbers: Vec<(u32, LinkId)>,
    closing: Vec<LinkId>,
    chain: Chain,
    list: ReceiveList,
    shared: Option<Rc<SharedQueue>>,
    completions: Completions,
    connections: Arc<Channel>,
    inbox: Arc<Inbox>,
    epoll: OwnedFd,
    /// Whether the links have been told that the device is gone.
    orphaned: bool,
    device: Arc<Device>,
}

fn epoll_error(errno: rustix::io::Errno) -> Error {
    Error {
        call: "epoll",
        cause: errno.into(),
    }
}

/// The link, unless it has been closed.
fn open<'a>(links: &'a mut Slab<Link>, link: LinkId, call: &'static str) -> Result<&'a mut Link> {
    let link = links.get_mut(link.0).filter(|link| !link.is_closed());
    link.ok_or_else(|| failure(call, ErrorKind::NotConnected, "the connection is closed"))
}

impl Lane {
    pub(super) fn new(device: Arc<Device>, shared_receives: u32) -> Result<Self> {
        let inbox = Inbox::new()?;
        let shared =
            (shared_receives > 0).then(|| SharedQueue::new(&device, &inbox, shared_receives));
        let mut lane = Self {
            links: Slab::default(),
            numbers: Vec::new(),
            closing: Vec::new(),
            chain: Chain::default(),
            list: ReceiveList::default(),
            shared: shared.transpose()?.map(Rc::new),
            completions: Completions::new(&device, &inbox, shared_receives)?,
            connections: Channel::new()?,
            inbox,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC).map_err(epoll_error)?,
            orphaned: false,
            device,
        };
        lane.list.reserve(shared_receives as usize);
        for (descriptor, source) in lane.sources() {
            let data = epoll::EventData::new_u64(source.bits());
            epoll::add(&lane.epoll, descriptor, data, epoll::EventFlags::IN)
                .map_err(epoll_error)?;
        }
        Ok(lane)
    }

    fn sources(&self) -> impl Iterator<Item = (BorrowedFd<'_>, Sources)> {
        let device = self.device.switchboard.descriptors();
        device
            .map(|descriptor| (descriptor, Sources::DEVICE))
            .chain([
                (self.device.context.as_fd(), Sources::DEVICE),
                (self.completions.as_fd(), Sources::COMPLETIONS),
                (self.connections.as_fd(), Sources::CONNECTIONS),
                (self.inbox.as_fd(), Sources::INBOX),
            ])
    }

    fn readable(&self) -> Sources {
        let mut room = [MaybeUninit::uninit(); 8];
        // After a signal, what is readable stays so for the next call.
        let Ok((ready, _)) = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default())) else {
            return Sources::empty();
        };
        let sources = ready.iter().map(|event| event.data.u64());
        sources.map(Sources::from_bits_retain).collect()
    }

    /// Takes a batch of completions. Says whether more may wait, and whether a drain has ended.
    fn take_completions(&mut self, events: &mut Vec<Event>) -> (bool, bool) {
        let mut drained = false;
        let more = self.completions.poll(|completion| {
            let shared = match (completion.work, &self.shared) {
                (WorkId::Shared(slot), Some(queue)) => queue.take(slot),
                _ => None,
            };
            match self
                .numbers
                .binary_search_by_key(&completion.queue_pair, |entry| entry.0)
            {
                Ok(index) => {
                    let link = &mut self.links[self.numbers[index].1.0];
                    drained |= link.complete(completion, shared, events);
                }
                Err(_) => events.extend(shared.map(Event::Returned)),
            }
        });
        (more, drained)
    }

    /// Takes every completion. It ends, because nothing is posted meanwhile.
    fn take_all_completions(&mut self, events: &mut Vec<Event>) {
        while self.take_completions(events).0 {}
    }

    fn hear_connections(&mut self, events: &mut Vec<Event>) {
        // What the peer sent before it hung up is reported first.
        self.take_all_completions(events);
        while let Ok(Some((name, news))) = self.connections.next() {
            if matches!(news, News::DeviceRemoved) {
                self.device.mark_gone();
            } else if let Some((_, link)) = self
                .links
                .iter_mut()
                .find(|(_, link)| link.id.name() == name)
            {
                link.hear(news, events);
            }
        }
    }

    fn hear_notices(&mut self, events: &mut Vec<Event>) {
        // A failed completion says more than the event that comes with it.
        self.take_all_completions(events);
        for (whom, notice) in self.inbox.take() {
            let links = self.links.iter_mut();
            for (_, link) in links.filter(|&(key, _)| whom.is_none_or(|whom| whom.0 == key)) {
                match notice {
                    Notice::Traffic => link.id.note_traffic(),
                    Notice::LastReceive => link.left_shared_queue(&mut self.chain),
                    Notice::Broken(event, cause) => {
                        link.lose(
                            || Loss::Failed(failure(event, ErrorKind::Other, cause)),
                            events,
                        );
                    }
                }
            }
        }
    }

    /// Tells every link that the device is gone, and stops watching what is now always readable.
    fn orphan(&mut self, events: &mut Vec<Event>) {
        self.orphaned = true;
        for (descriptor, _) in self.sources() {
            // It cannot fail: they were all added.
            let _ = epoll::delete(&self.epoll, descriptor);
        }
        for (_, link) in self.links.iter_mut() {
            link.lose(
                || Loss::Failed(device_gone("RDMA_CM_EVENT_DEVICE_REMOVAL")),
                events,
            );
        }
    }

    /// Destroys the closed links that have drained, or have had their time.
    fn reap(&mut self, events: &mut Vec<Event>) {
        let now = Instant::now();
        while let Some(index) = self
            .closing
            .iter()
            .position(|link| self.orphaned || self.links[link.0].is_done(now))
        {
            let id = self.closing.swap_remove(index);
            // Before, since a driver may discard a destroyed queue pair's completions. And after,
            // since it may not, and the next queue pair may be given the same number.
            self.take_all_completions(events);
            self.numbers.retain(|entry| entry.1 != id);
            let owner = self.links.remove(id.0).map(|link| link.owner);
            self.take_all_completions(events);
            events.extend(owner.map(|owner| Event::Link(owner, Happening::Drained)));
        }
    }

    fn queue_pair(&mut self, shape: Shape, dialled: bool) -> Result<QueuePair> {
        const CALL: &str = "ibv_create_qp";
        let most = self.device.limits().queue_entries;
        let shared = self.shared.clone().filter(|_| shape.receives.is_none());
        if self.device.is_gone() {
            return Err(device_gone(CALL));
        } else if shape.sends == 0 || shape.sends.max(shape.receives.unwrap_or(0)) > most {
            let cause = format!("the device's queues hold from 1 to {most} entries");
            return Err(failure(CALL, ErrorKind::InvalidInput, cause));
        } else if shape.receives.is_none() && shared.is_none() {
            let cause = "the lane has no shared receive queue";
            return Err(failure(CALL, ErrorKind::InvalidInput, cause));
        }
        let room = self.completions.reserve(QueuePair::completions(shape))?;
        let inline = if dialled {
            COMMAND_BYTES
        } else {
            RESPONSE_BYTES
        };
        let mut queue_pair = QueuePair::new(room, shared, shape, inline)?;
        // A command with data cannot go inline. Better to run out of locked memory now than then.
        if dialled {
            queue_pair.staging()?;
        }
        self.chain.clear();
        self.chain.reserve(shape.sends as usize);
        self.list.reserve(shape.receives.unwrap_or(0) as usize);
        Ok(queue_pair)
    }
}

impl rdma::Lane for Lane {
    fn descriptor(&self) -> Descriptor {
        Descriptor::of(&self.epoll)
    }

    fn service(&mut self, events: &mut Vec<Event>) {
        let readable = self.readable();
        if readable.contains(Sources::COMPLETIONS) {
            self.completions.take_event();
        }
        if readable.contains(Sources::DEVICE) {
            self.device.switchboard.dispatch(&self.device.context);
        }
        if readable.contains(Sources::CONNECTIONS) {
            self.hear_connections(events);
        }
        if readable.intersects(Sources::DEVICE | Sources::INBOX) {
            self.hear_notices(events);
        }
        if !self.orphaned && self.device.is_gone() {
            self.orphan(events);
        }
        if !self.closing.is_empty() {
            self.reap(events);
        }
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let (_, drained) = self.take_completions(events);
        if drained || self.orphaned {
            self.reap(events);
        }
    }

    fn arm(&mut self) {
        // A lane that cannot be woken is no use, and nor is the device that it is on.
        if !self.orphaned
            && let Err(error) = self.completions.arm()
        {
            tracing::warn!("{}: {error}", self.device.name());
            self.device.mark_gone();
        }
    }

    fn attach(
        &mut self,
        endpoint: Box<dyn rdma::Endpoint>,
        shape: Shape,
        owner: Key,
    ) -> Result<LinkId> {
        let endpoint = (endpoint as Box<dyn Any>).downcast::<Endpoint>().ok();
        let Some(endpoint) =
            endpoint.filter(|endpoint| Arc::ptr_eq(&endpoint.device, &self.device))
        else {
            let cause = "the connection is on another device";
            return Err(failure("ibv_create_qp", ErrorKind::InvalidInput, cause));
        };
        let Endpoint {
            mut id, request, ..
        } = *endpoint;
        let queue_pair = self.queue_pair(shape, request.is_none())?;
        id.migrate(&self.connections)?;
        queue_pair.initialise(&id)?;

        let link = LinkId(self.links.next_key());
        let entry = (queue_pair.number(), link);
        self.numbers
            .insert(self.numbers.partition_point(|&other| other < entry), entry);
        queue_pair.subscribe(&self.inbox, link);
        self.links
            .insert(Link::new(queue_pair, id, owner, request.is_none()));
        Ok(link)
    }

    fn establish(&mut self, link: LinkId, terms: &Terms) -> Result<()> {
        open(&mut self.links, link, "rdma_connect")?.establish(terms)
    }

    fn post(&mut self, link: LinkId, chain: &mut Vec<Request>) -> Result<()> {
        let outcome = open(&mut self.links, link, "ibv_post_send")
            .and_then(|link| link.queue_pair.post(chain, &mut self.chain));
        chain.clear();
        outcome
    }

    fn post_receives(&mut self, link: Option<LinkId>, receives: &mut Vec<Receive>) -> Result<()> {
        let outcome = match (link, &self.shared) {
            (Some(link), _) => open(&mut self.links, link, "ibv_post_recv")
                .and_then(|link| link.queue_pair.post_receives(receives, &mut self.list)),
            (None, Some(shared)) => shared.post(receives, &mut self.list),
            (None, None) => {
                let cause = "the lane has no shared receive queue";
                Err(failure("ibv_post_srq_recv", ErrorKind::InvalidInput, cause))
            }
        };
        receives.clear();
        outcome
    }

    fn expose(
        &mut self,
        link: LinkId,
        registration: &Registration,
        span: Span,
        access: Access,
    ) -> Result<(WindowId, Remote)> {
        let windows = &mut open(&mut self.links, link, "ibv_alloc_mw")?
            .queue_pair
            .windows;
        let window = Window::new(&self.device, registration, span, access)?;
        let remote = window.remote();
        Ok((WindowId(windows.insert(window)), remote))
    }

    fn revoke(&mut self, link: LinkId, window: WindowId) -> Result<()> {
        let windows = &mut open(&mut self.links, link, "ibv_dealloc_mw")?
            .queue_pair
            .windows;
        windows.get_mut(window.0).map_or(Ok(()), Window::revoke)?;
        windows.remove(window.0);
        Ok(())
    }

    fn close(&mut self, id: LinkId) {
        if let Some(link) = self.links.get_mut(id.0).filter(|link| !link.is_closed()) {
            link.close(&mut self.chain);
            self.closing.push(id);
        }
    }
}
