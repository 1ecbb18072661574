//! The headers of NVMe/TCP's protocol data units.
//!
//! A PDU is a header, its digest, padding, a payload and the payload's digest, and all but the
//! header may be missing. This module reads and writes the first two. It checks what one header
//! can show; whether the PDU may come now, and from that peer, is for the caller to say.

mod decode;
mod digest;
mod encode;
mod fault;

pub use decode::{Header, header_length};
pub use digest::{DIGEST_SIZE, Digest, Digests, crc32c};
pub use fault::{Fault, Fes};

use super::{CommandId, Cqe, Sqe};

/// The bytes that every header begins with, enough to tell its length.
pub const PREFIX_SIZE: usize = 8;
/// The longest header, with its digest.
pub const MAX_HEADER_SIZE: usize = 128;
/// The most bytes of the offending header that a termination request quotes.
pub const MAX_TERMINATION_PAYLOAD: u32 = 128;
/// The data that an admin or Fabrics command may always carry in its capsule.
pub const ADMIN_IN_CAPSULE: u32 = 8192;

/// Ties the data that a host sends to the R2T that asked for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TransferTag(pub u16);

/// The header of a PDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pdu {
    /// The host opens the connection.
    IcReq {
        /// HPDA: data to the host must start at a multiple of `4 * (alignment + 1)` bytes.
        alignment: u8,
        /// The digests that it wants.
        digests: Digests,
        /// The most R2Ts outstanding for a command, less one.
        max_r2t: u32,
    },
    /// The controller answers.
    IcResp {
        /// CPDA, as the host's `alignment`.
        alignment: u8,
        /// The digests in force from now on.
        digests: Digests,
        /// The longest payload of an `H2cData`.
        max_h2c_data: u32,
    },
    /// The host ends the connection. The payload quotes the offending header.
    H2cTermReq(Termination),
    /// The controller does.
    C2hTermReq(Termination),
    /// A command. The payload is its in-capsule data.
    Command(Sqe),
    /// A completion.
    Response(Cqe),
    /// Data that an `R2t` asked for.
    H2cData {
        /// Whose data it is.
        command: CommandId,
        /// From the `R2t`.
        tag: TransferTag,
        /// Where the payload goes within the command's data.
        offset: u32,
        /// Whether it completes what the `R2t` asked for.
        last: bool,
    },
    /// Data for the host.
    C2hData {
        /// Whose data it is.
        command: CommandId,
        /// Where the payload goes within the command's data.
        offset: u32,
        /// Whether it completes the command's data.
        last: bool,
        /// Whether it also stands for a successful completion. Only with `last`.
        success: bool,
    },
    /// The controller is ready for part of a command's data.
    R2t {
        /// Whose data it wants.
        command: CommandId,
        /// For the host to echo.
        tag: TransferTag,
        /// The first byte wanted.
        offset: u32,
        /// How many, above 0.
        length: u32,
    },
}

/// Why a peer ends a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Termination {
    /// The kind of error.
    pub status: Fes,
    /// FEI: for an error in a field, its offset.
    pub information: u32,
}

/// The first byte of a PDU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    IcReq = 0,
    IcResp = 1,
    H2cTermReq = 2,
    C2hTermReq = 3,
    Command = 4,
    Response = 5,
    H2cData = 6,
    C2hData = 7,
    R2t = 9,
}

impl Kind {
    /// HLEN, which leaves out the digest.
    const fn header_length(self) -> u8 {
        match self {
            Self::IcReq | Self::IcResp => 128,
            Self::Command => 72,
            _ => 24,
        }
    }

    /// Those of the connection's digests that a PDU of this kind carries.
    const fn digests(self, in_force: Digests) -> Digests {
        match self {
            Self::IcReq | Self::IcResp | Self::H2cTermReq | Self::C2hTermReq => Digests::NONE,
            _ => in_force,
        }
    }

    const fn is_termination(self) -> bool {
        matches!(self, Self::H2cTermReq | Self::C2hTermReq)
    }
}

/// The bits of the flags byte.
mod flag {
    pub const HEADER_DIGEST: u8 = 0x01;
    pub const DATA_DIGEST: u8 = 0x02;
    pub const LAST: u8 = 0x04;
    pub const SUCCESS: u8 = 0x08;
}

/// The offsets of the header's fields, which a termination request quotes.
pub mod field {
    /// The PDU's type.
    pub const TYPE: u8 = 0;
    /// Its flags.
    pub const FLAGS: u8 = 1;
    /// HLEN.
    pub const HEADER_LENGTH: u8 = 2;
    /// PDO.
    pub const DATA_OFFSET: u8 = 3;
    /// PLEN.
    pub const PDU_LENGTH: u8 = 4;
    /// PFV, in an ICReq or ICResp.
    pub const VERSION: u8 = 8;
    /// HPDA or CPDA.
    pub const ALIGNMENT: u8 = 10;
    /// The digests, in an ICReq or ICResp.
    pub const DIGESTS: u8 = 11;
    /// MAXR2T or MAXH2CDATA.
    pub const LIMIT: u8 = 12;
    /// FES, in a termination request.
    pub const STATUS: u8 = 8;
    /// FEI.
    pub const INFORMATION: u8 = 10;
    /// The command's id, in a data PDU or R2T.
    pub const COMMAND: u8 = 8;
    /// The transfer tag.
    pub const TAG: u8 = 10;
    /// The offset within the command's data.
    pub const OFFSET: u8 = 12;
    /// The length of the data.
    pub const LENGTH: u8 = 16;
}

impl Pdu {
    const fn kind(&self) -> Kind {
        match self {
            Self::IcReq { .. } => Kind::IcReq,
            Self::IcResp { .. } => Kind::IcResp,
            Self::H2cTermReq(_) => Kind::H2cTermReq,
            Self::C2hTermReq(_) => Kind::C2hTermReq,
            Self::Command(_) => Kind::Command,
            Self::Response(_) => Kind::Response,
            Self::H2cData { .. } => Kind::H2cData,
            Self::C2hData { .. } => Kind::C2hData,
            Self::R2t { .. } => Kind::R2t,
        }
    }
}
