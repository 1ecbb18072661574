//! Why a volume was not mounted, or its mount did not end well.

use std::io;
use std::path::PathBuf;

use crate::Error;

/// Why a volume was not mounted, or its mount did not end well. It displays as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MountError {
    /// The mount point is missing, or no directory.
    #[error("cannot mount on {}: {source}; name a directory that exists", directory.display())]
    #[non_exhaustive]
    Directory {
        /// The mount point.
        directory: PathBuf,
        /// What is wrong with it.
        source: io::Error,
    },
    /// A volume is mounted there already.
    #[error("a volume is already mounted on {}; unmount it, or choose another directory", .0.display())]
    Occupied(PathBuf),
    /// The kernel or `fusermount3` refused.
    #[error(
        "cannot mount on {}: {}; `farblock doctor` checks FUSE",
        directory.display(),
        source.to_string().trim_end()
    )]
    #[non_exhaustive]
    Fuse {
        /// The mount point.
        directory: PathBuf,
        /// The refusal.
        source: io::Error,
    },
    /// Something has a file of the mount open.
    #[error("{} is busy; close its files and loop devices, or add --force", .0.display())]
    Busy(PathBuf),
    /// Unmounting failed for another reason.
    #[error("cannot unmount {}: {source}", directory.display())]
    #[non_exhaustive]
    Unmount {
        /// The mount point.
        directory: PathBuf,
        /// The refusal.
        source: io::Error,
    },
    /// The last flush failed.
    #[error("unmounted, but the last writes may not be durable: {0}")]
    Flush(Error),
    /// The mount was ended by force, before the target had confirmed everything.
    #[error(
        "unmounted without the target's answer; writes since the last flush may not be durable"
    )]
    Abandoned,
}
