//! A mutex for each name, so that a volume whose disk stalls delays no other.

use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex, PoisonError};

use farblock_common::mutex::lock;

#[derive(Default)]
pub(super) struct NameLocks {
    held: Mutex<BTreeSet<String>>,
    released: Condvar,
}

#[must_use = "dropping it unlocks the name"]
pub(super) struct NameGuard<'a>(&'a NameLocks, String);

impl NameLocks {
    pub(super) fn lock(&self, name: &str) -> NameGuard<'_> {
        let held = self
            .released
            .wait_while(lock(&self.held), |held| held.contains(name));
        held.unwrap_or_else(PoisonError::into_inner)
            .insert(name.into());
        NameGuard(self, name.into())
    }
}

impl Drop for NameGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.held).remove(&self.1);
        self.0.released.notify_all();
    }
}
