//! Why an image cannot be used, and what to do about it.

use std::borrow::Cow;
use std::io;
use std::path::{Path, PathBuf};

use farblock_common::units::format_size;

/// Why an image cannot be used. It displays as one line: the path, the cause, and the remedy unless
/// that is an option, which the caller must name.
#[derive(Debug, thiserror::Error)]
#[error("{} {kind}", .path.display())]
pub struct ImageError {
    path: PathBuf,
    /// The cause.
    pub kind: ImageErrorKind,
}

/// Each message continues a sentence that begins with the image's path.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum ImageErrorKind {
    #[error("does not exist")]
    Missing,
    #[error("cannot be created, as its directory does not exist; check the path")]
    NoDirectory,
    #[error("does not exist, and no image is created among devices; check the device's name")]
    AmongDevices,
    #[error("is a link to nothing; repair or remove the link")]
    DanglingLink,
    #[error("is {0}; name a file or a block device")]
    WrongKind(Cow<'static, str>),
    #[error("cannot be written: {0}")]
    Unwritable(io::Error),
    #[error("is locked by another volume or program; stop that one first")]
    Locked,
    #[error("is in use; unmount it, or stop the target, RAID set or volume group that holds it")]
    Busy,
    #[error("is empty")]
    Empty,
    #[error(
        "cannot have a size of {size} bytes; give a positive multiple of its {block}-byte block"
    )]
    UnevenRequest { size: u64, block: u32 },
    #[error("has {size} bytes, which is no multiple of its {block}-byte block")]
    Uneven { size: u64, block: u32 },
    #[error("has a size of {}, not {}; leave the size out", exactly(*.size), exactly(*.wanted))]
    OtherSize { size: u64, wanted: u64 },
    #[error("is on hugetlbfs, in pages of {}; give a multiple of that as its size", format_size(*.0))]
    UnevenHugePages(u64),
    #[error("cannot be as large as {} on its file system; give a smaller size", format_size(*.0))]
    TooLarge(u64),
    #[error("needs {} more, which its file system lacks; free some space", format_size(*.0))]
    NoSpace(u64),
    #[error("has {0}-byte sectors, and its blocks cannot be smaller")]
    SmallBlock(u32),
    #[error("has {0}-byte sectors, which farblock cannot serve; format it with 512 or 4096")]
    StrangeSector(u32),
    #[error("is not in memory, so writes through a mapping could be lost")]
    NotMappable,
    #[error("is on hugetlbfs, which can be written only through a mapping; use the mmap backend")]
    OnlyMappable,
    #[error("cannot shrink from {} to {}; give a larger size", exactly(*.size), exactly(*.wanted))]
    Shrink { size: u64, wanted: u64 },
    #[error("is {0}, so farblock cannot extend it; do that yourself, then resize without a size")]
    NotExtensible(Cow<'static, str>),
    #[error("was cut short while it was served; restore it, then run `farblock volume clear`")]
    Truncated,
    #[error(
        "has a record of a failed sync or a truncation that cannot be read: {}: {error}; \
         check the image's data, then delete the record", .path.display()
    )]
    UnreadableRecord { path: PathBuf, error: io::Error },
    #[error("has a failed sync or a truncation that cannot be written down: {}: {error}", .path.display())]
    UnwritableRecord { path: PathBuf, error: io::Error },
    #[error("cannot be {action}: {error}")]
    Io {
        action: &'static str,
        error: io::Error,
    },
}

impl ImageErrorKind {
    /// True if the volume's settings do not suit the image, which no waiting will change.
    pub fn is_about_settings(&self) -> bool {
        matches!(
            self,
            Self::WrongKind(_)
                | Self::UnevenRequest { .. }
                | Self::OtherSize { .. }
                | Self::UnevenHugePages(_)
                | Self::TooLarge(_)
                | Self::SmallBlock(_)
                | Self::NotMappable
                | Self::OnlyMappable
        )
    }
    /// Names the image that has this problem.
    pub(crate) fn of(self, path: &Path) -> ImageError {
        ImageError {
            path: path.to_owned(),
            kind: self,
        }
    }
}

/// For `map_err`: the image "cannot be `action`".
pub(super) fn cannot_be<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> ImageErrorKind {
    move |error| ImageErrorKind::Io {
        action,
        error: error.into(),
    }
}

/// Two sizes that differ must not read the same.
fn exactly(bytes: u64) -> String {
    let unit = 1 << (bytes.max(1).ilog2() / 10 * 10);
    if bytes.is_multiple_of(unit) {
        format_size(bytes)
    } else {
        format!("{bytes} bytes")
    }
}
