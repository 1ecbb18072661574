//! What can go wrong, and which errors each fault entitles a host to see.

use std::time::Duration;

use farblock_initiator::Error;
use fastrand::Rng;

use crate::host::Host;
use crate::run::Run;
use crate::scenario::{HostPlan, SIZE, STRIPE, pick};
use crate::target::Target;
use crate::workload::Action;
use crate::world::{self, DiskFault, Machine, World};

/// Longer than any keep-alive time here, and than the time to connect.
const LONG: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A TCP reset, or a queue pair's error.
    BreakConnection,
    DelayConnection,
    SeverConnection,
    Reroute,
    CutCable,
    /// One of a host's paths falls silent for a while.
    CutPath,
    /// The same, and the host soon sees a reset. What it had sent arrives when the path is back.
    BreakPath,
    Noise,
    KillTarget,
    StopTarget,
    FreezeTarget,
    PullPlug,
    /// The target comes back with another image for a while.
    SwapVolume,
    SwapBack,
    KillHost,
    UnplugHost,
    FreezeHost,
    Cancel,
    SlowWrite,
    DiskError,
    DiskFull,
    FailedSync,
    /// An operator clears a failed sync.
    Clear,
    Grow,
    ReplaceDevice,
    /// A call fails for want of memory.
    Shortage,
}

impl Fault {
    /// The faults of one run. A few kinds that come often meet in ways that all kinds seldom would.
    pub fn menu(rng: &mut Rng) -> Vec<Self> {
        use Fault::*;
        #[rustfmt::skip]
        let mut menu = vec![
            BreakConnection, BreakConnection, DelayConnection, SeverConnection, Reroute, Reroute,
            CutCable, Noise, KillTarget, StopTarget, FreezeTarget, PullPlug, PullPlug, SwapVolume,
            KillHost, UnplugHost, FreezeHost, Cancel, Cancel, SlowWrite, SlowWrite, DiskError,
            DiskFull, FailedSync, Grow, ReplaceDevice, Shortage,
        ];
        rng.shuffle(&mut menu);
        menu.truncate(pick(rng, [2, 3, 5, usize::MAX]));
        menu
    }
}

/// The faults so far.
#[derive(Default)]
pub struct History {
    /// Whether any of them could cost time or a connection.
    pub disturbed: bool,
    /// Whether hosts may take the volume from each other.
    pub takeovers: bool,
    faults: Vec<Fault>,
}

impl History {
    pub fn new(takeovers: bool) -> Self {
        Self {
            takeovers,
            ..Self::default()
        }
    }

    /// True if a target has died, perhaps in the middle of a copy to its mapping.
    pub fn has_killed_target(&self) -> bool {
        self.faults.contains(&Fault::KillTarget)
    }
    /// Fails the run unless something that has happened explains this error.
    pub fn excuse(&self, error: Error, action: &Action, plan: &HostPlan) {
        let had = |fault| self.faults.contains(&fault);
        let excused = match (error, action) {
            (Error::Disconnected, _) => self.disturbed && plan.loss_timeout.is_some(),
            (Error::Displaced, _) => self.disturbed && self.takeovers,
            (Error::OutcomeUnknown | Error::Unsupported, Action::Add) => self.disturbed,
            (Error::WritesLost, Action::Flush) => had(Fault::PullPlug) || had(Fault::FailedSync),
            (Error::Target(_), Action::Flush) => had(Fault::FailedSync),
            (Error::Target(_), Action::Write { fua: true, .. }) if had(Fault::FailedSync) => true,
            (Error::Target(_), _) => had(Fault::DiskError),
            (Error::NoSpace, _) => had(Fault::DiskFull),
            (Error::Damaged, _) => had(Fault::Noise),
            _ => false,
        };
        assert!(
            excused,
            "{action:?} failed without cause: {error} (after {:?})",
            self.faults
        );
    }
}

impl Run {
    /// Whether the promises hold under this fault, as the scenario is.
    fn allows(&self, fault: Fault, host: &Host) -> bool {
        let on_disk = !self.scenario.target.mapped;
        let swapped = world::with(|world| world.disk.swapped);
        match fault {
            Fault::Noise => host.plan.checksums,
            // A volume in memory promises nothing past its machine's end.
            Fault::PullPlug | Fault::DiskError | Fault::DiskFull | Fault::FailedSync => on_disk,
            // Without a fence, a write goes to another path after the time that the standard gives a disk.
            Fault::SlowWrite => {
                on_disk
                    && (self.hosts.iter()).all(|it| it.plan.extensions || it.plan.paths.len() == 1)
            }
            // A dead host's late write of a partial block would bring back its old neighbours.
            Fault::KillHost | Fault::UnplugHost => !self.scenario.unaligned && !swapped,
            // A host that has never seen the right image cannot know the wrong one.
            Fault::SwapVolume if self.scenario.takeovers => false,
            Fault::SwapVolume => on_disk && self.hosts.iter().all(Host::is_attached),
            _ => true,
        }
    }

    pub fn inject(&mut self, fault: Fault) {
        let (host, time, coin) = world::with(|world| {
            let host = world.rng.usize(..self.hosts.len());
            (host, world.up_to(LONG), world.rng.bool())
        });
        if !self.allows(fault, &self.hosts[host]) {
            return;
        }
        tracing::debug!("fault: {fault:?}, host {}, {time:?}, {coin}", host + 1);
        self.history.faults.push(fault);
        self.history.disturbed |= !matches!(fault, Fault::DiskError | Fault::DiskFull);
        let (host, until) = (&mut self.hosts[host], world::now() + time);
        match fault {
            Fault::SwapVolume => self.repairs.insert(until, Fault::SwapBack),
            Fault::FailedSync => self.repairs.insert(world::now() + time / 20, Fault::Clear),
            _ => None,
        };
        let on_disk = |fault| world::with(|world| world.disk.faults.push(fault));
        match fault {
            Fault::BreakConnection => world::with(World::break_connection),
            Fault::DelayConnection => world::with(|world| world.delay_connection(time)),
            Fault::SeverConnection => world::with(World::sever_connection),
            Fault::CutCable => world::with(|world| world.cut_cable(host.machine, time)),
            Fault::CutPath | Fault::BreakPath => world::with(|world| {
                let port = Host::port(world.rng.usize(..host.plan.paths.len()));
                world.cut_port(host.machine, port, time);
                if fault == Fault::BreakPath {
                    world.break_port(host.machine, port);
                }
            }),
            Fault::Noise => world::with(|world| world.add_noise(host.machine)),
            Fault::KillTarget => self.kill_target(until),
            Fault::StopTarget => {
                self.target.iter().for_each(Target::stop);
                self.restart_at = until;
            }
            Fault::FreezeTarget => {
                (self.target.iter_mut()).for_each(|target| target.freeze_until(until, coin));
            }
            Fault::PullPlug => {
                world::with(|world| world.pull_plug(time));
                self.kill_target(until);
            }
            Fault::KillHost => host.kill(&mut self.model, time),
            Fault::UnplugHost => {
                world::with(|world| world.cut_cable(host.machine, time));
                world::with(|world| world.forget(host.machine));
                host.kill(&mut self.model, time);
            }
            Fault::SwapVolume | Fault::SwapBack => {
                self.kill_target(world::now());
                world::with(|world| world.disk.swapped = fault == Fault::SwapVolume);
            }
            Fault::ReplaceDevice => {
                let machine = if coin { Machine::TARGET } else { host.machine };
                world::with(|world| world.replace_device(machine));
            }
            Fault::Shortage => world::with(|world| world.shortage = Some(world.rng.u8(..24))),
            Fault::Clear => {
                if world::with(|world| std::mem::take(&mut world.disk.failed_sync)) {
                    self.target.iter().for_each(Target::clear);
                }
            }
            Fault::Reroute => world::with(|world| world.reroute(host.machine, time / 4)),
            Fault::FreezeHost => host.freeze_until(until),
            Fault::Cancel => host.cancel(),
            Fault::SlowWrite => on_disk(DiskFault::Slow(time)),
            Fault::DiskError => on_disk(DiskFault::Error),
            Fault::DiskFull => on_disk(DiskFault::Full),
            Fault::FailedSync => on_disk(DiskFault::FailedSync),
            Fault::Grow => {
                world::with(|world| world.disk.grow(SIZE + STRIPE));
                self.target.iter().for_each(Target::grow);
            }
        }
    }
}
