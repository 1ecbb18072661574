//! The volumes of a target, and the names that they and those on their way in or out have taken.

use std::collections::{BTreeMap, BTreeSet};

use farblock_common::nqn::Nqn;
use uuid::Uuid;

use super::error::Error;
use super::volume::Volume;
use crate::limits;
use crate::name::SnapshotName;

/// The names and NQNs that are taken.
#[derive(Default)]
pub(super) struct Names {
    nqns: BTreeMap<String, Nqn>,
    by_nqn: BTreeMap<Nqn, String>,
    /// How many of them are snapshots'.
    snapshots: usize,
}

impl Names {
    pub(super) fn insert(&mut self, name: &str, nqn: &Nqn) -> Result<(), Error> {
        let is_snapshot = SnapshotName::is_one(name);
        if is_snapshot && self.snapshots >= limits::OPEN_SNAPSHOTS {
            return Err(Error::TooManySnapshots);
        } else if !is_snapshot && self.nqns.len() - self.snapshots >= limits::VOLUMES {
            return Err(Error::TooManyVolumes);
        } else if self.nqns.contains_key(name) {
            return Err(Error::SameName(name.into()));
        } else if let Some(first) = self.by_nqn.get(nqn) {
            return Err(Error::SameNqn {
                first: first.clone(),
                second: name.into(),
            });
        }
        self.nqns.insert(name.into(), nqn.clone());
        self.by_nqn.insert(nqn.clone(), name.into());
        self.snapshots += usize::from(is_snapshot);
        Ok(())
    }

    pub(super) fn remove(&mut self, name: &str) {
        if let Some(nqn) = self.nqns.remove(name) {
            self.by_nqn.remove(&nqn);
            self.snapshots -= usize::from(SnapshotName::is_one(name));
        }
    }

    /// Fails if hosts find another volume by the last part of this NQN. Its URL would stop working.
    fn check_short_name(&self, name: &str, nqn: &Nqn) -> Result<(), Error> {
        let short = nqn.short_name();
        match self.nqns.get(&short) {
            Some(other) if short != name && other != nqn && other.short_name() == short => {
                Err(Error::SameShortName {
                    first: short,
                    second: name.into(),
                })
            }
            _ => Ok(()),
        }
    }
}

/// A name is reserved before its image is opened, and until that is closed. No lock is held
/// meanwhile, so a disk that stalls delays only the requests for its own volumes.
#[derive(Default)]
pub(super) struct Catalog {
    names: Names,
    volumes: BTreeMap<String, Volume>,
    by_uuid: BTreeMap<Uuid, String>,
    /// True once hosts may have been given the volumes' URLs.
    pub(super) is_announced: bool,
    /// True once the target is stopping.
    pub(super) is_closed: bool,
}

impl Catalog {
    pub(super) fn reserve(&mut self, name: &str, nqn: &Nqn) -> Result<(), Error> {
        if self.is_changing(name) {
            return Err(Error::Changing(name.into()));
        } else if self.is_announced {
            self.names.check_short_name(name, nqn)?;
        }
        self.names.insert(name, nqn)
    }

    /// True while the image of the volume with this name is being opened or closed.
    pub(super) fn is_changing(&self, name: &str) -> bool {
        self.names.nqns.contains_key(name) && !self.volumes.contains_key(name)
    }

    /// Frees the name of a volume that is not in the catalog.
    pub(super) fn release(&mut self, name: &str) {
        self.names.remove(name);
    }

    /// Adds a volume whose name is reserved, or puts it in the place of one that had no image.
    pub(super) fn insert(&mut self, volume: Volume) -> Result<(), Error> {
        let name = volume.spec.name.clone();
        if self.is_closed {
            return Err(Error::Stopping);
        }
        if let Some(uuid) = volume.uuid() {
            self.check_uuid(&name, uuid)?;
            self.by_uuid.insert(uuid, name.clone());
        }
        self.volumes.insert(name, volume);
        Ok(())
    }

    /// Fails if the volume called `name` cannot have this UUID.
    pub(super) fn check_uuid(&self, name: &str, uuid: Uuid) -> Result<(), Error> {
        self.by_uuid.get(&uuid).map_or(Ok(()), |first| {
            Err(Error::SameUuid {
                first: first.clone(),
                second: name.into(),
            })
        })
    }

    /// A volume and its open snapshots.
    pub(super) fn family(&mut self, name: &str) -> Vec<Volume> {
        self.family_mut(name).map(|volume| volume.clone()).collect()
    }

    pub(super) fn family_mut(&mut self, name: &str) -> impl Iterator<Item = &mut Volume> {
        // `A` follows `@`.
        let candidates = self.volumes.range_mut(name.to_owned()..format!("{name}A"));
        let is_member = move |key: &str| key.split('@').next() == Some(name);
        candidates.filter_map(move |(key, volume)| is_member(key).then_some(volume))
    }

    /// Takes a volume out. Its name stays reserved.
    pub(super) fn remove(&mut self, name: &str) -> Option<Volume> {
        let volume = self.volumes.remove(name)?;
        volume
            .uuid()
            .inspect(|uuid| drop(self.by_uuid.remove(uuid)));
        Some(volume)
    }

    pub(super) fn get(&self, name: &str) -> Option<&Volume> {
        self.volumes.get(name)
    }

    pub(super) fn get_mut(&mut self, name: &str) -> Option<&mut Volume> {
        self.volumes.get_mut(name)
    }

    /// The volume with this short name or NQN.
    pub(super) fn find(&self, name: &str) -> Result<&Volume, Error> {
        let by_nqn = || self.get(self.names.by_nqn.get(&Nqn::new(name).ok()?)?);
        (self.get(name).or_else(by_nqn)).ok_or_else(|| Error::UnknownVolume {
            name: name.into(),
            known: self.volumes.keys().cloned().collect(),
        })
    }

    pub(super) fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.volumes.values()
    }

    pub(super) fn volume_names(&self) -> BTreeSet<String> {
        self.volumes.keys().cloned().collect()
    }
}
