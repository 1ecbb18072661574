//! Makes a target's volumes match its configuration, or else leaves them as they were.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use farblock_common::mutex::lock;
use serde::{Deserialize, Serialize};
use tracing::{error, warn};

use super::error::Error;

use super::volume::{Origin, Volume};
use super::{Manager, parallel, watch};
use crate::limits;
use crate::spec::{Policy, VolumeSpec};

/// How long a reload waits for the disk of a volume that it removes for good.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);
/// The same for a volume that it is to open again, and cannot until the image is closed.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(15);

/// What a reconciliation did to the volume with this name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "change", content = "volume", rename_all = "snake_case")]
pub enum Change {
    /// It is served now.
    Added(String),
    /// It will be served once its image can be opened.
    Awaited(String),
    /// It is not served, because its last image is still being closed.
    Deferred(String),
    /// It is no longer served. If its image or identity has changed, `Added` follows.
    Removed(String),
    /// It should have been opened again, and stays as it is because it has hosts.
    KeptForHosts(String),
    /// It should have been removed, and stays for the hosts that it has.
    Lingers(String),
    /// Other hosts may use it, or with other access.
    PolicyChanged(String),
    /// It has other rate limits.
    LimitsChanged(String),
    /// It is in the pool, and its record cannot be used.
    Damaged(String),
}

impl Change {
    /// For a volume that has just been put in the catalog.
    pub(super) fn addition(volume: &Volume) -> Self {
        let name = volume.spec.name.clone();
        match (&volume.storage, &volume.damage) {
            (Some(_), _) => Self::Added(name),
            (None, None) => Self::Awaited(name),
            (None, Some(_)) => Self::Damaged(name),
        }
    }
}

/// How to reverse a step.
enum Undo {
    Remove(String),
    Open(Arc<VolumeSpec>, Origin),
}

struct Transaction<'a> {
    manager: &'a Arc<Manager>,

    changes: Vec<Change>,
    undo: Vec<Undo>,
}

pub(super) fn run(manager: &Arc<Manager>, configured: &[VolumeSpec]) -> Result<Vec<Change>, Error> {
    watch::look_at_all(manager);
    let is_in_pool = |spec: &&VolumeSpec| {
        (lock(&manager.catalog).get(&spec.name)).is_some_and(|it| it.origin == Origin::Pool)
    };
    if let Some(spec) = configured.iter().find(is_in_pool) {
        return Err(Error::SameName(spec.name.clone()));
    }
    let mut transaction = Transaction {
        manager,

        changes: Vec::new(),
        undo: Vec::new(),
    };
    // Removals come first, because a renamed volume's image is locked until then.
    let removed = transaction.remove_stale(configured);
    if let Err(error) = removed.and_then(|()| transaction.add_missing(configured)) {
        transaction.roll_back();
        return Err(error);
    }
    // Access changes last, because disconnecting a host cannot be undone.
    for change in &transaction.changes {
        if let Change::Lingers(name) = change
            && let Some(volume) = lock(&manager.catalog).get(name)
        {
            manager.server.linger(&volume.subsystem);
        }
    }
    (transaction.changes).extend(configured.iter().flat_map(|spec| configure(manager, spec)));
    Ok(transaction.changes)
}

/// Marks a volume as configured, and gives it its hosts and its limits. An eviction stays.
fn configure(manager: &Manager, wanted: &VolumeSpec) -> Vec<Change> {
    let (mut catalog, name) = (lock(&manager.catalog), &wanted.name);
    let Some(volume) = catalog.get_mut(name) else {
        return Vec::new();
    };
    volume.origin = Origin::Configuration;
    let policy = Policy {
        evicted: volume.spec.policy.evicted.clone(),
        ..wanted.policy.clone()
    };
    let changes = [
        (volume.spec.policy != policy).then(|| Change::PolicyChanged(name.clone())),
        (volume.spec.limits != wanted.limits).then(|| Change::LimitsChanged(name.clone())),
    ];
    let subsystem = Arc::clone(&volume.subsystem);
    manager.apply(&mut catalog, name, &policy, wanted.limits);
    manager.server.stop_lingering(&subsystem);
    changes.into_iter().flatten().collect()
}

impl Transaction<'_> {
    fn remove_stale(&mut self, configured: &[VolumeSpec]) -> Result<(), Error> {
        let configured: BTreeMap<_, _> = configured.iter().map(|spec| (&spec.name, spec)).collect();
        let is_stale = |volume: &&Volume| match configured.get(&volume.spec.name) {
            Some(spec) => volume.needs_reopening(spec),
            None => volume.origin == Origin::Configuration,
        };
        let catalog = lock(&self.manager.catalog);
        let stale: Vec<_> = catalog
            .volumes()
            .filter(is_stale)
            .map(|it| it.spec.name.clone())
            .collect();
        drop(catalog);
        for name in stale {
            let returns = configured.contains_key(&name);
            match self.manager.detach(&name, false) {
                Ok(volume) => {
                    (self.undo).push(Undo::Open(Arc::clone(&volume.spec), volume.origin));
                    let timeout = if returns {
                        REOPEN_TIMEOUT
                    } else {
                        CLOSE_TIMEOUT
                    };
                    self.close(volume, timeout)?;
                    self.changes.push(Change::Removed(name));
                }
                Err(Error::InUse { .. }) if returns => {
                    self.changes.push(Change::KeptForHosts(name))
                }
                Err(Error::InUse { .. }) => self.changes.push(Change::Lingers(name)),
                // A request has removed it meanwhile.
                Err(Error::UnknownVolume { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Closes a volume, in the background once that has taken longer than `timeout`.
    fn close(&self, volume: Volume, timeout: Duration) -> Result<(), Error> {
        let (manager, name) = (Arc::clone(self.manager), volume.spec.name.clone());
        let close = move || {
            manager
                .close(volume, limits::SHUTDOWN)
                .map(drop)
                .inspect_err(|error| error!("{error}"))
        };
        parallel::run_all(vec![close], timeout)
            .pop()
            .unwrap_or_else(|| {
                warn!("{name}: its image stays open until its disk has answered");
                Ok(())
            })
    }

    fn add_missing(&mut self, configured: &[VolumeSpec]) -> Result<(), Error> {
        let catalog = lock(&self.manager.catalog);
        let missing = configured
            .iter()
            .filter(|spec| catalog.get(&spec.name).is_none());
        let (deferred, new): (Vec<_>, Vec<_>) =
            missing.partition(|spec| catalog.is_changing(&spec.name));
        drop(catalog);
        let name = |spec: &&VolumeSpec| spec.name.clone();
        (self.changes).extend(deferred.iter().map(name).map(Change::Deferred));
        let opened = self.manager.open_all(&new, Origin::Configuration);
        let catalog = lock(&self.manager.catalog);
        let volumes = new.iter().filter_map(|spec| catalog.get(&spec.name));
        for volume in volumes.filter(|volume| volume.origin == Origin::Configuration) {
            self.undo.push(Undo::Remove(volume.spec.name.clone()));
            self.changes.push(Change::addition(volume));
        }
        opened
    }

    fn roll_back(&self) {
        let manager = self.manager;
        for step in self.undo.iter().rev() {
            let undone = match step {
                Undo::Remove(name) => (manager.detach(name, true))
                    .and_then(|volume| self.close(volume, REOPEN_TIMEOUT)),
                Undo::Open(spec, origin) => manager.open_all(&[spec], *origin),
            };
            if let Err(error) = undone {
                error!("cannot take back part of a failed reload: {error}");
            }
        }
    }
}
