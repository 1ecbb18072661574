//! A volume's namespaces, kept across controllers.

use std::sync::Arc;

use super::flush::FlushTracker;
use crate::Namespace;
use crate::admin::NamespaceInfo;

/// Entries are never removed or reordered, so an index names a namespace for good.
pub(crate) struct NamespaceTable {
    entries: Vec<NamespaceEntry>,
    channels: u16,
    /// If set, the first entry takes this instead of a new one.
    pub(super) first_tracker: Option<Arc<FlushTracker>>,
    /// If set, every namespace is read-only whatever the target reports.
    pub read_only: bool,
}

#[derive(Clone)]
pub(crate) struct NamespaceEntry {
    pub info: NamespaceInfo,
    /// False while the target does not have the namespace.
    pub is_present: bool,
    pub flushes: Arc<FlushTracker>,
}

impl NamespaceTable {
    pub(super) fn new(channels: u16, read_only: bool) -> Self {
        Self {
            entries: Vec::new(),
            channels,
            first_tracker: None,
            read_only,
        }
    }

    pub fn entries(&self) -> &[NamespaceEntry] {
        &self.entries
    }

    /// The namespaces as the public API shows them.
    pub fn public(&self) -> Vec<Namespace> {
        let public = |entry: &NamespaceEntry| entry.info.namespace.clone();
        self.entries.iter().map(public).collect()
    }

    /// The namespaces as they were last scanned.
    pub fn infos(&self) -> Vec<NamespaceInfo> {
        self.entries
            .iter()
            .map(|entry| entry.info.clone())
            .collect()
    }

    /// True if applying this scan would record the loss of a cache.
    pub(super) fn has_other_epoch(&self, found: &[NamespaceInfo]) -> bool {
        let differs = |entry: &NamespaceEntry| {
            entry
                .find(found)
                .is_some_and(|new| entry.has_lost_cache(new))
        };
        self.entries.iter().any(differs)
    }

    /// Applies the result of a namespace scan. Returns true if an earlier scan would now be wrong.
    pub(super) fn update(&mut self, mut found: Vec<NamespaceInfo>) -> bool {
        let facts = |entries: &[NamespaceEntry]| -> Vec<_> {
            let of =
                |it: &NamespaceEntry| (it.is_present, it.info.namespace.size, it.info.cache_epoch);
            entries.iter().map(of).collect()
        };
        let before = facts(&self.entries);
        for info in &mut found {
            info.namespace.read_only |= self.read_only;
        }
        for entry in &mut self.entries {
            entry.update(&found);
        }
        for info in found {
            let id = info.namespace.id;
            if !self.entries.iter().any(|old| old.info.namespace.id == id) {
                let new = || Arc::new(FlushTracker::new(self.channels));
                self.entries.push(NamespaceEntry {
                    info,
                    is_present: true,
                    flushes: self.first_tracker.take().unwrap_or_else(new),
                });
            }
        }
        facts(&self.entries) != before
    }
}

impl NamespaceEntry {
    fn find<'a>(&self, found: &'a [NamespaceInfo]) -> Option<&'a NamespaceInfo> {
        found.iter().find(|new| new.is_same_as(&self.info))
    }

    /// A missing epoch counts as a change: the target has been replaced by one without epochs.
    fn has_lost_cache(&self, new: &NamespaceInfo) -> bool {
        self.info.cache_epoch.is_some() && new.cache_epoch != self.info.cache_epoch
    }

    fn update(&mut self, found: &[NamespaceInfo]) {
        let name = &self.info.namespace.name;
        let Some(new) = self.find(found) else {
            if std::mem::take(&mut self.is_present) {
                tracing::warn!("{name} is gone from the target; its I/O fails until it is back");
            }
            return;
        };
        if self.has_lost_cache(new) && self.flushes.record_cache_loss() {
            tracing::error!("the target may have lost unflushed writes to {name}");
        }
        (self.info, self.is_present) = (new.clone(), true);
    }
}
