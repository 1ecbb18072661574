//! The delay before each attempt to connect a path, or to make it active.

use std::time::Duration;

use farblock_common::wire::extensions::SessionId;

use crate::volume::PathId;

/// After an immediate first attempt, the delay doubles from the minimum to the maximum.
const MIN_DELAY: Duration = Duration::from_millis(25);
const MAX_DELAY: Duration = Duration::from_secs(2);
/// A connection that is lost sooner, without having moved data, counts as a failed attempt.
const MIN_STABLE_LIFETIME: Duration = Duration::from_secs(1);

pub(super) struct Backoff {
    delay: Duration,
    jitter: fastrand::Rng,
    /// The reads and writes that had succeeded when the last connection was lost.
    completed_ios: u64,
}

impl Backoff {
    /// The session id seeds the jitter, so that a simulation is repeatable.
    pub fn new(session_id: SessionId, path: PathId) -> Self {
        Self {
            delay: Duration::ZERO,
            jitter: fastrand::Rng::with_seed((session_id.0 >> 64) as u64 ^ path.0 as u64),
            completed_ios: 0,
        }
    }

    /// The jitter keeps the hosts of a restarted target from all reconnecting at once.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay.mul_f64(0.5 + self.jitter.f64() / 2.0);
        self.delay = (self.delay * 2).clamp(MIN_DELAY, MAX_DELAY);
        delay
    }

    /// Makes the next attempt immediate.
    pub fn reset(&mut self) {
        self.delay = Duration::ZERO;
    }

    /// Makes the next attempt immediate if the lost connection was stable or moved data.
    /// `completed_ios` counts those of all paths, so it speaks only for one that `was_used`.
    pub fn connection_lost(&mut self, lifetime: Duration, completed_ios: u64, was_used: bool) {
        let moved_data = completed_ios > std::mem::replace(&mut self.completed_ios, completed_ios);
        if lifetime >= MIN_STABLE_LIFETIME || moved_data && was_used {
            self.reset();
        }
    }
}
