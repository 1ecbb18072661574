//! Snapshots, clones and rollbacks, with reflinks and without.

use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use farblock_common::wire::{DsmRange, IoCommand, Lba, NamespaceId, Sgl, Status};
use farblock_tests::Transport::Tcp;
use farblock_tests::faults::{SHORT_KATO, assert_fails, wait_until_no_connections};
use farblock_tests::scenarios::operations::{READER, WRITER, volume};
use farblock_tests::scenarios::pool::{a_snapshot_under_load_is_one_moment, serve_pool};
use farblock_tests::scenarios::refusals::mount_is_refused;
use farblock_tests::{Mount, RawHost, Sandbox, wait_until};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::{column, snapshots, volumes};

fn write(sandbox: &Sandbox, mount: &Mount, word: &str) {
    sandbox.sh(&format!(
        "printf {word} | dd of={} conv=notrunc",
        mount.file()
    ));
}

#[test]
fn on_xfs_a_snapshot_under_load_is_one_moment() {
    a_snapshot_under_load_is_one_moment(Tcp, "xfs");
}

#[test]
fn on_btrfs_a_snapshot_under_load_is_one_moment() {
    a_snapshot_under_load_is_one_moment(Tcp, "btrfs");
}

/// The host fills the volume with one command, and discards it with one that has a range for each page.
#[test]
fn a_snapshot_never_has_part_of_a_command() {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, Tcp, "xfs");
    let created = sandbox.json("farblock volume create db --size 1M --json");
    let mut host = RawHost::connect_to(
        target.address(),
        created["volume"]["nqn"].as_str().unwrap(),
        None,
    );
    let ranges: Vec<_> = (0..DsmRange::MAX)
        .map(|page| DsmRange::new(Lba(8 * u64::from(page)), 8))
        .collect();
    let mut discard = IoCommand::DatasetManagement {
        ranges: DsmRange::MAX,
        deallocate: true,
    }
    .encode(NamespaceId::FIRST);
    discard.set_sgl(Sgl::Transport { length: 4096 });
    let is_done = AtomicBool::new(false);
    let taken = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                assert_eq!(host.write(0, &vec![1; 1 << 20]), Status::SUCCESS);
                assert_eq!(
                    host.io.status_of(discard, ranges.as_bytes()),
                    Status::SUCCESS
                );
            }
        });
        let taken = sandbox.try_sh("for n in $(seq 20); do farblock snapshot create db@$n; done");
        is_done.store(true, SeqCst);
        taken
    });
    taken.succeeded();
    for path in column(&snapshots(&sandbox), "path") {
        let image = std::fs::read(&path).unwrap();
        assert!(image.iter().all(|&byte| byte == image[0]), "{path}");
    }
}

#[test]
fn no_mount_that_was_away_resumes_after_a_rollback() {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, Tcp, "xfs");
    let before = sandbox.json("farblock volume create db --size 1M --json")["volume"].take();
    let url = target.url_of("db");
    let away = ["", "--read-only", "--no-extensions"]
        .map(|how| sandbox.mount(&url, &format!("{how} {SHORT_KATO}")));
    write(&sandbox, &away[0], "old");
    sandbox.sh("farblock snapshot create db@a; farblock volume resize db 2M");
    write(&sandbox, &away[0], "new");
    sandbox.sh("farblock snapshot create db@b");
    sandbox
        .try_sh("farblock snapshot rollback db@a --json")
        .failed_with("volume_in_use");

    away.iter().for_each(|mount| mount.freeze());
    wait_until_no_connections(&target);
    sandbox
        .try_sh("farblock snapshot rollback db@c --json")
        .failed_with("no_such_snapshot");
    // Back to the same size, so that only the rollback itself can keep the mounts out.
    sandbox.sh("farblock snapshot rollback db@a; farblock volume resize db 2M");
    for mount in &away {
        mount.thaw();
        mount.wait_for_state("displaced");
        mount.wait_for_log("rolled back");
    }
    away[0].with_file(|file| assert_fails(file.write_all_at(b"stale", 0), Errno::IO));

    let after = volume(&target, "db");
    assert_eq!(
        (&after["uuid"], &after["nqn"]),
        (&before["uuid"], &before["nqn"])
    );
    let mount = sandbox.mount(
        &url,
        &format!("--hostnqn {WRITER} --uuid {}", before["uuid"]),
    );
    assert_eq!(sandbox.sh(&format!("head -c 3 {}", mount.file())), "old");
    write(&sandbox, &mount, "any");
    assert_eq!(
        sandbox.sh("head -q -c 3 store/pool/db/snapshots/*/image.raw"),
        "oldnew"
    );
}

#[test]
fn no_mount_that_was_away_resumes_after_a_restore() {
    for restore in [
        "farblock copy backup URL --destroy-data",
        "mv backup pool/db/image.raw; farblock reload",
    ] {
        let sandbox = Sandbox::new();
        let target = sandbox.serve(Tcp, "--pool pool");
        sandbox.sh("farblock volume create db --size 1M; truncate -s 1M backup");
        let away = sandbox.mount(&target.url_of("db"), SHORT_KATO);
        away.freeze();
        wait_until_no_connections(&target);
        sandbox.sh(&restore.replace("URL", &target.url_of("db")));
        away.thaw();
        away.wait_for_state("displaced");
    }
}

#[test]
fn without_reflinks_only_a_volume_without_hosts_is_copied_and_sparsely() {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, Tcp, "ext4");
    sandbox.sh("farblock volume create db --size 1T");
    let mount = sandbox.mount(&target.url_of("db"), "");
    sandbox.sh(&format!(
        "head -c 3M /dev/urandom >data; dd if=data of={0} bs=1M seek=500K conv=notrunc; dd if=/dev/zero of={0} bs=1M count=9 conv=notrunc",
        mount.file()
    ));
    let refusal = sandbox.try_sh("farblock snapshot create db@a --json");
    refusal.failed_with("no_reflinks");
    refusal.refused(&["in use", "unmount", "XFS or btrfs"]);
    assert_eq!(mount.counters().get("reconnects"), 0);
    mount.unmount();

    sandbox.sh("farblock snapshot create db@a; farblock volume create clone --from db@a; farblock snapshot rollback db@a");
    for (name, allocated) in ["clone", "db"]
        .into_iter()
        .zip(column(&volumes(&sandbox), "allocated"))
    {
        assert!(allocated.parse::<u64>().unwrap() < 4 << 20, "{allocated}");
        let mount = sandbox.mount(&target.url_of(name), "");
        sandbox.sh(&format!("cmp -n 3M -i 500G:0 {} data", mount.file()));
    }
}

#[test]
fn a_long_pause_is_announced_first() {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, Tcp, "xfs");
    sandbox.sh("farblock volume create db --size 64M");
    let mount = sandbox.mount(&target.url_of("db"), "");
    mount.with_file(|file| (0..500).for_each(|n| file.write_all_at(&[1; 4096], n << 16).unwrap()));
    let refusal = sandbox.try_sh("farblock snapshot create db@a --max-pause 10ms --json");
    refusal.failed_with("long_pause");
    refusal.refused(&["500 extents", "20 ms", "--max-pause"]);
    assert!(column(&snapshots(&sandbox), "name").is_empty());
    sandbox.sh("farblock snapshot create db@a");
    mount.unmount();
    sandbox.sh("farblock snapshot create db@b --max-pause 10ms");
}

#[test]
fn a_snapshot_has_the_hosts_of_its_volume_and_is_not_discovered() {
    let sandbox = Sandbox::new();
    let mut target = sandbox.serve(Tcp, "--pool pool");
    sandbox.sh(&format!(
        "farblock gen-key key; farblock volume create db --size 1M --allow-host {WRITER} --dhchap-secret-file key
         farblock snapshot create db@a"
    ));
    let (url, writer) = (
        target.url_of("db@a"),
        format!("--hostnqn {WRITER} --dhchap-secret-file key"),
    );
    let by_nqn = target.url_of(&format!(
        "{}@a",
        volume(&target, "db")["nqn"].as_str().unwrap()
    ));
    mount_is_refused(&sandbox, &format!("{url} --hostnqn {WRITER}"), &["secret"]);
    mount_is_refused(
        &sandbox,
        &format!("{}b {writer}", url),
        &["has no", "db@ab"],
    );
    let mount = sandbox.mount(&url, &writer);
    mount_is_refused(
        &sandbox,
        &format!("{by_nqn} --hostnqn {READER}"),
        &["allow"],
    );
    let offered = sandbox.json(&format!(
        "farblock discover {} {writer} --json",
        target.url_of("")
    ));
    assert_eq!(column(&offered["volumes"], "name"), ["db"]);
    assert_eq!(column(&volumes(&sandbox), "name"), ["db"]);

    target.restart();
    sandbox.sh(&format!("cmp {} pool/db/image.raw", mount.file()));
    sandbox.sh(&format!("farblock volume evict db {WRITER}"));
    wait_until("the mount to be cut off", || {
        mount.status()["state"] == "reconnecting"
    });
}
