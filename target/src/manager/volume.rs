//! A volume that the manager serves, or whose image it waits for.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use farblock_common::nqn::Nqn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::error::Error;
use super::evictions::EvictionFile;
use super::watch_state::WatchState;
use crate::backend::Backend;
use crate::backend::file::{BackingFile, FileBackend};
use crate::backend::missing::MissingBackend;
use crate::image::Image;
use crate::name::Name;
use crate::owner::{OwnerFile, OwnerStore, Unstored};
use crate::spec::{ImageSpec, VolumeSpec};
use crate::status::VolumeFault;
use crate::subsystem::{Subsystem, SubsystemSpec};

/// What asked for a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// The configuration, so [`Manager::reconcile`](super::Manager::reconcile) removes the volume
    /// once it is no longer listed.
    Configuration,
    /// A single request, such as an argument or a command.
    Request,
    /// The pool.
    Pool,
    /// A host, which has asked for one of the pool's snapshots.
    Snapshot,
}

#[derive(Clone)]
pub(super) struct Volume {
    pub(super) spec: Arc<VolumeSpec>,
    pub(super) origin: Origin,
    /// `None` while the image cannot be opened.
    pub(super) storage: Option<Storage>,
    /// Why the pool's record of it cannot be used.
    pub(super) damage: Option<Arc<str>>,
    pub(super) subsystem: Arc<Subsystem>,
    pub(super) watch: Arc<WatchState>,
}

/// An open image, and what belongs to it.
#[derive(Clone)]
pub(super) struct Storage {
    pub(super) image: Arc<Image>,
    pub(super) backend: Arc<FileBackend>,
    owners: Arc<OwnerFile>,
    /// What the state directory had on record when the image was opened.
    evicted: BTreeSet<Nqn>,
}

impl Storage {
    /// A failure removes an image that has just been created.
    pub(super) fn new(
        spec: &VolumeSpec,
        image: Image,
        state_directory: &Path,
    ) -> Result<Self, Error> {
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
        Ok(Self {
            backend,
            image,
            owners,
            evicted,
        })
    }

    /// Makes the data and the owner record durable, once no host is left.
    pub(super) fn sync(&self) -> Result<(), Error> {
        let synced = self.image.sync();
        self.owners.wait_until_stored();
        Ok(synced?)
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

impl Volume {
    pub(super) fn new(
        mut spec: VolumeSpec,
        origin: Origin,
        nqn: Nqn,
        storage: Option<Storage>,
    ) -> Self {
        let Some(storage) = storage else {
            return Self::without_image(spec, origin, nqn, VolumeFault::Missing);
        };
        // The image exists now, and may grow.
        spec.image.size = None;
        if matches!(origin, Origin::Configuration | Origin::Request) {
            spec.policy.evicted.clone_from(&storage.evicted);
        }
        let (backend, owners) = (storage.backend.clone(), storage.owners.clone());
        Self {
            storage: Some(storage),
            ..Self::with_backend(spec, origin, nqn, backend, owners)
        }
    }

    /// Stands in for a volume of the pool that cannot be served.
    pub(super) fn damaged(spec: VolumeSpec, nqn: Nqn, cause: &Error) -> Self {
        Self {
            damage: Some(cause.to_string().into()),
            ..Self::without_image(spec, Origin::Pool, nqn, VolumeFault::Damaged)
        }
    }

    fn without_image(spec: VolumeSpec, origin: Origin, nqn: Nqn, fault: VolumeFault) -> Self {
        let (path, read_only) = (spec.image.path.clone(), spec.image.read_only);
        let backend = Arc::new(MissingBackend {
            path,
            read_only,
            fault,
        });
        Self::with_backend(spec, origin, nqn, backend, Arc::new(Unstored))
    }

    fn with_backend(
        spec: VolumeSpec,
        origin: Origin,
        nqn: Nqn,
        backend: Arc<dyn Backend>,
        owner_store: Arc<dyn OwnerStore>,
    ) -> Self {
        let subsystem = SubsystemSpec {
            name: spec.name.clone(),
            nqn,
            policy: spec.policy.clone(),
            one_sided: spec.one_sided,
        };
        Self {
            subsystem: Subsystem::new(subsystem, backend, owner_store),
            spec: Arc::new(spec),
            origin,
            storage: None,
            damage: None,
            watch: Arc::default(),
        }
    }

    /// Its name, if it is a volume of the pool whose record could be used.
    pub(super) fn pool_name(&self) -> Result<Name, Error> {
        let name = self.spec.name.clone();
        match (self.origin, &self.damage) {
            (Origin::Pool, None) => Ok(name.parse()?),
            (Origin::Pool, Some(cause)) => Err(Error::Damaged {
                name,
                cause: cause.to_string(),
            }),
            (Origin::Snapshot, _) => Err(Error::IsSnapshot(name)),
            (Origin::Configuration | Origin::Request, _) => Err(Error::NotInPool(name)),
        }
    }

    pub(super) fn image(&self) -> Result<&Image, Error> {
        let storage = self.storage.as_ref();
        let image = storage.map(|storage| &*storage.image);
        image.ok_or_else(|| Error::NoImage(self.spec.name.clone()))
    }

    /// Measures the image, records a truncation, and returns the volume's trouble. This may block.
    pub(super) fn inspect(&self) -> Option<VolumeFault> {
        let Some(Storage { image, backend, .. }) = &self.storage else {
            return self.subsystem.namespace.backend.fault();
        };
        backend.inspect();
        image.measure_space();
        let trouble = backend.fault();
        if trouble == Some(VolumeFault::Truncated) {
            image.record_truncation();
        }
        trouble
    }

    pub(super) fn uuid(&self) -> Option<Uuid> {
        (self.storage.is_some()).then_some(self.subsystem.namespace.info.uuid)
    }

    pub(super) fn remove_image_if_new(&self) {
        self.storage.iter().for_each(|it| it.image.remove_if_new());
    }

    /// True if `configured` can take effect only when the image is opened again.
    pub(super) fn needs_reopening(&self, configured: &VolumeSpec) -> bool {
        let served = &self.spec;
        let image = ImageSpec {
            preallocate: served.image.preallocate,
            ..configured.image.clone()
        };
        (&served.image, &served.nqn, served.one_sided)
            != (&image, &configured.nqn, configured.one_sided)
            || self.is_replaced()
    }

    /// True once the image's path has been found to name another file.
    pub(super) fn is_replaced(&self) -> bool {
        (self.storage.as_ref()).is_some_and(|storage| storage.backend.is_replaced())
    }
}
