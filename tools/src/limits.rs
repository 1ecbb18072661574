//! Adjusts how the kernel treats a process that other programs' I/O depends on.

use std::fs;

use farblock_common::memory::lockable;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, Rlimit, configure_io_flusher_behavior, getrlimit, setrlimit};
use tracing::debug;

/// Each queue takes a descriptor, and the soft limit is low for the sake of old programs.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// Keeps this thread, and those that it starts, from waiting for write-back when they allocate
/// memory. They may be the only ones that can complete it. This needs `CAP_SYS_RESOURCE`.
pub fn become_io_flusher() {
    if let Err(error) = configure_io_flusher_behavior(true) {
        debug!(%error, "cannot set PR_SET_IO_FLUSHER");
    }
}

/// Killing a mount frees little, and loses the dirty data of all that is on it. This needs
/// `CAP_SYS_RESOURCE`.
pub fn avoid_oom_killer() {
    if let Err(error) = fs::write("/proc/self/oom_score_adj", "-1000") {
        debug!(%error, "cannot lower oom_score_adj");
    }
}

/// Keeps each page in memory once it has been touched, since reading it back might need this very
/// process. Under a limit on locked memory that would make allocations fail, so it does nothing then.
pub fn lock_memory() {
    let flags = MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT;
    if lockable() == usize::MAX
        && let Err(error) = mlockall(flags)
    {
        debug!(%error, "cannot lock the process's memory");
    }
}
