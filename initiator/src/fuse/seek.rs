//! Answers SEEK_DATA and SEEK_HOLE from the target's map of the next extent.

use rustix::io::Errno;

use crate::{Buffer, Completion, Request, extents};

#[derive(Clone, Copy)]
pub struct Seek {
    offset: u64,
    /// The size of the file.
    size: u64,
    for_hole: bool,
}

impl Seek {
    pub const BUFFER_LENGTH: usize = farblock_common::wire::extents::MIN_LENGTH;

    pub fn new(offset: u64, size: u64, for_hole: bool) -> Result<Self, Errno> {
        let seek = Self {
            offset,
            size,
            for_hole,
        };
        (offset < size).then_some(seek).ok_or(Errno::NXIO)
    }

    pub fn request(self, buffer: Buffer) -> Request {
        extents::request(&(self.offset..self.size), buffer)
    }

    /// The result of `lseek`, given the completion of [`Self::request`].
    pub fn result(self, completion: &Completion) -> Result<u64, Errno> {
        let map = extents::map(&(self.offset..self.size), completion);
        let map = map.map_err(|error| Errno::from_raw_os_error(error.errno()))?;
        match (self.for_hole, map.data.first()) {
            (true, Some(data)) if data.start == self.offset => Ok(data.end),
            (true, _) => Ok(self.offset),
            (false, Some(data)) => Ok(data.start),
            (false, None) if map.end < self.size => Ok(map.end),
            (false, None) => Err(Errno::NXIO),
        }
    }
}
