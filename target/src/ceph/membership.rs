//! A gateway's place among the others: what it tells them, and what it has last heard of them.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use farblock_common::mutex::lock;

use super::lease::Lease;
use super::roster::{OpenImages, Roster};
use super::store::Store;

pub(super) struct Membership {
    pub(super) store: Store,
    /// No other member has it.
    pub(super) slot: u16,
    /// The address of its RADOS client.
    pub(super) address: String,
    pub(super) lease: Arc<Lease>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) open: Arc<OpenImages>,
    pub(super) applied: u64,
    pub(super) acquisitions: u64,
    pub(super) releases: u64,
    /// True if the next heartbeat should not wait for its time.
    pub(super) is_urgent: bool,
    pub(super) is_leaving: bool,
    /// True once the heartbeat has stopped.
    pub(super) has_ended: bool,
    pub(super) roster: Arc<Roster>,
}

impl Membership {
    pub(super) fn new(store: Store, slot: u16, address: String) -> Self {
        Self {
            store,
            slot,
            address,
            lease: Arc::default(),
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub(super) fn roster(&self) -> Arc<Roster> {
        Arc::clone(&lock(&self.state).roster)
    }

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changed.notify_all();
        result
    }

    /// Changes the state, and tells the others at once.
    pub(super) fn announce(&self, change: impl FnOnce(&mut State)) {
        self.update(|state| {
            change(state);
            state.is_urgent = true;
        });
    }

    /// Waits until the state meets a condition, the heartbeat has stopped, or the timeout expires.
    pub(super) fn wait(
        &self,
        timeout: Duration,
        is_met: impl Fn(&State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.state), timeout, |state| {
                !is_met(state) && !state.has_ended
            });
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}
