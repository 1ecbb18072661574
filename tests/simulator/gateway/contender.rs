//! Takes and releases the exclusive lock. It stays where it is while its holder lives and has a host.

use farblock_target::OwnerRecord;

use super::backend::StoreBackend;
use super::heartbeat::Roster;
use super::owner::OwnerEntry;
use crate::world::{self, Reply, Time};

#[derive(Default)]
pub struct Contender {
    /// Whether the owner record stays behind when the lock moves, to see the model notice.
    pub skips_record: bool,
    step: Option<Step>,
}

enum Step {
    /// The result is `None` if another gateway was quicker.
    Acquiring(Reply<Option<OwnerRecord>>),
    /// The lock is released once the owner record has been stored.
    Storing,
    Releasing(Reply<()>),
}

impl Contender {
    pub fn is_idle(&self) -> bool {
        self.step.is_none()
    }

    pub fn due(&self) -> Option<Time> {
        match self.step.as_ref()? {
            Step::Acquiring(reply) => reply.has_arrived(),
            Step::Storing => false,
            Step::Releasing(reply) => reply.has_arrived(),
        }
        .then_some(Time::ZERO)
    }

    /// Acquires a lock that is free and that no other gateway needs more. Returns true if this
    /// gateway should release it.
    pub fn contend(&mut self, backend: &StoreBackend, roster: &Roster, has_hosts: bool) -> bool {
        let (client, has_lock) = (backend.client, backend.access().has_lock);
        let is_only_wanted_elsewhere = !has_hosts && !roster.hosts_elsewhere(client).is_empty();
        let is_free = (roster.lock).is_none_or(|holder| !roster.members.contains_key(&holder));
        if self.is_idle() && !has_lock && is_free && !is_only_wanted_elsewhere {
            self.step = Some(Step::Acquiring(super::ask(client, move |world| {
                let holder = world.cluster.lock;
                if holder.is_some_and(|holder| world.cluster.members.contains_key(&holder)) {
                    return None;
                }
                holder.inspect(|_| world.note("broken locks"));
                world.cluster.lock = Some(client);
                Some(world.disk.owner.clone())
            })));
        }
        has_lock && is_only_wanted_elsewhere
    }

    /// Starts to release the lock. No queue may have an operation outstanding.
    pub fn release(&mut self, backend: &StoreBackend) {
        backend.access().has_lock = false;
        self.step = Some(Step::Storing);
        world::with(|world| world.cluster.releases += 1);
    }

    /// Goes on with an acquisition or a release. The next heartbeat shows why one has failed.
    pub fn run(&mut self, backend: &StoreBackend, owners: &OwnerEntry) {
        let client = backend.client;
        match &self.step {
            Some(Step::Acquiring(reply)) if reply.has_arrived() => {
                if let Some(Ok(Some(record))) = reply.take() {
                    if !self.skips_record {
                        owners.replace(record);
                    }
                    backend.access().has_lock = true;
                }
                self.step = None;
            }
            Some(Step::Storing) if owners.is_stored() => {
                self.step = Some(Step::Releasing(super::ask(client, move |world| {
                    world.cluster.lock.take_if(|holder| *holder == client);
                })));
            }
            Some(Step::Releasing(reply)) if reply.has_arrived() => self.step = None,
            _ => {}
        }
    }
}
