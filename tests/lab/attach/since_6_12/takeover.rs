//! A device outlives its process, and the next keeps every promise of the last.

use std::fs::{self, File};

use farblock_tests::Transport::{Rdma, Tcp};
use farblock_tests::faults::order::assert_first_block_is;
use farblock_tests::faults::{SHORT_KATO, assert_fails, start_of, wait_until_no_connections};
use farblock_tests::{Device, Ledger, Proxy, Sandbox, assert_same, wait_until, within};
use rustix::io::Errno;

use crate::attach::{assert_gets_eio, serve_and_attach, start_write};

/// The proxy delays the killed process's write until a newer one has been acknowledged.
#[test]
fn the_last_write_of_a_killed_process_is_fenced() {
    for options in [
        "--keep-alive-tmo 3600".into(),
        format!("{SHORT_KATO} --no-extensions"),
    ] {
        let sandbox = Sandbox::new();
        let target = sandbox.serve(Tcp, "disk.img --size 1M");
        let proxy = Proxy::start(&target.url());
        let mut device = sandbox.attach(proxy.url(), &options);
        proxy.hold_existing();
        let mut old = start_write(&sandbox, &device, 1);
        device.wait_for_writes_in_flight(1);
        proxy.wait_until_holding();
        device.restart();
        old.wait().succeeded();
        start_write(&sandbox, &device, 2).wait().succeeded();
        proxy.release();
        device.detach();
        wait_until_no_connections(&target);
        assert_first_block_is(&sandbox, 2);
    }
}

#[test]
fn a_flush_fails_once_if_the_target_has_lost_a_killed_process_writes() {
    let sandbox = Sandbox::new();
    let boot = |number: u32| fs::write(sandbox.path("boot"), format!("boot {number}\n")).unwrap();
    let flush = |device: &Device| {
        let file = File::open(device.path()).unwrap();
        within("a flush", move || file.sync_all())
    };
    boot(1);
    let mut target = sandbox
        .with_boot_id("boot")
        .serve(Tcp, "disk.img --size 1M");
    let mut device = sandbox.attach(&target.url(), "");

    // The target reboots while no process is there to see it.
    start_write(&sandbox, &device, 1).wait().succeeded();
    device.kill();
    boot(2);
    target.restart();
    device.restart();
    // The process that has seen the loss dies before any flush.
    device.restart();
    assert_fails(flush(&device), Errno::IO);
    flush(&device).unwrap();

    // The loss has been reported, and a write with FUA is durable without a flush.
    let flushes = target.counters().get("flushes");
    sandbox.sh(&format!(
        "fio --name=fua --filename={} --direct=1 --ioengine=libaio --sync=dsync --rw=write \
         --size=4k --thread --clocksource=clock_gettime",
        device.path()
    ));
    assert_eq!(target.counters().get("flushes"), flushes);
    device.kill();
    boot(3);
    target.restart();
    device.restart();
    flush(&device).unwrap();
    device.detach();
}

#[test]
fn a_device_whose_volume_had_another_host_never_writes_again() {
    let (sandbox, target, mut device) = serve_and_attach(Tcp, "1M", "");
    device.kill();
    let mut stale = start_write(&sandbox, &device, 1);
    wait_until("dd to wait for the device", || {
        let stack = fs::read_to_string(format!("/proc/{}/stack", stale.id()));
        stack.unwrap().contains("blkdev_direct_IO")
    });
    wait_until_no_connections(&target);
    fs::write(sandbox.path("newer"), farblock_tests::noise(2, 4096)).unwrap();
    let other = sandbox.mount(&target.url(), "--hostnqn nqn.2026-12.com.example:other");
    sandbox.sh(&format!(
        "dd if=newer of={} bs=4k conv=notrunc",
        other.file()
    ));
    other.unmount();

    // A service manager tries again and again.
    for _ in 0..2 {
        sandbox
            .try_sh(device.command())
            .refused(&["another host", "farblock detach"]);
    }
    assert_gets_eio(&mut stale);
    assert_first_block_is(&sandbox, 2);
    sandbox.sh(&format!("farblock detach {}", target.url()));
    sandbox.attach(&target.url(), "").detach();
}

mod long {
    use super::*;

    #[test]
    fn a_checked_load_sees_no_kill() {
        let (sandbox, mut target, mut device) = serve_and_attach(Rdma, "1M", "--threads 2");
        let load = Ledger::start(device.path());
        device.kill();
        assert_eq!(device.status()["state"], "waiting");
        device.restart();
        load.wait_for_progress();
        target.restart();
        let expected = load.finish();
        device.detach();
        assert_same(
            &start_of(&sandbox, "disk.img", expected.len() as u64),
            &expected,
        );
    }

    /// The kernel then has no command of the process left to cancel, which is how it sees other deaths.
    #[test]
    fn a_process_that_held_every_tag_is_replaced() {
        let (sandbox, target, mut device) = serve_and_attach(Tcp, "4M", "--keep-alive-tmo 3600");
        target.freeze();
        let mut fio = sandbox.spawn(&format!(
            "fio --name=full --filename={} --direct=1 --ioengine=libaio --rw=write:4k --bs=4k \
             --iodepth=160 --io_size=640k --thread --clocksource=clock_gettime",
            device.path()
        ));
        device.wait_for_writes_in_flight(device.attribute("mq/0/nr_tags").parse().unwrap());
        device.kill();
        target.thaw();
        device.restart();
        fio.wait().succeeded();
        device.detach();
    }

    #[test]
    fn a_device_waits_for_its_own_volume_until_it_is_detached_by_force() {
        let sandbox = Sandbox::new();
        let mut target = sandbox.serve(Tcp, "disk=disk.img --size 1M");
        let mut device = sandbox.attach(&target.url(), "");
        device.kill();
        target.restart_with("=disk.img", "=other.img");
        sandbox
            .try_sh(device.command())
            .refused(&["cannot take over", "another volume"]);

        let detach = format!("farblock detach {} --json", device.path());
        sandbox.try_sh(&detach).failed_with("not_running");
        let report = sandbox.json(&format!("{detach} --force"));
        assert!(
            report["warnings"]
                .to_string()
                .contains("may not be durable")
        );
        assert!(!fs::exists(device.path()).unwrap());
    }
}
