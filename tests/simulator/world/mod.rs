//! All that lies below the platform traits: a clock, cables, sockets, RDMA devices, a disk and
//! the store of gateways.
//!
//! There is one world to a thread, and every choice in it comes from one seeded generator. What the
//! product is handed are mere names of things in it. Breaking one of its rules is a panic.

mod cable;
mod cluster;
mod disk;
mod mishaps;
mod rdma;
mod ring;
mod tcp;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use farblock_common::memory::Span;
use farblock_common::platform::rdma::{self as verbs, DeviceAttr, RouteResolver};
use farblock_common::platform::{Fd, Network, Route, Stream};
use farblock_common::url::DEFAULT_PORT;
use farblock_target::embed::NewConnection;
use fastrand::Rng;

pub use self::cluster::{Beat, Client, Reply};
pub use self::disk::{Disk, DiskFault, Image};
pub use self::ring::FakeRing;

/// How long ago the run began.
pub type Time = Duration;

/// A computer. Hosts are numbered from 1, and each has a cable of its own to the targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine(pub u8);

impl Machine {
    const FIRST_TARGET: u8 = 100;

    pub fn target(index: usize) -> Self {
        Self(Self::FIRST_TARGET + u8::try_from(index).expect("few targets"))
    }

    fn is_target(self) -> bool {
        self.0 >= Self::FIRST_TARGET
    }

    /// The machine that has this address.
    fn at(address: SocketAddr) -> Self {
        match address.ip() {
            IpAddr::V4(ip) => Self(ip.octets()[3]),
            IpAddr::V6(ip) => panic!("no machine has the address {ip}"),
        }
    }

    pub fn address(self) -> SocketAddr {
        (Ipv4Addr::new(192, 0, 2, self.0), DEFAULT_PORT).into()
    }
}

impl Network for Machine {
    fn socket(&self, route: &Route) -> std::io::Result<Box<dyn Stream>> {
        allocate("socket").map_err(|error| error.cause)?;
        Ok(Box::new(with(|world| world.open_socket(*self, route.peer))))
    }

    fn resolve_route(&self, route: &Route) -> verbs::Result<Box<dyn RouteResolver>> {
        allocate("rdma_create_id")?;
        Ok(Box::new(with(|world| {
            world.resolve_route(*self, route.peer)
        })))
    }

    fn lockable(&self) -> usize {
        usize::MAX
    }
}

/// How the hardware behaves when nothing is wrong with it.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The longest that a packet takes.
    pub latency: Duration,
    /// The longest that the disk takes.
    pub disk_latency: Duration,
    /// The bytes that a TCP connection holds in each direction.
    pub window: usize,
    /// How long an RDMA device tries to reach its peer.
    pub retry_time: Duration,
    pub target_device: DeviceAttr,
    pub host_device: DeviceAttr,
}

type Action = Box<dyn FnOnce(&mut World)>;

pub struct World {
    pub rng: Rng,
    pub now: Time,
    pub disk: Disk,
    pub cluster: cluster::Cluster,
    /// The machines whose target takes connections.
    pub listening: BTreeSet<Machine>,
    /// How many more calls get their resources before one does not.
    pub shortage: Option<u8>,
    /// How often each noteworthy thing has happened.
    pub seen: BTreeMap<&'static str, u64>,
    hardware: Hardware,
    start: Instant,
    agenda: BTreeMap<(Time, Fd), Action>,
    last_name: i32,
    rings: BTreeMap<Fd, ring::State>,
    /// The descriptors that can be polled, and who waits for each.
    signals: BTreeMap<Fd, ring::Signal>,
    cables: cable::Cables,
    sockets: BTreeMap<Fd, tcp::State>,
    rdma: rdma::State,
    arrivals: BTreeMap<Machine, VecDeque<NewConnection>>,
}

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

/// Gives this thread a new world.
pub fn create(rng: Rng, hardware: Hardware, disk: Disk) {
    WORLD.set(Some(World {
        rng,
        now: Time::ZERO,
        disk,
        cluster: cluster::Cluster::default(),
        listening: BTreeSet::new(),
        shortage: None,
        seen: BTreeMap::new(),
        hardware,
        start: Instant::now(),
        agenda: BTreeMap::new(),
        last_name: disk::FILE.0,
        rings: BTreeMap::new(),
        signals: BTreeMap::new(),
        cables: cable::Cables::default(),
        sockets: BTreeMap::new(),
        rdma: rdma::State::default(),
        arrivals: BTreeMap::new(),
    }));
}

/// Ends this thread's world, which may hold names that look for it when they are dropped.
pub fn destroy() {
    drop(WORLD.take());
}

pub fn with<T>(act: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| act(world.as_mut().expect("a world")))
}

/// [`with`] for destructors, which must not panic a second time.
fn release(act: impl FnOnce(&mut World)) {
    if !std::thread::panicking() {
        WORLD.with_borrow_mut(|world| world.as_mut().map(act));
    }
}

/// Lets a call that needs memory or descriptors fail, if a shortage has come.
fn allocate(call: &'static str) -> verbs::Result<()> {
    with(|world| {
        let fails = world.shortage == Some(0);
        world.shortage = world.shortage.and_then(|calls| calls.checked_sub(1));
        if fails {
            world.note("shortages");
            let cause = std::io::ErrorKind::OutOfMemory.into();
            return Err(verbs::Error { call, cause });
        }
        Ok(())
    })
}

pub fn now() -> Time {
    with(|world| world.now)
}

/// The present, as the product's clock shows it.
pub fn instant() -> Instant {
    with(|world| world.instant())
}

/// The time, unless the world is itself at work.
pub fn try_now() -> Option<Time> {
    WORLD.with(|world| Some(world.try_borrow().ok()?.as_ref()?.now))
}

impl World {
    /// The present, as the product's clock shows it.
    pub fn instant(&self) -> Instant {
        self.start + self.now
    }
    /// The time that the product's clock shows as `instant`.
    pub fn time_of(&self, instant: Instant) -> Time {
        instant.saturating_duration_since(self.start)
    }

    /// A random time up to `most`, with each order of magnitude below it fairly likely.
    pub fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.rng.f64().powi(3))
    }

    pub fn one_in(&mut self, chances: u32) -> bool {
        self.rng.u32(..chances) == 0
    }

    pub fn note(&mut self, what: &'static str) {
        tracing::trace!("{what}");
        *self.seen.entry(what).or_default() += 1;
    }

    /// When the hardware next does something.
    pub fn next_event(&self) -> Option<Time> {
        self.agenda.first_key_value().map(|((time, _), _)| *time)
    }

    /// Moves the clock on, and lets all happen that is due.
    pub fn advance(&mut self, to: Time) {
        while let Some(entry) = self.agenda.first_entry().filter(|next| next.key().0 <= to) {
            self.now = self.now.max(entry.key().0);
            entry.remove()(self);
        }
        self.now = self.now.max(to);
    }

    /// The next connection for a target to accept.
    pub fn arrival(&mut self, target: Machine) -> Option<NewConnection> {
        self.arrivals.get_mut(&target)?.pop_front()
    }

    /// Whether no socket or queue pair is open, and nothing is under way.
    pub fn is_quiet(&self) -> bool {
        self.sockets.is_empty() && self.rdma.ends().next().is_none() && self.agenda.is_empty()
    }

    fn name(&mut self) -> Fd {
        self.last_name += 1;
        Fd(self.last_name)
    }

    fn at(&mut self, time: Time, action: impl FnOnce(&mut Self) + 'static) {
        let order = self.name();
        self.agenda.insert((time, order), Box::new(action));
    }

    fn within(&mut self, most: Duration, action: impl FnOnce(&mut Self) + 'static) {
        let time = self.now + self.up_to(most);
        self.at(time, action);
    }

    /// A call takes time, now and then a lot, and the hardware does not wait for it.
    fn call(&mut self) -> &mut Self {
        let most = if self.one_in(16) { 50_000 } else { 500 };
        let spent = Duration::from_nanos(self.rng.u64(1..most));
        self.advance(self.now + spent);
        self
    }
}

/// Memory that the hardware may read at any moment, so that its owner must not change it.
struct Pinned {
    span: Span,
    /// None for a mapped volume, which anyone may write.
    sum: Option<u32>,
}

impl Pinned {
    fn new(span: Span, disk: &Disk) -> Self {
        let sum = (!disk.maps(&span)).then(|| span.crc32());
        Self { span, sum }
    }

    fn check(&self, user: impl Debug) {
        assert!(
            self.sum.is_none_or(|sum| sum == self.span.crc32()),
            "memory was reused while posted: {:?} changed under {user:?}",
            self.span,
        );
    }
}
