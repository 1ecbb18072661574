//! How many threads a mount or a device has, and where they run.

use std::{env, thread};

use farblock_initiator::ConnectError;
use farblock_initiator::ConnectErrorKind::{Local, Unsupported};
use farblock_initiator::fuse::ThreadedSession;

use crate::values::{CpuList, cpu_list};

const MAX_THREADS: u16 = 64;
const MAX_DEFAULT_THREADS: u16 = 4;

#[derive(Debug, Default, clap::Args)]
pub struct Threads {
    /// How many threads serve I/O [default: one for each of --cpus, or for every two cores up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=i64::from(MAX_THREADS)))]
    threads: Option<u16>,

    /// Bind those threads to these processors, in turn, such as 2-3,8 or 2-3:8.
    #[arg(long, value_name = "LIST", value_parser = cpu_list)]
    cpus: Option<CpuList>,
}

impl Threads {
    pub fn cpus(&self) -> &[usize] {
        self.cpus.as_ref().map_or(&[], |list| &list.0)
    }

    /// `io_queues` is the number that the user asked for, if any. `attempt` connects a number of threads.
    pub fn connect(
        &self,
        io_queues: Option<u16>,
        attempt: impl Fn(u16) -> Result<ThreadedSession, ConnectError>,
    ) -> Result<ThreadedSession, ConnectError> {
        let listed = self
            .cpus
            .as_ref()
            .map(|list| at_most(MAX_THREADS, list.0.len()));
        if let Some(threads) = self.threads.or(listed) {
            return attempt(threads);
        }
        let divides_queues =
            |threads: &u16| io_queues.is_none_or(|all| all.is_multiple_of(*threads));
        let threads = (1..=default_threads()).rfind(divides_queues).unwrap_or(1);
        match attempt(threads) {
            // The locked memory or the target's queues may be enough for one.
            Err(error) if threads > 1 && matches!(error.kind(), Local | Unsupported) => {
                tracing::debug!(%error, "trying again with one thread");
                attempt(1)
            }
            result => result,
        }
    }
}

/// Half the cores, since the programs that use the volume need as much time as it does.
fn default_threads() -> u16 {
    let given = env::var("FARBLOCK_MOUNT_THREADS")
        .ok()
        .and_then(|it| it.parse().ok());
    let cores = thread::available_parallelism().map_or(1, usize::from);
    at_most(MAX_DEFAULT_THREADS, given.unwrap_or(cores / 2)).max(1)
}

fn at_most(limit: u16, count: usize) -> u16 {
    u16::try_from(count).map_or(limit, |count| count.min(limit))
}
