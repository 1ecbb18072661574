//! `farblock status`: what the user's targets, mounts and devices are doing.

mod target;
mod watch;

use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use farblock_initiator::ublk::DeviceId;
use serde::Serialize;

use crate::attach::status::{self as device, DeviceStatus};
use crate::control::{self, ProcessKind};
use crate::failure::Outcome;
use crate::mount::status::{self as mount, MountStatus};
use crate::protocol::{ServiceStatus, query_status};
use crate::{manage, output};

/// How long a target is watched to find its rates.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// A mount point or a device. Without it or --control, all your targets, mounts and devices are shown.
    #[arg(value_name = "DIR", conflicts_with = "control")]
    directory: Option<PathBuf>,

    /// A target's control socket.
    #[arg(long, value_name = "SOCKET")]
    control: Option<PathBuf>,

    /// Show the busiest volumes, hosts and mounts, once a second. With --json, all of them, as one line.
    #[arg(long)]
    watch: bool,
}

#[derive(Default, Serialize)]
struct AllStatus {
    targets: Vec<ServiceStatus>,
    mounts: Vec<MountStatus>,
    devices: Vec<DeviceStatus>,
}

pub fn run(args: StatusArgs) -> Outcome {
    if args.watch {
        return watch::run(|| args.query());
    }
    if let Some(id) = args.device() {
        let status = device::query_device(id)?;
        return output::report(&status, || device::render(&status));
    }
    match (&args.directory, &args.control) {
        (Some(directory), _) => {
            let status = mount::query_directory(directory)?;
            output::report(&status, || mount::render(&status))
        }
        (None, Some(socket)) => {
            let status = query_status(socket)?;
            output::report(&status, || render_with_rates(&status))
        }
        (None, None) => list(),
    }
}

impl StatusArgs {
    fn device(&self) -> Option<DeviceId> {
        device::device_at(self.directory.as_ref()?)
    }

    /// What the arguments select. Of all that run, those that do not answer are left out.
    fn query(&self) -> Outcome<AllStatus> {
        let mut status = AllStatus::default();
        if let Some(id) = self.device() {
            status.devices.push(device::query_device(id)?);
            return Ok(status);
        }
        match (&self.directory, &self.control) {
            (Some(directory), _) => status.mounts.push(mount::query_directory(directory)?),
            (None, Some(socket)) => status.targets.push(query_status(socket)?),
            (None, None) => return Ok(query_all().0),
        }
        Ok(status)
    }
}

/// All that answer, and the failure of one that did not.
fn query_all() -> (AllStatus, Outcome) {
    let mut outcome = Ok(());
    let all = AllStatus {
        targets: query_each(&manage::target_sockets(), query_status, &mut outcome),
        mounts: query_each(
            &control::live_sockets(ProcessKind::Mount),
            mount::query,
            &mut outcome,
        ),
        devices: device::query_all()
            .filter_map(|status| status.map_err(|failure| outcome = Err(failure)).ok())
            .collect(),
    };
    (all, outcome)
}

/// Shows all that answer, and then fails if one did not.
fn list() -> Outcome {
    let (all, outcome) = query_all();
    let text = || {
        let targets = all.targets.iter().map(render_with_rates);
        let blocks: Vec<_> = targets
            .chain(all.mounts.iter().map(mount::render))
            .chain(all.devices.iter().map(device::render))
            .collect();
        if blocks.is_empty() && outcome.is_ok() {
            return "No target or mount of yours is running.".into();
        }
        blocks.join("\n\n")
    };
    output::report(&all, text).and(outcome)
}

fn query_each<T>(
    sockets: &[PathBuf],
    query: fn(&Path) -> Outcome<T>,
    outcome: &mut Outcome,
) -> Vec<T> {
    let mut answers = Vec::new();
    for socket in sockets {
        match query(socket) {
            Ok(answer) => answers.push(answer),
            // One that has ended since it was found is simply not running.
            Err(_) if !socket.exists() => {}
            Err(failure) => *outcome = Err(failure),
        }
    }
    answers
}

/// A target as text. One with connections is asked again, for its rates.
fn render_with_rates(first: &ServiceStatus) -> String {
    let second = (first.target.connections > 0).then(|| {
        thread::sleep(SAMPLE_INTERVAL);
        query_status(&first.control).ok()
    });
    target::render(second.flatten().as_ref().unwrap_or(first), first)
}
