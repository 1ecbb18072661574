//! Devices, and the connection manager: routes, requests, accepts, rejects and disconnects.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use farblock_common::memory::Region;
use farblock_common::platform::Fd;
use farblock_common::platform::rdma::{
    Access, ConnParam, Device, DeviceAttr, DisconnectReason, Endpoint, Error, MemoryRegion,
    PollGroup, QpEvent, Result, RouteResolver,
};
use farblock_target::embed::NewConnection;
use rustix::io::Errno;

use super::Phase;
use crate::world::cable::Path;
use crate::world::{Machine, World, allocate, release, with};

/// Private data arrives padded to what InfiniBand has room for.
const PADDED: usize = 56;

pub struct Card {
    pub machine: Machine,
    gone: AtomicBool,
}

impl Card {
    pub fn remove(&self) {
        self.gone.store(true, Relaxed);
    }

    /// Whether a call gets what it asks for.
    pub fn allocate(&self, call: &'static str) -> Result<()> {
        let cause = Errno::NODEV.into();
        if self.is_gone() {
            Err(Error { call, cause })
        } else {
            allocate(call)
        }
    }
}

impl Device for Card {
    fn name(&self) -> &str {
        "fake0"
    }

    fn limits(&self) -> DeviceAttr {
        with(|world| world.limits(self.machine))
    }

    fn is_gone(&self) -> bool {
        self.gone.load(Relaxed)
    }

    fn register(&self, region: &Region, remote: Access) -> Result<MemoryRegion> {
        self.allocate("ibv_reg_mr")?;
        Ok(with(|world| world.register(self.machine, region, remote)))
    }

    fn poll_group(&self, shared_receives: u32) -> Result<Box<dyn PollGroup>> {
        self.allocate("ibv_create_cq")?;
        let poll_group = with(|world| world.open_lane(self.machine, shared_receives));
        Ok(Box::new(poll_group))
    }
}

pub struct Resolver {
    host: Machine,
    /// The target's address and port.
    port: SocketAddr,
    signal: Fd,
    /// The address, and then the route.
    steps_left: u8,
}

impl RouteResolver for Resolver {
    fn fd(&self) -> Fd {
        self.signal
    }

    fn advance(&mut self) -> Result<Option<Box<dyn Endpoint>>> {
        with(|world| {
            if !world.is_readable(self.signal) {
                return Ok(None);
            }
            world.set_readable(self.signal, false);
            self.steps_left -= 1;
            if self.steps_left > 0 {
                world.resolve(self.signal);
                return Ok(None);
            }
            Ok(Some(Box::new(End {
                card: world.card(self.host),
                other: Machine::at(self.port),
                path: world.cables.connect(self.host, self.port),
                request: None,
            }) as _))
        })
    }
}

impl Drop for Resolver {
    fn drop(&mut self) {
        release(|world| world.close_signal(self.signal));
    }
}

pub struct End {
    pub card: Arc<Card>,
    other: Machine,
    pub path: Path,
    /// The link that asks, and for what.
    pub request: Option<(Fd, ConnParam)>,
}

impl End {
    fn refuse(&mut self, private_data: Vec<u8>) {
        if let Some((link, _)) = self.request.take() {
            let lose = move |world: &mut World| {
                world.lose_link(link, DisconnectReason::Rejected(private_data))
            };
            release(|world| _ = world.transmit(self.path, lose));
        }
    }
}

impl Endpoint for End {
    fn device(&self) -> Arc<dyn Device> {
        self.card.clone()
    }

    fn local(&self) -> SocketAddr {
        self.card.machine.address()
    }

    fn peer(&self) -> SocketAddr {
        self.other.address()
    }

    fn request(&self) -> Option<&ConnParam> {
        self.request.as_ref().map(|(_, terms)| terms)
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        self.refuse(private_data.into());
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.refuse(Vec::new());
    }
}

impl World {
    pub(in crate::world) fn resolve_route(&mut self, host: Machine, port: SocketAddr) -> Resolver {
        let signal = self.new_signal();
        self.resolve(signal);
        Resolver {
            host,
            port,
            signal,
            steps_left: 2,
        }
    }

    fn card(&mut self, machine: Machine) -> Arc<Card> {
        let gone = AtomicBool::new(false);
        let card = self.rdma.devices.entry(machine);
        Arc::clone(card.or_insert_with(|| Arc::new(Card { machine, gone })))
    }

    fn resolve(&mut self, signal: Fd) {
        let latency = self.hardware.latency;
        self.within(latency, move |world| world.set_readable(signal, true));
    }

    pub(super) fn establish(&mut self, name: Fd, terms: &ConnParam) {
        let machine = self.link(name).machine;
        let limits = self.limits(machine);
        assert!(
            terms.initiator_depth <= limits.initiator_depth
                && terms.responder_resources <= limits.responder_resources,
            "{terms:?} are beyond the device's {limits:?}"
        );
        let mut terms = terms.clone();
        terms.private_data.resize(PADDED, 0);
        match self.live_link(name).map(|link| (link.phase, link.peer)) {
            Some((Phase::Attached, None)) => self.request(name, terms),
            Some((Phase::Attached, Some(peer))) => self.accept(name, peer, terms),
            Some(_) => panic!("a link was established twice"),
            None => {}
        }
    }

    fn request(&mut self, name: Fd, terms: ConnParam) {
        let link = self.link(name);
        link.phase = Phase::Requesting;
        let (host, path) = (link.machine, link.path);
        let seen_from_there = ConnParam {
            initiator_depth: terms.responder_resources,
            responder_resources: terms.initiator_depth,
            ..terms
        };
        self.transmit(path, move |world| {
            let target = Machine::at(world.cables.port_of(path));
            if world.listening.contains(&target) {
                let card = world.card(target);
                let arrivals = world.arrivals.entry(target).or_default();
                arrivals.push_back(NewConnection::Rdma(Box::new(End {
                    card,
                    other: host,
                    path: path.reversed(),
                    request: Some((name, seen_from_there)),
                })));
            } else {
                let refuse =
                    move |world: &mut Self| world.lose_link(name, DisconnectReason::Refused);
                world.transmit(path.reversed(), refuse);
            }
        });
    }

    fn accept(&mut self, name: Fd, peer: Fd, terms: ConnParam) {
        let link = self.link(name);
        let asked = link.request.take().expect("a request");
        assert!(
            terms.initiator_depth <= asked.initiator_depth,
            "the target would have more READs outstanding than the host answers"
        );
        (link.phase, link.may_read) = (Phase::Ready, terms.initiator_depth > 0);
        let path = link.path;
        self.transmit(path, move |world| {
            let Some(link) = world.live_link(peer) else {
                return world.hang_up(path.reversed(), name);
            };
            (link.phase, link.peer) = (Phase::Ready, Some(name));
            link.may_read = terms.responder_resources.min(asked.responder_resources) > 0;
            world.announce(peer, QpEvent::Established(terms.private_data));
            world.transmit(path.reversed(), move |world| {
                // The first messages may overtake this.
                world.within(world.hardware.latency, move |world| {
                    if world.live_link(name).is_some() {
                        world.announce(name, QpEvent::Established(Vec::new()));
                    }
                });
            });
        });
    }

    /// Tells `peer` that the connection is over.
    pub(super) fn hang_up(&mut self, path: Path, peer: Fd) {
        self.transmit(path, move |world| {
            world.lose_link(peer, DisconnectReason::Disconnected)
        });
    }
}
