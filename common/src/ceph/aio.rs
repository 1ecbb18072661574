//! Asynchronous I/O on an RBD image, for an event loop.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::{io, mem};

use super::check;
use super::image::Image;
use super::library::{Api, Handle};
use crate::memory::Span;
use crate::mutex::lock;
use crate::slab::{Key, Slab};

/// An operation at an offset of an image.
#[derive(Debug)]
pub enum ImageIo {
    /// Fills the span.
    Read(u64, Span),
    /// Writes the span.
    Write(u64, Span),
    /// Makes a range read as zeros, and frees its space. librbd's discard may leave old data.
    Zero(Range<u64>),
}

/// One thread's operations on an image, each with a `T`. No method blocks.
pub struct AioQueue<T> {
    image: Arc<Image>,
    /// Keeps the memory that librbd uses out of its pool.
    inflight: Slab<(T, ImageIo)>,
    inbox: Arc<Inbox>,
    /// The results that have been taken from the inbox.
    results: VecDeque<(Key, c_int)>,
}

/// Where librbd's threads leave results.
struct Inbox {
    api: &'static Api,
    results: Mutex<VecDeque<(Key, c_int)>>,
    waker: Waker,
}

/// The argument of one operation's callback.
struct Ticket(Arc<Inbox>, Key);

impl Inbox {
    fn post(&self, key: Key, result: c_int) {
        let mut results = lock(&self.results);
        results.push_back((key, result));
        let is_first = results.len() == 1;
        drop(results);
        if is_first {
            self.waker.wake_by_ref();
        }
    }
}

unsafe extern "C" fn completed(completion: Handle, ticket: Handle) {
    // SAFETY: `submit` has given this box up, and librbd calls back once.
    let Ticket(inbox, key) = *unsafe { Box::from_raw(ticket.cast()) };
    // SAFETY: the completion is valid until it is released, which its callback may do.
    let result = unsafe {
        let result = (inbox.api.rbd_aio_get_return_value)(completion);
        (inbox.api.rbd_aio_release)(completion);
        result
    };
    inbox.post(key, result.try_into().unwrap_or(0));
}

impl<T> AioQueue<T> {
    /// `waker` is woken when an operation has ended.
    pub fn new(image: Arc<Image>, waker: Waker) -> Self {
        let (api, results) = (image.api, Mutex::default());
        Self {
            image,
            inflight: Slab::default(),
            inbox: Arc::new(Inbox {
                api,
                results,
                waker,
            }),
            results: VecDeque::new(),
        }
    }

    /// Starts an operation.
    pub fn submit(&mut self, context: T, io: ImageIo) {
        let (api, image, key) = (self.image.api, self.image.handle, self.inflight.next_key());
        let ticket = Box::into_raw(Box::new(Ticket(Arc::clone(&self.inbox), key)));
        let mut completion = null_mut();
        // SAFETY: the image and the span stay alive until the callback's result has been taken, and
        // a span that is read into is writable. These calls report every error through the callback.
        unsafe {
            (api.rbd_aio_create_completion)(ticket.cast(), completed, &raw mut completion);
            match &io {
                ImageIo::Read(offset, into) => {
                    assert!(into.is_writable());
                    (api.rbd_aio_read)(image, *offset, into.len(), into.as_ptr(), completion)
                }
                ImageIo::Write(offset, from) => {
                    (api.rbd_aio_write)(image, *offset, from.len(), from.as_ptr(), completion)
                }
                ImageIo::Zero(Range { start, end }) => {
                    let len = usize::try_from(end - start).expect("an address has 64 bits");
                    (api.rbd_aio_write_zeroes)(image, *start, len, completion, 0, 0)
                }
            };
        }
        self.inflight.insert((context, io));
    }

    /// True if every operation's result has been taken.
    pub fn is_empty(&self) -> bool {
        self.inflight.is_empty()
    }

    /// Takes the result of an operation that has ended. The waker is woken again only after this has
    /// returned `None`.
    pub fn next_result(&mut self) -> Option<(T, io::Result<()>)> {
        if self.results.is_empty() {
            mem::swap(&mut self.results, &mut lock(&self.inbox.results));
        }
        let (key, result) = self.results.pop_front()?;
        let (context, io) = self.inflight.remove(key).expect("an operation in flight");
        Some((
            context,
            match io {
                // librbd cuts a read off at the end of an image that has shrunk.
                ImageIo::Read(_, into)
                    if usize::try_from(result).is_ok_and(|len| len < into.len()) =>
                {
                    Err(io::ErrorKind::UnexpectedEof.into())
                }
                _ => check(result),
            },
        ))
    }
}

impl<T> Drop for AioQueue<T> {
    fn drop(&mut self) {
        // librbd may still use the memory and the image.
        if !self.is_empty() {
            mem::forget((mem::take(&mut self.inflight), Arc::clone(&self.image)));
        }
    }
}
