//! Serves requests on a file's data: allocates a buffer, submits to the channel, and replies.

use std::cell::OnceCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use farblock_common::slab::{Key, Slab};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use tracing::trace;

use super::abi::{self, FileHandle, InHeader, Io, Unique};
use super::caller::Caller;

use super::dirty_files::{DirtyFiles, FlushMark, FlushReason, Flushed, OpenFile};
use super::inode_of;
use super::seek::Seek;
use super::transport::{Origin, Transports};
use crate::block::{BlockChannel, FrontEndEvent, Reactor};
use crate::{Buffer, Completion, Error, Request, State};

/// The FUSE requests that have not been replied to.
pub struct IoRequests<C> {
    pub channel: C,
    pub kernel: Transports,
    /// The index of this thread among the mount's.
    thread: usize,
    dirty_files: Arc<DirtyFiles>,
    requests: Slab<IoRequest>,
    /// The requests that wait for a buffer, oldest first.
    pending_buffer: VecDeque<(Key, PendingIo)>,
}

struct IoRequest {
    origin: Origin,
    thread: u32,
    file: OpenFile,
    kind: IoKind,
    /// When the kernel reported a signal for its caller.
    interrupted: Option<Instant>,
    /// True if a signal may go unreported. Over io_uring, the kernel sends no FUSE_INTERRUPT once the
    /// caller has been woken before the request's delivery.
    may_miss_interrupt: bool,
    /// True if the request was already waiting at the previous check of the callers.
    overdue: bool,
}

#[derive(Clone, Copy)]
enum IoKind {
    Read,
    Write { length: usize, durable: bool },
    Zero,
    Seek(Seek),
    Flush(FlushReason, FlushMark),
}

struct PendingIo {
    offset: u64,
    length: usize,
    /// A write's data, unless its transport still has that.
    data: Option<Box<[u8]>>,
}

/// What to do with a new request.
enum Admission {
    Submit(IoKind, Request),
    WaitForBuffer(IoKind, PendingIo),
    Done,
}

impl<C: BlockChannel> IoRequests<C> {
    pub fn new(
        channel: C,
        kernel: Transports,
        thread: usize,
        dirty_files: Arc<DirtyFiles>,
    ) -> Self {
        Self {
            channel,
            kernel,
            thread,
            dirty_files,
            requests: Slab::with_capacity(super::MAX_BACKGROUND.into()),
            pending_buffer: VecDeque::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn is_waiting_for_buffers(&self) -> bool {
        !self.pending_buffer.is_empty()
    }

    /// Starts a request that has just arrived.
    pub fn start(&mut self, header: &InHeader, origin: Origin, handle: FileHandle, io: Io) {
        let (unique, pid) = (header.unique.0, header.thread);
        trace!(unique, pid, ?io, "FUSE request received");
        // Another thread may have told the kernel of a larger size.
        self.channel.refresh();
        let mut namespaces = self.channel.namespaces().iter();
        let Some(namespace) = namespaces.find(|known| inode_of(known).0 == header.inode) else {
            return self.kernel.reply(origin, Err(Errno::IO));
        };
        let (namespace, size) = (namespace.id, namespace.size);
        let file = OpenFile { namespace, handle };
        let io_request = |kind| IoRequest {
            origin,
            thread: header.thread,
            file,
            kind,
            interrupted: None,
            may_miss_interrupt: origin.entry.is_some() && !header.is_write_back(),
            overdue: false,
        };
        match self.admit(origin, file, size, io) {
            Ok(Admission::Submit(kind, request)) => {
                let key = self.requests.insert(io_request(kind));
                self.submit(key, request);
            }
            Ok(Admission::WaitForBuffer(kind, io)) => {
                self.pending_buffer
                    .push_back((self.requests.insert(io_request(kind)), io));
                self.kernel.device.set_write_buffer(None);
                self.channel.record(FrontEndEvent::BufferStall);
            }
            Ok(Admission::Done) => self.kernel.reply(origin, Ok(&[])),
            Err(errno) => self.kernel.reply(origin, Err(errno)),
        }
    }

    fn admit(
        &mut self,
        origin: Origin,
        file: OpenFile,
        size: u64,
        io: Io,
    ) -> Result<Admission, Errno> {
        let remaining = |offset| usize::try_from(size.saturating_sub(offset)).unwrap_or(usize::MAX);
        let flush = |reason| {
            Admission::Submit(
                IoKind::Flush(reason, self.dirty_files.begin_flush()),
                Request::Flush,
            )
        };
        match io {
            Io::Read { offset, length } => {
                Ok(self.admit_read(origin, offset, length.min(remaining(offset))))
            }
            Io::Write { offset, .. } if offset >= size => Err(Errno::NOSPC),
            Io::Write {
                offset,
                length,
                durable,
            } => Ok(self.admit_write(origin, offset, length.min(remaining(offset)), durable)),
            // As on a device. Writing the zeros instead would fill thin storage.
            Io::Fallocate { mode, .. }
                if mode.contains(FallocateFlags::PUNCH_HOLE)
                    && !self.channel.can_punch(file.namespace) =>
            {
                Err(Errno::OPNOTSUPP)
            }
            Io::Fallocate {
                offset,
                length,
                mode,
            } => admit_fallocate(offset, length, size.saturating_sub(offset), mode),
            Io::Seek { offset, for_hole } => {
                Ok(self.admit_seek(Seek::new(offset, size, for_hole)?))
            }
            Io::Fsync => Ok(flush(FlushReason::Fsync)),
            Io::Close if self.dirty_files.must_flush_on_close(file) => {
                Ok(flush(FlushReason::Close))
            }
            Io::Close => Ok(Admission::Done),
        }
    }

    fn admit_read(&mut self, origin: Origin, offset: u64, length: usize) -> Admission {
        if length == 0 {
            return Admission::Done;
        }
        let buffer = self.kernel.read_buffer(origin, length).or_else(|| {
            let buffer = self.take_buffer(length)?;
            self.kernel.adopt(origin, &buffer);
            Some(buffer)
        });
        let Some(buffer) = buffer else {
            let data = None;
            return Admission::WaitForBuffer(
                IoKind::Read,
                PendingIo {
                    offset,
                    length,
                    data,
                },
            );
        };
        Admission::Submit(IoKind::Read, Request::Read { offset, buffer })
    }

    fn admit_seek(&self, seek: Seek) -> Admission {
        let (kind, length) = (IoKind::Seek(seek), Seek::BUFFER_LENGTH);
        match self.take_buffer(length) {
            Some(buffer) => Admission::Submit(kind, seek.request(buffer)),
            None => Admission::WaitForBuffer(
                kind,
                PendingIo {
                    offset: 0,
                    length,
                    data: None,
                },
            ),
        }
    }

    fn admit_write(&mut self, origin: Origin, offset: u64, length: usize, fua: bool) -> Admission {
        let kind = IoKind::Write {
            length,
            durable: fua,
        };
        let buffer = self.kernel.write_buffer(origin, length).or_else(|| {
            let mut buffer = self.take_buffer(length)?;
            self.channel.record(FrontEndEvent::Copy(length));
            self.kernel.copy_data(origin, &mut buffer);
            self.kernel.adopt(origin, &buffer);
            Some(buffer)
        });
        let Some(buffer) = buffer else {
            let data = self.kernel.set_data_aside(origin, length);
            let copied = data.as_ref().map_or(0, |data| data.len());
            self.channel.record(FrontEndEvent::Copy(copied));
            return Admission::WaitForBuffer(
                kind,
                PendingIo {
                    offset,
                    length,
                    data,
                },
            );
        };
        if origin.entry.is_none() {
            let next = self.take_buffer(length);
            self.kernel.device.set_write_buffer(next);
        }
        Admission::Submit(
            kind,
            Request::Write {
                offset,
                buffer,
                fua,
            },
        )
    }

    /// Yields nothing while requests are waiting, so that small requests cannot starve a large one.
    fn take_buffer(&self, length: usize) -> Option<Buffer> {
        self.pending_buffer
            .is_empty()
            .then(|| self.channel.buffers().take(length))?
    }

    /// Replies to completed requests, and starts those that waited for their buffers. Returns true
    /// if there were any of either.
    pub fn advance(&mut self) -> bool {
        let mut advanced = false;
        while let Some(completion) = self.channel.completion() {
            self.complete(completion);
            advanced = true;
        }
        while self.start_next_pending().is_some() {
            advanced = true;
        }
        advanced
    }

    /// Takes back what the ring's idle entries hold, as far as that is of use. Returns true if a waiting
    /// request may now find a buffer.
    pub fn reclaim_memory(&mut self, reactor: &Reactor) -> bool {
        if self.is_empty() {
            self.kernel.uring.free_private_pages(reactor);
        }
        let wanted = self.pending_buffer.front().map(|(_, io)| io.length);
        wanted.is_some_and(|wanted| self.kernel.uring.release_buffers(reactor, wanted))
    }

    fn start_next_pending(&mut self) -> Option<()> {
        let length = self.pending_buffer.front()?.1.length;
        let mut buffer = self.channel.buffers().take(length)?;
        let (key, PendingIo { offset, data, .. }) = self.pending_buffer.pop_front()?;
        let IoRequest { origin, kind, .. } = self.requests[key];
        let request = if let IoKind::Write { durable: fua, .. } = kind {
            self.channel.record(FrontEndEvent::Copy(length));
            // The entry does not adopt the buffer. While buffers are short it would soon lose it, and
            // copying to pages that it already has is faster than to new ones.
            match data {
                Some(data) => buffer.copy_from_slice(&data),
                None => self.kernel.copy_data(origin, &mut buffer),
            }
            Request::Write {
                offset,
                buffer,
                fua,
            }
        } else if let IoKind::Seek(seek) = kind {
            seek.request(buffer)
        } else {
            self.kernel.adopt(origin, &buffer);
            Request::Read { offset, buffer }
        };
        self.submit(key, request);
        Some(())
    }

    fn submit(&mut self, key: Key, request: Request) {
        let (IoRequest { origin, file, .. }, tag) = (&self.requests[key], u64::from(key));
        trace!(unique = origin.unique.0, tag, "FUSE request submitted");
        self.channel.submit(Some(file.namespace), tag, request);
    }

    fn complete(&mut self, completion: Completion) {
        let Some(request) = self.requests.remove(completion.tag.into()) else {
            return;
        };
        let mut result = completion.result.map(drop);
        match request.kind {
            IoKind::Seek(seek) => {
                let found = seek.result(&completion).map(u64::to_ne_bytes);
                let body = found.as_ref().map(|it| &it[..]).map_err(|errno| *errno);
                return self.kernel.reply(request.origin, body);
            }
            IoKind::Write { durable: false, .. } | IoKind::Zero if result.is_ok() => {
                self.dirty_files.wrote(self.thread, request.file);
            }
            IoKind::Flush(reason, mark) => {
                result = self.dirty_files.flushed(Flushed {
                    file: request.file,
                    reason,
                    mark,
                    result,
                    losses: self.channel.losses(request.file.namespace),
                });
            }
            _ => {}
        }
        let result = result.map_err(|error: Error| Errno::from_raw_os_error(error.errno()));
        let origin = request.origin;
        match (request.kind, completion.buffer) {
            (IoKind::Read, Some(data)) if result.is_ok() => {
                let copied = self.kernel.reply_with_data(origin, data);
                self.channel.record(FrontEndEvent::Copy(copied));
            }
            (IoKind::Write { length, .. }, buffer) => {
                let body = abi::write_out(length);
                (self.kernel).reply_and_return(origin, result.map(|()| &body[..]), buffer);
            }
            (_, buffer) => (self.kernel).reply_and_return(origin, result.map(|()| &[][..]), buffer),
        }
    }

    /// Returns false if the request is not one of these.
    pub fn interrupt(&mut self, unique: Unique) -> bool {
        let found = self
            .requests
            .iter_mut()
            .find(|(_, it)| it.origin.unique == unique);
        found
            .map(|(_, it)| it.interrupted.get_or_insert_with(Instant::now))
            .is_some()
    }

    /// Fails with EINTR each request that has waited since the previous check and whose caller is
    /// terminating.
    pub fn check_callers(&mut self) {
        let is_disconnected = self.channel.state() != State::Connected;
        let (mut to_abort, mut callers) = (Vec::new(), BTreeMap::new());
        for (key, request) in self.requests.iter_mut() {
            if !std::mem::replace(&mut request.overdue, true) {
                continue;
            }
            let caller: &OnceCell<_> = callers.entry(request.thread).or_default();
            let caller = || caller.get_or_init(|| Caller::find(request.thread));
            // A killed process still closes its files, and no signal can interrupt that.
            let is_last_close = matches!(request.kind, IoKind::Flush(FlushReason::Close, _))
                && (self.dirty_files.was_interrupted(request.file)
                    || is_disconnected && caller().is_exiting());
            let is_terminating = |since: Instant| caller().has_terminating_signal(since.elapsed());
            if is_last_close
                || request.interrupted.is_some_and(is_terminating)
                || request.may_miss_interrupt && caller().is_kept_from_terminating()
            {
                self.dirty_files.interrupted(request.file);
                to_abort.push(key);
            }
        }
        for key in to_abort {
            self.abort(key, Errno::INTR);
        }
    }

    pub fn fail_all(&mut self) {
        for key in self.requests.iter().map(|(key, _)| key).collect::<Vec<_>>() {
            self.abort(key, Errno::IO);
        }
    }

    fn abort(&mut self, key: Key, errno: Errno) {
        let index = self
            .pending_buffer
            .iter()
            .position(|(pending, _)| *pending == key);
        let was_pending = index
            .and_then(|index| self.pending_buffer.remove(index))
            .is_some();
        // A request that has already completed gets its real result.
        if (was_pending || self.channel.cancel(key.into()))
            && let Some(request) = self.requests.remove(key)
        {
            self.kernel.reply(request.origin, Err(errno));
        }
    }
}

/// `remaining` is the number of bytes from `offset` to the end of the file.
fn admit_fallocate(
    offset: u64,
    length: u64,
    remaining: u64,
    mode: FallocateFlags,
) -> Result<Admission, Errno> {
    let deallocate = match mode - FallocateFlags::KEEP_SIZE {
        FallocateFlags::PUNCH_HOLE => true,
        FallocateFlags::ZERO_RANGE => false,
        // Like a block device, the file cannot preallocate.
        _ => return Err(Errno::OPNOTSUPP),
    };
    if length > remaining && !mode.contains(FallocateFlags::KEEP_SIZE) {
        return Err(Errno::NOSPC);
    }
    Ok(match length.min(remaining) {
        0 => Admission::Done,
        length => Admission::Submit(
            IoKind::Zero,
            Request::WriteZeroes {
                offset,
                length,
                deallocate,
            },
        ),
    })
}
