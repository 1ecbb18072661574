//! The FUSE messages that move data, with the layouts of `linux/fuse.h`.

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const READ: u32 = 15;
const WRITE: u32 = 16;
const RELEASE: u32 = 18;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const FALLOCATE: u32 = 43;
const LSEEK: u32 = 46;

/// `fuse_lseek_in.whence`. The kernel sends only this and SEEK_DATA.
const SEEK_HOLE: u32 = 4;

/// The protocol of Linux 6.1.
const VERSION: [u32; 2] = [7, 36];
/// The first that has FUSE over io_uring.
const URING_VERSION: [u32; 2] = [7, 42];

/// The kernel's id for one request: `fuse_in_header.unique`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Unique(pub u64);

/// The id that this file system gave an open file: `fh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct FileHandle(pub u64);

/// `fuse_in_header` and the fixed arguments after it. A write's data follows directly.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct InHeader {
    length: u32,
    opcode: u32,
    pub unique: Unique,
    pub inode: u64,
    user_and_group: [u32; 2],
    /// The calling thread, or 0 if that is outside the mount's PID namespace.
    pub thread: u32,
    padding: u32,
    arguments: [u64; 5],
}

#[derive(FromBytes)]
#[repr(C)]
struct ReadWriteIn {
    handle: FileHandle,
    offset: u64,
    size: u32,
    transfer_flags: u32,
    _lock_owner: u64,
    open_flags: u32,
    _padding: u32,
}

#[derive(FromBytes)]
#[repr(C)]
struct FallocateIn {
    handle: FileHandle,
    offset: u64,
    length: u64,
    mode: u32,
    _beyond: [u32; 3],
}

/// A decoded request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// A request on an open file's data.
    Io(FileHandle, Io),
    /// FUSE_INTERRUPT: the caller of an earlier request has received a signal.
    Interrupt(Unique),
    /// FUSE_RELEASE: an open file's last descriptor has been closed.
    Release(FileHandle),
    /// A metadata request, which `fuser` serves.
    Other,
}

/// A request on a file's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    Read {
        offset: u64,
        length: usize,
    },
    Write {
        offset: u64,
        length: usize,
        durable: bool,
    },
    Fallocate {
        offset: u64,
        length: u64,
        mode: FallocateFlags,
    },
    /// SEEK_HOLE or SEEK_DATA.
    Seek {
        offset: u64,
        for_hole: bool,
    },
    Fsync,
    /// FUSE_FLUSH: one descriptor is being closed.
    Close,
}

impl InHeader {
    /// The size of `fuse_in_header` alone.
    pub const COMMON_SIZE: usize = std::mem::offset_of!(Self, arguments);

    /// True for a write of the page cache's dirty pages (FUSE_WRITE_CACHE). It is nobody's call, although
    /// some kernels give it the id of the thread that has started it.
    pub fn is_write_back(&self) -> bool {
        let transfer: ReadWriteIn = zerocopy::transmute!(self.arguments);
        self.opcode == WRITE && transfer.transfer_flags & 1 != 0
    }

    /// The length of the whole request.
    pub fn length(&self) -> usize {
        self.length as usize
    }

    /// A FUSE_INIT request, as the kernel sends at the start of a session.
    pub fn init() -> Self {
        let mut header = <Self as zerocopy::FromZeros>::new_zeroed();
        (header.length, header.opcode) = (length_of(size_of::<Self>()), INIT);
        header.arguments[0] = zerocopy::transmute!(VERSION);
        header
    }

    pub fn request(&self) -> Request {
        let transfer: ReadWriteIn = zerocopy::transmute!(self.arguments);
        let (offset, length) = (transfer.offset, transfer.size as usize);
        let io = match self.opcode {
            READ => Io::Read { offset, length },
            WRITE => Io::Write {
                offset,
                length,
                // rustix has no separate O_DSYNC. Its SYNC is the O_DSYNC bit and one more.
                durable: OFlags::from_bits_retain(transfer.open_flags).intersects(OFlags::SYNC),
            },
            FALLOCATE => {
                let fallocate: FallocateIn = zerocopy::transmute!(self.arguments);
                let io = Io::Fallocate {
                    offset: fallocate.offset,
                    length: fallocate.length,
                    mode: FallocateFlags::from_bits_retain(fallocate.mode),
                };
                return Request::Io(fallocate.handle, io);
            }
            // `fuse_lseek_in` has `whence` where a transfer has its size.
            LSEEK => Io::Seek {
                offset,
                for_hole: transfer.size == SEEK_HOLE,
            },
            FSYNC => Io::Fsync,
            FLUSH => Io::Close,
            INTERRUPT => return Request::Interrupt(Unique(self.arguments[0])),
            RELEASE => return Request::Release(transfer.handle),
            _ => return Request::Other,
        };
        Request::Io(transfer.handle, io)
    }
}

/// `fuse_out_header`, which starts every reply.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct OutHeader {
    length: u32,
    negated_errno: i32,
    pub unique: Unique,
}

impl OutHeader {
    pub fn new(unique: Unique, body_length: Result<usize, Errno>) -> Self {
        let errno = body_length.err().map_or(0, Errno::raw_os_error);
        tracing::trace!(unique = unique.0, errno, "FUSE reply");
        Self {
            length: length_of(size_of::<Self>() + body_length.unwrap_or(0)),
            negated_errno: -errno,
            unique,
        }
    }

    pub fn result(&self) -> Result<(), Errno> {
        match self.negated_errno {
            0 => Ok(()),
            negated => Err(Errno::from_raw_os_error(-negated)),
        }
    }
}

/// `fuse_init_out`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct InitOut {
    version: [u32; 2],
    max_readahead: u32,
    flags: u32,
    max_background: u16,
    congestion_threshold: u16,
    max_write: u32,
    time_granularity: u32,
    max_pages: u16,
    map_alignment: u16,
    flags2: u32,
    unused: [u32; 7],
}

impl InitOut {
    #[expect(
        clippy::cast_possible_truncation,
        reason = "the flags are split in two"
    )]
    pub fn new(flags: u64, max_background: u16, max_transfer: u32) -> Self {
        let pages = (max_transfer as usize).div_ceil(rustix::param::page_size());
        Self {
            version: URING_VERSION,
            max_readahead: max_transfer,
            flags: flags as u32,
            max_background,
            congestion_threshold: max_background,
            max_write: max_transfer,
            time_granularity: 1,
            max_pages: u16::try_from(pages).unwrap_or(u16::MAX),
            map_alignment: 0,
            flags2: (flags >> 32) as u32,
            unused: [0; 7],
        }
    }
}

/// `fuse_write_out`, the body of the reply to a write.
pub fn write_out(length: usize) -> [u8; 8] {
    zerocopy::transmute!([length_of(length), 0])
}

fn length_of(bytes: usize) -> u32 {
    u32::try_from(bytes).expect("no message is longer than the largest transfer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_ask_for_a_synchronous_write_is_seen() {
        const O_RDWR_DIRECT: u32 = 0o40002;
        for (flags, durable) in [(0, false), (0o10000, true), (0o4010000, true)] {
            let mut header = InHeader::init();
            header.opcode = WRITE;
            header.arguments =
                zerocopy::transmute!([7, 0, 9, 0, 512, 0, 0, 0, flags | O_RDWR_DIRECT, 0]);
            let Request::Io(
                _,
                Io::Write {
                    durable: seen,
                    length: 512,
                    ..
                },
            ) = header.request()
            else {
                panic!("{header:?} is a write");
            };
            assert_eq!(seen, durable);
        }
    }
}
