//! Commands, data descriptors and completions.

use std::num::NonZero;

use proptest::prelude::*;
use zerocopy::{IntoBytes, transmute};

use super::bytes;
use crate::wire::extensions::{Immediate, PathAttempt, PathLabel, Region, SessionId};
use crate::wire::*;

const FIRST: NamespaceId = NamespaceId::FIRST;
const LBA: Lba = Lba(0x0807_0605_0403_0201);
const ATTEMPT: PathAttempt = PathAttempt {
    path: 2,
    sequence: 7,
};
const ONE_TO_EIGHT: &[u8] = &[1, 2, 3, 4, 5, 6, 7, 8];

/// A command without data: its opcode, the first byte of its NSID, and its bytes from CDW10 on.
fn raw(opcode: u8, nsid: u8, dwords: &[&[u8]]) -> Sqe {
    transmute!(bytes::<64>(&[
        (0, &[opcode, 0x40, 0, 0, nsid]),
        (39, &[0x40]),
        (40, &dwords.concat())
    ]))
}

#[test]
fn io_commands_have_their_standard_bytes() {
    use IoCommand::*;
    let lba = LBA;
    for (command, sqe) in [
        (Flush, raw(0, 1, &[])),
        (
            Compare {
                lba,
                blocks: 2,
                fua: false,
            },
            raw(5, 1, &[ONE_TO_EIGHT, &[1]]),
        ),
        (
            Copy {
                to: lba,
                ranges: 256,
                fua: true,
            },
            raw(0x19, 1, &[ONE_TO_EIGHT, &[0xFF, 0, 0, 0x40]]),
        ),
        (
            Write {
                lba,
                blocks: 8,
                fua: true,
            },
            raw(1, 1, &[ONE_TO_EIGHT, &[7, 0, 0, 0x40]]),
        ),
        (
            Read {
                lba,
                blocks: 65536,
                fua: false,
            },
            raw(2, 1, &[ONE_TO_EIGHT, &[0xFF, 0xFF]]),
        ),
        (
            WriteZeroes {
                lba,
                blocks: 1,
                fua: false,
                deallocate: true,
            },
            raw(8, 1, &[ONE_TO_EIGHT, &[0, 0, 0, 2]]),
        ),
        (
            DatasetManagement {
                ranges: 256,
                deallocate: true,
            },
            raw(9, 1, &[&[0xFF, 0, 0, 0, 4]]),
        ),
        (Advertise(Region::WriteSlots), raw(0x82, 1, &[&[1]])),
        (Withdraw(Region::Volume), raw(0x80, 1, &[&[2]])),
    ] {
        assert_eq!(command.encode(FIRST), sqe);
        assert_eq!(IoCommand::decode(&sqe), Ok(command));
    }
    let read_ahead = raw(2, 1, &[ONE_TO_EIGHT, &[0, 0, 0, 0x80, 7]]);
    assert_eq!(
        IoCommand::decode(&read_ahead),
        Ok(Read {
            lba,
            blocks: 1,
            fua: false
        })
    );
}

#[test]
fn admin_commands_have_their_standard_bytes() {
    use AdminCommand::*;
    let (log, namespace) = (LogId::DISCOVERY, NamespaceId::NONE);
    let (feature, value) = (FeatureId::NUMBER_OF_QUEUES, QueueCounts::new(4).0);
    for (command, sqe) in [
        (
            GetLogPage {
                log,
                namespace,
                offset: 1024,
                length: 4 * 0x0003_0202,
                retain_event: true,
            },
            raw(2, 0, &[&[0x70, 0x80, 1, 2, 3, 0, 0, 0], &[0, 4]]),
        ),
        (
            Identify {
                cns: Cns::DESCRIPTORS,
                namespace: FIRST,
                command_set: 2,
            },
            raw(6, 1, &[&[3, 0, 0, 0, 0, 0, 0, 2]]),
        ),
        (
            Abort {
                queue: QueueId(1),
                command: CommandId(0x0302),
            },
            raw(8, 0, &[&[1, 0, 2, 3]]),
        ),
        (
            SetFeatures {
                feature,
                value,
                save: true,
            },
            raw(9, 0, &[&[7, 0, 0, 0x80, 3, 0, 3, 0]]),
        ),
        (
            GetFeatures {
                feature,
                select: FeatureSelect::SAVED,
                argument: 9,
            },
            raw(0x0A, 0, &[&[7, 2, 0, 0, 9]]),
        ),
        (AsyncEventRequest, raw(0x0C, 0, &[])),
        (KeepAlive, raw(0x18, 0, &[])),
        (
            Fence {
                session: SessionId(u128::from(LBA.0) << 64 | 9),
                label: None,
            },
            raw(0xC0, 0, &[&9u64.to_le_bytes(), ONE_TO_EIGHT]),
        ),
        (
            Fence {
                session: SessionId(0),
                label: NonZero::new(LBA.0).map(|instance| PathLabel {
                    instance,
                    attempt: ATTEMPT,
                }),
            },
            {
                let mut sqe = raw(0xC0, 0, &[&[0; 16], &[2, 0, 0, 0], &[7, 0, 0, 0]]);
                sqe.as_mut_bytes()[8..16].copy_from_slice(ONE_TO_EIGHT);
                sqe
            },
        ),
        (
            FencePath(ATTEMPT),
            raw(0xC8, 0, &[&[0; 16], &[2, 0, 0, 0], &[7, 0, 0, 0]]),
        ),
        (Claim { resume: None }, raw(0xC4, 0, &[])),
        (
            Claim { resume: Some(7) },
            raw(0xC4, 0, &[&[1, 0, 0, 0], &[7, 0, 0, 0]]),
        ),
    ] {
        assert_eq!(command.encode(), sqe);
        assert_eq!(AdminCommand::decode(&sqe), Ok(command));
    }
}

#[test]
fn fabrics_commands_have_their_standard_bytes() {
    use Direction::{None, ToController, ToHost};
    use FabricsCommand as Command;
    let connect = Connect {
        queue: QueueId(2),
        sq_size: 31,
        disable_flow_control: true,
        keep_alive_ms: 5,
    };
    let enable = Command::set(Property::CC, Cc::ENABLED.0.into());
    for (command, direction, sqe) in [
        (
            Command::Connect(connect),
            ToController,
            raw(0x7F, 1, &[&[0, 0, 2, 0, 31, 0, 4, 0, 5]]),
        ),
        (Command::get(Property::CAP), None, raw(0x7F, 4, &[&[1]])),
        (
            enable,
            None,
            raw(0x7F, 0, &[&[0, 0, 0, 0, 0x14, 0, 0, 0], &[1, 0, 0x46]]),
        ),
        (
            Command::AuthenticationSend { length: 72 },
            ToController,
            raw(0x7F, 5, &[&[0, 1, 1, 0xE9, 72]]),
        ),
        (
            Command::AuthenticationReceive { length: 8 },
            ToHost,
            raw(0x7F, 6, &[&[0, 1, 1, 0xE9, 8]]),
        ),
    ] {
        assert_eq!(command.encode(), sqe);
        assert_eq!(Command::decode(&sqe), Ok(command));
        assert_eq!(sqe.direction(), direction);
    }
}

#[test]
fn reservation_commands_have_their_standard_bytes() {
    use ReservationAction::*;
    let kind = ReservationType::WriteExclusiveAllRegistrants;
    let replace = Register {
        change: Registration::Replace,
        ignore_key: true,
        persist: Some(true),
    };
    for (command, sqe) in [
        (
            IoCommand::Reservation(replace),
            raw(0x0D, 1, &[&[0x0A, 0, 0, 0xC0]]),
        ),
        (
            IoCommand::Reservation(Acquire(kind)),
            raw(0x11, 1, &[&[0, 5]]),
        ),
        (
            IoCommand::Reservation(Preempt { kind, abort: true }),
            raw(0x11, 1, &[&[2, 5]]),
        ),
        (
            IoCommand::Reservation(Release(kind)),
            raw(0x15, 1, &[&[0, 5]]),
        ),
        (IoCommand::Reservation(Clear), raw(0x15, 1, &[&[1]])),
        (
            IoCommand::ReservationReport { length: 4096 },
            raw(0x0E, 1, &[&[0xFF, 3, 0, 0, 1]]),
        ),
    ] {
        assert_eq!(command.encode(FIRST), sqe);
        assert_eq!(IoCommand::decode(&sqe), Ok(command));
    }
}

#[test]
fn a_fabrics_command_may_have_the_flags_of_the_standard_or_those_of_linux() {
    let accepted: Vec<_> = (0..=u8::MAX)
        .filter(|flags| flags & 0x3C == 0)
        .filter(|&flags| {
            FabricsCommand::decode(&Sqe {
                flags,
                ..raw(0x7F, 4, &[])
            })
            .is_ok()
        })
        .collect();
    assert_eq!(accepted, [0x00, 0x40, 0x80]);
}

#[test]
fn bad_commands_are_refused_for_good() {
    let with_flags = |flags| {
        IoCommand::decode(&Sqe {
            flags,
            ..raw(0, 1, &[])
        })
        .err()
    };
    let admin = |dwords: &[&[u8]]| AdminCommand::decode(&raw(2, 0, dwords)).err();
    let fabrics = |kind, dwords: &[u8]| FabricsCommand::decode(&raw(0x7F, kind, &[dwords])).err();
    for (refusal, status) in [
        (with_flags(0x00), Status::INVALID_FIELD),
        (with_flags(0x41), Status::INVALID_FIELD),
        (
            IoCommand::decode(&raw(4, 1, &[])).err(),
            Status::INVALID_OPCODE,
        ),
        (
            IoCommand::decode(&raw(0x82, 1, &[&[3]])).err(),
            Status::INVALID_FIELD,
        ),
        (
            IoCommand::decode(&raw(0x0E, 1, &[])).err(),
            Status::HOST_ID_INCONSISTENT,
        ),
        (
            IoCommand::decode(&raw(0x11, 1, &[&[0, 7]])).err(),
            Status::INVALID_FIELD,
        ),
        (
            IoCommand::decode(&raw(0x11, 1, &[&[8, 1]])).err(),
            Status::INVALID_FIELD,
        ),
        (
            IoCommand::decode(&raw(0x19, 1, &[&[0; 8], &[0, 1]])).err(),
            Status::INVALID_FIELD,
        ),
        (admin(&[&[0; 8], &[2]]), Status::INVALID_FIELD),
        (admin(&[&[0xFF; 8]]), Status::INVALID_FIELD),
        (fabrics(1, &[1]), Status::CONNECT_FORMAT),
        (fabrics(4, &[2]), Status::INVALID_FIELD),
        (fabrics(5, &[0, 1, 1, 0xEA, 8]), Status::INVALID_FIELD),
        (fabrics(6, &[0, 1, 1, 0xE9, 0]), Status::INVALID_FIELD),
        (fabrics(8, &[]), Status::INVALID_OPCODE),
        (
            Sgl::decode(&bytes(&[(8, &[16]), (15, &[0x31])])).err(),
            Status::SGL_TYPE_INVALID,
        ),
        (
            DsmRange::list(&[0; 31], 2).err(),
            Status::SGL_LENGTH_INVALID,
        ),
    ] {
        assert_eq!(refusal, Some(status.permanent()));
    }
}

#[test]
fn descriptors_have_their_standard_bytes() {
    let (remote, length) = (
        RemoteAddr {
            address: LBA.0,
            key: RemoteKey(0x0F0E_0D0C),
        },
        0x0B_0A09,
    );
    let keyed = |kind| bytes(&[(0, ONE_TO_EIGHT), (8, &[9, 10, 11, 12, 13, 14, 15, kind])]);
    let plain = |first, kind| bytes(&[(0, &[first]), (8, &[9, 10, 11]), (15, &[kind])]);
    for (sgl, bytes) in [
        (Sgl::None, bytes(&[(15, &[0x40])])),
        (
            Sgl::Keyed {
                remote,
                length,
                invalidate: false,
            },
            keyed(0x40),
        ),
        (
            Sgl::Keyed {
                remote,
                length,
                invalidate: true,
            },
            keyed(0x4F),
        ),
        (Sgl::InCapsule { offset: 4, length }, plain(4, 0x01)),
        (Sgl::Transport { length }, plain(0, 0x5A)),
        (Sgl::Slot { index: 3, length }, plain(3, 0xF0)),
        (
            Sgl::Packed {
                index: 3,
                page: 7,
                length,
            },
            bytes(&[(0, &[3]), (4, &[7]), (8, &[9, 10, 11]), (15, &[0xF1])]),
        ),
    ] {
        assert_eq!(sgl.encode(), bytes);
        assert_eq!(Sgl::decode(&bytes), Ok(sgl));
    }
}

#[test]
fn a_completion_carries_its_status_shifted() {
    let status = Status::LBA_OUT_OF_RANGE.permanent();
    let cqe = Cqe::new(CommandId(0xF003), QueueId(2), 1, status, LBA.0);
    assert_eq!(
        cqe,
        transmute!(bytes::<16>(&[
            (0, ONE_TO_EIGHT),
            (8, &[1, 0, 2, 0, 3, 0xF0, 0, 0x81])
        ]))
    );
    assert_eq!((cqe.status(), cqe.dw0()), (status, 0x0403_0201));
    // The phase, the retry delay and "more" are no part of the status.
    assert_eq!(Status::from_wire(0x7001), Status::SUCCESS);
    assert_eq!(
        Immediate {
            command: CommandId(1),
            sq_head: 2
        }
        .encode(),
        0x0002_0001
    );
}

#[test]
fn a_status_becomes_words_and_an_errno() {
    let full = Status::CAPACITY_EXCEEDED.permanent();
    assert_eq!(
        full.to_string(),
        "the target's storage is full (NVMe status 0x081)"
    );
    assert_eq!(
        std::io::Error::from(full).kind(),
        std::io::ErrorKind::StorageFull
    );
    assert_eq!(Status::WRITE_PROTECTED.errno(), libc::EROFS);
    assert_eq!(Status::from_wire(0x0FFE).errno(), libc::EIO);
}

proptest! {
    #![proptest_config(crate::seeded(4096))]

    #[test]
    fn whatever_decodes_survives_a_round_trip(
        opcode in prop_oneof![0..0x0Du8, Just(0x7F), Just(0xC0), any::<u8>()],
        nsid in 0..8u32,
        dwords in prop::array::uniform6(prop_oneof![0..3u32, any::<u32>()]),
    ) {
        let sqe = Sqe::new(opcode, NamespaceId(nsid), dwords);
        if let Ok(command) = IoCommand::decode(&sqe) {
            prop_assert_eq!(IoCommand::decode(&command.encode(FIRST)), Ok(command));
        }
        if let Ok(command) = AdminCommand::decode(&sqe) {
            prop_assert_eq!(AdminCommand::decode(&command.encode()), Ok(command));
        }
        if let Ok(command) = FabricsCommand::decode(&sqe) {
            prop_assert_eq!(FabricsCommand::decode(&command.encode()), Ok(command));
        }
    }

    #[test]
    fn any_descriptor_is_refused_or_survives_a_round_trip(bytes: [u8; 16]) {
        if let Ok(sgl) = Sgl::decode(&bytes) {
            prop_assert_eq!(Sgl::decode(&sgl.encode()), Ok(sgl));
        }
    }
}
