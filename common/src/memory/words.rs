//! Atomic words on the heap, or in a file, where they outlive the process.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::{Deref, Range};
use std::sync::atomic::AtomicU64;
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};

const WORD: usize = size_of::<AtomicU64>();

/// A fixed number of atomic words.
#[derive(Debug)]
pub struct Words(Storage);

#[derive(Debug)]
enum Storage {
    Heap(Box<[AtomicU64]>),
    File(MmapRaw),
}

impl Words {
    /// This many zeros.
    pub fn new(count: usize) -> Self {
        Self(Storage::Heap((0..count).map(|_| 0.into()).collect()))
    }

    /// The words of a file that have these indices, shared with it. A store is in the file as soon as
    /// it is made, however the process ends. Truncating the file kills the process.
    pub fn of_file(file: &File, indices: Range<usize>) -> io::Result<Self> {
        if file.metadata()?.len() < (indices.end * WORD) as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut options = MmapOptions::new();
        options.offset((indices.start * WORD) as u64);
        options.len(indices.len() * WORD);
        Ok(Self(Storage::File(options.map_raw(file)?)))
    }
}

impl Deref for Words {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        match &self.0 {
            Storage::Heap(words) => words,
            // SAFETY: the mapping is writable, starts at a multiple of a word, and lives as long as
            // `self`. Any bytes are valid, and atomics may change under a shared reference.
            Storage::File(map) => unsafe {
                slice::from_raw_parts(map.as_ptr().cast(), map.len() / WORD)
            },
        }
    }
}
