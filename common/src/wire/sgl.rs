//! The SGL descriptor of a command's data (NVMe Base 2.0, section 4.1.2).

use super::{RemoteAddr, RemoteKey, Status};

/// Where a command's data is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sgl {
    /// No data. Every descriptor of length 0 decodes to this. It encodes as the RDMA transport
    /// requires; NVMe/TCP's encoder rewrites it as an empty [`Transport`](Self::Transport).
    None,
    /// A Keyed SGL Data Block: in the host's memory, reached by RDMA.
    Keyed {
        /// The data's address and rkey.
        remote: RemoteAddr,
        /// The data's length, at most [`Sgl::MAX_KEYED_LENGTH`].
        length: u32,
        /// Whether the host would like the response to invalidate the key.
        invalidate: bool,
    },
    /// In the capsule, after the command.
    InCapsule {
        /// The offset within the capsule's data. Hosts send 0.
        offset: u64,
        /// The data's length.
        length: u32,
    },
    /// A Transport SGL Data Block: in NVMe/TCP's data PDUs.
    Transport {
        /// The data's length.
        length: u32,
    },
    /// Already written to a slot that the target advertised. An extension.
    Slot {
        /// The slot's index.
        index: u32,
        /// The data's length.
        length: u32,
    },
    /// Already written to one page of such a slot. An extension.
    Packed {
        /// The slot's index.
        index: u32,
        /// The page's index in the slot.
        page: u32,
        /// The data's length.
        length: u32,
    },
}

const IN_CAPSULE: u8 = 0x01;
const KEYED: u8 = 0x40;
const KEYED_INVALIDATE: u8 = 0x4F;
const TRANSPORT: u8 = 0x5A;
const SLOT: u8 = 0xF0;
const PACKED: u8 = 0xF1;

impl Sgl {
    /// A keyed descriptor has three bytes for its length.
    pub const MAX_KEYED_LENGTH: u32 = 0xFF_FFFF;

    /// The length of the data in bytes.
    pub const fn length(self) -> u32 {
        match self {
            Self::None => 0,
            Self::Keyed { length, .. }
            | Self::InCapsule { length, .. }
            | Self::Transport { length }
            | Self::Slot { length, .. }
            | Self::Packed { length, .. } => length,
        }
    }

    pub(super) fn encode(self) -> [u8; 16] {
        let (kind, address, key) = match self {
            Self::None => (KEYED, 0, 0),
            Self::Keyed {
                remote,
                length,
                invalidate,
            } => {
                assert!(
                    length <= Self::MAX_KEYED_LENGTH,
                    "{length} bytes in a keyed descriptor"
                );
                let kind = if invalidate { KEYED_INVALIDATE } else { KEYED };
                (kind, remote.address, remote.key.0)
            }
            Self::InCapsule { offset, .. } => (IN_CAPSULE, offset, 0),
            Self::Transport { .. } => (TRANSPORT, 0, 0),
            Self::Slot { index, .. } => (SLOT, index.into(), 0),
            Self::Packed { index, page, .. } => {
                (PACKED, u64::from(index) | u64::from(page) << 32, 0)
            }
        };
        let fields = u128::from(address)
            | u128::from(self.length()) << 64
            | u128::from(key) << 88
            | u128::from(kind) << 120;
        fields.to_le_bytes()
    }

    pub(super) fn decode(bytes: &[u8; 16]) -> Result<Self, Status> {
        let dword = |at: usize| u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]));
        let address = u64::from(dword(0)) | u64::from(dword(4)) << 32;
        let length = dword(8);
        let sgl = match bytes[15] {
            kind @ (KEYED | KEYED_INVALIDATE) => Self::Keyed {
                remote: RemoteAddr {
                    address,
                    key: RemoteKey(dword(11)),
                },
                length: length & Self::MAX_KEYED_LENGTH,
                invalidate: kind == KEYED_INVALIDATE,
            },
            IN_CAPSULE => Self::InCapsule {
                offset: address,
                length,
            },
            TRANSPORT => Self::Transport { length },
            SLOT => Self::Slot {
                index: dword(0),
                length,
            },
            PACKED => Self::Packed {
                index: dword(0),
                page: dword(4),
                length,
            },
            _ if length == 0 => Self::None,
            _ => return Err(Status::SGL_TYPE_INVALID.permanent()),
        };
        Ok(if sgl.length() == 0 { Self::None } else { sgl })
    }
}
