//! The snapshots of the pool on Ceph, which are librbd's own.

use std::io::ErrorKind;

use farblock_common::ceph::Snapshot;
use tracing::info;

use super::CephPool;
use super::entry::{self, Entry, Operation};
use crate::ceph::{CephError, ImageUrl, cannot};
use crate::manager::error::Error;
use crate::manager::terms::Taken;
use crate::name::{Name, SnapshotName};
use crate::spec::{ImageSpec, Nguid};
use crate::status::SnapshotStatus;

impl CephPool {
    pub(super) fn snapshots_of(&self, image: &ImageUrl) -> Result<Vec<Snapshot>, CephError> {
        self.store()
            .open(image, true)?
            .snapshots()
            .map_err(cannot(image, "examined"))
    }

    pub(super) fn find_snapshot(
        &self,
        image: &ImageUrl,
        name: &SnapshotName,
    ) -> Result<Snapshot, Error> {
        let mut snapshots = self.snapshots_of(image)?.into_iter();
        snapshots
            .find(|it| it.name == name.snapshot.as_str())
            .ok_or_else(|| Error::UnknownSnapshot(name.clone()))
    }

    fn describe_snapshots(&self, entry: &Entry) -> Result<Vec<SnapshotStatus>, CephError> {
        let url = entry.image(&self.store().url)?;
        let image = self.store().open(&url, true)?;
        let describe = |snapshot: Snapshot| {
            Ok(SnapshotStatus {
                volume: entry.volume.name.to_string(),
                size: snapshot.size,
                created: humantime::format_rfc3339_micros(image.time_of(&snapshot)?).to_string(),
                path: url.at(&snapshot.name).to_path(),
                name: snapshot.name,
            })
        };
        let described = image
            .snapshots()
            .and_then(|all| all.into_iter().map(describe).collect());
        described.map_err(cannot(&url, "examined"))
    }

    /// The snapshots of one volume or of all. Also returns why any others cannot be listed.
    pub(in crate::manager) fn snapshots(
        &self,
        volume: Option<Name>,
    ) -> Result<(Vec<SnapshotStatus>, Vec<Error>), Error> {
        let entries = match volume {
            Some(name) => vec![Ok(self.entry(&name)?)],
            None => self.store().list(entry::PREFIX)?.into_values().collect(),
        };
        let (mut snapshots, mut errors) = (Vec::new(), Vec::new());
        for entry in entries {
            match entry.and_then(|entry| self.describe_snapshots(&entry)) {
                Ok(found) => snapshots.extend(found),
                Err(error) => errors.push(error.into()),
            }
        }
        Ok((snapshots, errors))
    }

    /// Takes a snapshot, unless it exists. The gateway that owns the image holds its writes back meanwhile.
    pub(in crate::manager) fn snapshot(&self, name: &SnapshotName) -> Result<Taken, Error> {
        let entry = self.entry(&name.volume)?;
        if entry.is_held() {
            return Err(Error::Changing(name.volume.to_string()));
        }
        let nqn = entry.volume.nqn.for_snapshot(name.snapshot.as_str());
        nqn.map_err(|cause| Error::InvalidNqn {
            name: name.to_string(),
            cause,
        })?;
        let url = entry.image(&self.store().url)?;
        let changed = match self
            .store()
            .open(&url, false)?
            .create_snapshot(name.snapshot.as_str())
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            taken => taken
                .map(|()| true)
                .map_err(cannot(&url.at(name.snapshot.as_str()), "taken"))?,
        };
        if changed {
            info!("{name}: snapshot taken");
        }
        let snapshot = self
            .describe_snapshots(&entry)?
            .into_iter()
            .find(|it| it.name == name.snapshot.as_str());
        Ok(Taken {
            snapshot: snapshot.ok_or_else(|| Error::UnknownSnapshot(name.clone()))?,
            changed,
            pause_s: None,
        })
    }

    pub(in crate::manager) fn delete_snapshot(&self, name: &SnapshotName) -> Result<(), Error> {
        self.find_snapshot(&self.image(&name.volume)?, name)?;
        self.start(
            &name.volume,
            Operation::DeleteSnapshot {
                snapshot: name.snapshot.clone(),
            },
        )?;
        info!("{name}: deleted from the pool");
        Ok(())
    }

    pub(in crate::manager) fn roll_back(&self, name: &SnapshotName) -> Result<(), Error> {
        self.find_snapshot(&self.image(&name.volume)?, name)?;
        self.start(
            &name.volume,
            Operation::RollBack {
                snapshot: name.snapshot.clone(),
            },
        )?;
        info!("{}: rolled back to {name}", name.volume);
        Ok(())
    }

    /// The image to serve a snapshot from, unless it or its volume is being deleted.
    pub(in crate::manager) fn snapshot_image(
        &self,
        name: &SnapshotName,
    ) -> Result<ImageSpec, Error> {
        let entry = self.entry(&name.volume)?;
        match entry.operation() {
            Some(Operation::Delete { .. }) => Err(Error::Changing(name.to_string())),
            Some(Operation::DeleteSnapshot { snapshot }) if *snapshot == name.snapshot => {
                Err(Error::Changing(name.to_string()))
            }
            _ => Ok(ImageSpec {
                path: entry
                    .image(&self.store().url)?
                    .at(name.snapshot.as_str())
                    .to_path(),
                nguid: Nguid::Image,
                ..ImageSpec::default()
            }),
        }
    }
}
