//! Linux's own multipath over RDMA, to two gateways of a real Ceph cluster.

use farblock_tests::Transport::Rdma;
use farblock_tests::ceph::{Cluster, Fault, owner};
use farblock_tests::linux::{Host, KernelLog};
use farblock_tests::{Cable, Ledger, wait_until};

/// `None` cuts the cable, which only the path to the first gateway crosses.
fn linux_survives(faults: &[Option<Fault>]) {
    let cluster = Cluster::start();
    let (sandbox, mut log) = (&cluster.sandbox, KernelLog::watch());
    let cable = Cable::new(sandbox);
    // An emulated processor can take longer to load librbd than a start waits for Ceph.
    let mut gateways = [(); 2].map(|()| {
        let gateway = cluster.gateway(Rdma, "rbd://rbd/disk --size 4M --wait-for-images");
        wait_until("the image to be open", || {
            gateway.volume("disk")["trouble"].is_null()
        });
        gateway
    });
    let options = "--nr-io-queues 1 --queue-size 16 --reconnect-delay 2";
    let routes = [sandbox.clone(), sandbox.clone().off_the_cable()];
    let paths = [0, 1].map(|index| {
        Host::connect(
            &routes[index],
            &gateways[index].url(),
            &gateways[0].nqn(),
            options,
        )
    });
    let load = Ledger::start(paths[0].disk());
    assert_eq!(paths[1].disks().len(), 1);
    for &fault in faults {
        let victim = owner(&gateways, "disk");

        for (index, path) in paths.iter().enumerate() {
            let state = if index == victim {
                "optimized"
            } else {
                "inaccessible"
            };
            wait_until("the path to be back, in its ANA state", || {
                let log = sandbox.try_sh(&format!("nvme ana-log {} -o json", path.device()));
                log.stdout.contains(&format!("\"{state}\""))
            });
        }
        match fault {
            Some(fault) => gateways[victim].suffer(fault),
            None => cable.cut(),
        }
        wait_until("the other gateway to take over", || {
            gateways[1 - victim].owns("disk")
        });
        load.wait_for_progress();
        match fault {
            Some(fault) => gateways[victim].recover(fault, "disk"),
            None => cable.restore(),
        }
    }
    let expected = load.finish();
    assert!(!log.contains("Duplicate cntlid"));
    paths.into_iter().for_each(Host::disconnect);
    cluster.assert_starts_with("disk", &expected);
}

mod long {
    use super::*;

    #[test]
    fn linux_outlives_each_gateway_and_a_cut_path() {
        let [kill, stop, freeze, partition] =
            [Fault::Kill, Fault::Stop, Fault::Freeze, Fault::Partition].map(Some);
        linux_survives(&[
            None, kill, freeze, partition, stop, freeze, kill, stop, partition,
        ]);
    }
}
