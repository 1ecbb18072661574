//! Why a pool cannot be read or changed.

use std::io;
use std::path::{Path, PathBuf};

/// It displays as one line with the cause.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum PoolError {
    #[error("another target serves the pool {}; stop that one first", .0.display())]
    Locked(PathBuf),
    #[error("{} cannot be used: {cause}", .path.display())]
    Record { path: PathBuf, cause: io::Error },
    #[error("{} is in the way; move it out of the pool, or choose another name", .0.display())]
    Occupied(PathBuf),
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
}

impl PoolError {
    /// True for a record that another version has written, and that must be left as it is.
    pub(crate) fn is_other_format(&self) -> bool {
        matches!(self, Self::Record { cause, .. } if cause.kind() == io::ErrorKind::Unsupported)
    }
}

/// For `map_err`: "cannot `action` `path`".
pub(crate) fn cannot<E: Into<io::Error>>(
    action: &'static str,
    path: &Path,
) -> impl Fn(E) -> PoolError {
    move |cause| PoolError::Io {
        action,
        path: path.into(),
        cause: cause.into(),
    }
}
