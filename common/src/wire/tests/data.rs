//! Properties, Identify data, logs and private data.

use proptest::collection::vec;
use proptest::prelude::*;
use uuid::Uuid;
use zerocopy::IntoBytes;

use super::bytes;
use crate::nqn::Nqn;
use crate::url::Transport;
use crate::wire::extensions::{self, Extensions, Offer};
use crate::wire::rdma_cm::{Accept, Reject, Request};
use crate::wire::*;

#[test]
fn properties_have_their_standard_bits() {
    let cap = Cap::new(127, 15);
    assert_eq!(cap.0, 0x20_0F01_007F);
    assert_eq!(
        (cap.mqes(), cap.timeout().as_millis(), cap.min_page_size()),
        (127, 7500, 4096)
    );
    assert_eq!(Cc::SHUT_DOWN.0, 0x0046_4001);
    assert!(Cc::SHUT_DOWN.is_supported() && Cc::SHUT_DOWN.wants_shutdown());
    assert!(!Cc(0x0046_0081).is_supported() && !Cc(1).has_standard_entries());
    assert_eq!(
        Csts::decode(9),
        Csts {
            ready: true,
            fatal: false,
            shut_down: true
        }
    );
    assert_eq!(Csts::decode(11).encode(), 11);
    assert!(!Csts::decode(5).shut_down);
    assert_eq!(Version(0x0001_0300).to_string(), "1.3.0");
    assert_eq!(QueueCounts(0x0001_0007).pairs(), Some(2));
    assert_eq!(QueueCounts(0xFFFF).pairs(), None);
    assert_eq!(Connected::decode(0x0002_0005).encode(), 0x0002_0005);
}

#[test]
fn block_sizes_convert_only_what_is_exact() {
    assert_eq!([0, 256, 520, 1 << 17].map(BlockSize::new), [None; 4]);
    let size = BlockSize::new(4096).unwrap();
    assert_eq!(
        [0, 8192, 512].map(|bytes| size.to_blocks(bytes)),
        [Some(0), Some(2), None]
    );
    assert_eq!(
        [3, 1 << 52].map(|lba| size.offset(Lba(lba))),
        [Some(12288), None]
    );
}

#[test]
fn a_controller_states_its_limits() {
    let mut controller = IdentifyController::default();
    assert_eq!(
        (controller.max_transfer(), controller.in_capsule()),
        (None, 0)
    );
    controller.set_max_transfer(1 << 20);
    controller.set_in_capsule(4096);
    assert_eq!(
        (
            controller.mdts,
            controller.ioccsz.get(),
            controller.iorcsz.get()
        ),
        (8, 260, 1)
    );
    assert_eq!(
        (controller.max_transfer(), controller.in_capsule()),
        (Some(1 << 20), 4096)
    );
    for mdts in [20, 32, 255] {
        controller.mdts = mdts;
        assert_eq!(controller.max_transfer(), None);
    }
}

#[test]
fn extensions_need_the_magic_and_the_version() {
    let mut offer = Offer::new(Extensions::from_bits_retain(0x8000_0005));
    assert_eq!(offer.as_bytes(), b"farblock\x01\0\0\0\x05\0\0\x80");
    assert_eq!(
        offer.extensions(),
        Some(Extensions::IMMEDIATE | Extensions::FENCE)
    );
    offer.version.set(2);
    assert_eq!(
        (offer.extensions(), Offer::default().extensions()),
        (None, None)
    );
    assert_eq!(extensions::checksum(b"123456789"), 0xCBF4_3926);
}

#[test]
fn a_namespace_names_its_format() {
    let mut namespace = IdentifyNamespace::new(10, BlockSize::B512);
    assert_eq!(namespace.block_size(), Some(BlockSize::B512));
    namespace.flbas = 0xFF;
    assert_eq!(namespace.block_size(), None);
    namespace.lbaf[63].lbads = 12;
    assert_eq!(namespace.block_size(), Some(BlockSize::B4096));
}

#[test]
fn descriptors_are_packed() {
    let descriptors = NamespaceDescriptors {
        uuid: Some(Uuid::from_bytes([7; 16])),
        ..Default::default()
    };
    let data = bytes::<4096>(&[(0, &[3, 16]), (4, &[7; 16]), (20, &[4, 1])]);
    assert_eq!(descriptors.encode(), data);
    assert_eq!(NamespaceDescriptors::decode(&data), descriptors);
    // An unknown type, an NGUID of zeros, the UUID, and an EUI64 that is cut short.
    let odd = bytes::<52>(&[
        (0, &[9, 2, 0, 0, 1, 1, 2, 16]),
        (26, &data[..20]),
        (46, &[1, 8, 0, 0, 1]),
    ]);
    assert_eq!(NamespaceDescriptors::decode(&odd), descriptors);
}

#[test]
fn a_discovery_entry_leads_to_its_url() {
    let nqn = Nqn::for_volume("box", "disk").unwrap();
    for (transport, address, head, url) in [
        (
            Transport::Tcp,
            "[::ffff:127.0.0.1]:4420",
            [3, 1, 2],
            "tcp://127.0.0.1:4420",
        ),
        (Transport::Rdma, "[::1]:1", [1, 2, 2], "rdma://[::1]:1"),
    ] {
        let mut entry = DiscoveryEntry::new(transport, address.parse().unwrap(), 1, &nqn);
        assert_eq!(entry.as_bytes()[..3], head);
        assert_eq!(entry.url().unwrap().to_string(), format!("{url}/{nqn}"));
        entry.address = Text::spaced("\x1b[2J");
        assert_eq!(
            (entry.url(), entry.address.to_string().as_str()),
            (None, "?[2J")
        );
    }
}

#[test]
fn private_data_may_be_padded_but_not_short() {
    let request = Request::new(QueueId(1), 32, ControllerId(5));
    let sent = bytes::<56>(&[(2, &[1, 0, 32, 0, 31, 0, 5])]);
    assert_eq!(request.encode(), sent[..32]);
    assert_eq!(Request::decode(&sent), Ok(request));
    assert_eq!(Request::decode(&sent[..31]), Err(Reject::LENGTH));
    assert_eq!(Request::decode(&[1; 32]), Err(Reject::FORMAT));

    let accept = Accept {
        receive_entries: 128,
    };
    assert_eq!(accept.encode(), bytes(&[(2, &[128])]));
    assert_eq!(Accept::decode(&accept.encode()), Some(accept));
    assert_eq!(Reject::NO_RESOURCES.encode(), [0, 0, 6, 0]);
    assert_eq!(Reject::decode(&[0, 0, 6, 0, 0]), Some(Reject::NO_RESOURCES));
    assert_eq!(Reject::decode(&[0; 148]), None);
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn any_descriptors_survive_a_round_trip(data in vec(prop_oneof![0..5u8, Just(8), Just(16)], 0..200)) {
        let descriptors = NamespaceDescriptors::decode(&data);
        prop_assert_eq!(NamespaceDescriptors::decode(&descriptors.encode()), descriptors);
    }

    #[test]
    fn any_text_displays_inert(bytes: [u8; 20]) {
        prop_assert!(Text(bytes).to_string().bytes().all(|byte| matches!(byte, b' '..=b'~')));
    }
}
