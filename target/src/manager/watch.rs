//! Looks at every volume's image once a second: for the space and the faults of one that is open,
//! and for the arrival of one that is missing.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use farblock_common::mutex::lock;
use tracing::info;

use super::volume::{Origin, Volume};
use super::{Manager, parallel};
use crate::status::VolumeFault;

const INTERVAL: Duration = Duration::from_secs(1);

/// Starts the thread, which ends with the manager.
pub(super) fn start(manager: &Arc<Manager>) -> io::Result<()> {
    let manager = Arc::downgrade(manager);
    let watch = move || {
        loop {
            thread::sleep(INTERVAL);
            match manager.upgrade() {
                Some(manager) => look_at_all(&manager),
                None => return,
            }
        }
    };
    let builder = thread::Builder::new().name("farblock-watch".into());
    builder.spawn(watch).map(drop)
}

/// Returns once each volume has been looked at, or has taken too long.
pub(super) fn look_at_all(manager: &Arc<Manager>) {
    // A task holds its volume only while it runs, so one that blocks keeps no other image open.
    let task = |name: String| {
        let manager = Arc::clone(manager);
        move || {
            let volume = lock(&manager.catalog).get(&name).cloned();
            volume.inspect(|volume| look_at(&manager, volume));
        }
    };
    let names = lock(&manager.catalog).volume_names();
    parallel::run_all(names.into_iter().map(task).collect(), INTERVAL);
}

fn look_at(manager: &Manager, volume: &Volume) {
    let (watch, now) = (&volume.watch, Instant::now());
    let since = *lock(&watch.busy_since).get_or_insert(now);
    let is_first = since == now;
    match &volume.storage {
        Some(_) if now.saturating_duration_since(since) < INTERVAL => inspect(manager, volume),
        None if is_first && volume.damage.is_none() => try_to_open(manager, volume),
        _ => {}
    }
    if is_first {
        *lock(&watch.busy_since) = None;
    }
}

fn inspect(manager: &Manager, volume: &Volume) {
    // A host that only does one-sided reads sends no command that could fail.
    if volume.inspect() == Some(VolumeFault::Truncated)
        && !volume.watch.disconnected.swap(true, Relaxed)
    {
        (manager.server).disconnect(&volume.subsystem, "the image was truncated");
    }
    if volume.origin == Origin::Snapshot {
        manager.close_if_unused(volume);
    }
}

fn try_to_open(manager: &Manager, waiting: &Volume) {
    let (name, watch) = (&waiting.spec.name, &waiting.watch);
    // An image that is being copied into place must not be served at half its size.
    let found =
        fs::metadata(&waiting.spec.image.path).and_then(|it| Ok((it.len(), it.modified()?)));
    let found = found.ok();
    if std::mem::replace(&mut *lock(&watch.last_seen), found) != found {
        return;
    }
    match manager.open_awaited(waiting) {
        Ok(()) => info!("{name}: its image is there now, and is served"),
        Err(error) => watch.report(name, &error),
    }
}
