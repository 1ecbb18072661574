//! Snapshots, limits and copies over RDMA, and under Linux's host.

use farblock_tests::Transport::Rdma;
use farblock_tests::linux::Host;
use farblock_tests::scenarios::pool::serve_pool;
use farblock_tests::{Sandbox, wait_until};

#[test]
fn a_limit_takes_one_sided_access_away() {
    let sandbox = Sandbox::new();
    let _files = sandbox.tmpfs("files", "4M");
    let target = sandbox.serve(Rdma, "files/disk.img --size 1M --shared --one-sided atomic");
    let mount = sandbox.mount(&target.url(), "");
    let read = || {
        let before = mount.counters();
        sandbox.sh(&format!(
            "dd if={} of=/dev/null bs=4k count=8",
            mount.file()
        ));
        mount.counters().since(&before).get("one_sided_reads")
    };
    assert_eq!(read(), 8);
    sandbox.sh("farblock volume set disk --max-iops 1000");
    assert_eq!((read(), target.counters().get("reads")), (0, 8));
    assert_eq!(mount.status()["extensions"]["atomics"], false);
}

#[test]
fn linux_reads_a_snapshot_and_a_copy_skips_its_holes() {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, Rdma, "xfs");
    let created = sandbox.json("farblock volume create db --size 1G --json");
    let (url, nqn) = (
        target.url_of("db"),
        created["volume"]["nqn"].as_str().unwrap(),
    );
    let linux = Host::connect(&sandbox, &url, nqn, "--nr-io-queues 1");
    sandbox.sh(&format!(
        "head -c 256K /dev/urandom >data; dd if=data of={0} bs=256K seek=8 oflag=direct
         farblock snapshot create db@a; dd if=/dev/zero of={0} bs=256K seek=8 count=1 oflag=direct",
        linux.disk()
    ));
    let snapshot = Host::connect(&sandbox, &url, &format!("{nqn}@a"), "--nr-io-queues 1");
    assert_eq!(
        sandbox.sh(&format!(
            "cmp -n 256K -i 2M:0 {0} data; blockdev --getro {0}",
            snapshot.disk()
        )),
        "1\n"
    );
    assert_eq!(
        sandbox.json(&format!("nvme id-ns -o json {}", snapshot.disk()))["nuse"],
        512
    );
    let copied = sandbox.json(&format!(
        "farblock copy {url}@a copy.img --checksums --json; cmp -n 256K -i 2M:0 copy.img data"
    ));
    assert_eq!(copied["copied"], 256 << 10);
    snapshot.disconnect();
    linux.disconnect();
    wait_until("the hosts to leave", || target.status()["connections"] == 0);
}

mod long {
    use farblock_tests::scenarios::pool;

    use super::*;

    #[test]
    fn a_snapshot_under_load_is_one_moment() {
        pool::a_snapshot_under_load_is_one_moment(Rdma, "xfs");
    }
}
