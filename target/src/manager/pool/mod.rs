//! Serves the volumes of the pool, and carries out the commands that change it.

mod create;
mod delete;
mod load;
mod open_snapshots;
mod rollback;
mod snapshot;

use std::fs::File;

pub(super) use self::open_snapshots::OnDemand;
use super::Manager;
use super::ceph::CephPool;
use super::error::Error;
use crate::name::SnapshotName;
use crate::pool::{Pool, SnapshotRecord, cannot};
use crate::status::SnapshotStatus;

impl Manager {
    pub(super) fn pool(&self) -> Result<&Pool, Error> {
        self.pool.as_ref().ok_or(Error::NoPool)
    }

    /// Runs a command on a snapshot if the pool is on Ceph.
    fn on_ceph_snapshot<T: Send + 'static>(
        &self,
        name: &SnapshotName,
        command: fn(&CephPool, &SnapshotName) -> Result<T, Error>,
    ) -> Option<Result<T, Error>> {
        let (url, name) = (self.ceph_pool.as_ref()?, name.clone());
        let in_pool = self
            .find(name.volume.as_str())
            .and_then(|volume| volume.pool_name());
        Some(in_pool.and_then(|_| self.on_ceph(url, move |pool| command(pool, &name))))
    }

    /// The snapshots of one volume or of all, each volume's oldest first. Also returns why any others
    /// cannot be listed.
    pub fn snapshots(
        &self,
        volume: Option<&str>,
    ) -> Result<(Vec<SnapshotStatus>, Vec<Error>), Error> {
        let volume = volume.filter(|_| self.settings.pool.is_some());
        let volume = volume
            .map(|name| self.find(name)?.pool_name())
            .transpose()?;
        if let Some(url) = &self.ceph_pool {
            return self.on_ceph(url, |pool| pool.snapshots(volume));
        }
        let pool = self.pool()?;
        let volumes = match volume {
            Some(name) => vec![name],
            None => pool.volumes()?,
        };
        let (mut snapshots, mut errors) = (Vec::new(), Vec::new());
        for names in volumes.iter().map(|volume| pool.snapshots(volume)) {
            let names = names.map_err(|error| errors.push(error.into()));
            for name in names.unwrap_or_default() {
                match pool.read_snapshot(&name) {
                    Ok(record) => snapshots.push(describe(pool, &name, record)),
                    Err(error) if pool.has_snapshot(&name) => errors.push(error.into()),
                    // It has just been deleted.
                    Err(_) => {}
                }
            }
        }
        snapshots.sort_by(|a, b| (&a.volume, &a.created).cmp(&(&b.volume, &b.created)));
        Ok((snapshots, errors))
    }
}

fn describe(pool: &Pool, name: &SnapshotName, record: SnapshotRecord) -> SnapshotStatus {
    SnapshotStatus {
        volume: name.volume.to_string(),
        name: name.snapshot.to_string(),
        size: record.size,
        created: record.created,
        path: pool.snapshot_image(name),
    }
}

fn read_snapshot(pool: &Pool, name: &SnapshotName) -> Result<SnapshotRecord, Error> {
    if !pool.has_snapshot(name) {
        return Err(Error::UnknownSnapshot(name.clone()));
    }
    Ok(pool.read_snapshot(name)?)
}

/// Opens a snapshot's image, and checks its size.
fn open_snapshot_image(pool: &Pool, name: &SnapshotName) -> Result<File, Error> {
    let (record, path) = (read_snapshot(pool, name)?, pool.snapshot_image(name));
    let open = || {
        let file = File::open(&path)?;
        if file.metadata()?.len() != record.size {
            return Err(std::io::Error::other(
                "its size has changed since it was taken",
            ));
        }
        Ok(file)
    };
    Ok(open().map_err(cannot("read", &path))?)
}
