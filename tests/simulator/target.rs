//! The production target, as a process that can be stopped, killed and started again.

use std::sync::Arc;

use farblock_common::nqn::Nqn;
use farblock_common::url::Transport;
use farblock_target::backend::file::FileBackend;
use farblock_target::embed::{MemoryPlan, NewConnection, Port, PortId, Runtime, ThreadId, Worker};
use farblock_target::{Policy, Subsystem, SubsystemSpec};

use crate::owner_store::OwnerDisk;
use crate::scenario::{Sabotage, Scenario};
use crate::thread::Thread;
use crate::world::{self, FakeRing, Image, Machine, Time, World};

pub const VOLUME: &str = "nqn.2026-12.io.farblock:simulator:disk";

fn port_id(transport: Transport) -> PortId {
    PortId(1 + u16::from(transport == Transport::Rdma))
}

pub struct Target {
    workers: Vec<(Thread, Worker)>,
    subsystem: Arc<Subsystem>,
    owners: Arc<OwnerDisk>,
    runtime: Runtime,
}

impl Target {
    pub fn start(scenario: &Scenario) -> Self {
        let plan = &scenario.target;
        let memory = MemoryPlan {
            threads: plan.threads,
            pool: plan.pool,
            max_transfer: plan.max_transfer,
            srq_entries: plan.shared_receives,
            register_with_ring: true,
            mappings: usize::MAX,
        };
        let spec = SubsystemSpec {
            gateway: None,
            name: "disk".into(),
            policy: Policy {
                shared: plan.shared,
                any_host: true,
                hosts: Vec::new(),
                ..Policy::default()
            },
            one_sided: plan.one_sided,
            nqn: Nqn::new(VOLUME).expect("a valid name"),
        };
        let runtime = Runtime::new(memory, world::with(|world| world.rng.u64(..)));
        let mut owners = OwnerDisk::default();
        owners.forgets = scenario.sabotage == Some(Sabotage::OwnerRecord);
        let (backend, owners) = (FileBackend::new("disk", Arc::new(Image)), Arc::new(owners));
        let subsystem = Subsystem::new(spec, backend, owners.clone());
        runtime.attach(Arc::clone(&subsystem), world::with(|world| world.instant()));
        if scenario.sabotage == Some(Sabotage::HoldBack) {
            runtime.skip_hold_back();
        }
        let ports = [Transport::Tcp, Transport::Rdma].map(|transport| Port {
            id: port_id(transport),
            transport,
            address: Machine::TARGET.address(),
        });
        runtime.set_ports(ports.into());
        let workers = ThreadId::all(plan.threads).map(|id| {
            let ring = FakeRing::new();
            let thread = Thread::new(&ring, scenario.sabotage);
            let worker = runtime.worker(id, Box::new(ring));
            (thread, worker.expect("a worker"))
        });
        world::with(|world| world.listening = true);
        Self {
            workers: workers.collect(),
            subsystem,
            owners,
            runtime,
        }
    }

    pub fn due(&self, world: &World) -> Option<Time> {
        let threads = self.workers.iter().map(|(thread, _)| thread.due(world));
        threads.chain(self.owners.due()).min()
    }

    /// Runs the threads that are due, and says whether a connection has arrived.
    pub fn run(&mut self) -> bool {
        self.owners.run();
        for (thread, worker) in &mut self.workers {
            thread.run(worker);
        }
        self.workers.retain(|(_, worker)| !worker.is_finished());
        let arrivals = std::iter::from_fn(|| world::with(World::arrival));
        let dispatch = |connection| {
            let transport = match connection {
                NewConnection::Tcp { .. } => Transport::Tcp,
                NewConnection::Rdma(_) => Transport::Rdma,
            };
            self.runtime.dispatch(port_id(transport), connection);
        };
        arrivals.map(dispatch).count() > 0
    }

    /// Stops one thread for a while, or all of them.
    pub fn freeze_until(&mut self, time: Time, all: bool) {
        let chosen = world::with(|world| world.rng.usize(..self.workers.len().max(1)));
        for (index, (thread, _)) in self.workers.iter_mut().enumerate() {
            if all || index == chosen {
                thread.freeze_until(time);
            }
        }
    }

    /// Takes up the disk's new size.
    pub fn grow(&self) {
        self.runtime.announce_resize(&self.subsystem);
    }

    pub fn clear(&self) {
        (self.runtime).disconnect(&self.subsystem, "a failed sync is being cleared");
    }

    /// As SIGTERM does.
    pub fn stop(&self) {
        world::with(|world| world.listening = false);
        self.runtime.stop();
    }

    pub fn has_stopped(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn connections(&self) -> usize {
        self.runtime.connections()
    }

    pub fn buffers_in_use(&self) -> usize {
        self.runtime.buffers_in_use()
    }

    /// As SIGKILL does.
    pub fn kill(self) {
        world::with(|world| {
            world.listening = false;
            world.settle_disk();
        });
        drop(self);
        while world::with(World::arrival).is_some() {}
    }
}
