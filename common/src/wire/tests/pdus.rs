//! NVMe/TCP headers.

use proptest::collection::vec;
use proptest::prelude::*;

use super::bytes;
use crate::wire::pdu::*;
use crate::wire::{AdminCommand, CommandId, Cqe, Sqe};

const COMMAND: CommandId = CommandId(0x0201);
const TAG: TransferTag = TransferTag(0x0403);
const DATA: Pdu = Pdu::C2hData {
    command: COMMAND,
    offset: 5,
    last: true,
    success: true,
};
const R2T: Pdu = Pdu::R2t {
    command: COMMAND,
    tag: TAG,
    offset: 5,
    length: 6,
};
const IC_RESP: Pdu = Pdu::IcResp {
    alignment: 0,
    digests: Digests::BOTH,
    max_h2c_data: 4096,
};
const TERMINATION: Termination = Termination {
    status: Fes::UNSUPPORTED,
    information: 10,
};

fn encode(pdu: Pdu, digests: Digests, payload: u32) -> Vec<u8> {
    let mut out = [0xAA; MAX_HEADER_SIZE];
    let length = pdu.encode(digests, payload, &mut out);
    assert_eq!(length, pdu.encoded_length(digests));
    out[..length].into()
}

/// Every kind of PDU, with a payload where it may have one.
fn samples() -> [(Pdu, u32); 10] {
    let mut sqe = Sqe::default();
    sqe.set_sgl(crate::wire::Sgl::InCapsule {
        offset: 0,
        length: 512,
    });
    [
        (
            Pdu::IcReq {
                alignment: 31,
                digests: Digests::BOTH,
                max_r2t: 3,
            },
            0,
        ),
        (IC_RESP, 0),
        (Pdu::H2cTermReq(TERMINATION), 0),
        (Pdu::C2hTermReq(TERMINATION), 128),
        (Pdu::Command(sqe), 0),
        (Pdu::Command(sqe), 512),
        (Pdu::Response(Cqe::default()), 0),
        (
            Pdu::H2cData {
                command: COMMAND,
                tag: TAG,
                offset: 5,
                last: true,
            },
            1,
        ),
        (DATA, 4096),
        (R2T, 0),
    ]
}

#[test]
fn digests_are_crc32c() {
    assert_eq!(crc32c(b"123456789"), 0xE306_9283);
    assert_eq!(crc32c(&[0; 32]), 0x8A91_36AA);
    let mut digest = Digest::default();
    [&b"1234"[..], b"", b"56789"]
        .into_iter()
        .for_each(|piece| digest.update(piece));
    assert_eq!(digest.value(), 0xE306_9283);
}

#[test]
fn headers_have_their_standard_bytes() {
    let data = bytes::<24>(&[
        (0, &[7, 0x0F, 24, 28, 38, 0, 0, 0, 1, 2]),
        (12, &[5]),
        (16, &[6]),
    ]);
    assert_eq!(
        encode(DATA, Digests::BOTH, 6),
        [&data[..], &crc32c(&data).to_le_bytes()].concat()
    );
    let r2t = bytes::<24>(&[(0, &[9, 0, 24, 0, 24]), (8, &[1, 2, 3, 4, 5]), (16, &[6])]);
    assert_eq!(encode(R2T, Digests::NONE, 0), r2t);
    let response = bytes::<128>(&[(0, &[1, 0, 128, 0, 128]), (11, &[3, 0, 16])]);
    assert_eq!(encode(IC_RESP, Digests::BOTH, 0), response);
    let termination = bytes::<24>(&[(0, &[3, 0, 24, 0, 32]), (8, &[6, 0, 10])]);
    assert_eq!(
        encode(Pdu::C2hTermReq(TERMINATION), Digests::BOTH, 8),
        termination
    );
    let keep_alive = bytes::<72>(&[(0, &[4, 0, 72, 0, 72]), (8, &[0x18, 0x40]), (47, &[0x5A])]);
    assert_eq!(
        encode(
            Pdu::Command(AdminCommand::KeepAlive.encode()),
            Digests::NONE,
            0
        ),
        keep_alive
    );
}

#[test]
fn every_header_survives_a_round_trip() {
    for (header, data) in [(false, false), (false, true), (true, false), (true, true)] {
        let digests = Digests { header, data };
        for (pdu, payload) in samples() {
            let bytes = encode(pdu, digests, payload);
            assert_eq!(
                header_length(bytes.first_chunk().unwrap(), digests),
                Ok(bytes.len())
            );
            let data_digest = pdu.has_data_digest(digests, payload);
            assert_eq!(
                Header::decode(&bytes, digests),
                Ok(Header {
                    pdu,
                    padding: 0,
                    payload,
                    data_digest
                })
            );
            assert!(Header::decode(&bytes[..bytes.len() - 1], digests).is_err());
        }
    }
}

#[test]
fn padding_is_not_payload() {
    let mut bytes = encode(DATA, Digests::NONE, 6);
    bytes[3..5].copy_from_slice(&[32, 38]);
    let header = Header::decode(&bytes, Digests::NONE).unwrap();
    assert_eq!((header.padding, header.payload), (8, 6));
}

#[test]
fn a_fault_names_the_field() {
    for (pdu, payload, at, value, expected) in [
        (DATA, 6, 0, 8, (1, 0)),
        (DATA, 6, 1, 0x0D, (1, 1)),
        (DATA, 6, 1, 0x0E, (1, 1)),
        (DATA, 6, 1, 0x08, (1, 1)),
        (DATA, 6, 2, 28, (1, 2)),
        (DATA, 6, 3, 23, (1, 3)),
        (DATA, 6, 3, 30, (1, 4)),
        (DATA, 6, 4, 23, (1, 4)),
        (DATA, 6, 4, 24, (1, 4)),
        (DATA, 6, 16, 7, (1, 16)),
        (R2T, 0, 4, 25, (1, 4)),
        (R2T, 0, 16, 0, (1, 16)),
        (
            Pdu::R2t {
                command: COMMAND,
                tag: TAG,
                offset: u32::MAX,
                length: 0,
            },
            0,
            16,
            1,
            (4, 0),
        ),
        (Pdu::H2cTermReq(TERMINATION), 0, 4, 153, (1, 4)),
        (IC_RESP, 0, 8, 1, (6, 8)),
        (IC_RESP, 0, 10, 32, (1, 10)),
        (IC_RESP, 0, 13, 15, (1, 12)),
    ] {
        let mut bytes = encode(pdu, Digests::NONE, payload);
        bytes[at] = value;
        let termination = Header::decode(&bytes, Digests::NONE)
            .unwrap_err()
            .termination();
        assert_eq!(
            (termination.status.0, termination.information),
            expected,
            "byte {at} of {pdu:?}"
        );
    }
}

#[test]
fn a_header_digest_catches_every_flipped_bit() {
    let good = encode(DATA, Digests::BOTH, 4096);
    for bit in 0..8 * good.len() {
        let mut bytes = good.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(Header::decode(&bytes, Digests::BOTH).is_err(), "bit {bit}");
    }
}

#[test]
fn other_protocols_are_named() {
    for (prefix, name) in [
        (b"GET / HT", "HTTP"),
        (b"HTTP/1.1", "HTTP"),
        (b"SSH-2.0-", "SSH"),
        (b"NBDMAGIC", "NBD"),
        (b"\x16\x03\x01\x02\0\x01\0\x01", "TLS"),
        (b"220 mail", "not NVMe/TCP"),
    ] {
        let fault = header_length(prefix, Digests::NONE).unwrap_err();
        assert!(
            fault.is_foreign() && fault.to_string().contains(name),
            "{fault}"
        );
    }
}

proptest! {
    #![proptest_config(crate::seeded(4096))]

    #[test]
    fn the_parts_of_any_accepted_header_add_up(
        (pdu, payload) in prop::sample::select(samples().to_vec()),
        damage in vec((0..24usize, any::<u8>()), 1..4),
        data: bool,
    ) {
        let digests = Digests { header: false, data };
        let mut bytes = encode(pdu, digests, payload);
        damage.into_iter().for_each(|(at, value)| bytes[at] = value);
        if let Ok(header) = Header::decode(&bytes, digests) {
            let framing = u32::from(bytes[2]) + u32::from(header.padding) + 4 * u32::from(header.data_digest);
            prop_assert_eq!(&(framing + header.payload).to_le_bytes(), &bytes[4..8]);
        }
    }
}
