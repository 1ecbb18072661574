//! farblock's extensions to the standard, all in NVMe's vendor specific ranges.
//!
//! `docs/protocol.md` gives the rules. The commands are among the standard ones, in
//! [`AdminCommand`](super::AdminCommand) and [`IoCommand`](super::IoCommand).

use std::num::NonZero;

use zerocopy::little_endian::{U16, U32, U64};

use super::{CommandId, RemoteAddr, RemoteKey, Status, halves, high, low};

flags! {
    /// A set of extensions: offered, wanted or granted.
    pub struct Extensions: u32 {
        /// An RDMA WRITE with [`Immediate`] data completes a command that succeeded.
        const IMMEDIATE = 1 << 0;
        /// Payloads carry a [`checksum`].
        const CHECKSUMS = 1 << 1;
        /// The Fence command.
        const FENCE = 1 << 2;
        /// Identify Namespace shows when unflushed writes may have been lost.
        const CACHE_EPOCH = 1 << 3;
        /// The host writes data into slots that the target advertises.
        const WRITE_SLOTS = 1 << 4;
        /// The host reads the volume's memory itself.
        const ONE_SIDED_READ = 1 << 5;
        /// The host runs RDMA atomics on the volume's memory.
        const ATOMICS = 1 << 6;
        /// One SEND carries several commands.
        const BUNDLES = 1 << 7;
        /// The Claim command.
        const OWNERSHIP = 1 << 8;
        /// The host gives up its right to write, and so is no rival of the volume's owner.
        const READ_ONLY = 1 << 9;
        /// The Get Extents command, and the volume's allocated bytes as the result of Keep Alive.
        const ALLOCATION = 1 << 10;
        /// A [`PathLabel`] in Fence, and the Fence Path command.
        const MULTIPATH = 1 << 11;
        /// The controller is to replace the volume's contents, so its first Claim also displaces the
        /// sessions of its own host that are away.
        const REPLACES = 1 << 12;
        /// One SEND completes several commands.
        const COMPLETION_BUNDLES = 1 << 13;
        /// Small writes share a write slot.
        const PACKED_WRITES = 1 << 14;
    }

    /// What a farblock target says of a volume in Identify Namespace.
    pub struct VolumeFlags: u8 {
        /// The volume is stored in memory, and is lost when its machine stops.
        const IN_MEMORY = 1 << 0;
        /// Other hosts may write the volume while this controller is connected.
        const SHARED_WRITABLE = 1 << 1;
    }

    /// What a host may do with an advertised region.
    pub struct Access: u32 {
        /// RDMA READ.
        const READ = 1 << 0;
        /// RDMA WRITE.
        const WRITE = 1 << 1;
        /// Compare-and-swap and fetch-and-add.
        const ATOMIC = 1 << 2;
    }
}

layouts! {
    /// The extensions that a target offers, at the start of Identify Controller's vendor specific
    /// bytes.
    pub struct Offer {
        magic: [u8; 8],
        pub(super) version: U16,
        reserved10: [u8; 2],
        pub(super) extensions: Extensions,
    }

    /// The data that Advertise returns: memory of the target that the host may reach.
    pub struct Advertisement {
        /// The region's address.
        pub address: U64,
        /// The region's length in bytes.
        pub length: U64,
        /// The region's rkey.
        pub key: U32,
        /// The host's access rights.
        pub access: Access,
        /// The bytes in each write slot; 0 for the volume.
        pub slot_size: U32,
        /// The number of write slots; 0 for the volume.
        pub slot_count: U32,
    }
}

impl Offer {
    const MAGIC: [u8; 8] = *b"farblock";
    const VERSION: u16 = 1;

    /// Offers these extensions.
    pub fn new(extensions: Extensions) -> Self {
        Self {
            magic: Self::MAGIC,
            version: Self::VERSION.into(),
            reserved10: [0; 2],
            extensions,
        }
    }

    /// The known extensions on offer. `None` for another vendor's bytes, or another version.
    pub fn extensions(&self) -> Option<Extensions> {
        (self.magic == Self::MAGIC && self.version.get() == Self::VERSION)
            .then_some(self.extensions & Extensions::all())
    }
}

impl Advertisement {
    /// Advertises `count` write slots of `size` bytes each, back to back.
    pub fn slots(start: RemoteAddr, size: u32, count: u32) -> Self {
        let region = Self::volume(start, u64::from(size) * u64::from(count), Access::WRITE);
        Self {
            slot_size: size.into(),
            slot_count: count.into(),
            ..region
        }
    }

    /// Advertises a volume's memory.
    pub fn volume(start: RemoteAddr, length: u64, access: Access) -> Self {
        Self {
            address: start.address.into(),
            length: length.into(),
            key: start.key.0.into(),
            access,
            ..Self::default()
        }
    }

    /// Where the region starts.
    pub const fn remote(&self) -> RemoteAddr {
        RemoteAddr {
            address: self.address.get(),
            key: RemoteKey(self.key.get()),
        }
    }
}

/// The memory that an Advertise or Withdraw command refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    /// The queue's write slots.
    WriteSlots = 1,
    /// The volume's memory.
    Volume = 2,
}

impl Region {
    pub(super) const fn decode(cdw10: u32) -> Result<Self, Status> {
        match cdw10 {
            1 => Ok(Self::WriteSlots),
            2 => Ok(Self::Volume),
            _ => Err(Status::INVALID_FIELD.permanent()),
        }
    }
}

/// Identifies one use of a volume, across all the controllers that its reconnects create.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionId(pub u128);

/// One of a host's attempts to connect one of its paths, and so at most one controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathAttempt {
    /// The host's number for the path.
    pub path: u16,
    /// Rises with each attempt to connect the path.
    pub sequence: u32,
}

impl PathAttempt {
    /// True if this is `other`, or a later attempt on the same path.
    pub const fn covers(self, other: Self) -> bool {
        self.path == other.path && self.sequence >= other.sequence
    }
}

/// Tells a controller from the others of its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathLabel {
    /// Random, and the same on all paths. A program that is started again with the same
    /// [`SessionId`] has a new one.
    pub instance: NonZero<u64>,
    /// The attempt that created the controller.
    pub attempt: PathAttempt,
}

/// The result of Claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claimed {
    /// How often the volume has changed owners.
    pub generation: u32,
    /// True if the volume is not shared, and another session with this host's NQN may write it.
    pub has_other_writer: bool,
}

impl Claimed {
    const OTHER_WRITER: u64 = 1 << 32;

    /// Reads Dwords 0 and 1 of the completion.
    pub const fn decode(result: u64) -> Self {
        Self {
            generation: (result & 0xFFFF_FFFF) as u32,
            has_other_writer: result & Self::OTHER_WRITER != 0,
        }
    }

    /// Dwords 0 and 1 of the completion.
    pub fn encode(self) -> u64 {
        u64::from(self.generation) | (u64::from(self.has_other_writer) * Self::OTHER_WRITER)
    }
}

/// The immediate data that stands for a successful completion with a result of 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate {
    /// The command that succeeded.
    pub command: CommandId,
    /// SQHD, as in a CQE.
    pub sq_head: u16,
}

impl Immediate {
    /// Reads the immediate value, given in the machine's byte order.
    pub const fn decode(value: u32) -> Self {
        Self {
            command: CommandId(low(value)),
            sq_head: high(value),
        }
    }

    /// The immediate value, in the machine's byte order.
    pub const fn encode(self) -> u32 {
        halves(self.command.0, self.sq_head)
    }
}

/// The checksum of a payload: CRC-32 (IEEE).
pub fn checksum(payload: &[u8]) -> u32 {
    crc32fast::hash(payload)
}
