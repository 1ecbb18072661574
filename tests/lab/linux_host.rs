//! Linux's NVMe host and `nvme-cli` use our target.

use std::fs;

use farblock_tests::Transport::{self, Rdma, Tcp};
use farblock_tests::fio::{BackgroundJob, Job};
use farblock_tests::linux::{Host, KernelLog, nvme_options};
use farblock_tests::scenarios::mount::{exercise, saturate};
use farblock_tests::{KIB, MIB, Sandbox, Target, assert_same, noise, wait_until};

/// The warnings that Linux logs with any target when it resets a disk's only controller.
const RESET_WARNINGS: &[&str] = &["resetting controller", "no usable path - requeuing I/O"];

fn connect(sandbox: &Sandbox, target: &Target, options: &str) -> Host {
    Host::connect(sandbox, &target.url(), &target.nqn(), options)
}

fn every_command_works(transport: Transport, backend: &str, options: &str) {
    let (sandbox, mut log) = (Sandbox::new(), KernelLog::watch());
    let target = sandbox.serve(
        transport,
        &format!("disk.img --size 4M --backend {backend}"),
    );
    let host = connect(&sandbox, &target, options);
    exercise(&sandbox, &host.disk(), "disk.img");
    host.disconnect();
    log.assert_quiet(&[]);
}

#[test]
fn every_command_works_over_rdma() {
    every_command_works(Rdma, "uring", "");
    every_command_works(Rdma, "mmap", "");
}

#[test]
fn every_command_works_over_tcp() {
    every_command_works(Tcp, "mmap", "");
}

#[test]
fn every_command_works_over_tcp_with_digests() {
    every_command_works(Tcp, "uring", "--hdr-digest --data-digest");
}

#[test]
fn nvme_cli_works_under_load_over_tcp() {
    nvme_cli_works_under_load(Tcp);
}

fn nvme_cli_works_under_load(transport: Transport) {
    let (sandbox, mut log) = (Sandbox::new(), KernelLog::watch());
    let target = sandbox.serve(transport, "disk.img --size 4M");
    let (nqn, options) = (target.nqn(), nvme_options(&sandbox, &target.url()));
    let host = Host::made_by(&sandbox, &format!("nvme connect-all {options}"))
        .pop()
        .unwrap();
    let (controller, disk) = (host.device(), host.disk());
    let load = BackgroundJob::start(&sandbox, &disk, Job::new(4 * KIB, 8));

    assert!(
        sandbox
            .sh(&format!("nvme discover {options}"))
            .contains(&nqn)
    );
    let ask = |command: &str| sandbox.json(&format!("nvme {command} -o json"));
    assert_eq!(ask("list")["Devices"][0]["DevicePath"], disk);
    assert_eq!(ask(&format!("id-ctrl {controller}"))["subnqn"], nqn);
    assert_eq!(ask(&format!("id-ns {disk}"))["nsze"], 4 * MIB / 512);
    assert_eq!(
        ask(&format!("smart-log {controller}"))["critical_warning"],
        0
    );
    assert!(
        sandbox
            .sh(&format!("nvme ns-descs {disk}"))
            .contains("uuid")
    );
    // Without a command set, nvme-cli 2.3 prints nothing for any controller on a fabric.
    let effects = format!("nvme effects-log {controller}; nvme effects-log {controller} --csi 0");
    assert!(sandbox.sh(&effects).contains("Write Zeroes"));
    sandbox.sh(&format!(
        "nvme ns-rescan {controller}; nvme reset {controller}"
    ));

    load.finish();
    assert_eq!(host.disks(), [disk]);
    host.disconnect();
    log.assert_quiet(RESET_WARNINGS);
}

#[test]
fn bad_commands_over_rdma_get_an_error_status() {
    let sandbox = Sandbox::new();
    let content = noise(1, MIB);
    fs::write(sandbox.path("disk.img"), &content).unwrap();
    let target = sandbox.serve(Rdma, "disk.img");
    let host = connect(&sandbox, &target, "");
    let disk = host.disk();
    for (command, status) in [
        ("-o 2 -r -l 512 --cdw10 2048", "LBA Out of Range"),
        ("-o 1 -w -l 1024 --cdw10 2047 --cdw12 1", "LBA Out of Range"),
        ("-o 1 -w -l 16384 --cdw12 63", "Data SGL Length Invalid"),
        ("-o 0x74", "Invalid Command Opcode"),
        // Advertise, from a host that has not switched the extensions on.
        ("-o 0x82 -r -l 32 --cdw10 2", "Invalid"),
    ] {
        let outcome = sandbox.try_sh(&format!(
            "nvme io-passthru {disk} -n 1 {command} </dev/zero"
        ));
        assert!(outcome.stderr.contains(status), "{outcome:?}");
    }
    sandbox.sh(&format!("cmp {disk} disk.img"));
    assert_same(&fs::read(sandbox.path("disk.img")).unwrap(), &content);
}

#[test]
fn a_wildcard_listener_advertises_the_address_dialled() {
    let sandbox = Sandbox::new();
    let arguments = "disk.img --size 1M --listen rdma://0.0.0.0:14418 --allow-any-host";
    let _target = Target::start(&sandbox, arguments);
    let options = nvme_options(&sandbox, &format!("rdma://{}:14418", Rdma.address()));
    let hosts = Host::made_by(&sandbox, &format!("nvme connect-all {options}"));
    let address = format!("traddr={},trsvcid=14418", Rdma.address());
    assert!(hosts[0].attribute("address").starts_with(&address));
}

mod long {
    use super::*;

    #[test]
    fn queues_of_any_size_run_saturated() {
        for transport in [Rdma, Tcp] {
            let (sandbox, mut log) = (Sandbox::new().off_the_cable(), KernelLog::watch());
            let target = sandbox.serve(transport, "disk.img --size 8M");
            for size in [16, 1024] {
                let host = connect(
                    &sandbox,
                    &target,
                    &format!("--nr-io-queues 1 --queue-size {size}"),
                );
                saturate(&sandbox, &host.disk());
                host.disconnect();
            }
            log.assert_quiet(&["clamping down"]);
        }
    }

    #[test]
    fn xfs_and_ext4_work_on_the_disk() {
        // XFS insists on 300 MiB, and zeroes a log of 64.
        let cases = [
            (Rdma, "ext4", "32M", "e2fsck -fn"),
            (Tcp, "xfs", "320M", "xfs_repair -n"),
        ];
        for (transport, kind, size, check) in cases {
            let (sandbox, mut log) = (Sandbox::new().off_the_cable(), KernelLog::watch());
            let target = sandbox.serve(transport, &format!("disk.img --size {size}"));
            let host = connect(&sandbox, &target, "");
            let disk = host.disk();
            fs::write(sandbox.path("original"), noise(1, MIB)).unwrap();

            sandbox.sh(&format!("mkfs.{kind} -q {disk}"));
            let mounted = sandbox.mount_file_system(&format!("-t {kind} {disk}"), "files");
            sandbox.sh("cp original files; sync -f files; fstrim files");
            mounted.unmount();
            sandbox.sh(&format!("{check} {disk}"));
            let mounted = sandbox.mount_file_system(&format!("-t {kind} {disk}"), "files");
            sandbox.sh("cmp original files/original");
            mounted.unmount();
            log.assert_quiet(&[]);
        }
    }

    #[test]
    fn nvme_cli_works_under_load_over_rdma() {
        nvme_cli_works_under_load(Rdma);
    }

    #[test]
    fn two_transports_are_paths_to_one_disk() {
        let (sandbox, mut log) = (Sandbox::new(), KernelLog::watch());
        let target = sandbox.serve(Rdma, &format!("disk.img --size 4M {}", Tcp.listen()));
        let path = |scheme| Host::connect(&sandbox, &target.url_with(scheme), &target.nqn(), "");
        let (rdma, tcp) = (path("rdma://"), path("tcp://"));
        let disk = rdma.disk();
        // A path to disk nvmeXn1 is the hidden device nvmeXcYn1.
        let paths = format!(
            "ls -d /sys/block/{}c*n1 | wc -l",
            disk["/dev/".len()..].trim_end_matches("n1")
        );
        wait_until("both paths to appear", || sandbox.sh(&paths).trim() == "2");
        assert_eq!(tcp.disks(), [disk.as_str()]);

        // Each path in turn is taken away under I/O, which the other then carries.
        let load = BackgroundJob::start(&sandbox, &disk, Job::new(4 * KIB, 8));
        rdma.disconnect();
        load.wait_for_progress();
        let _rdma = path("rdma://");
        wait_until("the path to return", || sandbox.sh(&paths).trim() == "2");
        tcp.disconnect();
        load.finish();
        log.assert_quiet(&[]);
    }

    #[test]
    fn a_persistent_discovery_connection_stays_up() {
        let (sandbox, mut log) = (Sandbox::new(), KernelLog::watch());
        let target = sandbox.serve(Rdma, &format!("disk.img --size 1M {}", Tcp.listen()));
        let hosts = ["rdma://", "tcp://"].map(|scheme| {
            let options = nvme_options(&sandbox, &target.url_with(scheme));
            let discover = format!("nvme discover {options} --persistent --keep-alive-tmo 3");
            Host::made_by(&sandbox, &discover)
                .pop()
                .expect("no controller stayed")
        });
        // Each host sends two keep-alives per time-out, so both outlive theirs.
        let before = target.counters();
        wait_until("keep-alives", || {
            target.counters().since(&before).get("commands") >= 8
        });
        for host in hosts {
            assert_eq!(host.attribute("state"), "live");
            sandbox.sh(&format!("nvme id-ctrl {}", host.device()));
            host.disconnect();
        }
        log.assert_quiet(&[]);
    }
}
