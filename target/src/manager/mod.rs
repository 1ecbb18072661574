//! The one owner of what a target serves. Every command and every reload goes through it.

mod catalog;
mod ceph;
mod error;
mod evictions;
mod name_locks;
mod open;
mod parallel;
mod pool;
mod preflight;
mod reconcile;
mod set;
mod storage;
mod terms;
mod update;
mod validate;
mod volume;
mod watch;
mod watch_state;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, RwLock, Weak};
use std::time::Duration;

use farblock_common::mutex::lock;

use self::catalog::Catalog;
pub use self::error::{Error, OneSidedNeed};
use self::name_locks::{NameGuard, NameLocks};
pub use self::preflight::Finding;
pub use self::reconcile::Change;
pub use self::terms::{Content, Taken};
pub use self::update::Update;

use self::storage::Storage;
pub use self::volume::Origin;
use self::volume::Volume;
use crate::backend::file::BackingFile;
use crate::ceph::{Gateways, PoolUrl, Store};
use crate::image;
use crate::limits;
use crate::pool::Pool;
use crate::server::{Server, ServerError};
use crate::spec::{Policy, Settings, VolumeSpec};
use crate::status::{ListenerStatus, TargetStatus, VolumeFault, VolumeStatus};

/// Opens images, and serves them as volumes. A volume is named by its short name or by its NQN.
pub struct Manager {
    this: Weak<Self>,
    settings: Settings,
    server: Server,
    /// Its pool, if that is a directory.
    pool: Option<Pool>,
    /// Its pool, if that is on Ceph.
    ceph_pool: Option<PoolUrl>,
    gateways: Gateways,
    /// The Ceph pools whose records a thread follows.
    followed: Mutex<BTreeSet<PoolUrl>>,
    /// Never held while a disk is waited for.
    catalog: Mutex<Catalog>,
    /// Shared while an image may be created, so that a shutdown leaves none half created.
    creating: RwLock<()>,
    /// Held for the whole of a reconciliation.
    reconciling: Mutex<()>,
    /// Held while a volume's image is created, resized, copied, replaced or deleted.
    operations: NameLocks,
    /// Held while a volume's record changes, or one of its snapshots is opened or closed. It is taken
    /// after `operations`, and never for a whole copy, so that an eviction need not wait for one.
    records: NameLocks,
}

impl Manager {
    /// Checks the volumes against each other and against the listeners, without opening any.
    pub fn check(settings: &Settings, volumes: &[VolumeSpec]) -> Result<(), Error> {
        validate::check_all(settings, volumes)
    }

    /// Checks that the pool, if there is one, exists or could be created.
    pub fn check_pool(settings: &Settings) -> Result<(), Error> {
        let Some(path) = &settings.pool else {
            return Ok(());
        };
        match PoolUrl::parse(path)? {
            Some(_) if settings.wait_for_images => Ok(()),
            Some(url) => Ok(Store::connect(&settings.ceph, &url).map(drop)?),
            None => Ok(Pool::check(path)?),
        }
    }

    /// Checks that only this machine can reach the listeners, as suits a target that allows no host.
    pub fn check_private(settings: &Settings) -> Result<(), Error> {
        validate::check_loopback(&settings.listen)
    }

    /// Checks the volumes' images, and returns the errors that the target would wait out.
    ///
    /// With `running`, the status of the targets that run now, it also checks that each image which
    /// they do not serve can be locked.
    pub fn check_images(
        settings: &Settings,
        volumes: &[VolumeSpec],
        running: Option<&[TargetStatus]>,
    ) -> Result<Vec<Finding>, Finding> {
        let served = running.map(|all| all.iter().flat_map(|it| &it.volumes).collect::<Vec<_>>());
        preflight::check_images(settings, volumes.iter().enumerate(), served.as_deref())
    }

    /// Checks the images that [`Self::reconcile`] would open. It touches no other, whose disk may
    /// have stalled.
    pub fn check_new_images(
        self: &Arc<Self>,
        configured: &[VolumeSpec],
    ) -> Result<Vec<Finding>, Finding> {
        watch::look_at_all(self);
        let is_new = |(_, spec): &(usize, &VolumeSpec)| {
            (lock(&self.catalog).get(&spec.name)).is_none_or(|it| it.needs_reopening(spec))
        };
        preflight::check_images(
            &self.settings,
            configured.iter().enumerate().filter(is_new),
            None,
        )
    }

    /// Opens the volumes and starts serving them. A failure leaves no new image behind.
    pub fn start(
        settings: Settings,
        volumes: &[VolumeSpec],
        origin: Origin,
    ) -> Result<Arc<Self>, Error> {
        Self::check(&settings, volumes)?;

        let server = Server::start(&settings)?;
        let ceph_pool = settings
            .pool
            .as_deref()
            .map(PoolUrl::parse)
            .transpose()?
            .flatten();
        let directory = settings.pool.as_deref().filter(|_| ceph_pool.is_none());
        let pool = directory.map(Pool::open).transpose()?;
        let manager = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            gateways: Gateways::new(settings.ceph.clone(), server.runtime()),
            followed: Mutex::default(),
            settings,
            server,
            pool,
            ceph_pool,
            operations: NameLocks::default(),
            records: NameLocks::default(),
            catalog: Mutex::default(),
            creating: RwLock::default(),
            reconciling: Mutex::default(),
        });
        let started = (manager.open_all(&volumes.iter().collect::<Vec<_>>(), origin))
            .and_then(|()| manager.load_pool())
            .and_then(|()| Ok(watch::start(&manager).map_err(ServerError::Thread)?))
            .and_then(|()| Ok(manager.server.listen()?));
        let mut catalog = lock(&manager.catalog);
        (catalog.is_announced, catalog.is_closed) = (true, started.is_err());
        let failed: Vec<_> = catalog
            .volumes()
            .filter(|_| started.is_err())
            .cloned()
            .collect();
        drop(catalog);
        if started.is_err() {
            failed.iter().for_each(Volume::remove_image_if_new);
            // Another gateway would otherwise have to wait for this one's locks.
            let on_ceph = failed.iter().filter(|it| it.rbd().is_some());
            on_ceph
                .flat_map(|it| &it.storage)
                .for_each(|storage| drop(storage.close()));
            manager.gateways.leave();
        }
        started.map(|()| manager)
    }

    /// See [`Server::lost_thread`].
    pub fn lost_thread(&self) -> Option<&str> {
        self.server.lost_thread()
    }

    /// Stops listening, and closes the connections of the threads that are left. An exit would not do
    /// that while a lost thread is stuck in the kernel.
    pub fn abandon(&self) {
        self.server.shutdown(Duration::from_secs(1));
    }

    /// Opens a volume and starts serving it, until the target stops.
    pub fn add(&self, spec: &VolumeSpec) -> Result<(), Error> {
        self.open(spec, Origin::Request).map(drop)
    }

    /// Stops serving a volume, and syncs its image. Fails if it has hosts, unless `force` is set.
    /// Returns what had asked for the volume, and the trouble that it had at its end.
    ///
    /// The pool forgets a volume whose image is kept elsewhere. Its other volumes can only be deleted.
    pub fn remove(&self, name: &str, force: bool) -> Result<(Origin, Option<VolumeFault>), Error> {
        if let volume @ Volume {
            origin: Origin::Pool,
            ..
        } = self.find(name)?
        {
            if let Some(url) = &self.ceph_pool {
                let name = volume.pool_name()?;
                return self
                    .on_ceph(url, move |pool| pool.forget(&name, force))
                    .map(|()| (Origin::Pool, None));
            } else if volume.spec.owner_directory.is_some() {
                return Err(Error::InPool(volume.spec.name.clone()));
            }
            drop(volume);
            return Ok((Origin::Pool, self.take_out(name, false, force)?.1));
        }
        let volume = self.detach(name, force)?;
        let origin = volume.origin;
        let trouble = self.close(volume, limits::SHUTDOWN)?;
        Ok((origin, trouble))
    }

    /// Makes the volumes match a configuration, and returns what changed. After an error, the
    /// volumes are as they were.
    pub fn reconcile(self: &Arc<Self>, configured: &[VolumeSpec]) -> Result<Vec<Change>, Error> {
        let _reconciling = lock(&self.reconciling);
        reconcile::run(self, configured)
    }

    /// Grows a volume to `size`, or else to the size that its image now has.
    pub fn resize(&self, name: &str, size: Option<u64>) -> Result<(), Error> {
        let (_operation, volume) = self.lock_volume(&self.operations, name)?;
        if let Some((image, gateway)) = volume.rbd() {
            let (image, shared) = (Arc::clone(image), Arc::clone(gateway));
            return Ok(gateway.while_reachable(move || {
                size.map_or(Ok(()), |size| image.grow(size))?;
                // The gateway that owns the image must know its size before a host does.
                shared.wait_until_applied(shared.store().touch()?)?;
                image.follow_size(true)
            })??);
        }
        let image = volume.image()?;
        if image.path_fault().is_some() {
            return Err(Error::ImageGone(name.into()));
        }
        image.grow(size)?;
        image.measure_space();
        self.server.announce_resize(&volume.subsystem);
        Ok(())
    }

    /// Lets a volume work again after a failed sync or a truncation. Returns the trouble that it
    /// still has.
    pub fn clear(self: &Arc<Self>, name: &str) -> Result<Option<VolumeFault>, Error> {
        let volume = self.find(name)?;
        if let Some((image, _)) = volume.rbd() {
            if volume.inspect().is_some() {
                image.abandon();
            }
            return Ok(None);
        }
        let image = volume.image()?;
        if image.has_failed_sync() {
            // Hosts read the cache epoch when they connect, and so learn what they may have lost.
            (self.server).disconnect(&volume.subsystem, "a failed sync is being cleared");
        }
        image.clear_failed_sync()?;
        // A lingering volume would admit all its configured hosts again.
        if image.is_truncated() && !self.server.volume_status(&volume.subsystem).lingering {
            self.reopen_truncated(volume)?;
        }
        Ok(self.find(name)?.inspect())
    }

    /// The image's mapping and its registrations have lost their pages, so it must be opened anew.
    fn reopen_truncated(self: &Arc<Self>, volume: Volume) -> Result<(), Error> {
        image::check(
            &volume.spec.image_to_open(),
            &self.image_context(&volume.spec),
        )?;
        volume.image()?.clear_truncation()?;
        let name = volume.spec.name.clone();
        drop(volume);
        // A reload must not change the hosts of a volume that is then opened with the old ones.
        let _reconciling = lock(&self.reconciling);
        let _guards = (self.operations.lock(&name), self.records.lock(&name));
        let volume = self.detach(&name, true)?;
        let (spec, origin) = (Arc::clone(&volume.spec), volume.origin);
        let closed = self.close(volume, limits::SHUTDOWN);
        self.open_or_await(&[&spec], origin).and(closed.map(drop))
    }

    /// The status of the whole target. Never waits for a disk.
    pub fn status(&self) -> TargetStatus {
        TargetStatus {
            pool: self.settings.pool.clone(),
            ..self.server.status()
        }
    }

    /// The status of one volume, and who may use it. Never waits for a disk.
    pub fn describe(&self, name: &str) -> Result<(VolumeStatus, Policy), Error> {
        let volume = self.find(name)?;
        Ok((
            self.server.volume_status(&volume.subsystem),
            volume.spec.policy.clone(),
        ))
    }

    /// The volumes, without open snapshots. Their space is measured first, as far as their disks answer.
    pub fn list(self: &Arc<Self>) -> Vec<VolumeStatus> {
        watch::look_at_all(self);
        let mut volumes = self.server.status().volumes;
        volumes.retain(|volume| !volume.is_snapshot());
        volumes
    }

    /// The listeners, in the order of the settings.
    pub fn listeners(&self) -> Vec<ListenerStatus> {
        self.server.listeners()
    }

    /// Stops listening, finishes what is in flight, and syncs every image.
    pub fn shutdown(self: &Arc<Self>) -> Result<(), Error> {
        self.server.shutdown(limits::SHUTDOWN);
        lock(&self.catalog).is_closed = true;

        let mut catalog = lock(&self.catalog);
        let names = catalog.volume_names();
        let volumes: Vec<_> = names
            .iter()
            .filter_map(|name| catalog.remove(name))
            .collect();
        drop(catalog);
        // Neither a failure nor a stalled disk may keep the other images from being synced.
        let close = |volume| {
            let manager = Arc::clone(self);
            move || manager.close(volume, Duration::ZERO).map(drop)
        };
        let results = parallel::run_all(volumes.into_iter().map(close).collect(), Duration::MAX);
        self.gateways.leave();
        drop(self.creating.write());
        results.into_iter().collect()
    }

    fn find(&self, name: &str) -> Result<Volume, Error> {
        lock(&self.catalog).find(name).cloned()
    }

    /// Finds a volume once its lock in `locks` is held.
    fn lock_volume<'a>(
        &self,
        locks: &'a NameLocks,
        name: &str,
    ) -> Result<(NameGuard<'a>, Volume), Error> {
        let short_name = self
            .find(name)
            .map_or(name.into(), |it| it.spec.name.clone());
        let guard = locks.lock(&short_name);
        Ok((guard, self.find(&short_name)?))
    }

    /// Stops serving a volume. The caller must [`close`](Self::close) it.
    fn detach(&self, name: &str, force: bool) -> Result<Volume, Error> {
        let mut catalog = lock(&self.catalog);
        let volume = catalog.find(name)?.clone();
        (self.server.detach(&volume.subsystem, force)).map_err(|hosts| Error::InUse {
            name: name.into(),
            hosts,
        })?;
        catalog.remove(&volume.spec.name);
        Ok(volume)
    }

    /// Waits for the queues of a volume that is no longer served to drain, syncs and closes its
    /// image, and frees its name. Returns the trouble that it had.
    fn close(&self, volume: Volume, timeout: Duration) -> Result<Option<VolumeFault>, Error> {
        let name = volume.spec.name.clone();
        let closed = if self.server.drain(&volume.subsystem, timeout) {
            let synced = volume.storage.iter().try_for_each(Storage::close);
            let trouble = volume.inspect();
            synced.map(|()| trouble)
        } else {
            Err(Error::Stalled(name.clone()))
        };
        drop(volume);
        lock(&self.catalog).release(&name);
        closed
    }
}
