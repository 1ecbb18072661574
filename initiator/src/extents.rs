//! Asks where a volume has data. This module is internal, and promises no stable interface.

use std::ops::Range;

use farblock_common::sparse::ExtentMap;
use farblock_common::wire::extents;

use crate::{Buffer, Completion, Error, Request};

/// A request for a range that is not empty. The buffer's length limits the number of extents.
pub fn request(range: &Range<u64>, buffer: Buffer) -> Request {
    Request::Extents {
        offset: range.start,
        length: range.end - range.start,
        buffer,
    }
}

/// The answer to such a request. Without the extension, all of the range counts as data.
pub fn map(range: &Range<u64>, completion: &Completion) -> Result<ExtentMap, Error> {
    match completion.result {
        Ok(_) => (completion.buffer.as_ref())
            .and_then(|bytes| extents::decode(bytes, range))
            .ok_or(Error::Damaged),
        Err(Error::Unsupported) => Ok(ExtentMap::all_data(range.clone())),
        Err(error) => Err(error),
    }
}
