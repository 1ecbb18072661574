//! Finds where an RBD image has data, in whole objects.

use std::io;
use std::ops::Range;

use farblock_common::ceph::{Features, Image};
use farblock_common::sparse::ExtentMap;

/// The bytes that one map covers at most, which keeps it quick and small.
const SPAN: u64 = 256 << 30;
const LARGEST_OBJECT: u64 = 32 << 20;

/// Maps a range, as far as its first `limit` extents reach. An image without an object map counts as
/// all data, and so does the part of a clone that may be its parent's.
pub(super) fn map(image: &Image, range: Range<u64>, limit: usize) -> io::Result<ExtentMap> {
    if range.is_empty() || !image.features()?.contains(Features::FAST_DIFF) {
        return Ok(ExtentMap::all_data(range));
    }
    let range = range.start..range.end.min(range.start.saturating_add(SPAN));
    let inherited = 0..image.overlap()?;
    // Before 16.2.8, librbd reports wrong offsets unless it starts at an object.
    let mut parts = image.objects(range.start - range.start % LARGEST_OBJECT..range.end)?;
    parts.push(inherited);
    Ok(merge(parts, range, limit))
}

/// The bytes of the image's own objects, if an object map tells.
pub(super) fn allocated(image: &Image) -> io::Result<u64> {
    let size = image.size()?;
    if !image.features()?.contains(Features::FAST_DIFF) {
        return Ok(size);
    }
    let of_span = |start: u64| {
        Ok(image
            .objects(start..size.min(start + SPAN))?
            .iter()
            .map(|it| it.end - it.start)
            .sum::<u64>())
    };
    (0..size.div_ceil(SPAN))
        .map(|index| of_span(index * SPAN))
        .sum()
}

fn merge(mut parts: Vec<Range<u64>>, range: Range<u64>, limit: usize) -> ExtentMap {
    parts.sort_by_key(|part| part.start);
    let mut data: Vec<Range<u64>> = Vec::new();
    for part in parts
        .into_iter()
        .map(|it| it.start.max(range.start)..it.end.min(range.end))
        .filter(|it| !it.is_empty())
    {
        let is_full = data.len() >= limit;
        match data.last_mut() {
            Some(last) if part.start <= last.end => last.end = last.end.max(part.end),
            _ if is_full => {
                return ExtentMap {
                    data,
                    end: part.start,
                };
            }
            _ => data.push(part),
        }
    }
    ExtentMap {
        data,
        end: range.end,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_are_sorted_joined_and_cut_to_the_range() {
        let parts = vec![40..50, 0..0, 8..12, 0..8, 20..30, 22..24];
        assert_eq!(
            merge(parts.clone(), 4..44, 9),
            ExtentMap {
                data: vec![4..12, 20..30, 40..44],
                end: 44
            }
        );
        assert_eq!(
            merge(parts, 4..44, 2),
            ExtentMap {
                data: vec![4..12, 20..30],
                end: 40
            }
        );
    }
}
