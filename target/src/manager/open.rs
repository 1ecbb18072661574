//! Opens images and starts to serve their volumes, now or once an image can be opened.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use farblock_common::mutex::lock;
use farblock_common::nqn::Nqn;
use farblock_common::shell::Operand;
use tracing::warn;

use super::catalog::Catalog;
use super::error::Error;
use super::pool::OnDemand;
use super::storage::{Opened, Storage};
use super::validate::{self, Listeners};
use super::volume::{Origin, Volume};
use super::{Manager, parallel};
use crate::backend::file::BackingFile;
use crate::ceph::ImageUrl;
use crate::image::{Image, ImageContext};
use crate::limits;
use crate::namespace::Throttle;
use crate::spec::VolumeSpec;

impl Manager {
    /// Opens volumes in order, and stops at an error. With [`wait_for_images`], one whose image
    /// cannot be opened, or whose disk does not answer, is left waiting for it.
    ///
    /// [`wait_for_images`]: crate::Settings::wait_for_images
    pub(super) fn open_all(
        self: &Arc<Self>,
        specs: &[&VolumeSpec],
        origin: Origin,
    ) -> Result<(), Error> {
        if self.settings.wait_for_images {
            return self.open_or_await(specs, origin);
        }
        (specs.iter()).try_for_each(|spec| self.open(spec, origin).map(drop))
    }

    /// Adds the volumes, and opens the images that can be opened soon.
    pub(super) fn open_or_await(
        self: &Arc<Self>,
        specs: &[&VolumeSpec],
        origin: Origin,
    ) -> Result<(), Error> {
        let waiting = specs.iter().map(|spec| self.await_image(spec, origin));
        let waiting = waiting.collect::<Result<Vec<_>, _>>()?;
        let attempt = |volume: &Volume| {
            let (manager, volume) = (Arc::clone(self), volume.clone());
            move || (volume.spec.name.clone(), manager.try_first_open(&volume))
        };
        let attempts = waiting.iter().map(attempt).collect();
        let mut results = BTreeMap::from_iter(parallel::run_all(attempts, limits::IMAGE_ANSWER));
        for Volume { spec, watch, .. } in &waiting {
            match results.remove(&spec.name) {
                Some(result) => result?,
                None => watch.report(&spec.name, &Error::NoAnswer(spec.image.path.clone())),
            }
        }
        Ok(())
    }

    /// Opens a volume's image, however long that takes, and serves it.
    pub(super) fn open(&self, spec: &VolumeSpec, origin: Origin) -> Result<Volume, Error> {
        let nqn = validate::check_volume(spec, origin, &Listeners::of(&self.settings.listen))?;
        lock(&self.catalog).reserve(&spec.name, &nqn)?;
        self.open_reserved(spec, origin, nqn)
    }

    /// The same for a volume whose name is reserved. A failure frees the name.
    pub(super) fn open_reserved(
        &self,
        spec: &VolumeSpec,
        origin: Origin,
        nqn: Nqn,
    ) -> Result<Volume, Error> {
        let _creating = spec.image.size.map(|_| self.creating.read());
        let opened = self.open_storage(spec, origin);
        let mut catalog = lock(&self.catalog);
        let volume = opened.map(|storage| Volume::new(spec.clone(), origin, nqn, Some(storage)));
        let served = volume.and_then(|volume| self.attach(&mut catalog, volume));
        served.inspect_err(|_| catalog.release(&spec.name))
    }

    /// Adds a volume without its image. The watch leaves it alone until [`Self::try_first_open`] has
    /// ended.
    pub(super) fn await_image(&self, spec: &VolumeSpec, origin: Origin) -> Result<Volume, Error> {
        let nqn = validate::check_volume(spec, origin, &Listeners::of(&self.settings.listen))?;
        let mut catalog = lock(&self.catalog);
        catalog.reserve(&spec.name, &nqn)?;
        let volume = Volume::new(spec.clone(), origin, nqn, None);
        *lock(&volume.watch.busy_since) = Some(Instant::now());
        let attached = self.attach(&mut catalog, volume);
        attached.inspect_err(|_| catalog.release(&spec.name))
    }

    /// Fails only for an error that waiting cannot cure.
    pub(super) fn try_first_open(&self, waiting: &Volume) -> Result<(), Error> {
        let opened = self.open_awaited(waiting);
        *lock(&waiting.watch.busy_since) = None;
        match opened {
            Err(error) if error.may_pass() => waiting.watch.report(&waiting.spec.name, &error),
            result => result?,
        }
        Ok(())
    }

    /// Opens the image of a volume that has been waiting for it, and serves that in its place.
    pub(super) fn open_awaited(&self, waiting: &Volume) -> Result<(), Error> {
        let _creating = waiting.spec.image.size.map(|_| self.creating.read());
        self.serve_awaited(waiting, self.open_storage(&waiting.spec, waiting.origin)?)
    }

    /// Serves an open image in the place of the volume that has been waiting for it.
    pub(super) fn serve_awaited(&self, waiting: &Volume, storage: Opened) -> Result<(), Error> {
        let mut catalog = lock(&self.catalog);
        // A reload may have removed the volume meanwhile, or changed its hosts.
        let current = catalog.get(&waiting.spec.name);
        let current = current.filter(|it| Arc::ptr_eq(&it.subsystem, &waiting.subsystem));
        let current = current.ok_or_else(|| Error::Changing(waiting.spec.name.clone()))?;
        let (spec, nqn) = (
            VolumeSpec::clone(&current.spec),
            current.subsystem.nqn.clone(),
        );
        let volume = Volume::new(spec, current.origin, nqn, Some(storage));
        self.attach(&mut catalog, volume).map(drop)
    }

    pub(super) fn image_context(&self, spec: &VolumeSpec) -> ImageContext<'_> {
        ImageContext {
            state_directory: &self.settings.state_directory,
            lockable: self.server.registrable(),
            exposed: spec.one_sided.is_some(),
        }
    }

    fn open_storage(&self, spec: &VolumeSpec, origin: Origin) -> Result<Opened, Error> {
        let path = &spec.image.path;
        if let Some(url) = ImageUrl::parse(path)? {
            let gateway = self.gateway(&url.pool)?;
            return Storage::open_rbd(spec, url, gateway);
        } else if matches!(origin, Origin::Configuration | Origin::Request)
            && self.pool.as_ref().is_some_and(|pool| pool.owns(path))
        {
            return Err(Error::WithinPool(path.clone()));
        }
        let name = &spec.name;
        let image = Image::open(&spec.image_to_open(), &self.image_context(spec))?;
        if image.has_failed_sync() {
            warn!(
                "{name}: a sync failed earlier; flushes fail until `farblock volume clear {}`",
                Operand(name)
            );
        }
        Storage::of_file(spec, image, &self.settings.state_directory)
    }

    pub(super) fn attach(&self, catalog: &mut Catalog, volume: Volume) -> Result<Volume, Error> {
        (catalog.insert(volume.clone())).inspect_err(|_| volume.remove_image_if_new())?;
        let (name, subsystem) = (&volume.spec.name, &volume.subsystem);
        if volume.origin == Origin::Pool {
            (subsystem.snapshots).get_or_init(|| OnDemand::new(self.this.clone(), name));
        }
        // A snapshot counts against its volume's limits.
        let parent = name
            .split_once('@')
            .and_then(|(parent, _)| catalog.get(parent));
        subsystem.namespace.set_throttle(match parent {
            Some(parent) => parent.subsystem.namespace.throttle(),
            None => Throttle::new(volume.spec.limits, Instant::now()),
        });
        self.server.attach(Arc::clone(subsystem));
        volume
            .rbd()
            .inspect(|(image, gateway)| gateway.serve(image, subsystem));
        Ok(volume)
    }
}
