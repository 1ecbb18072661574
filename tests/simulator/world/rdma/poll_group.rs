//! A completion queue with its links, as its thread sees it.

use std::any::Any;
use std::collections::VecDeque;
use std::time::Duration;

use farblock_common::memory::Span;
use farblock_common::platform::Fd;
use farblock_common::platform::rdma::{
    Access, Command, ConnParam, Endpoint, Event, MemoryRegion, NewQp, NewWindow, PollGroup, QpCaps,
    QpEvent, QpId, RecvWr, Result, SendWr, WindowId,
};
use farblock_common::slab::Key;
use farblock_common::wire::RemoteAddr;

use super::manager::End;
use super::{Link, Phase};
use crate::world::{Machine, World, allocate, release, with};

const DRAIN_TIME: Duration = Duration::from_micros(500);

pub struct State {
    machine: Machine,
    shared_size: usize,
    pub shared: VecDeque<RecvWr>,
    /// The completion queue, and the link of each entry.
    completions: VecDeque<(Fd, QpEvent)>,
    armed: bool,
    /// What the connection manager and the device have to say outside that queue.
    news: Vec<(Fd, QpEvent)>,
}

pub struct FakePollGroup(Fd);

fn name_of(QpId(key): QpId) -> Fd {
    Fd(u64::from(key).try_into().expect("a link's id"))
}

pub fn key_of(WindowId(key): WindowId) -> u32 {
    u64::from(key).try_into().expect("a window's id")
}

impl PollGroup for FakePollGroup {
    fn fd(&self) -> Fd {
        self.0
    }

    fn service(&mut self, events: &mut Vec<Event>) {
        with(|world| {
            world.call().set_readable(self.0, false);
            for (link, qp_event) in std::mem::take(&mut world.poll_group(self.0).news) {
                world.report(link, qp_event, events);
            }
        });
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        with(|world| {
            for _ in 0..world.call().rng.usize(1..32) {
                let Some((link, qp_event)) = world.poll_group(self.0).completions.pop_front()
                else {
                    break;
                };
                world.report(link, qp_event, events);
            }
        });
    }

    fn arm(&mut self) {
        with(|world| world.call().poll_group(self.0).armed = true);
    }

    fn create_qp(&self, endpoint: Box<dyn Endpoint>, shape: QpCaps) -> Command<NewQp> {
        Box::new(move || {
            let end = (endpoint as Box<dyn Any>).downcast::<End>().expect("ours");
            end.card.allocate("rdma_create_qp")?;
            Ok(NewQp(Box::new((end, shape))))
        })
    }

    fn add_qp(&mut self, NewQp(new): NewQp, owner: Key) -> QpId {
        let (mut end, shape): (Box<End>, QpCaps) = *new.downcast().expect("ours");
        let (peer, request) = end.request.take().unzip();
        with(|world| {
            let most = world.limits(end.card.machine).queue_entries;
            let poll_group = world.poll_group(self.0);
            assert_eq!(
                poll_group.machine, end.card.machine,
                "another device's endpoint"
            );
            assert!(
                shape.sends <= most
                    && shape
                        .receives
                        .map_or(poll_group.shared_size > 0, |n| n <= most),
                "the device has no queue pair of {shape:?}"
            );
            let link = Link {
                machine: end.card.machine,
                poll_group: self.0,
                owner,
                shape,
                phase: Phase::Attached,
                path: end.path,
                peer,
                request,
                may_read: false,
                sends: VecDeque::new(),
                retired: 0,
                acknowledged: 0,
                receives: VecDeque::new(),
                unpolled: 0,
                inbound: VecDeque::new(),
            };
            let name = world.name();
            world.rdma.links.insert(name, link);
            QpId(u64::from(name.0.unsigned_abs()).into())
        })
    }

    fn establish(&mut self, link: QpId, terms: &ConnParam) -> Result<()> {
        allocate("rdma_connect")?;
        with(|world| world.call().establish(name_of(link), terms));
        Ok(())
    }

    fn post(&mut self, link: QpId, chain: &mut Vec<SendWr>) -> Result<usize> {
        let count = chain.len();
        with(|world| {
            for request in chain.drain(..) {
                world.post(name_of(link), request);
            }
            world.call();
        });
        Ok(count)
    }

    fn post_receives(&mut self, link: Option<QpId>, receives: &mut Vec<RecvWr>) -> Result<()> {
        with(|world| {
            for receive in receives.drain(..) {
                world.post_receive(self.0, link.map(name_of), receive);
            }
        });
        Ok(())
    }

    fn create_window(&self, mr: &MemoryRegion, span: Span, access: Access) -> Command<NewWindow> {
        let window = NewWindow(Box::new((mr.clone(), span, access)));
        Box::new(move || allocate("ibv_alloc_mw").map(|()| window))
    }

    fn add_window(&mut self, link: QpId, NewWindow(new): NewWindow) -> (WindowId, RemoteAddr) {
        let (mr, span, access): (MemoryRegion, _, _) = *new.downcast().expect("ours");
        let remote = with(|world| world.expose(name_of(link), &mr, span, access));
        (WindowId(u64::from(remote.key.0).into()), remote)
    }

    fn revoke(&mut self, link: QpId, window: WindowId) -> Command<()> {
        Box::new(move || {
            with(|world| world.call().rdma.keys.revoke(name_of(link), key_of(window)));
            Ok(())
        })
    }

    fn close(&mut self, link: QpId) {
        let name = name_of(link);
        with(|world| {
            if world.call().disconnect(name) {
                let drained = move |world: &mut World| world.enqueue(name, QpEvent::Drained);
                world.within(DRAIN_TIME, drained);
            }
        });
    }
}

impl Drop for FakePollGroup {
    fn drop(&mut self) {
        release(|world| {
            let links = world.rdma.links.iter();
            let ours =
                links.filter_map(|(&name, link)| (link.poll_group == self.0).then_some(name));
            for name in ours.collect::<Vec<_>>() {
                world.disconnect(name);
                world.rdma.links.remove(&name);
            }
            let super::State { keys, links, .. } = &mut world.rdma;
            keys.close_windows(|link| !links.contains_key(&link));
            world.rdma.poll_groups.remove(&self.0);
            world.close_signal(self.0);
        });
    }
}

impl World {
    pub(super) fn open_lane(&mut self, machine: Machine, shared_receives: u32) -> FakePollGroup {
        let most = self.limits(machine).shared_receives;
        assert!(shared_receives <= most, "too many shared receives");
        let poll_group = State {
            machine,
            shared_size: shared_receives as usize,
            shared: VecDeque::new(),
            completions: VecDeque::new(),
            armed: false,
            news: Vec::new(),
        };
        let name = self.new_signal();
        self.rdma.poll_groups.insert(name, poll_group);
        FakePollGroup(name)
    }

    /// Adds to a link's completion queue, which has an entry for each of its links' entries.
    pub(super) fn enqueue(&mut self, link: Fd, qp_event: QpEvent) {
        let Some(name) = self.rdma.links.get(&link).map(|link| link.poll_group) else {
            return;
        };
        let links = self
            .rdma
            .links
            .values()
            .filter(|link| link.poll_group == name);
        let entries = links.map(|link| link.shape.sends + link.shape.receives.unwrap_or(0) + 1);
        let entries = entries.sum::<u32>() as usize;
        let poll_group = self.poll_group(name);
        poll_group.completions.push_back((link, qp_event));
        assert!(
            poll_group.completions.len() <= entries + poll_group.shared_size,
            "a completion queue overran"
        );
        if std::mem::take(&mut poll_group.armed) {
            self.set_readable(name, true);
        }
    }

    /// Tells a link's owner something outside the completion queue.
    pub(super) fn announce(&mut self, link: Fd, qp_event: QpEvent) {
        let poll_group = self.link(link).poll_group;
        self.poll_group(poll_group).news.push((link, qp_event));
        self.set_readable(poll_group, true);
    }

    pub(super) fn poll_group(&mut self, name: Fd) -> &mut State {
        self.rdma
            .poll_groups
            .get_mut(&name)
            .expect("an open poll group")
    }

    fn post_receive(&mut self, poll_group: Fd, link: Option<Fd>, receive: RecvWr) {
        let machine = self.poll_group(poll_group).machine;
        for local in [&receive.head].into_iter().chain(&receive.body) {
            self.check_local(machine, local);
        }
        let (queue, room) = if let Some(link) = link {
            let link = self.link(link);
            let size = link.shape.receives.expect("a receive queue of its own");
            (&mut link.receives, size as usize - link.unpolled)
        } else {
            let poll_group = self.poll_group(poll_group);
            (&mut poll_group.shared, poll_group.shared_size)
        };
        assert!(queue.len() < room, "a receive queue is full");
        let address = receive.head.span.address();
        assert!(
            (queue.iter()).all(|posted| posted.head.span.address() != address),
            "memory was reused while posted: two receives share it"
        );
        queue.push_back(receive);
    }

    /// Whether the link was still open.
    fn disconnect(&mut self, name: Fd) -> bool {
        let link = self.link(name);
        link.inbound.clear();
        let open = std::mem::replace(&mut link.phase, Phase::Closed) != Phase::Closed;
        if let (true, path, Some(peer)) = (open, link.path, link.peer) {
            self.hang_up(path, peer);
        }
        open
    }

    /// The owner learns of something, and only now has room in its queues again.
    fn report(&mut self, name: Fd, qp_event: QpEvent, events: &mut Vec<Event>) {
        let Some(link) = self.rdma.links.get_mut(&name) else {
            return;
        };
        let (owner, closed) = (link.owner, link.phase == Phase::Closed);
        match qp_event {
            QpEvent::Drained => {
                self.rdma.links.remove(&name);
                self.rdma.keys.close_windows(|link| link == name);
                return events.push(Event::Qp(owner, qp_event));
            }
            QpEvent::Received { receive, .. } if closed && link.shape.receives.is_none() => {
                return events.push(Event::ReceiveReturned(receive));
            }
            QpEvent::Received { .. } => link.unpolled = link.unpolled.saturating_sub(1),
            QpEvent::SendsCompleted(count) => {
                let done = usize::try_from(count - link.retired).expect("within the queue");
                link.sends.drain(..done);
                link.retired = count;
            }
            QpEvent::Established(_) | QpEvent::Lost(_) => {}
        }
        if !closed {
            events.push(Event::Qp(owner, qp_event));
        }
    }
}
