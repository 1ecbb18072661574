//! Decides whether a path may carry I/O, from what its controller has found.
//!
//! All active paths have one cache epoch. A path with another becomes active only once they no longer
//! are, and every channel has noticed. So each write that completed under the old epoch has been
//! counted when the loss of the cache is recorded, and no flush succeeds over it.

use std::time::Instant;

use farblock_common::wire::extensions::Claimed;

use super::{PathId, PathState, VolumeState};
use crate::admin::NamespaceInfo;
use crate::{ConnectError, State};

/// What a controller has found out about the volume.
pub(crate) struct Survey {
    /// The volume's revision before the scan. With another by now, a different path may have found
    /// a larger size, a newer cache epoch or a later generation, which this survey must not undo.
    pub revision: u64,
    pub namespaces: Vec<NamespaceInfo>,
    pub readiness: Readiness,
}

/// Whether the controller has taken the steps that must precede I/O.
#[derive(Clone, Copy)]
pub(crate) enum Readiness {
    /// It has fenced, and made this claim if it needs one.
    Ready(Option<Claimed>),
    /// Its Claim has failed with an ANA status.
    Refused,
    /// It has only scanned.
    Unchecked,
}

/// What has become of a survey.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The path has become active. `ends_outage` is true if the volume had been without one.
    Activated { ends_outage: bool },
    /// The path was active, and still is.
    Updated,
    /// The ANA state of each namespace rules I/O out.
    Inaccessible,
    /// Another path is active with another cache epoch.
    OtherCache,
    /// The controller must survey the volume again.
    Inconclusive,
}

impl VolumeState {
    pub fn apply(&mut self, id: PathId, survey: Survey, now: Instant) -> Verdict {
        let Survey {
            revision,
            namespaces,
            readiness,
        } = survey;
        let (path, is_current) = (&mut self.paths[id.0], revision == self.revision);
        if !path.has_association() || self.connect_error.is_some() {
            return Verdict::Inconclusive;
        }
        path.set_ana_states(&namespaces);
        let is_usable = namespaces.is_empty() || namespaces.iter().any(NamespaceInfo::is_usable);
        let claimed = match readiness {
            _ if !is_usable => return self.stand_by(id, Verdict::Inaccessible, now),
            Readiness::Refused => return self.stand_by(id, Verdict::Inconclusive, now),
            _ if !is_current => return Verdict::Inconclusive,
            _ if path.is_active() => {
                self.revision += u64::from(self.namespaces.update(namespaces));
                return Verdict::Updated;
            }
            Readiness::Unchecked => return Verdict::Inconclusive,
            Readiness::Ready(claimed) => claimed,
        };
        if self.namespaces.has_other_epoch(&namespaces) {
            if self.paths.iter().any(PathState::is_active) {
                // Either their target is gone, which this makes them notice, or their epoch is old.
                let active = self.paths.iter_mut().filter(|path| path.is_active());
                active.for_each(PathState::request_survey);
                self.paths[id.0].last_error = Some(ConnectError::other_cache());
                return self.stand_by(id, Verdict::OtherCache, now);
            } else if !self.have_channels_settled() {
                return Verdict::Inconclusive;
            }
        }
        self.activate(id, namespaces, claimed, now)
    }

    fn stand_by(&mut self, id: PathId, verdict: Verdict, now: Instant) -> Verdict {
        self.set_path_state(id, State::Standby, now);
        verdict
    }

    fn activate(
        &mut self,
        id: PathId,
        namespaces: Vec<NamespaceInfo>,
        claimed: Option<Claimed>,
        now: Instant,
    ) -> Verdict {
        let has_changed = self.namespaces.update(namespaces);
        let mut entries = self.namespaces.entries().iter();
        let may_write = entries.any(|entry| !entry.info.namespace.read_only);
        let generation = claimed.map(|claimed| claimed.generation);
        let generation = generation.or(self.generation).or(may_write.then_some(0));
        self.revision += u64::from(has_changed || generation != self.generation);
        self.generation = generation;

        let ends_outage =
            self.has_been_connected && matches!(self.state, State::Reconnecting | State::Failed);
        self.paths[id.0].has_other_writer = claimed.is_some_and(|it| it.has_other_writer);
        self.set_path_state(id, State::Connected, now);
        Verdict::Activated { ends_outage }
    }
}
