//! A volume that the manager serves, or whose image it waits for.

use std::sync::Arc;

use farblock_common::nqn::Nqn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::error::Error;
use super::storage::{Opened, Storage};
use super::watch_state::WatchState;

use crate::backend::missing::MissingBackend;
use crate::ceph::{Gateway, RbdVolume};
use crate::image::Image;
use crate::name::Name;
use crate::owner::Unstored;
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

impl Volume {
    pub(super) fn new(
        mut spec: VolumeSpec,
        origin: Origin,
        nqn: Nqn,
        opened: Option<Opened>,
    ) -> Self {
        let Some((storage, evicted)) = opened else {
            return Self::without_image(spec, origin, nqn, VolumeFault::Missing);
        };
        // The image exists now, and may grow.
        spec.image.size = None;
        if matches!(origin, Origin::Configuration | Origin::Request) {
            spec.policy.evicted = evicted;
        }
        let gateway = match &storage {
            Storage::Rbd { image, .. } => Some(image.controller_ids()),
            Storage::File { .. } => None,
        };
        let subsystem = SubsystemSpec {
            gateway,
            ..subsystem_spec(&spec, nqn)
        };
        let subsystem = Subsystem::new(subsystem, storage.backend(), storage.owner_store());
        Self {
            storage: Some(storage),
            ..Self::with_subsystem(spec, origin, subsystem)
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
        let subsystem = Subsystem::new(subsystem_spec(&spec, nqn), backend, Arc::new(Unstored));
        Self::with_subsystem(spec, origin, subsystem)
    }

    fn with_subsystem(spec: VolumeSpec, origin: Origin, subsystem: Arc<Subsystem>) -> Self {
        Self {
            subsystem,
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

    /// Its file or device.
    pub(super) fn image(&self) -> Result<&Image, Error> {
        match &self.storage {
            Some(Storage::File { image, .. }) => Ok(image),
            Some(Storage::Rbd { .. }) => Err(Error::OnCeph(self.spec.name.clone())),
            None => Err(Error::NoImage(self.spec.name.clone())),
        }
    }

    /// Its RBD image, if it has one open.
    pub(super) fn rbd(&self) -> Option<(&Arc<RbdVolume>, &Arc<Gateway>)> {
        match &self.storage {
            Some(Storage::Rbd { image, gateway }) => Some((image, gateway)),
            _ => None,
        }
    }

    /// Measures the image, records a truncation, and returns the volume's trouble. This may block.
    pub(super) fn inspect(&self) -> Option<VolumeFault> {
        let Some(Storage::File { image, backend, .. }) = &self.storage else {
            return self.subsystem.namespace.backend.fault();
        };
        backend.inspect();
        image.measure_space();
        let trouble = self.subsystem.namespace.backend.fault();
        if trouble == Some(VolumeFault::Truncated) {
            image.record_truncation();
        }
        trouble
    }

    pub(super) fn uuid(&self) -> Option<Uuid> {
        (self.storage.is_some()).then_some(self.subsystem.namespace.info.uuid)
    }

    pub(super) fn remove_image_if_new(&self) {
        self.image().into_iter().for_each(Image::remove_if_new);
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
        matches!(&self.storage, Some(Storage::File { backend, .. }) if backend.is_replaced())
    }
}

fn subsystem_spec(spec: &VolumeSpec, nqn: Nqn) -> SubsystemSpec {
    SubsystemSpec {
        name: spec.name.clone(),
        nqn,
        policy: spec.policy.clone(),
        one_sided: spec.one_sided,
        gateway: None,
    }
}
