//! The data of Get Extents, an extension: see `docs/protocol.md`.

use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::sparse::ExtentMap;

layouts! {
    /// What precedes the extents.
    pub struct Header {
        end: U64,
        count: U32,
        reserved12: [u8; 4],
    }

    /// A range of bytes that may hold data.
    pub struct Extent {
        offset: U64,
        length: U64,
    }
}

/// The shortest transfer, which has room for one extent.
pub const MIN_LENGTH: usize = Header::SIZE + Extent::SIZE;
/// The longest transfer.
pub const MAX_LENGTH: usize = 4096;

/// How many extents a transfer has room for. `None` if its length is not allowed.
pub fn capacity(length: usize) -> Option<usize> {
    let is_valid = (MIN_LENGTH..=MAX_LENGTH).contains(&length);
    (is_valid && length.is_multiple_of(Extent::SIZE))
        .then(|| (length - Header::SIZE) / Extent::SIZE)
}

/// The start of the transfer. Zeros fill the rest.
pub fn encode(map: &ExtentMap) -> Vec<u8> {
    let count = u32::try_from(map.data.len()).expect("within a transfer's capacity");
    let header = Header {
        end: map.end.into(),
        count: count.into(),
        reserved12: [0; 4],
    };
    let extent = |range: &Range<u64>| Extent {
        offset: range.start.into(),
        length: (range.end - range.start).into(),
    };
    let extents: Vec<_> = map.data.iter().map(extent).collect();
    [header.as_bytes(), extents.as_bytes()].concat()
}

/// Reads the answer to a command for `range`. `None` unless it maps a first part of that range, in
/// order.
pub fn decode(bytes: &[u8], range: &Range<u64>) -> Option<ExtentMap> {
    let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
    let count = header.count.get() as usize;
    let (extents, _) = <[Extent]>::ref_from_prefix_with_elems(rest, count).ok()?;
    let (end, mut previous_end) = (header.end.get(), range.start);
    let in_order = |extent: &Extent| {
        let start = extent.offset.get();
        let extent = start..start.checked_add(extent.length.get())?;
        let is_valid = previous_end <= start && !extent.is_empty() && extent.end <= end;
        previous_end = extent.end;
        is_valid.then_some(extent)
    };
    let data = extents.iter().map(in_order).collect::<Option<_>>()?;
    (range.start < end && end <= range.end).then_some(ExtentMap { data, end })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_orderly_map_of_the_range_is_accepted() {
        let accepts = |data: &[(u64, u64)], end| {
            let data = data.iter().map(|&(start, end)| start..end).collect();
            let map = ExtentMap { data, end };
            decode(&encode(&map), &(10..50)) == Some(map)
        };
        assert!(accepts(&[(10, 20), (30, 40)], 40) && accepts(&[], 50));
        assert!(!accepts(&[], 10) && !accepts(&[], 51));
        assert!(!accepts(&[(9, 20)], 50) && !accepts(&[(20, 41)], 40));
        assert!(!accepts(&[(30, 40), (10, 20)], 50) && !accepts(&[(20, 20)], 50));
    }
}
