//! The target is killed before each system call of each command. The pool is then as it was, or as the
//! command leaves it.

use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::operations::{READER, WRITER};
use farblock_tests::{Sandbox, Target, wait_until};
use serde_json::Value;

use super::{column, snapshots, volumes};

/// The calls that change what is stored. A kill before any other leaves what one of these kills does.
const CALLS: [&str; 14] = [
    "mkdir",
    "openat",
    "write",
    "pwrite64",
    "ftruncate",
    "fallocate",
    "ioctl",
    "fsync",
    "fdatasync",
    "rename",
    "unlink",
    "unlinkat",
    "rmdir",
    "sendto",
];

/// All that a user can see of the pool, but for the times and the new UUIDs, which differ in each run.
fn observe(sandbox: &Sandbox) -> Vec<String> {
    let (volumes, snapshots) = (volumes(sandbox), snapshots(sandbox));
    let fields = ["name", "nqn", "size", "trouble", "max_iops", "evicted"];
    let mut seen: Vec<_> = fields
        .iter()
        .flat_map(|field| column(&volumes, field))
        .collect();
    let is_original = |it: &&Value| it["name"] == "db";
    seen.extend(
        volumes
            .as_array()
            .unwrap()
            .iter()
            .filter(is_original)
            .map(|it| it["uuid"].to_string()),
    );
    let images = [column(&volumes, "path"), column(&snapshots, "path")]
        .concat()
        .join(" ");
    seen.push(sandbox.sh(&format!(
        "md5sum {images} </dev/null; cat store/pool/*/volume.json | grep example || true"
    )));
    seen
}

fn survives_every_kill(file_system: &str, command: &str) {
    let sandbox = Sandbox::new();
    let _store = sandbox.file_system(file_system, "store", "320M");
    let mut target = sandbox.serve(Tcp, "--pool store/pool --threads 1");
    sandbox.sh(&format!(
        "farblock volume create db --size 1M --allow-host {WRITER}; yes old | head -c 8192 | dd of=store/pool/db/image.raw conv=notrunc
         farblock snapshot create db@a; yes new | head -c 8192 | dd of=store/pool/db/image.raw conv=notrunc
         truncate -s 1M kept.img; cp -a store/pool saved"
    ));
    let reset = |target: &mut Target| {
        target.kill();
        sandbox.sh("rm -r store/pool; cp -a saved store/pool");
        target.restart();
    };
    let old = observe(&sandbox);
    let mut tracer = trace(
        &sandbox,
        &target,
        &format!("-o calls -e trace={}", CALLS.join(",")),
    );
    sandbox.sh(&format!("farblock {command}"));
    target.kill();
    tracer.wait();
    target.restart();
    let new = observe(&sandbox);
    assert_ne!(old, new);

    let calls = std::fs::read_to_string(sandbox.path("calls")).unwrap();
    let (mut outcomes, mut needs_reset) = ([0, 0], true);
    for call in CALLS {
        for nth in 1..=calls.matches(&format!(" {call}(")).count() {
            if needs_reset {
                reset(&mut target);
            }
            let _tracer = trace(
                &sandbox,
                &target,
                &format!("-o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={nth}"),
            );
            let has_answered = sandbox.try_sh(&format!("farblock {command}")).code == Some(0);
            target.restart();
            let seen = observe(&sandbox);
            assert!(
                seen == new || seen == old && !has_answered,
                "after {call} {nth}: {seen:#?}"
            );
            needs_reset = seen == new;
            outcomes[usize::from(needs_reset)] += 1;
            wait_until("the leftovers to go", || {
                sandbox
                    .sh("find store/pool -name '.farblock-*' 2>&1 || true")
                    .is_empty()
            });
        }
    }
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
}

fn trace(sandbox: &Sandbox, target: &Target, options: &str) -> farblock_tests::Process {
    let tracer = sandbox.spawn(&format!("strace -f -p {} {options}", target.id()));
    tracer.wait_for_log("attached");
    tracer
}

#[test]
fn create() {
    survives_every_kill("xfs", "volume create new --size 1M");
}

#[test]
fn clone() {
    survives_every_kill("xfs", "volume create new --from db@a");
}

#[test]
fn keep() {
    survives_every_kill("ext4", "volume add --keep kept.img");
}

#[test]
fn set() {
    survives_every_kill(
        "ext4",
        &format!("volume set db --max-iops 9 --allow-host {READER} --deny-host {WRITER}"),
    );
}

#[test]
fn evict() {
    survives_every_kill("ext4", &format!("volume evict db {WRITER}"));
}

#[test]
fn resize() {
    survives_every_kill("ext4", "volume resize db 2M");
}

#[test]
fn delete() {
    survives_every_kill("ext4", "volume delete db --snapshots");
}

#[test]
fn snapshot_by_reflink() {
    survives_every_kill("xfs", "snapshot create db@b");
}

#[test]
fn snapshot_by_copy() {
    survives_every_kill("ext4", "snapshot create db@b");
}

#[test]
fn delete_snapshot() {
    survives_every_kill("ext4", "snapshot delete db@a");
}

#[test]
fn roll_back() {
    survives_every_kill("xfs", "snapshot rollback db@a");
}

/// Shutting XFS down drops all that has not been synced, as a loss of power does.
#[test]
fn what_a_command_has_reported_outlasts_a_loss_of_power() {
    let sandbox = Sandbox::new();
    let _store = sandbox.file_system("xfs", "store", "320M");
    let mut target = sandbox.serve(Tcp, "--pool store/pool");
    for command in [
        "volume create db --size 1M",
        "volume set db --max-iops 9",
        "snapshot create db@a",
        "volume resize db 2M",
        "volume create clone --from db@a",
        "snapshot rollback db@a",
        "snapshot delete db@a",
        "volume delete db",
    ] {
        sandbox.sh(&format!("farblock {command}"));
        let reported = observe(&sandbox);
        sandbox.sh("xfs_io -x -c shutdown store");
        target.kill();
        wait_until("the pool to be free", || {
            sandbox.try_sh("umount store").code == Some(0)
        });
        sandbox.sh("mount -o loop .file-system-* store");
        target.restart();
        assert_eq!(observe(&sandbox), reported, "{command}");
    }
}
