//! Changes the hosts and the rate limits of a volume that is being served.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use farblock_common::mutex::lock;
use farblock_common::nqn::Nqn;

use super::Manager;
use super::catalog::Catalog;
use super::error::Error;
use super::evictions::EvictionFile;
use super::update::Update;
use super::validate::check_policy;
use super::volume::{Origin, Volume};
use crate::ceph::{CephError, Evicted};
use crate::limits;
use crate::namespace::Throttle;
use crate::spec::{Policy, RateLimits};

impl Manager {
    /// Changes a volume and its open snapshots. Returns once the hosts that have lost a right can no
    /// longer use it.
    ///
    /// The pool records all of the change. For any other volume, only evictions outlast the target.
    pub fn set(&self, name: &str, update: &Update) -> Result<(), Error> {
        if let Some(url) = &self.ceph_pool
            && let volume @ Volume {
                origin: Origin::Pool,
                ..
            } = self.find(name)?
        {
            let (name, update) = (volume.pool_name()?, update.clone());
            return self.on_ceph(url, move |pool| pool.set(&name, &update));
        }
        let (guard, volume) = self.lock_volume(&self.records, name)?;
        let stored = match volume.origin {
            Origin::Pool => self.set_in_pool(&volume, update)?.map(|()| None),
            Origin::Snapshot => return Err(Error::IsSnapshot(volume.spec.name.clone())),
            Origin::Configuration | Origin::Request => self.set_outside_pool(&volume, update)?,
        };
        let family = lock(&self.catalog).family(&volume.spec.name);
        drop(guard);
        let is_drained = |it: &Volume| self.server.drain_ended(&it.subsystem, limits::SHUTDOWN);
        if !family.iter().all(is_drained) {
            return Err(Error::Stalled(volume.spec.name.clone()));
        }
        let revision = stored.map_err(|cause| Error::NotRecorded(Box::new(cause)))?;
        match volume.rbd().zip(revision) {
            Some(((_, gateway), revision)) => Ok(gateway.wait_until_applied(revision)?),
            None => Ok(()),
        }
    }

    /// The inner error is that of a change which has been made, and could not be stored.
    fn set_in_pool(&self, volume: &Volume, update: &Update) -> Result<Result<(), Error>, Error> {
        let (pool, name) = (self.pool()?, volume.pool_name()?);
        let (mut policy, mut limits) = (volume.spec.policy.clone(), volume.spec.limits);
        update.apply(&mut policy, &mut limits);
        check_policy(name.as_str(), &policy)?;
        let apply = || self.apply(&mut lock(&self.catalog), name.as_str(), &policy, limits);
        let store = || {
            let mut record = pool.read_volume(&name)?;
            record.set_policy(policy.clone());
            record.limits = limits;
            Ok(pool.write_volume(&record)?)
        };
        if update.evict.is_empty() {
            return store().inspect(|()| apply()).map(Ok);
        }
        // The host to evict may be the one that has filled or stalled the pool's disk.
        apply();
        Ok(store())
    }

    /// The same. The inner result has the revision that other gateways must apply, if there is one.
    fn set_outside_pool(
        &self,
        volume: &Volume,
        update: &Update,
    ) -> Result<Result<Option<u64>, Error>, Error> {
        let name = &volume.spec.name;
        let uuid = volume.uuid().ok_or_else(|| Error::NoImage(name.clone()))?;
        // Under one lock, because a reload changes the same policy.
        let mut catalog = lock(&self.catalog);
        let before = Arc::clone(&catalog.find(name)?.spec);
        let (mut policy, mut limits) = (before.policy.clone(), before.limits);
        update.apply(&mut policy, &mut limits);
        check_policy(name, &policy)?;
        self.apply(&mut catalog, name, &policy, limits);
        drop(catalog);
        if policy.evicted == before.policy.evicted && update.evict.is_empty() {
            return Ok(Ok(None));
        }
        let Some((image, gateway)) = volume.rbd() else {
            return Ok(EvictionFile::of(&self.settings.state_directory, name, uuid)
                .write(policy.evicted)
                .map(|()| None));
        };
        // Other gateways change the same record.
        let (store, key, allowed) = (
            gateway.store().clone(),
            image.evicted_key(),
            update.allow.clone(),
        );
        let added: BTreeSet<Nqn> = policy
            .evicted
            .difference(&before.policy.evicted)
            .chain(&update.evict)
            .cloned()
            .collect();
        let change = move |old: Option<Evicted>| {
            let mut hosts = &old.unwrap_or_default().hosts | &added;
            hosts.retain(|host| !allowed.contains(host));
            Ok::<_, CephError>((!hosts.is_empty()).then_some(Evicted { hosts }))
        };
        let stored = gateway.while_reachable(move || store.change(&key, change));
        Ok(stored.flatten().map(Some).map_err(Error::from))
    }

    /// Gives a volume and its open snapshots a policy, and rate limits that they share.
    pub(super) fn apply(
        &self,
        catalog: &mut Catalog,
        name: &str,
        policy: &Policy,
        limits: RateLimits,
    ) {
        let current = catalog
            .get(name)
            .and_then(|it| it.subsystem.namespace.throttle());
        let throttle = (current.filter(|it| it.limits == limits))
            .or_else(|| Throttle::new(limits, Instant::now()));
        for volume in catalog.family_mut(name) {
            let spec = Arc::make_mut(&mut volume.spec);
            (spec.policy, spec.limits) = (policy.clone(), limits);
            self.server.configure(&volume.subsystem, policy);
            self.server
                .set_throttle(&volume.subsystem, throttle.clone());
        }
    }
}
