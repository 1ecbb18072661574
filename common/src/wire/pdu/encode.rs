//! Writes PDU headers.

use zerocopy::IntoBytes;

use super::{DIGEST_SIZE, Digests, PREFIX_SIZE, Pdu, crc32c, field, flag};
use crate::wire::Sgl;

impl Pdu {
    /// The bytes that [`encode`](Self::encode) writes.
    pub const fn encoded_length(&self, digests: Digests) -> usize {
        let kind = self.kind();
        kind.header_length() as usize
            + if kind.digests(digests).header {
                DIGEST_SIZE
            } else {
                0
            }
    }

    /// Whether a payload of this length must be followed by its digest.
    pub const fn has_data_digest(&self, digests: Digests, payload: u32) -> bool {
        payload > 0 && self.kind().digests(digests).data
    }

    /// Writes the header and its digest to the start of `out`, and returns their length.
    /// The caller sends `payload` bytes next, and then their digest, if they have one.
    #[inline]
    pub fn encode(&self, digests: Digests, payload: u32, out: &mut [u8]) -> usize {
        let kind = self.kind();
        let carried = Digests {
            data: self.has_data_digest(digests, payload),
            ..kind.digests(digests)
        };
        let start = kind.header_length() + 4 * u8::from(carried.header);
        let total = u32::from(start) + payload + 4 * u32::from(carried.data);
        let data_offset = if payload == 0 || kind.is_termination() {
            0
        } else {
            start
        };

        let (header, digest) = out[..start.into()].split_at_mut(kind.header_length().into());
        header.fill(0);
        let flags = self.encode_fields(payload, header) | carried.bits();
        header[..4].copy_from_slice(&[kind as u8, flags, kind.header_length(), data_offset]);
        header[4..PREFIX_SIZE].copy_from_slice(&total.to_le_bytes());
        if carried.header {
            digest.copy_from_slice(&crc32c(header).to_le_bytes());
        }
        start.into()
    }

    /// Writes what follows the prefix, and returns the flags that belong to it.
    #[inline]
    fn encode_fields(&self, payload: u32, header: &mut [u8]) -> u8 {
        let mut put =
            |at: u8, bytes: &[u8]| header[at.into()..][..bytes.len()].copy_from_slice(bytes);
        let mut transfer = |command: u16, tag: u16, offset: u32, length: u32| {
            put(field::COMMAND, &command.to_le_bytes());
            put(field::TAG, &tag.to_le_bytes());
            put(field::OFFSET, &offset.to_le_bytes());
            put(field::LENGTH, &length.to_le_bytes());
        };
        match *self {
            Self::IcReq {
                alignment,
                digests,
                max_r2t: limit,
            }
            | Self::IcResp {
                alignment,
                digests,
                max_h2c_data: limit,
            } => {
                put(field::ALIGNMENT, &[alignment, digests.bits()]);
                put(field::LIMIT, &limit.to_le_bytes());
            }
            Self::H2cTermReq(termination) | Self::C2hTermReq(termination) => {
                put(field::STATUS, &termination.status.0.to_le_bytes());
                put(field::INFORMATION, &termination.information.to_le_bytes());
            }
            Self::Command(mut sqe) => {
                if sqe.sgl() == Ok(Sgl::None) {
                    sqe.set_sgl(Sgl::Transport { length: 0 });
                }
                header[PREFIX_SIZE..].copy_from_slice(sqe.as_bytes());
            }
            Self::Response(cqe) => header[PREFIX_SIZE..].copy_from_slice(cqe.as_bytes()),
            Self::H2cData {
                command,
                tag,
                offset,
                last,
            } => {
                transfer(command.0, tag.0, offset, payload);
                return u8::from(last) * flag::LAST;
            }
            Self::C2hData {
                command,
                offset,
                last,
                success,
            } => {
                transfer(command.0, 0, offset, payload);
                return (u8::from(last) * flag::LAST) | (u8::from(success) * flag::SUCCESS);
            }
            Self::R2t {
                command,
                tag,
                offset,
                length,
            } => transfer(command.0, tag.0, offset, length),
        }
        0
    }
}
