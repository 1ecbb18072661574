//! Decides which volume a session's paths must lead to, and whether its start has failed.

use std::time::Instant;

use super::{PathId, PathState, VolumeState};
use crate::ConnectErrorKind::{Busy, Lost, NotListening, Unreachable, WrongVolume};
use crate::admin::NamespaceInfo;
use crate::{ConnectError, Nqn, State, Url};

/// The URLs of all paths. One that names no volume gets the first's name, and one that names another
/// is refused at once, since it would be taken for the volume if only it answered.
pub(super) fn path_urls(first: &Url, others: &[Url]) -> Result<Vec<Url>, ConnectError> {
    let short_name = |name: &String| Nqn::new(name).map_or(name.clone(), |nqn| nqn.short_name());
    let mut urls = [std::slice::from_ref(first), others].concat();
    for url in &mut urls {
        match (&url.volume, &first.volume) {
            (None, name) => url.volume.clone_from(name),
            (Some(name), Some(wanted)) if short_name(name) != short_name(wanted) => {
                return Err(WrongVolume.because(format_args!(
                    "the path {url} names another volume than {wanted}; correct it, or leave the name out"
                )));
            }
            _ => {}
        }
    }
    Ok(urls)
}

/// A subsystem and its namespaces, as one path has found them.
pub(super) struct Identity {
    pub subsystem: Nqn,
    namespaces: Vec<NamespaceInfo>,
}

impl Identity {
    fn describe(subsystem: &Nqn, namespaces: &[NamespaceInfo]) -> String {
        match namespaces.first().and_then(|info| info.namespace.uuid) {
            Some(uuid) => format!("{subsystem} (UUID {uuid})"),
            None => subsystem.to_string(),
        }
    }
}

impl VolumeState {
    /// Fails if a path leads to another volume than the first path to answer did.
    pub fn check_identity(
        &mut self,
        path: PathId,
        subsystem: &Nqn,
        found: &[NamespaceInfo],
    ) -> Result<(), ConnectError> {
        if found.is_empty() {
            return Ok(());
        }
        let first = self.identity.get_or_insert_with(|| Identity {
            subsystem: subsystem.clone(),
            namespaces: found.to_vec(),
        });
        let is_shared =
            |new: &NamespaceInfo| first.namespaces.iter().any(|it| it.has_identity_of(new));
        let is_copy = |new: &NamespaceInfo| first.namespaces.iter().any(|it| it.is_copy_of(new));
        // After the start, the namespace table is what a path is compared with.
        let is_starting = self.state == State::Connecting;
        if first.subsystem == *subsystem && (!is_starting || found.iter().any(is_shared)) {
            if is_starting && found.iter().any(is_copy) {
                return Err(ConnectError::other_cache());
            }
            self.paths[path.0].has_answered = true;
            return Ok(());
        }
        Err(WrongVolume.because(format_args!(
            "this path leads to {}, and another volume, {}, is on the others; correct one of the URLs",
            Identity::describe(subsystem, found),
            Identity::describe(&first.subsystem, &first.namespaces),
        )))
    }

    /// True unless the volume is starting, and some path has neither shown its volume nor failed.
    pub fn have_paths_answered(&self) -> bool {
        let has_answered = |path: &PathState| path.has_answered || path.last_error.is_some();
        self.state != State::Connecting || self.paths.iter().all(has_answered)
    }

    /// Records why an attempt to connect a path has failed. That may fail the volume's start.
    pub fn record_failure(&mut self, path: PathId, error: &ConnectError, now: Instant) {
        self.paths[path.0].last_error = Some(error.clone());
        match self.state {
            State::Connecting if error.kind() == WrongVolume => {
                self.connect_error.get_or_insert_with(|| error.clone());
            }
            State::Connecting => self.end_start_without_active_path(now),
            _ => {}
        }
    }

    /// Once every path has failed or is a standby, the volume starts in an outage if it has a
    /// standby, unless it is another host's. Otherwise the start fails.
    pub(super) fn end_start_without_active_path(&mut self, now: Instant) {
        let others = self
            .paths
            .iter()
            .filter(|path| path.state() != State::Standby);
        let errors: Option<Vec<_>> = others.map(|path| path.last_error.as_ref()).collect();
        let Some(errors) = errors.filter(|_| self.connect_error.is_none()) else {
            return;
        };
        let can_wait = errors.len() < self.paths.len() && errors.iter().all(|it| it.kind() != Busy);
        match &self.identity {
            Some(first) if can_wait => {
                let mut namespaces = first.namespaces.clone();
                namespaces
                    .iter_mut()
                    .for_each(|info| info.cache_epoch = None);
                // A successor keeps its predecessor's epoch, to compare with an active path's.
                if self.namespaces.entries().is_empty() {
                    self.namespaces.update(namespaces);
                }
                self.begin_outage(now);
            }
            _ => self.connect_error = combine(&errors),
        }
    }
}

/// One error for all paths. Its kind is one that time can cure, if any of theirs is.
pub(super) fn combine(errors: &[&ConnectError]) -> Option<ConnectError> {
    let mut kinds = errors.iter().map(|error| error.kind());
    let curable = kinds.find(|kind| matches!(kind, NotListening | Unreachable | Lost | Busy));
    let messages: Vec<_> = errors.iter().map(ToString::to_string).collect();
    Some(
        curable
            .unwrap_or(errors.first()?.kind())
            .because(messages.join("; and ")),
    )
}
