//! Serves a snapshot, as a read-only volume, from when a host asks for it until it has no host.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use farblock_common::helper::{Helper, Job};
use farblock_common::mutex::lock;
use tracing::warn;

use super::read_snapshot;
use crate::limits;
use crate::manager::Manager;
use crate::manager::ceph::CephPool;
use crate::manager::error::Error;
use crate::manager::volume::{Origin, Volume};
use crate::name::SnapshotName;
use crate::spec::{ImageSpec, VolumeSpec};
use crate::subsystem::SnapshotOpener;

type Request = (SnapshotName, Box<dyn FnOnce(bool) + Send>);

/// Opens one volume's snapshots, on a thread of its own.
pub(in crate::manager) struct OnDemand {
    manager: Weak<Manager>,
    volume: String,
    helper: Helper,
    requests: Mutex<VecDeque<Request>>,
}

impl OnDemand {
    pub(in crate::manager) fn new(manager: Weak<Manager>, volume: &str) -> Arc<Self> {
        Arc::new(Self {
            manager,
            volume: volume.into(),
            helper: Helper::default(),
            requests: Mutex::default(),
        })
    }
}

impl SnapshotOpener for OnDemand {
    fn open(self: Arc<Self>, snapshot: &str, done: Box<dyn FnOnce(bool) + Send>) {
        let mut requests = lock(&self.requests);
        match format!("{}@{snapshot}", self.volume).parse() {
            // While the disk stalls, hosts give up and ask again.
            Ok(name) if requests.len() < limits::CONTROLLERS => requests.push_back((name, done)),
            _ => return done(false),
        }
        drop(requests);
        self.helper.submit(self.clone());
    }
}

impl Job for OnDemand {
    fn run(&self) {
        let request = lock(&self.requests).pop_front();
        if let Some(((name, done), manager)) = request.zip(self.manager.upgrade()) {
            let opened = manager.open_snapshot(&name);
            done(
                opened
                    .inspect_err(|error| warn!("cannot serve {name}: {error}"))
                    .is_ok(),
            );
        }
    }
}

impl Manager {
    /// Serves a snapshot to its volume's hosts, unless it is served.
    fn open_snapshot(&self, name: &SnapshotName) -> Result<(), Error> {
        let (_record, volume) = self.lock_volume(&self.records, name.volume.as_str())?;
        let served_as = name.to_string();
        if lock(&self.catalog).get(&served_as).is_some() {
            return Ok(());
        }
        let image = self
            .on_ceph_snapshot(name, CephPool::snapshot_image)
            .unwrap_or_else(|| {
                let (pool, record) = (self.pool()?, read_snapshot(self.pool()?, name)?);
                Ok(ImageSpec {
                    path: pool.snapshot_image(name),
                    size: Some(record.size),
                    uuid: Some(record.uuid),
                    ..ImageSpec::default()
                })
            })?;
        let nqn = volume.subsystem.nqn.for_snapshot(name.snapshot.as_str());
        let nqn = nqn.map_err(|cause| Error::InvalidNqn {
            name: served_as.clone(),
            cause,
        })?;
        let spec = VolumeSpec {
            name: served_as,
            nqn: Some(nqn.clone()),
            image: ImageSpec {
                read_only: true,
                block_size: volume.spec.image.block_size,
                ..image
            },
            policy: volume.spec.policy.clone(),
            limits: volume.spec.limits,
            ..VolumeSpec::default()
        };
        lock(&self.catalog).reserve(&spec.name, &nqn)?;
        self.open_reserved(&spec, Origin::Snapshot, nqn).map(drop)
    }

    /// Stops serving a snapshot that had no controller at the last call either.
    pub(in crate::manager) fn close_if_unused(&self, snapshot: &Volume) {
        let (name, is_unused) = (
            &snapshot.spec.name,
            self.server.is_unused(&snapshot.subsystem),
        );
        if !(snapshot.watch.was_unused.swap(is_unused, Relaxed) && is_unused) {
            return;
        }
        let _record = self.records.lock(name.split('@').next().unwrap_or(name));
        let mut catalog = lock(&self.catalog);
        let is_current = catalog
            .get(name)
            .is_some_and(|it| Arc::ptr_eq(&it.subsystem, &snapshot.subsystem));
        if is_current && self.server.detach_if_unused(&snapshot.subsystem) {
            catalog.remove(name);
            catalog.release(name);
        }
    }
}
