//! Connects to a target that may not be up yet, as at boot.

use std::thread;
use std::time::{Duration, Instant};

use farblock_initiator::ConnectError;
use farblock_initiator::ConnectErrorKind::{Busy, Lost, NotListening, Unreachable};

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Tries for as long as `patience`, while the error is one that time can cure.
pub fn connect<T>(
    patience: Duration,
    attempt: impl Fn() -> Result<T, ConnectError>,
) -> Result<T, ConnectError> {
    let (begun, mut last_kind) = (Instant::now(), None);
    loop {
        let error = match attempt() {
            Err(error) if matches!(error.kind(), NotListening | Unreachable | Lost | Busy) => error,
            result => return result,
        };
        let Some(left) = patience.checked_sub(begun.elapsed()) else {
            return Err(error);
        };
        if last_kind.replace(error.kind()) != Some(error.kind()) {
            tracing::info!("waiting for the target: {error}");
        }
        thread::sleep(left.min(RETRY_DELAY));
    }
}
