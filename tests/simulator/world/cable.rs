//! When what is sent arrives, if it does. TCP and RDMA share the cables.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::{Machine, Time, World};

/// One direction of one connection, which delivers in order.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    connection: usize,
    to_target: bool,
}

impl Path {
    pub fn reversed(self) -> Self {
        Self {
            to_target: !self.to_target,
            ..self
        }
    }
}

struct Connection {
    host: Machine,
    /// The target's address and port, which is another for each of a host's paths.
    port: SocketAddr,
    /// For each direction, the time before which nothing more arrives.
    busy_until: [Time; 2],
    severed: bool,
}

#[derive(Default)]
pub struct Cables {
    connections: Vec<Connection>,
    cut_until: BTreeMap<Machine, Time>,
    port_cut_until: BTreeMap<(Machine, SocketAddr), Time>,
    all_cut_until: Time,
    /// The hosts whose next payload is damaged.
    noisy: Vec<Machine>,
}

impl Cables {
    /// A new connection's path to the target.
    pub fn connect(&mut self, host: Machine, port: SocketAddr) -> Path {
        self.connections.push(Connection {
            host,
            port,
            busy_until: [Time::ZERO; 2],
            severed: false,
        });
        Path {
            connection: self.connections.len() - 1,
            to_target: true,
        }
    }

    pub fn port_of(&self, path: Path) -> SocketAddr {
        self.connections[path.connection].port
    }

    pub fn cut_all(&mut self, until: Time) {
        self.all_cut_until = self.all_cut_until.max(until);
    }

    pub fn hold(&mut self, path: Path, until: Time) -> Time {
        let busy = &mut self.connections[path.connection].busy_until[usize::from(path.to_target)];
        *busy = until.max(*busy);
        *busy
    }

    pub fn sever(&mut self, path: Path) {
        self.connections[path.connection].severed = true;
    }
}

impl World {
    /// Nothing passes between this machine and its NVMe peers for a while.
    pub fn cut_cable(&mut self, machine: Machine, outage: Duration) {
        let until = self.cables.cut_until.entry(machine).or_default();
        *until = (self.now + outage).max(*until);
    }

    /// Nothing passes between this host and one port of a target for a while.
    pub fn cut_port(&mut self, host: Machine, port: SocketAddr, outage: Duration) {
        let until = self.cables.port_cut_until.entry((host, port)).or_default();
        *until = (self.now + outage).max(*until);
    }

    /// The next payload to or from this host has a bit flipped.
    pub fn add_noise(&mut self, host: Machine) {
        self.cables.noisy.push(host);
    }

    pub(super) fn damage(&mut self, path: Path, payload: &mut [u8]) {
        let host = self.cables.connections[path.connection].host;
        if let Some(index) = self.cables.noisy.iter().position(|&noisy| noisy == host) {
            self.cables.noisy.remove(index);
            payload[self.rng.usize(..payload.len())] ^= 1 << self.rng.u8(..8);
            self.note("damaged payloads");
        }
    }

    /// Runs `arrive` at the far end, and says how long that takes.
    pub(super) fn transmit(
        &mut self,
        path: Path,
        arrive: impl FnOnce(&mut Self) + 'static,
    ) -> Duration {
        let Connection {
            host,
            port,
            severed,
            ..
        } = self.cables.connections[path.connection];
        if severed {
            return Duration::MAX;
        }
        let cut = self.cables.cut_until.get(&host);
        let cut = cut
            .max(self.cables.cut_until.get(&Machine::at(port)))
            .max(self.cables.port_cut_until.get(&(host, port)))
            .copied();
        let leaves = (self.now.max(self.cables.all_cut_until)).max(cut.unwrap_or_default());
        let arrives = leaves + self.up_to(self.hardware.latency);
        let arrives = self.cables.hold(path, arrives);
        self.at(arrives, arrive);
        arrives - self.now
    }
}
