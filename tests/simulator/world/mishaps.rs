//! What can happen to machines and their connections.

use std::net::SocketAddr;
use std::time::Duration;

use farblock_common::platform::Fd;

use super::cable::Path;
use super::{Machine, World};

const REROUTING: Duration = Duration::from_millis(20);

/// A socket or a queue pair.
#[derive(Clone, Copy)]
pub struct End {
    pub name: Fd,
    pub machine: Machine,
    /// Where what it sends goes.
    pub path: Path,
}

impl World {
    /// The only target's machine stops without a word to its peers, and is back after `outage`.
    pub fn pull_plug(&mut self, outage: Duration) {
        self.cables.cut_all(self.now + outage);
        self.forget(Machine::target(0));
        self.settle_disk();
        self.disk.reboot(&mut self.rng);
    }

    /// Drops a machine's connections, and tells nobody.
    pub fn forget(&mut self, machine: Machine) {
        self.sockets.retain(|_, socket| socket.machine != machine);
        self.rdma.forget(machine);
    }

    /// Resets one connection, or puts one queue pair in the error state.
    pub fn break_connection(&mut self) {
        if let Some(end) = self.rng.choice(self.ends()) {
            self.break_end(end);
        }
    }

    /// Holds up one direction of one connection. What was sent still arrives, however late.
    pub fn delay_connection(&mut self, by: Duration) {
        if let Some(end) = self.rng.choice(self.ends()) {
            self.cables.hold(end.path, self.now + by);
        }
    }

    /// Makes one connection lose all its packets for good.
    pub fn sever_connection(&mut self) {
        if let Some(end) = self.rng.choice(self.ends()) {
            self.cables.sever(end.path);
        }
    }

    /// Holds up all that a host sends on its present connections, and soon breaks one of them at
    /// the host. New ones pass, so it is back while the target still trusts the old ones.
    pub fn reroute(&mut self, host: Machine, delay: Duration) {
        let mut ends = self.ends();
        ends.retain(|end| end.machine == host);
        for end in &ends {
            self.cables.hold(end.path, self.now + delay);
        }
        if let Some(end) = self.rng.choice(ends) {
            self.within(REROUTING, move |world| world.break_end(end));
        }
    }

    /// Soon breaks, at the host, one of its connections to this port of a target.
    pub fn break_port(&mut self, host: Machine, port: SocketAddr) {
        let mut ends = self.ends();
        ends.retain(|end| end.machine == host && self.cables.port_of(end.path) == port);
        if let Some(end) = self.rng.choice(ends) {
            self.within(REROUTING, move |world| world.break_end(end));
        }
    }

    fn break_end(&mut self, End { name, .. }: End) {
        self.abort_socket(name);
        self.fail_link(name, "a fatal error of the queue pair");
    }

    fn ends(&self) -> Vec<End> {
        let sockets = self.sockets.iter().filter_map(|(&name, socket)| {
            let (machine, path) = (socket.machine, socket.path?);
            Some(End {
                name,
                machine,
                path,
            })
        });
        sockets.chain(self.rdma.ends()).collect()
    }
}
