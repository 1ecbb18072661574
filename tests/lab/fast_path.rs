//! What an I/O costs over RDMA, in counts that carry over to real hardware.

use farblock_initiator::Client;
use farblock_tests::Transport::Rdma;
use farblock_tests::{Counters, Sandbox, Target};

use crate::one_sided::options;

/// More than the admin commands of connecting, Keep Alive and shutdown.
const MAX_ADMIN_COMMANDS: u64 = 100;

/// The initiator's counters and the target's, for one run of `bench`.
fn run(sandbox: &Sandbox, target: &Target, job: &str) -> (Counters, Counters) {
    let before = target.counters();
    let report = sandbox.bench(&target.url(), &format!("{job} --runtime 2"));
    (Counters::of(&report), target.counters().since(&before))
}

fn assert_minimal_cost(backend: &str) {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Rdma, &format!("disk.img --size 8M --backend {backend}"));

    let (host, served) = run(&sandbox, &target, "--rw randread --bs 4k --iodepth 32");
    let (reads, requests) = (host.get("commands"), host.get("work_requests"));
    let both = format!("{host:?} {served:?}");
    assert!(reads > 2 * MAX_ADMIN_COMMANDS, "too few to tell: {both}");
    assert_eq!(host.get("immediate_completions"), reads, "{both}");
    let bundled = host.get("bundled_commands");
    assert!(
        bundled * 3 >= reads && bundled == served.get("bundled_commands"),
        "{both}"
    );
    assert!(host.get("signaled") * 8 <= requests, "{both}");
    assert!(host.get("doorbells") * 4 <= reads, "{both}");
    assert!(
        (reads..reads + MAX_ADMIN_COMMANDS).contains(&served.get("work_requests")),
        "{both}"
    );
    assert_eq!(served.get("bytes_copied"), 0, "{both}");

    let small_writes = "--rw randwrite --bs 4k --iodepth 32 --destroy-data";
    let (host, served) = run(&sandbox, &target, small_writes);
    let (writes, both) = (host.get("writes"), format!("{host:?} {served:?}"));
    for counter in ["packed_writes", "bundled_completions"] {
        assert!(
            host.get(counter) > 0 && host.get(counter) == served.get(counter),
            "{both}"
        );
    }
    // Each write would otherwise take a request of its own.
    assert!(host.get("work_requests") < writes, "{both}");
    assert_eq!(host.get("bytes_copied"), 0, "{both}");

    let large_writes = "--rw write --bs 128k --iodepth 4 --destroy-data --no-extensions";
    let (host, served) = run(&sandbox, &target, large_writes);
    let both = format!("{host:?} {served:?}");
    assert_eq!(host.get("immediate_completions"), 0, "{both}");
    assert!(
        (1..=served.get("rdma_reads")).contains(&host.get("commands")),
        "{both}"
    );
    assert_eq!(served.get("bytes_copied"), 0, "{both}");
}

#[test]
fn io_takes_the_fewest_requests_and_copies_on_uring() {
    assert_minimal_cost("uring");
}

#[test]
fn io_takes_the_fewest_requests_and_copies_on_mmap() {
    assert_minimal_cost("mmap");
}

#[test]
fn a_lone_write_is_not_packed_nor_any_without_bundles_or_slots() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Rdma, "disk.img --size 1M --backend mmap");
    for (options, unused) in [
        ("--iodepth 1", "packed_writes bundled_completions"),
        (
            "--disable-extensions bundles",
            "packed_writes bundled_completions",
        ),
        ("--disable-extensions write_slots", "packed_writes"),
    ] {
        let job = format!("--rw randwrite --bs 4k --destroy-data --runtime 1 {options}");
        let host = Counters::of(&sandbox.bench(&target.url(), &job));
        for counter in unused.split(' ') {
            assert_eq!(host.get(counter), 0, "{options}: {host:?}");
        }
    }
}

/// It is here because the lab's kernels are known. On 6.1, io_uring cannot write to tmpfs without a worker.
#[test]
fn an_image_in_memory_needs_no_helper_thread() {
    let sandbox = Sandbox::new();
    let _files = sandbox.tmpfs("files", "2M");
    let target = sandbox.serve(Rdma, "files/disk.img --size 1M --backend uring");
    let mut client = Client::connect(&target.url().parse().unwrap(), &options()).unwrap();
    if !sandbox.sh("uname -r").starts_with("6.1.") {
        client.write_at(512, &[1; 8192]).unwrap();
    }
    client.read_at(0, &mut [0; 8192]).unwrap();
    let threads = target.thread_files("comm").concat();
    assert!(!threads.contains("iou-wrk"), "{threads}");
}

/// Otherwise the first write of a chain would reach the disk only once the last had been fetched.
#[test]
fn each_large_fetch_is_signalled() {
    let sandbox = Sandbox::new().off_the_cable();
    let target = sandbox.serve(Rdma, "disk.img --size 4M --backend uring");
    let load = "--no-extensions --nr-io-queues 1 --rw write --bs 128k --iodepth 16 --destroy-data";
    sandbox.bench(&target.url(), &format!("{load} --runtime 0.001"));
    let served = target.counters();
    let large_fetches = served.get("writes");
    assert!(
        large_fetches >= 16 && served.get("signaled") >= large_fetches,
        "{served:?}"
    );
}
