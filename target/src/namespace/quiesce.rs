//! Counts the queues that may have a namespace's operations in flight, so that a pause can wait for them.
//!
//! A queue keeps its permit until it is told of a pause, so an I/O costs nothing here.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use farblock_common::mutex::lock;

#[derive(Default)]
pub(super) struct Quiesce {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Default)]
struct State {
    is_paused: bool,
    permits: usize,
}

/// One queue's right to submit operations.
pub(super) struct Permit(Arc<Quiesce>);

impl Quiesce {
    /// `None` during a pause.
    pub(super) fn permit(self: &Arc<Self>) -> Option<Permit> {
        let mut state = lock(&self.state);
        (!state.is_paused).then(|| {
            state.permits += 1;
            Permit(Arc::clone(self))
        })
    }

    pub(super) fn set_paused(&self, is_paused: bool) {
        lock(&self.state).is_paused = is_paused;
    }

    /// Blocks until no permit is left. Returns false if the timeout expires first.
    pub(super) fn wait(&self, timeout: Duration) -> bool {
        let waited =
            (self.released).wait_timeout_while(lock(&self.state), timeout, |it| it.permits > 0);
        waited.unwrap_or_else(PoisonError::into_inner).0.permits == 0
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        lock(&self.0.state).permits -= 1;
        self.0.released.notify_all();
    }
}
