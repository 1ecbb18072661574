//! A mount with several paths to its volume.

use std::os::unix::fs::FileExt;

use farblock_common::wire::extensions::{Extensions, Offer};
use farblock_tests::Transport::Tcp;
use farblock_tests::faults::order::{assert_first_block_is, blocked_write};
use farblock_tests::faults::{SHORT_KATO, assert_fails, load, wait_until_no_connections};
use farblock_tests::scenarios::refusals::mount_is_refused;
use farblock_tests::{Mount, Proxy, Sandbox, Target, noise, wait_until};
use rustix::io::Errno;

const BOTH_UP: [&str; 2] = ["connected"; 2];
/// So long that only a fence, and no timer, can end a controller within a test.
const LONG_KATO: &str = "--keep-alive-tmo 600";

/// A target, and a mount that reaches it through two proxies.
struct Rig {
    mount: Mount,
    proxies: [Proxy; 2],
    target: Target,
    sandbox: Sandbox,
}

impl Rig {
    fn new(options: &str) -> Self {
        let sandbox = Sandbox::new();
        let target = sandbox.serve(Tcp, "disk.img --size 4M --allow-any-host");
        let proxies = [(); 2].map(|()| Proxy::start(&target.url()));
        let options = format!("--path {} {options}", proxies[1].url());
        let mount = sandbox.mount(proxies[0].url(), &options);
        mount.wait_for_paths(&BOTH_UP);
        Self {
            mount,
            proxies,
            target,
            sandbox,
        }
    }

    fn wait_until_only_down(&self, path: usize) {
        let mut states = BOTH_UP;
        states[path] = "reconnecting";
        self.mount.wait_for_paths(&states);
    }

    /// The number of controllers that the target has for the volume.
    fn controllers(&self) -> usize {
        self.target.status()["volumes"][0]["hosts"]
            .as_array()
            .unwrap()
            .len()
    }
}

/// With a loss timeout of 0, a moment without a path would be an error.
fn each_path_can_be_cut_and_silenced_under_load(policy: &str) {
    let rig = Rig::new(&format!(
        "{SHORT_KATO} --ctrl-loss-tmo 0 --threads 2 --path-policy {policy}"
    ));
    let job = load(&rig.sandbox, &rig.mount);
    for (path, proxy) in rig.proxies.iter().enumerate() {
        for is_silent in [false, true] {
            proxy.hold();
            if !is_silent {
                proxy.cut();
            }
            rig.wait_until_only_down(path);
            job.wait_for_progress();
            proxy.release();
            rig.mount.wait_for_paths(&BOTH_UP);
            job.wait_for_progress();
        }
    }
    job.finish();
    assert_eq!(rig.mount.counters().get("reconnects"), 4);
    assert_eq!(rig.mount.status()["other_writer"], false);
    rig.mount.unmount();
}

#[test]
fn failover_outlives_each_path() {
    each_path_can_be_cut_and_silenced_under_load("failover");
}

#[test]
fn round_robin_outlives_each_path() {
    each_path_can_be_cut_and_silenced_under_load("round-robin");
}

#[test]
fn queue_depth_outlives_each_path() {
    each_path_can_be_cut_and_silenced_under_load("queue-depth");
}

#[test]
fn a_write_that_a_lost_path_delivers_late_does_not_land() {
    let rig = Rig::new(LONG_KATO);
    rig.proxies[0].hold();
    let mut old = blocked_write(&rig.sandbox, &rig.mount, 1);
    rig.proxies[0].wait_until_holding();
    rig.proxies[0].cut_hosts();
    old.wait().succeeded();
    assert_eq!(rig.controllers(), 1);
    rig.mount
        .with_file(|file| file.write_all_at(&noise(2, 4096), 0).unwrap());
    rig.proxies[0].release();
    rig.mount.wait_for_paths(&BOTH_UP);
    rig.mount.unmount();
    wait_until_no_connections(&rig.target);
    assert_first_block_is(&rig.sandbox, 2);
}

#[test]
fn a_restarted_mount_fences_every_path_of_the_killed_one() {
    let mut rig = Rig::new(LONG_KATO);
    rig.proxies[0].hold();
    rig.proxies[1].hold_existing();
    rig.mount.restart();
    rig.mount.wait_for_paths(&["connecting", "connected"]);
    assert_eq!(rig.controllers(), 1);
    assert_eq!(rig.mount.status()["other_writer"], false);
}

#[test]
fn an_unmount_gives_the_volume_up_although_a_path_is_silent() {
    let rig = Rig::new(LONG_KATO);
    rig.proxies[1].hold();
    rig.mount.unmount();
    let other = "--hostnqn nqn.2026-12.com.example:other";
    rig.sandbox.mount(&rig.target.url(), other).unmount();
}

#[test]
fn a_displaced_mount_closes_every_path() {
    let rig = Rig::new("");
    for proxy in &rig.proxies {
        proxy.refuse(true);
    }
    wait_until_no_connections(&rig.target);
    let other = "--hostnqn nqn.2026-12.com.example:other";
    rig.sandbox.mount(&rig.target.url(), other).unmount();
    rig.proxies[1].refuse(false);
    rig.mount.wait_for_paths(&["displaced"; 2]);
    assert_fails(
        rig.mount.with_file(|file| file.write_all_at(b"late", 0)),
        Errno::IO,
    );
}

#[test]
fn a_path_to_another_volume_is_refused() {
    let sandbox = Sandbox::new();
    let [right, wrong] =
        ["right", "wrong"].map(|it| sandbox.serve(Tcp, &format!("disk={it}.img --size 1M")));
    let (url, proxy) = (right.url(), Proxy::start(&wrong.url()));
    for path in [proxy.url(), "tcp://127.0.0.1:1/other"] {
        mount_is_refused(
            &sandbox,
            &format!("{url} --path {path}"),
            &["another volume"],
        );
    }

    proxy.refuse(true);
    let mount = sandbox.mount(&url, &format!("-o path={}", proxy.url()));
    proxy.refuse(false);
    let status = format!("farblock status {}", mount.dir());
    wait_until("the status to name the path's error", || {
        let text = sandbox.sh(&status);
        let line = text
            .lines()
            .find(|line| line.contains(proxy.url()))
            .unwrap();
        line.contains("connecting") && line.contains("another volume")
    });
    assert_eq!(mount.status()["state"], "connected");
}

#[test]
fn bench_and_copy_work_while_the_first_path_is_down() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    let down = Proxy::start(&target.url());
    down.refuse(true);
    let (url, path) = (down.url(), format!("--path tcp://{}", target.address()));
    let writes = "--rw randwrite --destroy-data --runtime 100ms --json";
    let report = sandbox.json(&format!("farblock bench {url} {path} {writes}"));
    assert_eq!(report["ios"].as_u64().map(|ios| ios > 0), Some(true));
    sandbox
        .try_sh(&format!("farblock copy {url} {url} {path} --destroy-data"))
        .refused(&["--path"]);
    sandbox.sh(&format!(
        "farblock copy {url} copy.img {path}; cmp disk.img copy.img"
    ));
}

/// To the first release's target each path is a session of its own.
#[test]
fn paths_do_not_fence_each_other_at_a_target_without_the_extension() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 4M");
    let proxy = Proxy::start(&target.url());
    proxy.edit_identify(|it| it.offer = Offer::new(Extensions::FENCE | Extensions::CACHE_EPOCH));
    let options = format!("--path {} --path-policy round-robin", proxy.url());
    let mount = sandbox.mount(proxy.url(), &options);
    mount.wait_for_paths(&BOTH_UP);
    load(&sandbox, &mount).finish();
    assert_eq!(mount.counters().get("reconnects"), 0);
}
