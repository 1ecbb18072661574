//! Takes volumes and snapshots out of the pool.

use std::path::PathBuf;

use farblock_common::mutex::lock;
use tracing::info;

use super::read_snapshot;
use crate::limits;
use crate::manager::Manager;
use crate::manager::ceph::CephPool;
use crate::manager::error::Error;
use crate::name::SnapshotName;
use crate::status::VolumeFault;

impl Manager {
    /// Deletes a volume that has no host. Fails if it has snapshots, unless those are to go too.
    /// Returns the path of its image if that is outside the pool, where it stays.
    pub fn delete(&self, name: &str, with_snapshots: bool) -> Result<Option<PathBuf>, Error> {
        if let Some(url) = &self.ceph_pool {
            let name = self.find(name)?.pool_name()?;
            return self.on_ceph(url, move |pool| pool.delete(&name, with_snapshots));
        }
        let deleted = self.take_out(name, with_snapshots, false);
        Ok(deleted.map_err(Error::without_force)?.0)
    }

    /// The same, but with `force` its hosts are disconnected. Also returns the trouble that it had.
    pub(in crate::manager) fn take_out(
        &self,
        name: &str,
        with_snapshots: bool,
        force: bool,
    ) -> Result<(Option<PathBuf>, Option<VolumeFault>), Error> {
        let (_operation, volume) = self.lock_volume(&self.operations, name)?;
        let (name, pool) = (volume.pool_name()?, self.pool()?);
        drop(volume);
        let _record = self.records.lock(name.as_str());
        let kept = pool.read_volume(&name)?.image;
        let family = lock(&self.catalog).family(name.as_str());
        for member in family.iter().filter(|_| !force) {
            let (name, hosts) = (
                member.spec.name.clone(),
                self.server.hosts(&member.subsystem),
            );
            if !hosts.is_empty() {
                return Err(Error::InUse { name, hosts });
            }
        }
        let snapshots = pool.snapshots(&name)?;
        if !snapshots.is_empty() && !with_snapshots {
            return Err(Error::HasSnapshots(name, snapshots.len()));
        }
        drop(family);
        snapshots
            .iter()
            .try_for_each(|it| self.release_snapshot(it))?;
        let closed = self.close(self.detach(name.as_str(), force)?, limits::SHUTDOWN);
        // A failed sync does not matter to data that is being deleted.
        let closed = closed.or_else(|error| match error {
            Error::Image(_) if kept.is_none() => Ok(None),
            error => Err(error),
        });
        let deleted = closed.and_then(|trouble| Ok(pool.delete_volume(&name).map(|()| trouble)?));
        match &deleted {
            Ok(_) => info!("{name}: deleted from the pool"),
            Err(_) if pool.volume_directory(&name).exists() => self.load(pool, &name),
            Err(_) => {}
        }
        Ok((kept, deleted?))
    }

    /// Deletes a snapshot that no host has open.
    pub fn delete_snapshot(&self, name: &SnapshotName) -> Result<(), Error> {
        if let Some(result) = self.on_ceph_snapshot(name, CephPool::delete_snapshot) {
            return result;
        }
        let (_record, volume) = self.lock_volume(&self.records, name.volume.as_str())?;
        volume.pool_name()?;
        self.release_snapshot(name).map_err(Error::without_force)?;
        self.pool()?.delete_snapshot(name)?;
        info!("{name}: deleted from the pool");
        Ok(())
    }

    /// Checks that a snapshot may be deleted, and stops serving it. One whose record is damaged may be.
    fn release_snapshot(&self, name: &SnapshotName) -> Result<(), Error> {
        match read_snapshot(self.pool()?, name) {
            Err(Error::Pool(error)) if !error.is_other_format() => {}
            read => drop(read?),
        }
        match self.detach(&name.to_string(), false) {
            Err(Error::UnknownVolume { .. }) => Ok(()),
            detached => self.close(detached?, limits::SHUTDOWN).map(drop),
        }
    }
}
