//! The blocking and nondeterministic steps of connecting, which the simulator does not run.

use std::num::NonZero;
use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::{ConnectError, ConnectErrorKind, Options};

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// A session id that no other session has.
pub(crate) fn random_session_id() -> Uuid {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("getrandom(2) cannot fail on a kernel that has io_uring");
    Uuid::from_bytes(bytes)
}

/// An instance number that no earlier run of this program had.
pub(crate) fn random_instance() -> NonZero<u64> {
    NonZero::<u64>::MIN | random_session_id().as_u64_pair().0
}

/// Retries while a name, an address or a route is missing, as can happen early in a boot.
pub(crate) fn retry_while_unreachable<T>(
    options: &Options,
    mut attempt: impl FnMut() -> Result<T, ConnectError>,
) -> Result<T, ConnectError> {
    let begun = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if error.kind() == ConnectErrorKind::Unreachable
                    && begun.elapsed() + RETRY_DELAY < options.connect_timeout =>
            {
                std::thread::sleep(RETRY_DELAY);
            }
            outcome => return outcome,
        }
    }
}
