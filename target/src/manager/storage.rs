//! An open image of any kind, and the records that belong to it.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use farblock_common::nqn::Nqn;
use uuid::Uuid;

use super::error::Error;
use super::evictions::EvictionFile;
use crate::backend::Backend;
use crate::backend::file::{BackingFile, FileBackend};
use crate::ceph::{Evicted, Gateway, ImageUrl, RbdVolume};
use crate::image::Image;
use crate::owner::{OwnerFile, OwnerStore};
use crate::spec::VolumeSpec;

#[derive(Clone)]
pub(super) enum Storage {
    File {
        image: Arc<Image>,
        backend: Arc<FileBackend>,
        owners: Arc<OwnerFile>,
    },
    Rbd {
        image: Arc<RbdVolume>,
        gateway: Arc<Gateway>,
    },
}

/// Storage that has just been opened, and the evicted hosts that were on record for it.
pub(super) type Opened = (Storage, BTreeSet<Nqn>);

impl Storage {
    /// A failure removes an image that has just been created.
    pub(super) fn of_file(
        spec: &VolumeSpec,
        image: Image,
        state_directory: &Path,
    ) -> Result<Opened, Error> {
        let (name, uuid) = (&spec.name, image.info().uuid);
        let owner_directory = spec.owner_directory.as_deref().unwrap_or(state_directory);
        let records = open_owner_file(name, uuid, owner_directory).and_then(|owners| {
            Ok((
                Arc::new(owners),
                EvictionFile::of(state_directory, name, uuid).read()?,
            ))
        });
        let (owners, evicted) = records.inspect_err(|_| image.remove_if_new())?;
        let image = Arc::new(image);
        let backend = FileBackend::new(name, image.clone());
        // The image may have a truncation on record.
        backend.inspect();
        Ok((
            Self::File {
                image,
                backend,
                owners,
            },
            evicted,
        ))
    }

    pub(super) fn open_rbd(
        spec: &VolumeSpec,
        url: ImageUrl,
        gateway: Arc<Gateway>,
    ) -> Result<Opened, Error> {
        let image = gateway.open(url, spec)?;
        let (store, key) = (gateway.store().clone(), image.evicted_key());
        let evicted = gateway.while_reachable(move || store.get::<Evicted>(&key))??;
        Ok((
            Self::Rbd { image, gateway },
            evicted.unwrap_or_default().hosts,
        ))
    }

    pub(super) fn backend(&self) -> Arc<dyn Backend> {
        match self {
            Self::File { backend, .. } => backend.clone(),
            Self::Rbd { image, .. } => image.backend(),
        }
    }

    pub(super) fn owner_store(&self) -> Arc<dyn OwnerStore> {
        match self {
            Self::File { owners, .. } => owners.clone(),
            Self::Rbd { image, .. } => image.owner_store(),
        }
    }

    /// Makes the data and the owner record durable once no host is left, and lets another gateway
    /// have the image.
    pub(super) fn close(&self) -> Result<(), Error> {
        match self {
            Self::File { image, owners, .. } => {
                let synced = image.sync();
                owners.wait_until_stored();
                Ok(synced?)
            }
            // Its data is durable, and a lock that cannot be released is broken by the next gateway.
            Self::Rbd { image, gateway } => {
                let image = Arc::clone(image);
                drop(gateway.while_reachable(move || image.close()));
                Ok(())
            }
        }
    }
}

pub(super) fn open_owner_file(
    name: &str,
    uuid: Uuid,
    state_directory: &Path,
) -> Result<OwnerFile, Error> {
    let path = OwnerFile::path(state_directory, uuid);
    OwnerFile::open(path.clone(), name).map_err(|cause| Error::OwnerRecord {
        name: name.into(),
        path,
        cause,
    })
}
