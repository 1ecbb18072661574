//! Measures the space that an image takes and has left, and decides when its file system is full.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farblock_common::mutex::lock;
use rustix::fs::{AtFlags, StatxFlags, fstatfs, statx};
use tracing::{error, info};

use super::backing::{Backing, STAT_BLOCK, magic};
use crate::backend::{BackendInfo, Space};

/// XFS, btrfs and ZFS, on which an overwrite may need new space.
const COPY_ON_WRITE: [u32; 3] = [0x5846_5342, 0x9123_683e, 0x2fc1_2fc1];
/// Many of its servers report no free space whether they have some or not.
const FUSE: u32 = 0x6573_5546;

/// File systems refuse writes before their last block is used. With less than this, or than a
/// hundredth of their size if that is less, they count as full.
const LOW_SPACE: u64 = 16 << 20;
/// How long a failed write counts, unless space is freed. A quota does not show in the free space.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(super) struct SpaceMonitor {
    /// True if a write has failed for lack of space since the last measurement.
    has_failed: AtomicBool,
    /// Never held across a system call.
    last: Mutex<Measurement>,
}

#[derive(Debug, Default)]
struct Measurement {
    space: Space,
    /// When a write last failed, and the bytes that were free then.
    failure: Option<(Instant, u64)>,
}

impl SpaceMonitor {
    pub(super) fn last(&self) -> Space {
        lock(&self.last).space
    }

    pub(super) fn record_failure(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// Measures an image of `len` bytes, and logs when it becomes full. This may block.
    pub(super) fn measure(&self, backing: &Backing, info: &BackendInfo, len: u64) {
        let mut space = of_file(backing, len).unwrap_or(Space {
            allocated: len,
            ..Space::default()
        });
        let (now, free, mut last) = (Instant::now(), space.free.unwrap_or(0), lock(&self.last));
        last.failure.take_if(|(time, free_then)| {
            now - *time > FAILURE_TIMEOUT || free > free_then.saturating_add(1 << 20)
        });
        if self.has_failed.swap(false, Relaxed) {
            last.failure = Some((now, free));
        }
        space.is_full = !info.read_only && (space.is_full || last.failure.is_some());
        let was_full = std::mem::replace(&mut last.space, space).is_full;
        drop(last);
        let path = info.path.display();
        match (was_full, space.is_full) {
            (false, true) => {
                error!("{path} has no space left to grow into, so writes may fail; free some")
            }
            (true, false) => info!("{path} has space again"),
            _ => {}
        }
    }
}

fn of_file(backing: &Backing, len: u64) -> Option<Space> {
    let file = Some(&backing.file).filter(|_| !backing.is_device())?;
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let allocated = statx(file, "", flags, StatxFlags::BLOCKS).ok()?.stx_blocks * STAT_BLOCK;
    let file_system = fstatfs(file).ok()?;
    let unit = u64::try_from(file_system.f_frsize).ok()?;
    let [total, free] =
        [file_system.f_blocks, file_system.f_bavail].map(|it| it.saturating_mul(unit));
    let is_known = total > 0 && (free > 0 || magic(&file_system) != FUSE);
    let needs_space = allocated < len || COPY_ON_WRITE.contains(&magic(&file_system));
    Some(Space {
        allocated,
        free: is_known.then_some(free),
        is_full: is_known && needs_space && free < LOW_SPACE.min(total / 100),
    })
}
