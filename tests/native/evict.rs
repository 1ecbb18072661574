//! An evicted host's writes have drained, and it stays out until it is allowed again.

use farblock_tests::Transport::Tcp;
use farblock_tests::faults::blocked_dd;
use farblock_tests::scenarios::operations::{
    READER, WRITER, configure, open_volume, serve_configured, volume,
};
use farblock_tests::{Sandbox, Target, wait_until};
use serde_json::json;

/// Waits until the target has turned a host away once more.
fn wait_for_refusal(target: &Target) {
    let refused = || volume(target, "disk")["logins"]["refused"].as_u64();
    let before = refused();
    wait_until("a refusal", || refused() > before);
}

#[test]
fn an_eviction_outlasts_reloads_and_restarts_and_keeps_the_secret() {
    for is_in_pool in [true, false] {
        let sandbox = Sandbox::new();
        sandbox.sh("farblock gen-key key; truncate -s 1M disk.img");
        let host = format!(
            "[[volume]]\npath = 'disk.img'\nhost = {{nqn = '{WRITER}', secret-file = 'key'}}"
        );
        configure(&sandbox, if is_in_pool { "pool = 'pool'" } else { &host });
        let mut target = serve_configured(&sandbox, Tcp);
        if is_in_pool {
            sandbox.sh(&format!("farblock volume create disk --size 1M --allow-host {WRITER} --dhchap-secret-file key"));
        }
        let mount = sandbox.mount(
            &target.url_of("disk"),
            &format!("--hostnqn {WRITER} --dhchap-secret-file key"),
        );
        let evicted = sandbox.json(&format!("farblock volume evict disk {WRITER} --json"));
        assert_eq!(
            (&evicted["was_connected"], &evicted["volume"]["hosts"]),
            (&json!(true), &json!([]))
        );
        let mut write = blocked_dd(
            &sandbox,
            &format!("if=key of={} conv=notrunc", mount.file()),
        );
        sandbox.sh("farblock reload");
        wait_for_refusal(&target);
        target.restart();
        wait_for_refusal(&target);
        assert_eq!(volume(&target, "disk")["evicted"], json!([WRITER]));
        assert!(write.is_running());

        sandbox.sh(&format!("farblock volume set disk --allow-host {WRITER}"));
        write.wait().succeeded();
        assert_eq!(volume(&target, "disk")["hosts"][0]["authenticated"], true);
        target.restart();
        assert_eq!(volume(&target, "disk")["evicted"], json!([]));
    }
}

#[test]
fn letting_a_host_in_again_keeps_no_other_out() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M --shared");
    let other = sandbox.mount(&target.url(), &format!("--hostnqn {READER}"));
    sandbox.sh(&format!(
        "farblock volume evict disk {WRITER}; farblock volume set disk --allow-host {WRITER}"
    ));
    sandbox
        .mount(&target.url(), &format!("--hostnqn {WRITER}"))
        .unmount();
    sandbox.sh(&format!("head -c 1 {}", other.file()));
    assert_eq!(other.counters().get("reconnects"), 0);
}

#[test]
fn a_host_is_disconnected_before_the_pools_disk_is_needed() {
    let sandbox = Sandbox::new();
    let _store = sandbox.ext4("store", "16M");
    let target = sandbox.serve(Tcp, "--pool store/pool");
    sandbox.sh("farblock volume create disk --size 1M");
    let _mount = sandbox.mount(&target.url_of("disk"), &format!("--hostnqn {WRITER}"));
    let frozen = sandbox.freeze_file_system("store");
    let mut eviction = sandbox.spawn(&format!("farblock volume evict disk {WRITER}"));
    wait_for_refusal(&target);
    drop(frozen);
    eviction.wait().succeeded();
}

#[test]
fn the_command_waits_for_a_write_that_the_disk_still_has() {
    let sandbox = Sandbox::new();
    let _store = sandbox.ext4("store", "16M");
    sandbox.sh("truncate -s 1M store/disk.img; yes | head -c 4096 >data");
    configure(&sandbox, &open_volume("store/disk"));
    let mut target = serve_configured(&sandbox, Tcp);
    let mount = sandbox.mount(&target.url(), &format!("--hostnqn {WRITER}"));
    let frozen = sandbox.freeze_file_system("store");
    let _write = blocked_dd(
        &sandbox,
        &format!("if=data of={} bs=4k conv=notrunc", mount.file()),
    );
    wait_until("the write to reach the disk", || {
        target.status()["buffers_in_use"] != 0
    });
    let mut eviction = sandbox.spawn(&format!("farblock volume evict disk {WRITER}"));
    wait_for_refusal(&target);
    wait_for_refusal(&target);
    assert!(eviction.is_running());
    drop(frozen);
    eviction.wait().succeeded();
    sandbox.sh("cmp -n 4096 data store/disk.img");

    // The volume is not kept for its evicted owner.
    target.stop();
    target.restart();
    sandbox
        .mount(&target.url(), &format!("--hostnqn {READER}"))
        .unmount();
    sandbox.sh(&format!("farblock volume set disk --allow-host {WRITER}"));
    mount.wait_for_state("displaced");
}
