//! A volume's limits hold over all its threads and hosts, and affect no other volume.
//!
//! A slow machine can only do less, so these tests check the upper bounds. The benchmark measures how
//! closely a limit is reached.

use std::time::{Duration, Instant};

use farblock_tests::Transport::Tcp;
use farblock_tests::faults::{SHORT_KATO, load};
use farblock_tests::scenarios::operations::{configure, open_volume, serve_configured, volume};
use farblock_tests::{Counters, MIB, Process, Sandbox, Target, wait_until};

fn counters(target: &Target, name: &str) -> Counters {
    Counters::of(&volume(target, name))
}

fn bench(sandbox: &Sandbox, url: &str, options: &str) -> Process {
    sandbox.spawn(&format!(
        "farblock bench {url} --runtime 1h --destroy-data {SHORT_KATO} {options}"
    ))
}

/// Waits until `measure` has grown by half a second's worth, and asserts that it has not outrun `rate`.
#[track_caller]
fn assert_held(rate: u64, measure: impl Fn() -> u64) {
    let (begun, before) = (Instant::now(), measure());
    wait_until("the load to go on", || measure() >= before + rate / 2);
    let (done, elapsed) = (
        measure() - before,
        begun.elapsed() + Duration::from_millis(100),
    );
    assert!(
        u128::from(done) * 1000 <= u128::from(rate) * elapsed.as_millis(),
        "{done} in {elapsed:?}"
    );
}

#[test]
fn limits_hold_over_all_threads_hosts_and_snapshots_and_change_live() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "--pool pool --threads 2");
    sandbox.sh("farblock volume create db --size 8M --shared --max-iops 2000; farblock snapshot create db@a");
    let loads = [
        ("db", "--rw randread"),
        (
            "db",
            "--rw randwrite --hostnqn nqn.2026-12.com.example:other",
        ),
        ("db@a", ""),
    ]
    .map(|(name, options)| {
        bench(
            &sandbox,
            &target.url_of(name),
            &format!("--iodepth 4 {options}"),
        )
    });
    wait_until("every host to be throttled", || {
        let status = target.status();
        let hosts = status["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|it| it["hosts"].as_array().unwrap());
        hosts
            .filter(|host| Counters::of(host).get("throttled") > 0)
            .count()
            == 3
    });
    let sum = |names: [&str; 2]| {
        let counters = target.counters();
        names.map(|name| counters.get(name)).iter().sum::<u64>()
    };
    assert_held(2000, || sum(["reads", "writes"]));
    sandbox.sh("farblock volume set db --max-iops none --max-bandwidth 2M");
    assert_held(2 * MIB, || sum(["bytes_read", "bytes_written"]));

    sandbox.sh("farblock volume set db --max-bandwidth none");
    let (throttled, reads) = (
        target.counters().get("throttled"),
        target.counters().get("reads"),
    );
    wait_until("the load to go on", || {
        target.counters().get("reads") > reads + 2000
    });
    assert_eq!(target.counters().get("throttled"), throttled);
    assert_eq!(target.counters().get("reconnects"), 0);
    assert!(loads.iter().all(Process::is_running));
}

#[test]
fn a_throttled_volume_holds_no_buffers_and_misses_no_keep_alive() {
    let sandbox = Sandbox::new();
    sandbox.sh("truncate -s 16M slow.img disk.img");
    configure(
        &sandbox,
        &format!(
            "threads = 1\n{}max-iops = 1\n{}",
            open_volume("slow"),
            open_volume("disk")
        ),
    );
    let target = serve_configured(&sandbox, Tcp);
    let _loads = ["read", "write"].map(|rw| {
        bench(
            &sandbox,
            &target.url_of("slow"),
            &format!("--rw {rw} --bs 128k --iodepth 64"),
        )
    });
    let commands = || counters(&target, "slow").get("commands");
    wait_until("commands to pile up", || commands() > 64);
    // More than the keep-alive time.
    wait_until("four commands to pass", || {
        counters(&target, "slow").get("throttled") > 3
    });
    wait_until("the buffers to be free", || {
        target.status()["buffers_in_use"] == 0
    });
    let neighbour = sandbox.mount(&target.url_of("disk"), "");
    load(&sandbox, &neighbour).finish();
    assert_eq!(counters(&target, "disk").get("throttled"), 0);
    assert_eq!(target.counters().get("reconnects"), 0);

    // Each waiting command would take a second, unless the new limit applies to those too.
    configure(
        &sandbox,
        &format!(
            "threads = 1\n{}{}",
            open_volume("slow"),
            open_volume("disk")
        ),
    );
    assert!(
        sandbox
            .sh("farblock reload")
            .contains("Changed the limits of slow")
    );
    wait_until("the limit to be lifted", || commands() > 1000);
}

/// In-capsule writes wait at the gate, ahead of the data of large ones that have passed it.
#[test]
fn a_throttled_mix_of_writes_takes_little_of_the_pool() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 256M --max-iops 20 --threads 1");
    let mount = sandbox.mount(&target.url(), "--nr-io-queues 1");
    let _load = sandbox.spawn(&format!(
        "fio --name=mix --filename={} --thread --ioengine=libaio --direct=1 --iodepth=24 --rw=write --bssplit=4k/20:1m/80",
        mount.file()
    ));
    let writes = || target.counters().get("writes");
    wait_until("the burst to be over", || writes() > 30);
    wait_until("more writes", || {
        assert!(target.status()["buffers_in_use"].as_u64() < Some(MIB));
        writes() > 60
    });
    sandbox.sh("farblock volume set disk --max-iops none");
}

#[test]
fn a_host_that_has_left_takes_its_turns_with_it() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 64M --max-bandwidth 256K");
    // Their turns would take more than two minutes, and a command times out after 30 s.
    let mut greedy = bench(
        &sandbox,
        &target.url(),
        "--bs 1M --iodepth 40 --nr-io-queues 40",
    );
    wait_until("every queue to wait", || {
        counters(&target, "disk").get("commands") > 90 && counters(&target, "disk").get("reads") > 1
    });
    greedy.kill();
    farblock_tests::faults::wait_until_no_connections(&target);
    let mount = sandbox.mount(&target.url(), "");
    mount.with_file(|file| farblock_tests::read_at(file, 0, 4096));
    assert_eq!(mount.counters().get("reconnects"), 0);
}

mod long {
    use super::*;

    /// The last of 40 commands waits for longer than a command's timeout.
    #[test]
    fn a_deep_queue_under_a_low_limit_does_not_time_out() {
        let sandbox = Sandbox::new();
        let target = sandbox.serve(Tcp, "disk.img --size 1M --max-iops 1");
        let report = sandbox.bench(&target.url(), "--iodepth 40 --nr-io-queues 1 --runtime 1");
        assert_eq!(Counters::of(&report).get("reconnects"), 0);
        assert!(report["ios"].as_u64() >= Some(40));
    }
}
