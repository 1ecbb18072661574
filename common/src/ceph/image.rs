//! An RBD image: its properties, its exclusive lock and its snapshots.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use super::client::Client;
use super::library::{Api, ConfigOption, Handle, SnapInfo, Watcher};
use super::{c_string, check, text_at, text_in};
use crate::helper::Job;

/// `RBD_LOCK_MODE_EXCLUSIVE`.
const EXCLUSIVE: c_int = 0;
/// `RBD_SNAP_NAMESPACE_TYPE_USER`.
const USER_NAMESPACE: c_int = 0;

bitflags::bitflags! {
    /// The features of an image that farblock looks at.
    #[derive(Clone, Copy, Debug)]
    pub struct Features: u64 {
        /// One client at a time may write.
        const EXCLUSIVE_LOCK = 1 << 2;
        /// A map tells which objects exist, so that none has to be asked.
        const FAST_DIFF = 1 << 4;
    }
}

/// Who holds an image's lock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LockOwner {
    /// The client with this [`Client::address`].
    Client(String),
    /// Someone holds an advisory lock, as `rbd lock add` takes, which outlasts its client.
    Advisory,
}

/// A snapshot of an image.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// A number that the pool never uses again.
    pub id: u64,
    /// Its name.
    pub name: String,
    /// Its size in bytes.
    pub size: u64,
}

/// An open image, or a snapshot of one. Once dropped it is closed, and unlocked, in the background.
pub struct Image {
    pub(super) api: &'static Api,
    pub(super) handle: Handle,
    client: Arc<Client>,
}

// SAFETY: librbd lets any thread use an image, also at once.
unsafe impl Send for Image {}
// SAFETY: as above.
unsafe impl Sync for Image {}

impl Client {
    /// Creates an image of zeros, with the features that the cluster's configuration gives it.
    pub fn create_image(&self, name: &str, size: u64) -> io::Result<()> {
        let (name, mut default_order) = (c_string(name)?, 0);
        // SAFETY: the context lives as long as the client, and both pointers outlive the call.
        check(unsafe {
            (self.api().rbd_create)(self.pool(), name.as_ptr(), size, &raw mut default_order)
        })
    }

    /// Creates an image that starts as a snapshot of `parent`.
    pub fn clone_image(&self, parent: &str, snapshot: &str, name: &str) -> io::Result<()> {
        let (parent, snapshot, name) = (c_string(parent)?, c_string(snapshot)?, c_string(name)?);
        let (api, pool, mut options) = (self.api(), self.pool(), null_mut());
        // SAFETY: the options are created first and destroyed last, and the strings outlive the call.
        unsafe {
            (api.rbd_image_options_create)(&raw mut options);
            let result = (api.rbd_clone3)(
                pool,
                parent.as_ptr(),
                snapshot.as_ptr(),
                pool,
                name.as_ptr(),
                options,
            );
            (api.rbd_image_options_destroy)(options);
            check(result)
        }
    }

    /// Deletes an image that has no snapshot, and that no client has open for writing.
    pub fn remove_image(&self, name: &str) -> io::Result<()> {
        let name = c_string(name)?;
        // SAFETY: the context lives as long as the client, and the string outlives the call.
        check(unsafe { (self.api().rbd_remove)(self.pool(), name.as_ptr()) })
    }

    /// Opens an image, and watches it for changes.
    pub fn open(self: &Arc<Self>, name: &str) -> io::Result<Image> {
        self.open_with(self.api().rbd_open, name, None)
    }

    /// Opens an image or one of its snapshots as it is now. No other client can tell.
    pub fn open_read_only(
        self: &Arc<Self>,
        name: &str,
        snapshot: Option<&str>,
    ) -> io::Result<Image> {
        self.open_with(self.api().rbd_open_read_only, name, snapshot)
    }

    fn open_with(
        self: &Arc<Self>,
        open: unsafe extern "C" fn(Handle, *const c_char, *mut Handle, *const c_char) -> c_int,
        name: &str,
        snapshot: Option<&str>,
    ) -> io::Result<Image> {
        let (name, snapshot) = (c_string(name)?, snapshot.map(c_string).transpose()?);
        let (snapshot, mut handle) = (snapshot.as_deref().map_or(null(), CStr::as_ptr), null_mut());
        // SAFETY: the image keeps the client alive, and the pointers outlive the call.
        check(unsafe { open(self.pool(), name.as_ptr(), &raw mut handle, snapshot) })?;
        Ok(Image {
            api: self.api(),
            handle,
            client: Arc::clone(self),
        })
    }
}

impl Image {
    /// Text that tells it from every other image that its pool has had.
    pub fn id(&self) -> io::Result<String> {
        let mut id = [0; 128];
        // SAFETY: the image is open, and the length is the buffer's.
        check(unsafe { (self.api.rbd_get_id)(self.handle, id.as_mut_ptr(), id.len()) })?;
        Ok(text_in(&id))
    }

    /// Its size in bytes.
    pub fn size(&self) -> io::Result<u64> {
        self.number(self.api.rbd_get_size)
    }

    /// How many of a clone's first bytes may still be its parent's.
    pub fn overlap(&self) -> io::Result<u64> {
        self.number(self.api.rbd_get_overlap)
    }

    /// Its features.
    pub fn features(&self) -> io::Result<Features> {
        self.number(self.api.rbd_get_features)
            .map(Features::from_bits_truncate)
    }

    fn number(&self, get: unsafe extern "C" fn(Handle, *mut u64) -> c_int) -> io::Result<u64> {
        let mut number = 0;
        // SAFETY: the image is open, and each such function writes one number.
        check(unsafe { get(self.handle, &raw mut number) }).map(|()| number)
    }

    /// librbd's settings, with those of the pool and of the image, which override the client's.
    pub fn settings(&self) -> io::Result<BTreeMap<String, String>> {
        // SAFETY: the image is open, and the array has room for `count` entries.
        let (mut options, count) = list::<ConfigOption, c_int>(|into, count| unsafe {
            (self.api.rbd_config_image_list)(self.handle, into, count)
        })?;
        let filled = options.iter().take(count.unsigned_abs() as usize);
        // SAFETY: librbd has given `count` entries their strings, which are copied before it frees them.
        unsafe {
            let settings = filled
                .map(|it| (text_at(it.name), text_at(it.value)))
                .collect();
            (self.api.rbd_config_image_list_cleanup)(options.as_mut_ptr(), count);
            Ok(settings)
        }
    }

    /// Makes it larger, through the owner of its lock. Fails if it is larger already.
    pub fn grow(&self, size: u64) -> io::Result<()> {
        extern "C" fn ignore_progress(_: u64, _: u64, _: Handle) -> c_int {
            0
        }
        // SAFETY: the image is open, and the callback uses no argument.
        check(unsafe {
            (self.api.rbd_resize2)(self.handle, size, false, ignore_progress, null_mut())
        })
    }

    /// The parts of a range that are in objects of its own, in any order.
    pub fn objects(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        unsafe extern "C" fn add(offset: u64, len: usize, exists: c_int, found: Handle) -> c_int {
            // SAFETY: this is the vector below, and librbd makes one call at a time.
            let found = unsafe { &mut *found.cast::<Vec<Range<u64>>>() };
            found.extend((exists != 0).then(|| offset..offset + len as u64));
            0
        }
        let (mut found, len) = (Vec::<Range<u64>>::new(), range.end - range.start);
        let (include_parent, whole_object) = (0, 1);
        // SAFETY: the image is open, and the callback runs only during the call.
        check(unsafe {
            (self.api.rbd_diff_iterate2)(
                self.handle,
                null(),
                range.start,
                len,
                include_parent,
                whole_object,
                add,
                (&raw mut found).cast(),
            )
        })?;
        Ok(found)
    }

    /// The owner of its lock, as the cluster has it now.
    pub fn lock_owner(&self) -> io::Result<Option<LockOwner>> {
        let (mut mode, mut address, mut count) = (0, null(), 1);
        // SAFETY: the image is open, and there is room for `count` addresses. A call that succeeds has
        // given one, which is copied before librbd frees it.
        unsafe {
            match -(self.api.rbd_lock_get_owners)(
                self.handle,
                &raw mut mode,
                &raw mut address,
                &raw mut count,
            ) {
                libc::ENOENT => return Ok(None),
                libc::EBUSY => return Ok(Some(LockOwner::Advisory)),
                error => check(-error)?,
            }
            let owner = LockOwner::Client(text_at(address));
            (self.api.rbd_lock_get_owners_cleanup)(&raw mut address, count);
            Ok(Some(owner))
        }
    }

    /// The [`Client::address`] of each client that has it open for writing.
    pub fn watchers(&self) -> io::Result<Vec<String>> {
        // SAFETY: the image is open, and the array has room for `count` entries.
        let (mut watchers, count) = list::<Watcher, usize>(|into, count| unsafe {
            (self.api.rbd_watchers_list)(self.handle, into, count)
        })?;
        // SAFETY: librbd has given `count` entries their strings, which are copied before it frees them.
        unsafe {
            let addresses = watchers
                .iter()
                .take(count)
                .map(|it| text_at(it.address))
                .collect();
            (self.api.rbd_watchers_list_cleanup)(watchers.as_mut_ptr(), count);
            Ok(addresses)
        }
    }

    /// Takes the lock, and keeps it whoever asks for it. An owner that no longer watches the image is
    /// blocklisted first. Any other is asked, and may refuse.
    pub fn lock(&self) -> io::Result<()> {
        // SAFETY: the image is open.
        check(unsafe { (self.api.rbd_lock_acquire)(self.handle, EXCLUSIVE) })
    }

    /// Releases the lock, once the writes in flight have ended.
    pub fn unlock(&self) -> io::Result<()> {
        // SAFETY: the image is open.
        check(unsafe { (self.api.rbd_lock_release)(self.handle) })
    }

    /// The snapshots that users have taken of it and not deleted, the oldest first.
    pub fn snapshots(&self) -> io::Result<Vec<Snapshot>> {
        // SAFETY: the image is open, and the array has room for `count` entries.
        let (mut all, _) = list::<SnapInfo, c_int>(|into, count| unsafe {
            (self.api.rbd_snap_list)(self.handle, into, count)
        })?;
        let filled = all.iter().take_while(|it| !it.name.is_null());
        // SAFETY: an entry without a name ends the list. The names are copied before librbd frees them.
        unsafe {
            let snapshot = |it: &SnapInfo| Snapshot {
                id: it.id,
                name: text_at(it.name),
                size: it.size,
            };
            let snapshots = filled
                .filter(|it| self.is_users(it.id))
                .map(snapshot)
                .collect();
            (self.api.rbd_snap_list_end)(all.as_mut_ptr());
            Ok(snapshots)
        }
    }

    fn is_users(&self, snapshot: u64) -> bool {
        let mut namespace = -1;
        // SAFETY: the image is open, and the call writes one enum.
        unsafe {
            (self.api.rbd_snap_get_namespace_type)(self.handle, snapshot, &raw mut namespace)
        };
        namespace == USER_NAMESPACE
    }

    /// When one of its [`snapshots`](Self::snapshots) was taken.
    pub fn time_of(&self, snapshot: &Snapshot) -> io::Result<SystemTime> {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the image is open, and the call writes one `timespec`.
        check(unsafe {
            (self.api.rbd_snap_get_timestamp)(self.handle, snapshot.id, &raw mut time)
        })?;
        let (seconds, nanos) = (time.tv_sec.unsigned_abs(), time.tv_nsec.unsigned_abs());
        Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds) + Duration::from_nanos(nanos))
    }

    /// Takes a snapshot. The owner of the lock holds its writes back meanwhile.
    pub fn create_snapshot(&self, name: &str) -> io::Result<()> {
        self.on_snapshot(self.api.rbd_snap_create, name)
    }

    /// Deletes a snapshot. One that has clones stays, hidden, for as long as they do.
    pub fn remove_snapshot(&self, name: &str) -> io::Result<()> {
        self.on_snapshot(self.api.rbd_snap_remove, name)
    }

    /// Gives it a snapshot's contents, one object after another.
    pub fn roll_back(&self, name: &str) -> io::Result<()> {
        self.on_snapshot(self.api.rbd_snap_rollback, name)
    }

    fn on_snapshot(
        &self,
        act: unsafe extern "C" fn(Handle, *const c_char) -> c_int,
        name: &str,
    ) -> io::Result<()> {
        let name = c_string(name)?;
        // SAFETY: the image is open, and the string outlives the call.
        check(unsafe { act(self.handle, name.as_ptr()) })
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        let close = Close(Arc::clone(&self.client), AtomicPtr::new(self.handle));
        self.client.closer().submit(Arc::new(close));
    }
}

struct Close(Arc<Client>, AtomicPtr<c_void>);

impl Job for Close {
    fn run(&self) {
        // SAFETY: a job runs once, and this is the handle's last use. An `AioQueue` keeps its image.
        unsafe { (self.0.api().rbd_close)(self.1.load(Relaxed)) };
    }
}

/// Calls a function that is given an array and its length, and that fails with ERANGE and the length
/// it needs. Returns the array, and the length that the last call has set.
fn list<T: Clone + Default, N: Copy + From<u8> + TryInto<usize>>(
    fill: impl Fn(*mut T, *mut N) -> c_int,
) -> io::Result<(Vec<T>, N)> {
    let mut count = N::from(16);
    loop {
        let mut entries = vec![T::default(); count.try_into().unwrap_or(0)];
        match fill(entries.as_mut_ptr(), &raw mut count) {
            result if result == -libc::ERANGE => {}
            result => return check(result).map(|()| (entries, count)),
        }
    }
}
