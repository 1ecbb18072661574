//! What goes into a session, and what comes out.

use crate::{Buffer, Error};

/// Something to do to a volume. Offsets and lengths are in bytes, and need no alignment.
///
/// Requests run concurrently, except that those which change the same block run in the order of
/// their submission.
#[derive(Debug)]
#[non_exhaustive]
pub enum Request {
    /// Fills the buffer.
    Read {
        /// The first byte.
        offset: u64,
        /// From the session's [`Buffers`](crate::Buffers).
        buffer: Buffer,
    },
    /// Writes the buffer. A partly covered block is read, changed and written.
    Write {
        /// The first byte.
        offset: u64,
        /// From the session's [`Buffers`](crate::Buffers).
        buffer: Buffer,
        /// Force unit access: complete only once the data is durable.
        fua: bool,
    },
    /// Makes every write that has completed durable.
    Flush,
    /// Lets the target forget the whole blocks in a range, if it can. They may read as anything.
    Discard {
        /// The first byte.
        offset: u64,
        /// How many.
        length: u64,
    },
    /// Makes exactly this range read as zeros, on any target.
    WriteZeroes {
        /// The first byte.
        offset: u64,
        /// How many.
        length: u64,
        /// Whether the target may free the storage, as in punching a hole.
        deallocate: bool,
    },
    /// Replaces a 64-bit word if it has the expected value. It needs [`ExtensionsInUse::atomics`].
    ///
    /// [`ExtensionsInUse::atomics`]: crate::ExtensionsInUse::atomics
    CompareAndSwap {
        /// Where the word is: a multiple of 8.
        offset: u64,
        /// What it must be.
        expected: u64,
        /// What it then becomes.
        new: u64,
    },
    /// Adds to a 64-bit word, wrapping around. It needs [`ExtensionsInUse::atomics`].
    ///
    /// [`ExtensionsInUse::atomics`]: crate::ExtensionsInUse::atomics
    FetchAndAdd {
        /// Where the word is: a multiple of 8.
        offset: u64,
        /// What to add.
        addend: u64,
    },
}

/// The end of a request. Each has exactly one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// As it was submitted.
    pub tag: u64,
    /// The word's earlier value for an atomic, and 0 for any other success.
    pub result: Result<u64, Error>,
    /// The request's buffer, which a success always gives back. After a failure the network may
    /// still be using it, and it then returns to the pool by itself.
    pub buffer: Option<Buffer>,
}
