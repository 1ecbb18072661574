//! A target's [`Gateway`] for each Ceph pool that it uses.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use farblock_common::mutex::lock;

use super::error::{CephError, CephErrorKind, cannot};
use super::gateway::Gateway;
use super::url::PoolUrl;
use crate::runtime::Runtime;
use crate::spec::CephAccess;

/// How long a caller waits for an attempt to join. That outlasts the attempt's own timeouts, but it has
/// none for OSDs that do not answer.
const JOIN_TIMEOUT: Duration = Duration::from_secs(12);

pub(crate) struct Gateways {
    access: CephAccess,
    runtime: Arc<Runtime>,
    /// The last attempt for each pool. `None` once the target is stopping.
    attempts: Mutex<Option<BTreeMap<PoolUrl, Arc<Attempt>>>>,
}

/// One attempt to join, whose result all who wait for it share.
#[derive(Default)]
struct Attempt {
    result: Mutex<Option<Result<Arc<Gateway>, CephError>>>,
    ended: Condvar,
}

impl Attempt {
    fn is_spent(&self) -> bool {
        lock(&self.result)
            .as_ref()
            .is_some_and(|result| result.as_ref().map_or(true, |gateway| gateway.has_ended()))
    }
}

impl Gateways {
    /// Loads no library and starts no thread.
    pub(crate) fn new(access: CephAccess, runtime: Arc<Runtime>) -> Self {
        Self {
            access,
            runtime,
            attempts: Mutex::new(Some(BTreeMap::new())),
        }
    }

    /// The gateway to a pool. It joins first if there is none, or if the last has been blocklisted.
    pub(crate) fn get(&self, url: &PoolUrl) -> Result<Arc<Gateway>, CephError> {
        let (mut guard, unreachable) =
            (lock(&self.attempts), || CephErrorKind::Unreachable.of(url));
        let attempts = guard.as_mut().ok_or_else(unreachable)?;
        if attempts.get(url).is_none_or(|attempt| attempt.is_spent()) {
            attempts.insert(url.clone(), self.start_attempt(url)?);
        }
        let attempt = Arc::clone(&attempts[url]);
        drop(guard);
        let waited =
            attempt
                .ended
                .wait_timeout_while(lock(&attempt.result), JOIN_TIMEOUT, |result| {
                    result.is_none()
                });
        let result = waited.unwrap_or_else(PoisonError::into_inner).0.clone();
        result.unwrap_or_else(|| Err(unreachable()))
    }

    fn start_attempt(&self, url: &PoolUrl) -> Result<Arc<Attempt>, CephError> {
        let attempt = Arc::<Attempt>::default();
        let (shared, access, pool, runtime) = (
            Arc::clone(&attempt),
            self.access.clone(),
            url.clone(),
            Arc::clone(&self.runtime),
        );
        let join = move || {
            let result = Gateway::join(&access, &pool, runtime);
            *lock(&shared.result) = Some(result);
            shared.ended.notify_all();
        };
        thread::Builder::new()
            .name("farblock-helper".into())
            .spawn(join)
            .map_err(cannot(url, "reached"))?;
        Ok(attempt)
    }

    /// Leaves every pool, and joins none again.
    pub(crate) fn leave(&self) {
        let attempts = lock(&self.attempts).take().unwrap_or_default();
        for attempt in attempts.values() {
            let gateway = lock(&attempt.result).clone().and_then(Result::ok);
            gateway.inspect(|gateway| gateway.leave());
        }
    }
}
