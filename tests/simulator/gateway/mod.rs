//! Makes a target one of several gateways to the shared store.
//!
//! This stands in for `target/src/ceph`, which needs librbd, threads and the real clock. It follows
//! that code's rules and times, and drives the target through the same calls.

mod backend;
mod contender;
mod heartbeat;
mod owner;

use std::sync::Arc;
use std::time::Duration;

use farblock_target::embed::Runtime;
use farblock_target::{Subsystem, SubsystemSpec};

use self::backend::StoreBackend;
use self::contender::Contender;
use self::heartbeat::{Heartbeat, ROUND};
use self::owner::OwnerEntry;
use crate::scenario::Sabotage;
use crate::world::{self, Client, Machine, Reply, Time, World};

/// How long a host counts as being here after its last controller has ended.
const GRACE: Duration = Duration::from_secs(1);

/// A gateway, from joining the others until it leaves or is expelled.
pub struct Gateway {
    pub subsystem: Arc<Subsystem>,
    backend: Arc<StoreBackend>,
    owners: OwnerEntry,
    heartbeat: Heartbeat,
    contender: Contender,
    /// What the target was last told.
    is_active: bool,
    last_host: Option<Time>,
    /// When the lease is next looked at, even if the store does not answer.
    next_tick: Time,
    frozen_until: Time,
}

fn ask<T: 'static>(client: Client, operation: impl FnOnce(&mut World) -> T + 'static) -> Reply<T> {
    world::with(|world| world.ask_cluster(client, operation))
}

fn note(what: &'static str) {
    world::with(|world| world.note(what));
}

impl Gateway {
    /// Joins the others as a new client of the store, and serves the volume as a standby.
    pub fn join(
        machine: Machine,
        runtime: &Runtime,
        spec: SubsystemSpec,
        sabotage: Option<Sabotage>,
    ) -> Self {
        let client = world::with(|world| world.new_client(machine));
        let (backend, owners) = (Arc::new(StoreBackend::new(client)), OwnerEntry::default());
        let subsystem = Subsystem::new(spec, backend.clone(), owners.store());
        runtime.attach(Arc::clone(&subsystem), world::instant());
        let (mut heartbeat, mut contender) = (Heartbeat::default(), Contender::default());
        heartbeat.skips_blocklist = sabotage == Some(Sabotage::Blocklist);
        contender.skips_record = sabotage == Some(Sabotage::RecordHandover);
        Self {
            subsystem,
            backend,
            owners,
            heartbeat,
            contender,
            is_active: false,
            last_host: None,
            next_tick: Time::ZERO,
            frozen_until: Time::ZERO,
        }
    }

    pub fn due(&self) -> Time {
        let parts = [
            self.heartbeat.due(),
            self.contender.due(),
            self.owners.due(),
        ];
        let next = parts.into_iter().flatten().fold(self.next_tick, Time::min);
        next.max(self.frozen_until)
    }

    /// Takes a step, which must be due. Returns true if the gateway has become active or a standby.
    pub fn run(&mut self, runtime: &Runtime) -> bool {
        let (now, was_active) = (world::now(), self.is_active);
        self.next_tick = now + ROUND;
        let hosts = runtime.connected_hosts(&self.subsystem);
        self.last_host = (!hosts.is_empty()).then_some(now).or(self.last_host);
        self.owners.run(&self.backend);
        if let Some(roster) = self.heartbeat.run(&self.backend, hosts) {
            let is_wanted_here = self.last_host.is_some_and(|last| now < last + GRACE);
            let elsewhere = roster.hosts_elsewhere(self.backend.client);
            if (self.contender).contend(&self.backend, &roster, is_wanted_here)
                && runtime.stand_by_if_unused(&self.subsystem, &elsewhere, world::instant())
            {
                note("locks that followed the hosts");
                self.is_active = false;
                self.contender.release(&self.backend);
            }
        }
        self.contender.run(&self.backend, &self.owners);
        self.publish(runtime);
        self.is_active != was_active
    }

    /// Makes the volume's ANA state that of its backend.
    fn publish(&mut self, runtime: &Runtime) {
        if self.is_active == self.backend.is_accessible() {
            return;
        }
        self.is_active = !self.is_active;
        tracing::debug!("{:?} is active: {}", self.backend.client, self.is_active);
        if self.is_active {
            runtime.activate(&self.subsystem, world::instant());
        } else {
            note("lost leases");
            runtime.stand_by(
                &self.subsystem,
                "this gateway has lost touch with the store",
            );
        }
    }

    /// True once it can serve no host until it has joined anew.
    pub fn is_expelled(&self) -> bool {
        self.backend.access().is_abandoned
    }

    /// Releases the lock and leaves the others, once no queue is left. Returns true when it has.
    pub fn leave(&mut self) -> bool {
        if self.backend.access().has_lock && !self.is_expelled() {
            note("handovers at a stop");
            self.is_active = false;
            self.contender.release(&self.backend);
            self.contender.run(&self.backend, &self.owners);
        }
        let (client, is_idle) = (self.backend.client, self.contender.is_idle());
        if is_idle {
            ask(client, move |world| world.cluster.members.remove(&client));
        }
        is_idle
    }

    pub fn freeze_until(&mut self, time: Time) {
        self.frozen_until = self.frozen_until.max(time);
    }
}
