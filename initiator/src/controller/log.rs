//! Logs what happens to a path, and each obstacle once for as long as it lasts.

use tracing::{info, warn};

use crate::{AnaState, ConnectError, Url};

pub(super) struct PathLog {
    url: Url,
    /// True from the loss of a connection until the path is active again.
    pub was_lost: bool,
    /// The last obstacle that was logged.
    obstacle: Option<String>,
    was_active: bool,
}

impl PathLog {
    pub fn new(url: Url) -> Self {
        Self {
            url,
            was_lost: false,
            was_active: false,
            obstacle: None,
        }
    }

    fn is_new(&mut self, obstacle: &impl ToString) -> bool {
        self.obstacle.replace(obstacle.to_string()) != self.obstacle
    }

    pub fn lost(&mut self, cause: &ConnectError) {
        warn!("lost {}: {cause}; reconnecting", self.url);
        (self.was_lost, self.obstacle) = (true, None);
    }

    pub fn attempt_failed(&mut self, error: &ConnectError) {
        match (self.is_new(error), self.was_lost) {
            (true, true) => warn!("cannot reconnect yet: {error}"),
            (true, false) => warn!("cannot connect yet: {error}"),
            (false, _) => {}
        }
    }

    pub fn inaccessible(&mut self, state: AnaState) {
        // At a start that is no news, and a start that fails prints only its error.
        if self.is_new(&state) && self.was_active {
            info!("{} is a standby: its ANA state is {state}", self.url);
        }
    }

    pub fn unusable(&mut self, error: &ConnectError) {
        if self.is_new(error) {
            warn!("{} is a standby: {error}", self.url);
        }
    }

    pub fn activated(&mut self) {
        self.was_active = true;
        match (std::mem::take(&mut self.was_lost), self.obstacle.take()) {
            (true, _) => info!("reconnected to {}", self.url),
            (false, Some(_)) => info!("{} can carry I/O now", self.url),
            (false, None) => {}
        }
    }
}
