//! A mount outlives each of its gateways, and each path to them.

use std::os::unix::fs::FileExt;

use farblock_tests::ceph::{Cluster, Fault, Gateway, owner};
use farblock_tests::faults::SHORT_KATO;
use farblock_tests::faults::order::blocked_write;
use farblock_tests::{Ledger, Mount, Proxy, noise, wait_until};

use super::two_gateways;

/// `None` silences the path to the gateway.
fn survives(faults: impl IntoIterator<Item = Option<Fault>>) {
    let cluster = Cluster::start();
    let mut gateways = two_gateways(&cluster);
    let proxies = gateways.each_ref().map(|it| Proxy::start(&it.url()));
    let mount = cluster.sandbox.mount(
        proxies[0].url(),
        &format!("--path {} {SHORT_KATO}", proxies[1].url()),
    );
    let load = Ledger::start(mount.path());
    for fault in faults {
        let victim = owner(&gateways, "disk");
        wait_until_owned_by(&mount, victim);
        match fault {
            Some(fault) => gateways[victim].suffer(fault),
            None => proxies[victim].hold(),
        }
        wait_until("the other gateway to take over", || {
            gateways[1 - victim].owns("disk")
        });
        load.wait_for_progress();
        match fault {
            Some(fault) => gateways[victim].recover(fault, "disk"),
            None => proxies[victim].release(),
        }
        // The lock does not go back.
        wait_until_owned_by(&mount, 1 - victim);
        load.wait_for_progress();
    }
    let expected = load.finish();
    assert_eq!(mount.counters().get("errors"), 0);
    mount.unmount();
    cluster.assert_starts_with("disk", &expected);
}

fn wait_until_owned_by(mount: &Mount, gateway: usize) {
    let mut states = ["standby"; 2];
    states[gateway] = "connected";
    mount.wait_for_paths(&states);
}

#[test]
fn a_mount_outlives_a_killed_and_a_frozen_gateway() {
    survives([Fault::Kill, Fault::Freeze].map(Some));
}

#[test]
fn gateways_can_be_restarted_in_turn_and_each_path_cut() {
    survives([Some(Fault::Stop), Some(Fault::Stop), None, None]);
}

/// The old write is in librbd's socket when the partition ends, where only the blocklist can stop it.
#[test]
fn a_gateway_that_was_cut_off_lands_none_of_its_writes() {
    let cluster = Cluster::start();
    let (sandbox, [mut first, second]) = (&cluster.sandbox, two_gateways(&cluster));
    let mount = sandbox.mount(&first.url(), &format!("--path {}", second.url()));
    wait_until_owned_by(&mount, 0);
    // A first write to an object would start with the object map.
    mount.with_file(|file| file.write_all_at(&[1; 4096], 0).unwrap());

    first.suffer(Fault::Partition);
    blocked_write(sandbox, &mount, 1).wait().succeeded();
    mount.with_file(|file| file.write_all_at(&noise(2, 4096), 0).unwrap());
    first.recover(Fault::Partition, "disk");
    wait_until_owned_by(&mount, 1);
    cluster.assert_starts_with("disk", &noise(2, 4096));
    wait_until("the blocklist entry to outlast any freeze", || {
        let until = sandbox.sh("date +%s -d $(ceph osd blocklist ls 2>/dev/null | cut -d' ' -f2); date +%s -d '300 days'");
        let times: Vec<u64> = until.lines().map(|it| it.parse().unwrap()).collect();
        times[0] > times[1]
    });
}

#[test]
fn gateways_form_one_subsystem_which_follows_its_host() {
    let cluster = Cluster::start();
    let (sandbox, gateways) = (&cluster.sandbox, two_gateways(&cluster));
    let identity = |gateway: &Gateway| {
        ["nqn", "uuid", "size"].map(|field| gateway.volume("disk")[field].clone())
    };
    assert_eq!(identity(&gateways[0]), identity(&gateways[1]));
    assert_eq!(owner(&gateways, "disk"), 0);
    assert!(
        sandbox
            .sh(&gateways[1].command("volume list"))
            .contains("standby")
    );

    for (index, ids) in [(1, 4095..=8188), (0, 1..=4094)] {
        let mount = sandbox.mount(&gateways[index].url(), "");
        let last = mount.with_file(move |file| {
            let last = farblock_tests::read_at(file, 0, 1)[0];
            file.write_all_at(&[7], 0).unwrap();
            last
        });
        assert_eq!((owner(&gateways, "disk"), last), (index, [7, 0][index]));
        assert!(
            ids.contains(
                &gateways[index].volume("disk")["hosts"][0]["controller"]
                    .as_u64()
                    .unwrap()
            )
        );
        mount.unmount();
    }

    let mount = sandbox.mount(&gateways[0].url(), &format!("--path {}", gateways[1].url()));
    sandbox.sh(&gateways[1].command("volume resize disk 9M"));
    assert!(gateways[0].volume("disk")["size"] == 9 << 20 && gateways[0].owns("disk"));
    wait_until("the mount to grow", || {
        mount.path().metadata().unwrap().len() == 9 << 20
    });
}

mod long {
    use super::*;

    /// 25 faults of all kinds, in a seeded order.
    fn many_faults(seed: u64) {
        let kinds = [
            Some(Fault::Kill),
            Some(Fault::Stop),
            Some(Fault::Freeze),
            Some(Fault::Partition),
            None,
        ];
        let mut faults = kinds.repeat(5);
        fastrand::Rng::with_seed(seed).shuffle(&mut faults);
        survives(faults);
    }

    #[test]
    fn faults_1_to_25() {
        many_faults(1);
    }

    #[test]
    fn faults_26_to_50() {
        many_faults(2);
    }

    #[test]
    fn faults_51_to_75() {
        many_faults(3);
    }

    #[test]
    fn faults_76_to_100() {
        many_faults(4);
    }
}
