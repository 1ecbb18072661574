//! The rules that give an image its size, its block size and its backend.

use farblock_common::wire::BlockSize;

use super::backing::{Backing, BackingKind};
use super::error::ImageErrorKind;
use crate::spec::{BackendKind, ImageSpec};

/// An image's block size and length.
pub(super) fn measure(
    backing: &Backing,
    spec: &ImageSpec,
) -> Result<(BlockSize, u64), ImageErrorKind> {
    let block_size = choose_block_size(backing.kind, spec.block_size)?;
    let size = backing.len()?;
    match spec.size {
        Some(wanted) if wanted != size => Err(ImageErrorKind::OtherSize { size, wanted }),
        _ => Ok((block_size, size)),
    }
}

/// The size of the volume in an image of `size` bytes.
pub(super) fn volume_size(
    size: u64,
    block_size: BlockSize,
    read_only: bool,
) -> Result<u64, ImageErrorKind> {
    let block = block_size.bytes();
    match size.next_multiple_of(block.into()) {
        0 => Err(ImageErrorKind::Empty),
        padded if padded == size || read_only => Ok(padded),
        _ => Err(ImageErrorKind::Uneven { size, block }),
    }
}

/// Checks a size that an operator gave.
pub(crate) fn check_request(size: u64, block_size: BlockSize) -> Result<(), ImageErrorKind> {
    let block = block_size.bytes();
    match block_size.to_blocks(size) {
        None | Some(0) => Err(ImageErrorKind::UnevenRequest { size, block }),
        Some(_) => Ok(()),
    }
}

fn choose_block_size(
    kind: BackingKind,
    asked: Option<BlockSize>,
) -> Result<BlockSize, ImageErrorKind> {
    let BackingKind::Device { sector, .. } = kind else {
        return Ok(asked.unwrap_or(BlockSize::B512));
    };
    match asked {
        Some(asked) if asked.bytes() < sector => Err(ImageErrorKind::SmallBlock(sector)),
        Some(asked) => Ok(asked),
        None => BlockSize::new(sector).ok_or(ImageErrorKind::StrangeSector(sector)),
    }
}

/// The backend that was asked for if it is safe, or else the one that suits.
pub(super) fn choose_backend(
    backing: &Backing,
    spec: &ImageSpec,
    stored: u64,
    lockable: usize,
) -> Result<BackendKind, ImageErrorKind> {
    let needs_mapping = matches!(backing.kind, BackingKind::HugePages(_)) && !spec.read_only;
    // Registering a mapping allocates every page, which a sparse image's owner did not ask for.
    let is_allocated = spec.preallocate && !spec.read_only || backing.unallocated(stored) == 0;
    let suits_mapping = backing.is_in_memory() && is_allocated && stored <= lockable as u64;
    match spec.backend {
        // The file system does not learn of an RDMA device's writes, so it would not write them back.
        Some(BackendKind::Mmap) if !backing.is_in_memory() && !spec.read_only => {
            Err(ImageErrorKind::NotMappable)
        }
        Some(BackendKind::Uring) if needs_mapping => Err(ImageErrorKind::OnlyMappable),
        Some(backend) => Ok(backend),
        None if needs_mapping || suits_mapping => Ok(BackendKind::Mmap),
        None => Ok(BackendKind::Uring),
    }
}
