//! Feeds the checks valid input with a few bytes changed, which gets further than noise does.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use zerocopy::IntoBytes;

use crate::nqn::Nqn;
use crate::url::Transport;
use crate::wire::extensions::PathAttempt;
use crate::wire::pdu::{Digests, MAX_HEADER_SIZE, Pdu, TransferTag};
use crate::wire::{
    AdminCommand, AnaGroup, AnaLog, AnaState, BlockSize, CommandId, Cqe, DiscoveryEntry,
    FabricsCommand, IdentifyNamespace, IoCommand, NamespaceId, Property,
};

/// One of `samples`, with some of its first `reach` bytes changed.
fn near(samples: Vec<Vec<u8>>, reach: usize) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![0..10u8, Just(u8::MAX), any::<u8>()];
    let changes = vec((any::<Index>(), byte), 0..8);
    (select(samples), changes).prop_map(move |(mut bytes, changes)| {
        for (at, byte) in changes {
            let at = at.index(reach.min(bytes.len()));
            bytes[at] = byte;
        }
        bytes
    })
}

fn commands() -> Vec<Vec<u8>> {
    let commands = [
        FabricsCommand::get(Property::CAP).encode(),
        FabricsCommand::AuthenticationSend { length: 72 }.encode(),
        AdminCommand::KeepAlive.encode(),
        AdminCommand::Claim { resume: Some(7) }.encode(),
        AdminCommand::FencePath(PathAttempt {
            path: 1,
            sequence: 2,
        })
        .encode(),
        IoCommand::Flush.encode(NamespaceId::FIRST),
        Default::default(),
    ];
    commands.map(|sqe| sqe.as_bytes().into()).into()
}

fn bundles() -> Vec<Vec<u8>> {
    let whole = commands().concat();
    [16, 19, 48, 64, 128, 130, whole.len()]
        .map(|len| whole[..len].into())
        .into()
}

fn data() -> Vec<Vec<u8>> {
    let address = "[::1]:4420".parse().unwrap();
    let entry = DiscoveryEntry::new(Transport::Tcp, address, 1, &Nqn::discovery());
    let namespace = IdentifyNamespace::new(8, BlockSize::B512);
    let group = AnaGroup {
        id: 1,
        change_count: 2,
        state: AnaState::Change,
        namespaces: vec![NamespaceId::FIRST],
    };
    let ana_log = AnaLog {
        change_count: 3,
        groups: vec![group; 2],
    };
    vec![
        ana_log.encode(),
        entry.as_bytes().into(),
        namespace.as_bytes().into(),
        b"\x034420\x00192.0.2.1\0nqn.2026-12.com.example:disk".into(),
        b"nqn.2026-12.com.example:disk".into(),
        b"\x01\x08\0\0an eui64\x04\x01\0\0\x02".into(),
    ]
}

fn keys_and_identities() -> Vec<Vec<u8>> {
    vec![
        b"NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:".into(),
        b"NVMe0R02 nqn.host nqn.subsystem".into(),
        b"NVMe1R01 nqn.host nqn.subsystem iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU=".into(),
    ]
}

fn streams() -> Vec<Vec<u8>> {
    let data = Pdu::H2cData {
        command: CommandId(1),
        tag: TransferTag(2),
        offset: 0,
        last: true,
    };
    let pdus = [
        (Pdu::Command(Default::default()), 512),
        (data, 30_000),
        (Pdu::Response(Cqe::default()), 0),
        (data, 1),
    ];
    let stream = |(bits, digests)| {
        let mut input = vec![bits, 0, 3, 100];
        for (pdu, payload) in pdus {
            let mut header = [0; MAX_HEADER_SIZE];
            let length = pdu.encode(digests, payload, &mut header);
            input.extend(&header[..=length]);
        }
        input
    };
    [(0, Digests::NONE), (3, Digests::BOTH)].map(stream).into()
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn capsules_decode_or_are_refused(input in near(commands(), 64)) {
        super::capsules(&input);
    }

    #[test]
    fn a_bundle_yields_its_commands_or_is_refused(input in near(bundles(), usize::MAX)) {
        super::bundles(&input);
    }

    #[test]
    fn data_decodes_to_something_usable(input in near(data(), 600)) {
        super::data(&input);
    }

    #[test]
    fn keys_and_identities_survive_a_round_trip(input in near(keys_and_identities(), usize::MAX)) {
        super::tls(&input);
    }

    #[test]
    fn a_stream_yields_what_was_sent(input in near(streams(), usize::MAX)) {
        super::stream(&input);
    }
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn tampering_admits_no_wrong_secret(input in near(vec![vec![0; 24]], usize::MAX)) {
        super::authentication(&input);
    }

    #[test]
    fn a_recorded_client_hello_admits_nobody(input in near(vec![vec![0; 13], vec![0; 40]], usize::MAX)) {
        super::handshake(&input);
    }
}
