//! What an open file or block device is, and what it can do.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use farblock_common::memory::{PAGE, TruncationCanary};
use rustix::fs::{self as sys, AtFlags, FallocateFlags, OFlags, StatxFlags};
use rustix::io::Errno;

use super::error::{ImageErrorKind, cannot_be};
use crate::backend::file::MAX_MEMORY_FALLOCATE;

/// File systems' magic numbers, from statfs(2).
const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;
const HUGETLBFS: u32 = 0x9584_58f6;

const PUNCH: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

/// The unit of `st_blocks`.
pub(super) const STAT_BLOCK: u64 = 512;

/// What stores an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BackingKind {
    /// In a file on a disk or a server.
    Disk,
    /// In a file on tmpfs.
    Memory,
    /// In a file on hugetlbfs, whose pages have this size.
    HugePages(u64),
    /// On a block device.
    Device { number: u64, sector: u32 },
}

/// An open image.
#[derive(Debug)]
pub(super) struct Backing {
    pub(super) file: File,
    pub(super) kind: BackingKind,
}

impl Backing {
    pub(super) fn new(file: File) -> io::Result<Self> {
        let found = file.metadata()?;
        let kind = match magic(&sys::fstatfs(&file)?) {
            _ if found.file_type().is_block_device() => BackingKind::Device {
                number: found.rdev(),
                sector: sys::ioctl_blksszget(&file)?,
            },
            TMPFS | RAMFS => BackingKind::Memory,
            HUGETLBFS => BackingKind::HugePages(found.blksize()),
            _ => BackingKind::Disk,
        };
        Ok(Self { file, kind })
    }

    pub(super) fn is_in_memory(&self) -> bool {
        matches!(self.kind, BackingKind::Memory | BackingKind::HugePages(_))
    }

    pub(super) fn is_device(&self) -> bool {
        matches!(self.kind, BackingKind::Device { .. })
    }

    /// Its length in bytes.
    pub(super) fn len(&self) -> Result<u64, ImageErrorKind> {
        let end = (&self.file).seek(SeekFrom::End(0));
        end.map_err(cannot_be("measured"))
    }

    /// Its length as the kernel last knew it, without asking a server.
    pub(super) fn known_len(&self) -> Option<u64> {
        if self.is_device() {
            return self.len().ok();
        }
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let stat = sys::statx(&self.file, "", flags, StatxFlags::SIZE);
        stat.ok().map(|stat| stat.stx_size)
    }

    /// How many of a file's first `len` bytes have no space yet.
    pub(super) fn unallocated(&self, len: u64) -> u64 {
        let blocks = self.file.metadata().map_or(0, |found| found.blocks());
        len.saturating_sub(blocks * STAT_BLOCK)
    }

    /// Sets the length of a file.
    pub(super) fn set_len(&self, len: u64) -> Result<(), ImageErrorKind> {
        sys::ftruncate(&self.file, len).map_err(|errno| match (errno, self.kind) {
            (Errno::INVAL, BackingKind::HugePages(page)) => ImageErrorKind::UnevenHugePages(page),
            (Errno::FBIG | Errno::INVAL, _) => ImageErrorKind::TooLarge(len),
            _ => cannot_be("extended")(errno),
        })
    }

    /// Where the first data at or after `offset` is. `None` if only a hole follows.
    pub(super) fn next_data(&self, offset: u64) -> Option<u64> {
        match sys::seek(&self.file, sys::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => None,
            found => Some(found.unwrap_or(offset)),
        }
    }

    /// Starts to watch a file of `len` bytes for truncation. No host can reach the bytes from
    /// `unused` on. A device cannot be watched so, and on hugetlbfs it would take a huge page.
    pub(super) fn watch(&self, len: u64, unused: u64) -> io::Result<Option<TruncationCanary>> {
        if !matches!(self.kind, BackingKind::Disk | BackingKind::Memory) {
            return Ok(None);
        }
        let page = TruncationCanary::page_offset(len);
        let is_hole =
            self.is_in_memory() && self.unallocated(len) > 0 && self.next_data(page).is_none();
        let canary = TruncationCanary::new(&self.file, len)?;
        // That has read the page, which allocates it in memory, and otherwise caches it.
        if is_hole && page >= unused {
            let _ = sys::fallocate(&self.file, PUNCH, page, rustix::param::page_size() as u64);
        } else {
            let _ = sys::fadvise(&self.file, page, None, sys::Advice::DontNeed);
        }
        Ok(Some(canary))
    }

    /// Checks that the file system has room for a file's first `len` bytes. Returns how many bytes
    /// that takes.
    pub(super) fn check_space(&self, len: u64) -> Result<u64, ImageErrorKind> {
        let needed = self.unallocated(len);
        let space = sys::fstatvfs(&self.file).map_err(cannot_be("allocated"))?;
        if space.f_blocks > 0 && space.f_bavail.saturating_mul(space.f_frsize) < needed {
            return Err(ImageErrorKind::NoSpace(needed));
        }
        Ok(needed)
    }

    /// Gives a file's first `len` bytes their space.
    pub(super) fn allocate(&self, len: u64) -> Result<(), ImageErrorKind> {
        // A failed attempt would fill the file system, and some keep what they had got.
        let needed = self.check_space(len)?;
        let step = match needed {
            _ if self.is_in_memory() => MAX_MEMORY_FALLOCATE,
            0 => len,
            // XFS wants free space for all that a call covers, allocated or not.
            _ => needed.max(MAX_MEMORY_FALLOCATE),
        };
        let allocate = |index| {
            let (start, flags) = (index * step, FallocateFlags::empty());
            let len = step.min(len - start);
            rustix::io::retry_on_intr(|| sys::fallocate(&self.file, flags, start, len))
        };
        match (0..len.div_ceil(step)).try_for_each(allocate) {
            Err(Errno::NOSPC | Errno::DQUOT) if needed == 0 => Ok(()),
            Err(Errno::NOSPC | Errno::DQUOT | Errno::NOMEM) => Err(ImageErrorKind::NoSpace(needed)),
            // ramfs has no `fallocate`, and no limit to run into either.
            Err(Errno::OPNOTSUPP) if self.is_in_memory() => Ok(()),
            outcome => outcome.map_err(cannot_be("allocated")),
        }
    }

    /// Whether direct I/O would take every transfer of whole blocks from page-aligned memory.
    pub(super) fn suits_direct_io(&self, block: u32) -> bool {
        let page = |bytes: u32| bytes as usize <= PAGE;
        match sys::statx(&self.file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
            Ok(stat) if stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
                (1..=block).contains(&stat.stx_dio_offset_align) && page(stat.stx_dio_mem_align)
            }
            // A file system that does not report its alignment may need up to a page.
            _ => self.is_device() || block as usize >= PAGE,
        }
    }

    /// Switches direct I/O on, where the file system has it, or off.
    pub(super) fn set_direct_io(&self, on: bool) {
        self.set_flag(OFlags::DIRECT, on);
    }

    /// Has io_uring copy to and from a file in memory at once. It would hand each transfer to a
    /// helper thread, since tmpfs does not promise never to wait. With swap, it does wait.
    pub(super) fn enable_inline_io(&self) {
        if rustix::system::sysinfo().totalswap > 0 {
            return;
        }
        self.set_flag(OFlags::NONBLOCK, true);
        // Writes need this too, which tmpfs takes from Linux 6.6 on, and ignores.
        self.set_flag(OFlags::DIRECT, true);
    }

    fn set_flag(&self, flag: OFlags, on: bool) {
        let _ = sys::fcntl_getfl(&self.file).and_then(|mut flags| {
            flags.set(flag, on);
            sys::fcntl_setfl(&self.file, flags)
        });
    }

    /// True if a hole can be punched. `len` is the image's length.
    pub(super) fn discards(&self, len: u64) -> bool {
        if !self.is_device() {
            // Past the end of the file, where there is nothing to lose.
            let beyond = len.next_multiple_of(PAGE as u64);
            let modified = self.file.metadata().and_then(|found| found.modified());
            let punched = sys::fallocate(&self.file, PUNCH, beyond, PAGE as u64);
            if let (Ok(()), Ok(time)) = (punched, modified) {
                // Backup programs must not take the image for changed.
                let _ = self.file.set_modified(time);
            }
            return punched != Err(Errno::OPNOTSUPP);
        }
        // A partition has its disk's queue.
        let limit = self.attribute("queue/write_zeroes_max_bytes");
        let limit = limit.or_else(|| self.attribute("../queue/write_zeroes_max_bytes"));
        limit != Some(0)
    }

    /// Linux lets a write-protected device be opened for writing, and fails the writes.
    pub(super) fn check_writable(&self, read_only: bool) -> Result<(), ImageErrorKind> {
        if !read_only && self.attribute("ro") == Some(1) {
            let cause = io::ErrorKind::ReadOnlyFilesystem.into();
            return Err(ImageErrorKind::Unwritable(cause));
        }
        Ok(())
    }

    fn attribute(&self, name: &str) -> Option<u64> {
        let BackingKind::Device { number, .. } = self.kind else {
            return None;
        };
        let text = fs::read_to_string(sysfs_entry(number).join(name)).ok()?;
        text.trim().parse().ok()
    }
}

/// The magic number of a file system.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "it has 32 bits, in a field whose type varies"
)]
pub(super) fn magic(file_system: &sys::StatFs) -> u32 {
    file_system.f_type as u32
}

/// A block device's directory in sysfs.
pub(super) fn sysfs_entry(device: u64) -> PathBuf {
    let (major, minor) = (sys::major(device), sys::minor(device));
    format!("/sys/dev/block/{major}:{minor}").into()
}
