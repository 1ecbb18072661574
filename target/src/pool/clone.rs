//! Gives an empty file the contents of an image: by sharing its extents, or else by copying its data.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use farblock_common::sparse::{ExtentMap, nonzero_runs};
use rustix::fs::ioctl_ficlone;
use rustix::io::Errno;

/// The bytes in one read of a copy.
const CHUNK: usize = 1 << 20;
/// The extents that a copy looks up at a time.
const EXTENTS: usize = 1024;

/// Whether the file system of a directory has reflinks.
pub(crate) fn supports_reflinks(directory: &Path) -> io::Result<bool> {
    reflink(
        &tempfile::tempfile_in(directory)?,
        &tempfile::tempfile_in(directory)?,
    )
}

/// Returns false, and changes nothing, if the two files cannot share extents.
pub(crate) fn reflink(source: &File, destination: &File) -> io::Result<bool> {
    match ioctl_ficlone(destination, source) {
        Err(Errno::OPNOTSUPP | Errno::XDEV | Errno::INVAL | Errno::NOTTY | Errno::NOSYS) => {
            Ok(false)
        }
        Err(errno) => Err(errno.into()),
        // Early versions of ZFS report success for a part of a clone.
        Ok(()) if destination.metadata()?.len() != source.metadata()?.len() => {
            Err(io::Error::other("the file system cut the reflink short"))
        }
        Ok(()) => Ok(true),
    }
}

/// Leaves holes for the source's holes, and for its pages of zeros.
pub(crate) fn copy_sparsely(mut source: &File, destination: &File) -> io::Result<()> {
    let (len, mut buffer, mut done) = (source.seek(SeekFrom::End(0))?, vec![0; CHUNK], 0);
    destination.set_len(len)?;
    while done < len {
        let map = ExtentMap::of_file(source, done..len, EXTENTS)?;
        for extent in map.data {
            for offset in extent.clone().step_by(CHUNK) {
                let length = usize::try_from(extent.end - offset).map_or(CHUNK, |it| it.min(CHUNK));
                let chunk = &mut buffer[..length];
                source.read_exact_at(chunk, offset)?;
                for run in nonzero_runs(chunk) {
                    destination.write_all_at(&chunk[run.clone()], offset + run.start as u64)?;
                }
            }
        }
        done = map.end;
    }
    Ok(())
}

/// Copies an image that nothing writes, and syncs the copy.
pub(crate) fn copy(source: &File, destination: &File) -> io::Result<()> {
    if !reflink(source, destination)? {
        copy_sparsely(source, destination)?;
    }
    destination.sync_all()
}
