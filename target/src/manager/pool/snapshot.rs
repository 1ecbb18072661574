//! Takes a snapshot: by reflink while the volume is paused, or else by copying it while it has no host.

use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use farblock_common::sparse::count_extents;
use tracing::info;
use uuid::Uuid;

use super::describe;
use crate::limits;
use crate::manager::Manager;
use crate::manager::ceph::CephPool;
use crate::manager::error::Error;
use crate::manager::terms::Taken;
use crate::manager::volume::Volume;
use crate::name::SnapshotName;
use crate::pool::{self, SnapshotRecord, cannot};
use crate::status::VolumeFault;

/// How long XFS and btrfs take to share one extent, on a slow machine.
const REFLINK_PER_EXTENT: Duration = Duration::from_micros(40);

impl Manager {
    /// Takes a snapshot, unless it exists. Fails if that would pause hosts for longer than `max_pause`.
    pub fn snapshot(&self, name: &SnapshotName, max_pause: Duration) -> Result<Taken, Error> {
        if let Some(result) = self.on_ceph_snapshot(name, CephPool::snapshot) {
            return result;
        }
        let pool = self.pool()?;
        let (_operation, volume) = self.lock_volume(&self.operations, name.volume.as_str())?;
        volume.pool_name()?;
        let taken = |record, changed, pause: Option<Duration>| Taken {
            snapshot: describe(pool, name, record),
            changed,
            pause_s: pause.map(|pause| pause.as_secs_f64()),
        };
        if pool.has_snapshot(name) {
            return Ok(taken(pool.read_snapshot(name)?, false, None));
        }
        let nqn = volume.subsystem.nqn.for_snapshot(name.snapshot.as_str());
        nqn.map_err(|cause| Error::InvalidNqn {
            name: name.to_string(),
            cause,
        })?;
        check_whole(&volume)?;
        let cannot_copy = cannot("take a snapshot of", &volume.spec.image.path);
        let staged = pool.stage_snapshot(&name.volume)?;
        let source = volume.image()?.reopen().map_err(&cannot_copy)?;
        let copy = staged.create_image(0o400).map_err(&cannot_copy)?;
        let mut pause = None;
        if pool::supports_reflinks(staged.directory()).map_err(&cannot_copy)? {
            self.check_pause(&volume, &source, max_pause)?;
            pause = self.reflink_paused(&volume, &source, &copy)?;
        }
        let created = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        if pause.is_none() {
            self.copy_suspended(&volume, &source, &copy)?;
        }
        check_whole(&volume)?;
        copy.sync_all().map_err(&cannot_copy)?;
        let record = SnapshotRecord {
            uuid: Uuid::new_v4(),
            size: copy.metadata().map_err(&cannot_copy)?.len(),
            created,
        };
        pool.commit_snapshot(staged, name, &record)?;
        info!(?pause, "{name}: snapshot taken");
        Ok(taken(record, true, pause))
    }

    fn check_pause(&self, volume: &Volume, image: &File, max_pause: Duration) -> Result<(), Error> {
        if self.server.hosts(&volume.subsystem).is_empty() {
            return Ok(());
        }
        let extents = count_extents(image).unwrap_or(0);
        match REFLINK_PER_EXTENT * extents {
            pause if pause > max_pause => Err(Error::LongPause {
                name: volume.spec.name.clone(),
                extents,
                pause,
            }),
            _ => Ok(()),
        }
    }

    /// Returns the length of the pause, or `None` if the files cannot share extents. Reads are paused
    /// too, since they would wait for the inode's lock on io_uring's workers, which all volumes share.
    fn reflink_paused(
        &self,
        volume: &Volume,
        source: &File,
        copy: &File,
    ) -> Result<Option<Duration>, Error> {
        // The reflink would otherwise write the dirty pages back during the pause.
        if !volume.spec.image.read_only {
            volume.image()?.sync_in_use()?;
        }
        let (begun, path) = (Instant::now(), &volume.spec.image.path);
        let _pause = (self.server.pause(&volume.subsystem, limits::QUIESCE))
            .ok_or_else(|| Error::NoAnswer(path.clone()))?;
        let is_shared = pool::reflink(source, copy).map_err(cannot("take a snapshot of", path))?;
        Ok(is_shared.then(|| begun.elapsed()))
    }

    fn copy_suspended(&self, volume: &Volume, source: &File, copy: &File) -> Result<(), Error> {
        let (name, subsystem) = (volume.spec.name.clone(), &volume.subsystem);
        let suspension = (!volume.spec.image.read_only).then(|| self.server.suspend(subsystem));
        let suspension = suspension.transpose().map_err(|hosts| Error::NoReflinks {
            name: name.clone(),
            hosts,
        })?;
        if suspension.is_some() && !self.server.drain(subsystem, limits::SHUTDOWN) {
            return Err(Error::Stalled(name));
        }
        let copied = pool::copy_sparsely(source, copy);
        Ok(copied.map_err(cannot("take a snapshot of", &volume.spec.image.path))?)
    }
}

/// Fails if the image may lack writes that were acknowledged.
fn check_whole(volume: &Volume) -> Result<(), Error> {
    match volume.inspect() {
        Some(VolumeFault::FailedSync | VolumeFault::Truncated) => {
            Err(Error::MayHaveLostWrites(volume.spec.name.clone()))
        }
        _ => Ok(()),
    }
}
