//! The directory and its files' attributes, served by `fuser`.

use std::ffi::OsStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation,
    INodeNo, OpenAccMode, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs, Request, TimeOrNow,
};

use super::inode_of;
use super::page_cache::PageCache;
use crate::{Monitor, Namespace};

/// How long the kernel may cache a name or an attribute. Growth of a file is notified at once.
const ATTR_TTL: Duration = Duration::from_secs(1);
/// The unit of `st_blocks`.
const SECTOR: u32 = 512;
/// The unit in which a loop device discards.
const BLOCK: u32 = 4096;
/// `st_blksize`. There is no readahead, so each `read` call costs a round trip.
const PREFERRED_IO_SIZE: u32 = 64 << 10;
const MAX_NAME: u32 = 255;

/// The owner and mode of a file.
#[derive(Clone, Copy, Debug)]
pub struct Permissions {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
}

/// Clones share the directory.
#[derive(Clone)]
pub struct Inodes(Arc<InodeTable>);

struct InodeTable {
    files: Mutex<Vec<(Namespace, Permissions)>>,
    /// The permissions of a newly found namespace.
    permissions: Permissions,
    page_cache: Option<PageCache>,
    monitor: Monitor,
    mounted: SystemTime,
    next_handle: AtomicU64,
    open_files: AtomicU64,
}

impl Inodes {
    pub fn new(permissions: Permissions, page_cache: Option<PageCache>, monitor: Monitor) -> Self {
        Self(Arc::new(InodeTable {
            files: Mutex::default(),
            permissions,
            page_cache,
            monitor,
            mounted: SystemTime::now(),
            next_handle: AtomicU64::new(1),
            open_files: AtomicU64::new(0),
        }))
    }

    /// Replaces the directory's contents. A file that stays keeps its owner and mode.
    pub fn set_namespaces(&self, namespaces: &[Namespace]) {
        let mut files = self.files();
        let with_permissions = |file: &Namespace| {
            let known = files.iter().find(|(old, _)| old.id == file.id);
            (
                file.clone(),
                known.map_or(self.0.permissions, |(_, permissions)| *permissions),
            )
        };
        *files = namespaces.iter().map(with_permissions).collect();
    }

    /// Records that the last descriptor, mapping or loop device of an open file has gone.
    pub fn release(&self) {
        self.0.open_files.fetch_sub(1, Relaxed);
    }

    pub fn has_open_files(&self) -> bool {
        self.0.open_files.load(Relaxed) > 0
    }

    fn files(&self) -> MutexGuard<'_, Vec<(Namespace, Permissions)>> {
        self.0.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, wanted: impl Fn(&Namespace) -> bool) -> Option<(Namespace, Permissions)> {
        self.files().iter().find(|(file, _)| wanted(file)).cloned()
    }

    fn attributes(&self, inode: INodeNo) -> Option<FileAttr> {
        let (kind, nlink, size, permissions) = if inode == INodeNo::ROOT {
            let permissions = Permissions {
                mode: 0o755,
                ..self.0.permissions
            };
            (FileType::Directory, 2, 0, permissions)
        } else {
            let (file, permissions) = self.find(|file| inode_of(file) == inode)?;
            (FileType::RegularFile, 1, file.size, permissions)
        };
        // `cp` looks for holes only in a file with fewer blocks than its size. `tar -S` takes a file
        // without any for one hole.
        let allocated = self.0.monitor.lock().allocated.unwrap_or(size);
        Some(FileAttr {
            ino: inode,
            size,
            blocks: allocated.max(1).min(size).div_ceil(SECTOR.into()),
            atime: self.0.mounted,
            mtime: self.0.mounted,
            ctime: self.0.mounted,
            crtime: self.0.mounted,
            kind,
            perm: permissions.mode,
            nlink,
            uid: permissions.uid,
            gid: permissions.gid,
            rdev: 0,
            blksize: PREFERRED_IO_SIZE,
            flags: 0,
        })
    }
}

impl Filesystem for Inodes {
    fn lookup(&self, _: &Request, _parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.find(|file| *name == *file.name);
        match found.and_then(|(file, _)| self.attributes(inode_of(&file))) {
            Some(attributes) => reply.entry(&ATTR_TTL, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Some(attributes) => reply.attr(&ATTR_TTL, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    /// As on a device node, the owner and the mode can change, and the size cannot.
    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _accessed: Option<TimeOrNow>,
        _modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        handle: Option<FileHandle>,
        _created: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid: bool,
        reply: ReplyAttr,
    ) {
        let mut files = self.files();
        let Some((file, permissions)) = files.iter_mut().find(|(file, _)| inode_of(file) == inode)
        else {
            return reply.error(Errno::EPERM);
        };
        if size.is_some_and(|size| size != file.size) {
            tracing::warn!(
                file = file.name,
                "refused to truncate; write with `dd conv=notrunc`"
            );
            return reply.error(Errno::EPERM);
        }
        let mode = mode.and_then(|mode| u16::try_from(mode & 0o777).ok());
        *permissions = Permissions {
            uid: uid.unwrap_or(permissions.uid),
            gid: gid.unwrap_or(permissions.gid),
            mode: mode.unwrap_or(permissions.mode),
        };
        drop(files);
        self.getattr(request, inode, handle, reply);
    }

    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let Some((file, _)) = self.find(|file| inode_of(file) == inode) else {
            return reply.error(Errno::ENOENT);
        };
        let only_reads = flags.acc_mode() == OpenAccMode::O_RDONLY;
        if file.read_only && !only_reads {
            return reply.error(Errno::EROFS);
        }
        let direct = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
        let mut how = (self.0.page_cache.as_ref()).map_or(direct, |cache| cache.open(&file));
        // Closing would otherwise wait, unkillably, for every write that is under way.
        how.set(FopenFlags::FOPEN_NOFLUSH, only_reads);
        self.0.open_files.fetch_add(1, Relaxed);
        reply.opened(FileHandle(self.0.next_handle.fetch_add(1, Relaxed)), how);
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        from: u64,
        mut reply: ReplyDirectory,
    ) {
        let files = self.files();
        let dots = [".", ".."].map(|name| (INodeNo::ROOT, FileType::Directory, name));
        let files = files
            .iter()
            .map(|(file, _)| (inode_of(file), FileType::RegularFile, &*file.name));
        for (next, (inode, kind, name)) in (1..).zip(dots.into_iter().chain(files)) {
            if next > from && reply.add(inode, next, kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let files = self.files();
        let sectors = files.iter().map(|(file, _)| file.size / u64::from(SECTOR));
        let (sectors, count) = (sectors.fold(0, u64::saturating_add), files.len() as u64);
        reply.statfs(sectors, 0, 0, count, 0, BLOCK, MAX_NAME, SECTOR);
    }

    fn mknod(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(Errno::EPERM);
    }

    fn mkdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        reply.error(Errno::EPERM);
    }

    fn unlink(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        reply.error(Errno::EPERM);
    }

    fn rename(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: INodeNo,
        _: &OsStr,
        _: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        reply.error(Errno::EPERM);
    }
}
