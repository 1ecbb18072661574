//! I/O commands (NVM Command Set 1.0, section 3.2).

use zerocopy::little_endian::{U32, U64};

use super::entry::{join, split};
use super::extensions::Region;
use super::{Lba, NamespaceId, Sqe, Status, bit};

codes! {
    /// The opcode of an I/O command.
    pub struct IoOpcode {
        /// Flush.
        FLUSH = 0x00,
        /// Write.
        WRITE = 0x01,
        /// Read.
        READ = 0x02,
        /// Write Zeroes.
        WRITE_ZEROES = 0x08,
        /// Dataset Management.
        DATASET_MANAGEMENT = 0x09,
        /// Withdraw, an extension.
        WITHDRAW = 0x80,
        /// Advertise, an extension.
        ADVERTISE = 0x82,
        /// Get Extents, an extension.
        GET_EXTENTS = 0x86,
    }
}

/// An I/O command. Its namespace is [`Sqe::namespace`]. Its counts are 1-based, unlike those on the
/// wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoCommand {
    /// Makes completed writes durable (NVMe Base 2.0, section 7.1).
    Flush,
    /// Writes blocks (section 3.2.6).
    Write {
        /// SLBA: the first block.
        lba: Lba,
        /// The number of blocks, from 1 to [`IoCommand::MAX_BLOCKS`].
        blocks: u32,
        /// Force Unit Access: the blocks must be durable on completion.
        fua: bool,
    },
    /// Reads blocks (section 3.2.4).
    Read {
        /// SLBA: the first block.
        lba: Lba,
        /// The number of blocks, from 1 to [`IoCommand::MAX_BLOCKS`].
        blocks: u32,
        /// Force Unit Access: the blocks must be made durable first.
        fua: bool,
    },
    /// Zeroes blocks (section 3.2.8).
    WriteZeroes {
        /// SLBA: the first block.
        lba: Lba,
        /// The number of blocks, from 1 to [`IoCommand::MAX_BLOCKS`].
        blocks: u32,
        /// Force Unit Access: the zeros must be durable on completion.
        fua: bool,
        /// DEAC: the blocks may be deallocated.
        deallocate: bool,
    },
    /// Gives hints about ranges (section 3.2.3). Its data begins with a [`DsmRange`] for each.
    DatasetManagement {
        /// The number of ranges, from 1 to [`DsmRange::MAX`].
        ranges: u16,
        /// AD: deallocate the ranges. farblock ignores the other hints.
        deallocate: bool,
    },
    /// Asks for an [`Advertisement`](super::extensions::Advertisement). An extension.
    Advertise(Region),
    /// Gives an advertised region back. An extension.
    Withdraw(Region),
    /// Asks where a range has data: see [`extents`](super::extents). An extension.
    GetExtents {
        /// Where the range starts, in bytes.
        offset: u64,
        /// Its length in bytes.
        length: u64,
    },
}

const FUA: u32 = 1 << 30;
const ZEROES_DEALLOCATE: u32 = 1 << 25;
const DSM_DEALLOCATE: u32 = 1 << 2;

impl IoCommand {
    /// The most blocks that one command can name.
    pub const MAX_BLOCKS: u32 = 1 << 16;

    /// Decodes the command, or returns the status that rejects it.
    #[inline]
    pub fn decode(sqe: &Sqe) -> Result<Self, Status> {
        sqe.check_flags()?;
        let lba = Lba(join(sqe.cdw10, sqe.cdw11));
        let cdw12 = sqe.cdw12.get();
        let blocks = (cdw12 & 0xFFFF) + 1;
        let fua = cdw12 & FUA != 0;
        Ok(match IoOpcode(sqe.opcode) {
            IoOpcode::FLUSH => Self::Flush,
            IoOpcode::WRITE => Self::Write { lba, blocks, fua },
            IoOpcode::READ => Self::Read { lba, blocks, fua },
            IoOpcode::WRITE_ZEROES => Self::WriteZeroes {
                lba,
                blocks,
                fua,
                deallocate: cdw12 & ZEROES_DEALLOCATE != 0,
            },
            IoOpcode::DATASET_MANAGEMENT => Self::DatasetManagement {
                ranges: u16::from(sqe.cdw10.to_bytes()[0]) + 1,
                deallocate: sqe.cdw11.get() & DSM_DEALLOCATE != 0,
            },
            IoOpcode::ADVERTISE => Self::Advertise(Region::decode(sqe.cdw10.get())?),
            IoOpcode::WITHDRAW => Self::Withdraw(Region::decode(sqe.cdw10.get())?),
            IoOpcode::GET_EXTENTS => Self::GetExtents {
                offset: lba.0,
                length: join(sqe.cdw12, sqe.cdw13),
            },
            _ => return Err(Status::INVALID_OPCODE.permanent()),
        })
    }

    /// The command, without its id and data descriptor.
    #[inline]
    pub fn encode(&self, namespace: NamespaceId) -> Sqe {
        let range = |lba: Lba, blocks: u32, control: u32| {
            assert!(
                (1..=Self::MAX_BLOCKS).contains(&blocks),
                "{blocks} blocks in one command"
            );
            let [low, high] = split(lba.0);
            [low, high, (blocks - 1) | control]
        };
        let (opcode, dwords) = match *self {
            Self::Flush => (IoOpcode::FLUSH, [0; 3]),
            Self::Write { lba, blocks, fua } => {
                (IoOpcode::WRITE, range(lba, blocks, bit(fua, FUA)))
            }
            Self::Read { lba, blocks, fua } => (IoOpcode::READ, range(lba, blocks, bit(fua, FUA))),
            Self::WriteZeroes {
                lba,
                blocks,
                fua,
                deallocate,
            } => {
                let control = bit(fua, FUA) | bit(deallocate, ZEROES_DEALLOCATE);
                (IoOpcode::WRITE_ZEROES, range(lba, blocks, control))
            }
            Self::DatasetManagement { ranges, deallocate } => {
                assert!(
                    (1..=DsmRange::MAX).contains(&ranges),
                    "{ranges} ranges in one command"
                );
                (
                    IoOpcode::DATASET_MANAGEMENT,
                    [u32::from(ranges - 1), bit(deallocate, DSM_DEALLOCATE), 0],
                )
            }
            Self::Advertise(region) => (IoOpcode::ADVERTISE, [region as u32, 0, 0]),
            Self::Withdraw(region) => (IoOpcode::WITHDRAW, [region as u32, 0, 0]),
            Self::GetExtents { offset, length } => {
                let dwords: [u32; 4] = zerocopy::transmute!([offset, length]);
                return Sqe::new(IoOpcode::GET_EXTENTS.0, namespace, dwords);
            }
        };
        Sqe::new(opcode.0, namespace, dwords)
    }
}

layouts! {
    /// One range of a Dataset Management command.
    pub struct DsmRange {
        attributes: U32,
        pub(super) blocks: U32,
        pub(super) lba: U64,
    }
}

impl DsmRange {
    /// The most ranges in one command.
    pub const MAX: u16 = 256;

    /// The range of so many blocks from `lba` on.
    pub fn new(lba: Lba, blocks: u32) -> Self {
        Self {
            attributes: U32::ZERO,
            blocks: blocks.into(),
            lba: lba.0.into(),
        }
    }

    /// The first `count` ranges of a command's data, which may be longer: Linux pads it.
    pub fn list(data: &[u8], count: u16) -> Result<&[Self], Status> {
        <[Self] as zerocopy::FromBytes>::ref_from_prefix_with_elems(data, count.into())
            .map(|(ranges, _)| ranges)
            .map_err(|_| Status::SGL_LENGTH_INVALID.permanent())
    }

    /// The first block.
    pub const fn lba(&self) -> Lba {
        Lba(self.lba.get())
    }

    /// The number of blocks, which may be 0.
    pub const fn blocks(&self) -> u32 {
        self.blocks.get()
    }
}
