//! What the pool's commands take and return, wherever the pool is.

use std::collections::BTreeMap;

use farblock_common::nqn::Nqn;
use serde::{Deserialize, Serialize};

use super::error::Error;
use super::volume::Volume;
use crate::name::SnapshotName;
use crate::pool::VolumeRecord;
use crate::spec::{HostRule, Policy, VolumeSpec};
use crate::status::SnapshotStatus;

/// What a new volume of the pool holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// Zeros, as many as its image's size says.
    Zeros,
    /// What this snapshot holds.
    Clone(SnapshotName),
    /// What its image holds, which stays at its own path.
    Kept,
}

/// The result of taking a snapshot.
#[derive(Debug, Serialize, Deserialize)]
pub struct Taken {
    /// The snapshot.
    pub snapshot: SnapshotStatus,
    /// False if it had been taken before, and was left as it is.
    pub changed: bool,
    /// How long the volume was paused, in seconds. `None` unless it was reflinked.
    pub pause_s: Option<f64>,
}

/// Fails with the first term in which a request differs from the volume that exists.
pub(super) fn check_same_terms(
    existing: &Volume,
    record: &VolumeRecord,
    wanted: &VolumeSpec,
    content: &Content,
) -> Result<(), Error> {
    fn differs<T: PartialEq>(given: Option<T>, actual: T) -> bool {
        given.is_some_and(|given| given != actual)
    }
    fn hosts(policy: &Policy) -> (bool, BTreeMap<&Nqn, &HostRule>) {
        let rules = policy.hosts.iter().map(|rule| (&rule.nqn, rule));
        (policy.any_host, rules.collect())
    }
    let options = |VolumeSpec {
                       image,
                       policy,
                       one_sided,
                       ..
                   }: &VolumeSpec| {
        (
            [
                image.read_only,
                image.preallocate,
                image.cache,
                policy.shared,
            ],
            image.backend,
            *one_sided,
        )
    };
    let has_content = match content {
        Content::Zeros => record.image.is_none() && record.source.is_none(),
        Content::Clone(source) => record.source.as_ref() == Some(source),
        Content::Kept => record.image.as_ref() == Some(&wanted.image.path),
    };
    let (served, size) = (
        &existing.spec,
        existing.subsystem.namespace.state().geometry.size,
    );
    let terms = [
        ("another source", !has_content),
        ("another size", differs(wanted.image.size, size)),
        (
            "another block size",
            differs(wanted.image.block_size, record.block_size),
        ),
        ("another NQN", differs(wanted.nqn.as_ref(), &record.nqn)),
        ("another UUID", differs(wanted.image.uuid, record.uuid)),
        ("other options", options(wanted) != options(served)),
        (
            "other hosts or secrets",
            hosts(&wanted.policy) != hosts(&served.policy),
        ),
        ("other limits", wanted.limits != served.limits),
    ];
    match terms.into_iter().find(|&(_, is_different)| is_different) {
        Some((term, _)) => Err(Error::OtherTerms {
            name: record.name.clone(),
            term,
        }),
        None => Ok(()),
    }
}
