//! Words what a target has done for a request.

use std::path::PathBuf;
use std::time::Duration;

use farblock_common::nqn::Nqn;
use farblock_common::shell::{Operand, Word};
use farblock_common::units::{format_duration, format_size};
use farblock_target::manager::{Change, Origin, Taken};
use farblock_target::{VolumeFault, VolumeStatus};

use super::{tables, volume};
use crate::protocol::{AllowedHosts, Response};

pub fn lines(response: &Response) -> Vec<String> {
    let rows = |table: String| table.lines().map(String::from).collect();
    match response {
        Response::Added {
            volume,
            listeners,
            hosts,
            config,
            changed,
        } => {
            let mut lines = volume::announce(volume, listeners, false);
            lines.extend(terms(volume, hosts));
            lines.extend((!changed).then(|| "It was in the pool already.".into()));
            lines.extend((!volume.in_pool).then(|| {
                format!(
                    "It is served until the target stops. To keep it, add it to {}.",
                    source(config.as_ref())
                )
            }));
            lines
        }
        Response::Changed {
            volume,
            hosts,
            config,
        } => {
            let mut lines = vec![format!("Changed {}.", volume.name)];
            lines.extend(terms(volume, hosts));
            lines.extend((!volume.in_pool).then(|| {
                format!(
                    "A reload or restart undoes that, unless you change {} too.",
                    source(config.as_ref())
                )
            }));
            lines
        }
        Response::Evicted {
            volume,
            host,
            was_connected,
        } => evicted(&volume.name, host, *was_connected),
        Response::Deleted {
            name,
            kept_image: None,
        } => vec![format!("Deleted {name}.")],
        Response::Deleted {
            name,
            kept_image: Some(image),
        } => {
            vec![format!(
                "Deleted {name} from the pool. Its image {} is kept.",
                image.display()
            )]
        }
        Response::Volumes { volumes } => rows(tables::volumes(volumes)),
        Response::Snapshots { snapshots, .. } => rows(tables::snapshots(snapshots)),
        Response::Taken(snapshot) => vec![taken(snapshot)],
        Response::RolledBack { volume, snapshot } => {
            vec![format!(
                "Rolled {} back to {snapshot}. It has {}.",
                volume.name,
                format_size(volume.size)
            )]
        }
        Response::Removed {
            name,
            origin,
            trouble,
            config,
        } => removed(name, *origin, *trouble, config.as_ref()),
        Response::Resized { volume } => {
            vec![format!(
                "{} has {}. That outlasts a restart.",
                volume.name,
                format_size(volume.size)
            )]
        }
        Response::Cleared {
            name,
            trouble: Some(_),
        } => {
            vec![format!(
                "{name} has no failed sync on record, but has other trouble; see `farblock status`."
            )]
        }
        Response::Cleared { name, .. } => {
            vec![format!(
                "{name} has no failed sync on record, and takes flushes."
            )]
        }
        Response::Reloaded {
            config,
            changes,
            needs_restart,
        } => reloaded(config.as_ref(), changes, needs_restart),
    }
}

fn reloaded(config: Option<&PathBuf>, changes: &[Change], needs_restart: &[String]) -> Vec<String> {
    let mut lines = vec![format!("Reloaded {}.", source(config))];
    lines.extend(changes.iter().map(change));
    let deferred = |key| format!("The new `{key}` takes effect at the next restart.");
    lines.extend(needs_restart.iter().map(deferred));
    lines
}

fn evicted(name: &str, host: &Nqn, was_connected: bool) -> Vec<String> {
    let outcome = match was_connected {
        true => format!("Evicted {host} from {name}. None of its writes is in flight."),
        false => format!("{host} was not connected to {name}."),
    };
    let (host, name) = (Word(host), Operand(name));
    vec![
        outcome,
        format!("It stays out until `farblock volume set --allow-host {host} {name}`."),
    ]
}

/// What the user should know although the request has succeeded.
pub fn warnings(response: &Response) -> Vec<String> {
    match response {
        Response::Added { volume, .. } | Response::Resized { volume } if !volume.read_only => {
            let needed = volume.size.saturating_sub(volume.allocated);
            let warning = volume.free.filter(|&free| free < needed).map(|free| {
                let (name, needed, free) = (&volume.name, format_size(needed), format_size(free));
                format!("warning: {name} can take {needed} more, and its file system has only {free} free")
            });
            // Whoever serves a sparse image for a moment knows that it is one.
            let is_new_and_temporary =
                matches!(response, Response::Added { .. }) && !volume.in_pool;
            Vec::from_iter(warning.filter(|_| !is_new_and_temporary))
        }
        Response::Snapshots { errors, .. } => errors.clone(),
        _ => Vec::new(),
    }
}

/// Who may use a volume, and how fast.
fn terms(volume: &VolumeStatus, hosts: &AllowedHosts) -> Vec<String> {
    let evicted = (!volume.evicted.is_empty()).then(|| crate::output::list(volume.evicted.iter()));
    let lines = [
        Some(format!("It admits {}.", volume::allowed_hosts(hosts))),
        evicted.map(|hosts| format!("It keeps out {hosts}.")),
        volume::limits(volume.limits).map(|limits| format!("It is limited to {limits}.")),
    ];
    lines.into_iter().flatten().collect()
}

fn taken(taken: &Taken) -> String {
    let name = tables::snapshot_name(&taken.snapshot);
    match taken
        .pause_s
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
    {
        Some(pause) => format!(
            "Took {name}. The volume paused for {}.",
            format_duration(pause)
        ),
        None if taken.changed && farblock_target::is_rbd(&taken.snapshot.path) => {
            format!("Took {name}.")
        }
        None if taken.changed => format!("Took {name}, as a copy."),
        None => format!(
            "{name} exists, from {}, and is left as it is.",
            tables::created(&taken.snapshot)
        ),
    }
}

fn removed(
    name: &str,
    origin: Origin,
    trouble: Option<VolumeFault>,
    config: Option<&PathBuf>,
) -> Vec<String> {
    let mut lines = vec![match trouble {
        Some(VolumeFault::Deleted) => {
            format!("Removed {name}. Its image had been deleted, so its data is gone.")
        }
        Some(VolumeFault::Replaced) => {
            format!("Removed {name}. The file that it served is no longer at its path.")
        }
        Some(VolumeFault::Missing) => format!("Removed {name}."),
        _ => format!("Removed {name}. Its image is kept."),
    }];
    if origin == Origin::Configuration {
        lines.push(format!(
            "A reload or restart brings it back, unless you take it out of {}.",
            source(config)
        ));
    }
    lines
}

fn change(change: &Change) -> String {
    match change {
        Change::Added(name) => format!("Added {name}."),
        Change::Awaited(name) => format!("Added {name}, which waits for its image."),
        Change::Deferred(name) => format!(
            "{name} is not served, as its disk has yet to answer; reload again when it has."
        ),
        Change::Lingers(name) => format!(
            "Kept {name} for the hosts that it has, and it admits no other; reload again when they have left."
        ),
        Change::Removed(name) => format!("Removed {name}."),
        Change::KeptForHosts(name) => {
            format!("Kept {name} as it is, because it has hosts; reload again when they have left.")
        }
        Change::LimitsChanged(name) => format!("Changed the limits of {name}."),
        Change::Damaged(name) => format!("{name} is damaged; the log says how."),
        Change::PolicyChanged(name) => format!("Changed who may use {name}."),
    }
}

/// Where the volumes of the next start come from.
fn source(config: Option<&PathBuf>) -> String {
    let file = config.map(|file| file.display().to_string());
    file.unwrap_or("the command line of `farblock serve`".into())
}
