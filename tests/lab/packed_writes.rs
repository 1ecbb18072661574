//! Small writes that share a slot, and completions that share a SEND.

use std::fs;

use farblock_common::platform::rdma::{Message, SendOp};
use farblock_common::wire::extensions::{Extensions, Region};
use farblock_common::wire::{CommandId, Cqe, IoCommand, Lba, NamespaceId, Sgl, Sqe, Status};
use farblock_tests::Transport::Rdma;
use farblock_tests::{RawRdmaHost, Sandbox, assert_same, noise};
use zerocopy::{FromBytes, IntoBytes};

const PACKING: Extensions = Extensions::BUNDLES.union(Extensions::PACKED_WRITES);

fn write(id: u16, lba: u64, sgl: Sgl) -> Sqe {
    let (lba, blocks, fua) = (Lba(lba), sgl.length() / 512, false);
    let mut sqe = IoCommand::Write { lba, blocks, fua }.encode(NamespaceId::FIRST);
    sqe.set_id(CommandId(id));
    sqe.set_sgl(sgl);
    sqe
}

fn packed(index: u32, page: u32, length: u32) -> Sgl {
    Sgl::Packed {
        index,
        page,
        length,
    }
}

/// Writes the three pages from the second of slot 1 on to the volume in reverse, with one SEND. A mapped
/// volume completes them at once. Returns the first `count` response capsules.
fn responses_to_three_writes(extensions: Extensions, count: usize) -> Vec<Vec<u8>> {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Rdma, "disk.img --size 1M --backend mmap");
    let mut host = RawRdmaHost::asking(&target, extensions);
    assert_eq!(host.granted, extensions);
    let qp = host.queue();
    let slots = host.advertise(qp, Region::WriteSlots).unwrap();
    let second_page = (slots.remote()).advanced(u64::from(slots.slot_size.get()) + 4096);
    let data = noise(1, 3 * 4096);
    host.rdma.write(qp, second_page, &data).unwrap();

    let commands = [(0x0a01, 0, 3), (0x0b02, 8, 2), (0x0c03, 16, 1)]
        .map(|(id, lba, page)| write(id, lba, packed(1, page, 4096)));
    let send = SendOp::Send {
        head: Message::new(commands[0].as_bytes()),
        body: Some(host.rdma.buffer(commands[1..].as_bytes())),
    };
    host.rdma.post_receives(Some(qp), 3, 48);
    host.rdma.post(qp, [send]);
    let responses = (0..count).map(|_| host.rdma.received(qp).0).collect();

    let image = fs::read(sandbox.path("disk.img")).unwrap();
    let reversed: Vec<_> = data.chunks(4096).rev().flatten().copied().collect();
    assert_same(&image[..data.len()], &reversed);
    assert_eq!(target.counters().get("packed_writes"), 3);
    responses
}

#[test]
fn writes_that_end_together_complete_in_one_send() {
    let responses = responses_to_three_writes(PACKING | Extensions::COMPLETION_BUNDLES, 1);
    let (cqe, further) = Cqe::read_from_prefix(&responses[0]).unwrap();
    assert_eq!((cqe.id().0, cqe.status()), (0x0a01, Status::SUCCESS));
    // Connect, Advertise and the writes have taken five of a queue's four entries.
    assert_eq!(cqe.sq_head(), 1);
    assert_eq!(further, [0x02, 0x0b, 0x03, 0x0c]);
}

#[test]
fn completions_are_bundled_only_for_a_host_that_asks() {
    let responses = responses_to_three_writes(PACKING, 3);
    let id = |bytes: &Vec<u8>| Cqe::read_from_bytes(bytes).unwrap().id().0;
    assert_eq!(
        responses.iter().map(id).collect::<Vec<_>>(),
        [0x0a01, 0x0b02, 0x0c03]
    );
}

#[test]
fn a_packed_write_needs_the_grant_and_stays_within_its_slot() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Rdma, "disk.img --size 1M --backend uring");
    let mut host = RawRdmaHost::asking(&target, Extensions::PACKED_WRITES);
    let qp = host.queue();
    let status = |host: &mut RawRdmaHost, qp, sqe| host.execute(qp, sqe, &[]).0.status().code();
    let first = write(1, 0, packed(0, 0, 4096));
    assert_eq!(status(&mut host, qp, first), Status::SGL_TYPE_INVALID);

    let slots = host.advertise(qp, Region::WriteSlots).unwrap();
    let (count, pages) = (slots.slot_count.get(), slots.slot_size.get() / 4096);
    assert_eq!((count, pages), (4, 32));
    let (index, length) = (0, 4096);
    for (sgl, expected) in [
        (packed(count - 1, pages - 1, 4096), Status::SUCCESS),
        (packed(count, 0, 4096), Status::SGL_OFFSET_INVALID),
        (packed(0, pages, 4096), Status::SGL_OFFSET_INVALID),
        (packed(0, u32::MAX, 4096), Status::SGL_OFFSET_INVALID),
        (packed(0, pages - 1, 8192), Status::SGL_LENGTH_INVALID),
        (Sgl::Slot { index, length }, Status::SGL_TYPE_INVALID),
    ] {
        assert_eq!(status(&mut host, qp, write(1, 0, sgl)), expected, "{sgl:?}");
    }
    let (lba, blocks, fua) = (Lba(0), 8, false);
    let mut compare = IoCommand::Compare { lba, blocks, fua }.encode(NamespaceId::FIRST);
    compare.set_sgl(packed(0, 0, 4096));
    assert_eq!(status(&mut host, qp, compare), Status::SGL_TYPE_INVALID);

    let mut unpacking = RawRdmaHost::asking(&target, Extensions::WRITE_SLOTS);
    let qp = unpacking.queue();
    unpacking.advertise(qp, Region::WriteSlots).unwrap();
    assert_eq!(status(&mut unpacking, qp, first), Status::SGL_TYPE_INVALID);

    let reader = RawRdmaHost::asking(&target, PACKING | Extensions::READ_ONLY);
    assert!(!reader.granted.contains(Extensions::PACKED_WRITES));
}

/// Any busy host asks for slots, and goes on without them.
#[test]
fn a_refusal_of_slots_is_no_io_error() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Rdma, "disk.img --size 1M --threads 1 --buffer-memory 1M");
    let mut host = RawRdmaHost::asking(&target, PACKING);
    let (first, second) = (host.queue(), host.queue());
    host.advertise(first, Region::WriteSlots).unwrap();
    let refusal = host.advertise(second, Region::WriteSlots).unwrap_err();
    assert_eq!(refusal.code(), Status::INTERRUPTED);
    assert_eq!(target.counters().get("errors"), 0);
}
