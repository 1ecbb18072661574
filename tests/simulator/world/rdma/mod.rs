//! RDMA devices that are strict about the rules of verbs.

mod keys;
mod manager;
mod poll_group;
mod transfer;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use farblock_common::platform::Fd;
use farblock_common::platform::rdma::{
    ConnParam, DeviceAttr, DisconnectReason, Error, QpCaps, QpEvent, RecvWr,
};
use farblock_common::slab::Key;

use super::cable::Path;
use super::mishaps::End;
use super::{Machine, World};

#[derive(Default)]
pub struct State {
    devices: BTreeMap<Machine, Arc<manager::Card>>,
    keys: keys::Table,
    poll_groups: BTreeMap<Fd, poll_group::State>,
    links: BTreeMap<Fd, Link>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// It takes receives.
    Attached,
    /// It has asked for a connection.
    Requesting,
    Ready,
    /// In the error state, which flushes all that is posted.
    Failed,
    /// The same, by its owner's wish.
    Closed,
}

/// A queue pair.
struct Link {
    machine: Machine,
    poll_group: Fd,
    owner: Key,
    shape: QpCaps,
    phase: Phase,
    path: Path,
    peer: Option<Fd>,
    /// What the peer asked for, if it is the active side.
    request: Option<ConnParam>,
    /// Whether its peer will answer RDMA READs and atomics.
    may_read: bool,
    /// The requests that its owner has not yet seen complete.
    sends: VecDeque<transfer::Posted>,
    retired: u64,
    acknowledged: u64,
    receives: VecDeque<RecvWr>,
    /// Its receives that are used up, and whose completions have not been polled.
    unpolled: usize,
    /// What has arrived, and waits for a receive.
    inbound: VecDeque<transfer::Packet>,
}

impl State {
    pub fn ends(&self) -> impl Iterator<Item = End> {
        self.links.iter().map(|(&name, link)| End {
            name,
            machine: link.machine,
            path: link.path,
        })
    }

    pub fn forget(&mut self, machine: Machine) {
        self.links.retain(|_, link| link.machine != machine);
    }
}

impl World {
    /// Removes a machine's device, which comes back as a new one.
    pub fn replace_device(&mut self, machine: Machine) {
        if let Some(card) = self.rdma.devices.remove(&machine) {
            card.remove();
        }
        let links = self.rdma.links.iter();
        let links = links.filter_map(|(&name, link)| (link.machine == machine).then_some(name));
        for link in links.collect::<Vec<_>>() {
            self.fail_link(link, "the device was removed");
        }
    }

    pub(super) fn fail_link(&mut self, name: Fd, cause: &'static str) {
        let error = Error {
            call: "a work request",
            cause: io::Error::other(cause),
        };
        self.lose_link(name, DisconnectReason::Failed(error));
    }

    fn lose_link(&mut self, name: Fd, loss: DisconnectReason) {
        if let Some(link) = self.live_link(name) {
            tracing::trace!("link {} is lost: {loss}", name.0);
            link.phase = Phase::Failed;
            link.inbound.clear();
            self.announce(name, QpEvent::Lost(loss));
        }
    }

    fn live_link(&mut self, name: Fd) -> Option<&mut Link> {
        let link = self.rdma.links.get_mut(&name);
        link.filter(|link| link.phase < Phase::Failed)
    }

    fn link(&mut self, name: Fd) -> &mut Link {
        let link = self.rdma.links.get_mut(&name);
        link.expect("a link was used after it had drained")
    }

    fn limits(&self, machine: Machine) -> DeviceAttr {
        if machine.is_target() {
            self.hardware.target_device
        } else {
            self.hardware.host_device
        }
    }
}
