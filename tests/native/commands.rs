//! The everyday commands do what the manual says.

use std::fs;
use std::os::unix::fs::MetadataExt;

use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::demo;
use farblock_tests::{Counters, MIB, Sandbox};

#[test]
fn sizes_are_taken_as_people_type_them() {
    for (size, bytes) in [
        ("1G", 1 << 30),
        ("1GiB", 1 << 30),
        ("1g", 1 << 30),
        ("1.5T", 3 << 39),
    ] {
        let sandbox = Sandbox::new();
        let _target = sandbox.serve(Tcp, &format!("disk.img --size {size}"));
        let image = fs::metadata(sandbox.path("disk.img")).unwrap();
        assert_eq!(
            (image.len(), image.blocks(), image.mode() & 0o777),
            (bytes, 0, 0o600)
        );
    }
}

#[test]
fn mount_returns_once_the_volume_is_usable() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    for unmount in ["farblock unmount", "umount"] {
        // The time-out ends a mount that a failure of this test leaves behind.
        sandbox.sh(&format!(
            "mkdir -p vol; farblock mount {} vol --ctrl-loss-tmo 1
             printf '%16s' '{unmount}' | tee expected | dd of=vol/disk conv=notrunc
             farblock status | grep -q vol
             {unmount} vol
             cmp -n 16 expected disk.img",
            target.url()
        ));
        assert!(!sandbox.is_mounted("vol"));
    }
}

#[test]
fn a_busy_mount_stays() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    let mount = sandbox.mount(&target.url(), "");
    let (dir, file) = (mount.dir(), mount.file());
    sandbox
        .try_sh(&format!("farblock unmount {dir} <{file}"))
        .refused(&["busy|in use", "--force"]);
    sandbox.sh(&format!("cmp {file} disk.img"));
    mount.unmount();
}

#[test]
fn bench_reports_what_the_target_served() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 4M");
    for job in ["read", "write", "randread", "randwrite", "randrw"] {
        let before = target.counters();
        let options =
            format!("--rw {job} --bs 8k --iodepth 4 --numjobs 2 --runtime 200ms --destroy-data");
        let report = sandbox.bench(&target.url(), &options);
        let (iops, rate) = (
            report["iops"].as_f64().unwrap(),
            report["mib_per_s"].as_f64().unwrap(),
        );
        assert!(
            (rate - iops / 128.0).abs() < 0.1 + rate / 100.0,
            "{report:#}"
        );
        let sent = Counters::of(&report).get("commands");
        let served = target.counters().since(&before).get("commands");
        assert!(
            sent > 0 && (sent..sent + 100).contains(&served),
            "{served} served: {report:#}"
        );
    }
    assert_ne!(
        sandbox
            .try_sh(&format!("cmp -n {MIB} disk.img /dev/zero"))
            .code,
        Some(0)
    );
}

#[test]
fn wrong_usage_has_its_own_exit_status() {
    let sandbox = Sandbox::new();
    for arguments in ["frobnicate", "mount", "serve --no-such-option"] {
        assert_eq!(
            sandbox.try_sh(&format!("farblock {arguments}")).code,
            Some(2)
        );
    }
    assert_eq!(sandbox.try_sh("farblock serve absent.img").code, Some(1));
}

#[test]
fn the_demo_runs() {
    demo::runs("--tcp", "Using TCP");
}
