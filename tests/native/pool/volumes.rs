//! Volumes are made, changed and deleted by commands, and stay so.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use farblock_tests::Sandbox;
use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::operations::{READER, UNLISTED, WRITER, volume};
use farblock_tests::scenarios::refusals::mount_is_refused;
use serde_json::json;

use super::{column, volumes};

#[test]
fn a_copy_of_the_pool_serves_the_same_volumes_under_another_host_name() {
    let sandbox = Sandbox::new();
    let mut target = sandbox.serve(Tcp, "--pool pool");
    assert_eq!(volumes(&sandbox), json!([]));
    sandbox.sh(&format!(
        "farblock gen-key host.key; cp host.key once.key; truncate -s 2M kept.img passing.img
         farblock volume create db --size 1M --block-size 4096 --allow-host {WRITER} --dhchap-secret-file once.key
         farblock volume set db --max-iops 5k --max-bandwidth 100M --allow-host {READER},{UNLISTED} --access read-only
         farblock volume set db --deny-host {UNLISTED}
         farblock volume resize db 3M
         farblock volume create gone --size 1M; farblock volume delete gone
         farblock volume add --keep kept.img --shared; farblock volume add passing.img; rm once.key"
    ));
    let writer = format!("--hostnqn {WRITER} --dhchap-secret-file host.key");
    let mount = sandbox.mount(&target.url_of("db"), &writer);
    sandbox.sh(&format!("echo hello | dd of={} conv=notrunc", mount.file()));
    mount.unmount();
    let before = volumes(&sandbox);
    assert_eq!(column(&before, "name"), ["db", "kept", "passing"]);
    target.kill();

    sandbox.sh("cp -r pool copy");
    let renamed = sandbox.with_host_name("elsewhere");
    let target = renamed.serve(Tcp, "--pool copy");
    let after = volumes(&sandbox);
    for field in [
        "name",
        "nqn",
        "uuid",
        "size",
        "block_size",
        "shared",
        "max_iops",
        "max_bandwidth",
    ] {
        assert_eq!(
            column(&after, field),
            column(&before, field)[..2],
            "{field}"
        );
    }
    assert_eq!(
        (&after[0]["size"], &after[0]["max_iops"]),
        (&json!(3 << 20), &json!(5000))
    );
    let url = target.url_of("db");
    mount_is_refused(&sandbox, &format!("{url} --hostnqn {WRITER}"), &["secret"]);
    mount_is_refused(&sandbox, &format!("{url} --hostnqn {UNLISTED}"), &["allow"]);
    let reader = sandbox.mount(&url, &format!("--hostnqn {READER}"));
    assert_eq!(reader.status()["namespaces"][0]["read_only"], true);
    let mount = sandbox.mount(&url, &writer);
    assert_eq!(
        sandbox.sh(&format!("head -c 6 {}", mount.file())),
        "hello\n"
    );
    assert_eq!(
        sandbox.sh("stat -c %a pool pool/db pool/db/volume.json"),
        "700\n700\n600\n"
    );
}

#[test]
fn a_create_may_be_repeated_only_on_the_same_terms() {
    let sandbox = Sandbox::new();
    let _target = sandbox.serve(Tcp, "--pool pool");
    sandbox.sh("truncate -s 1M kept.img other.img; farblock gen-key key");
    for create in [
        format!("volume create db --size 1M --max-iops 9 --allow-host {WRITER},{READER}"),
        "snapshot create db@a".into(),
        "volume create clone --from db@a".into(),
        "volume add --keep kept.img".into(),
    ] {
        let [first, second] = [(); 2].map(|()| sandbox.json(&format!("farblock {create} --json")));
        assert_eq!(
            (&first["changed"], &second["changed"]),
            (&json!(true), &json!(false))
        );
        assert_eq!(
            (&first["volume"]["uuid"], &first["snapshot"]),
            (&second["volume"]["uuid"], &second["snapshot"])
        );
    }
    let same = format!("db --size 1M --max-iops 9 --allow-host {READER},{WRITER}");
    sandbox.sh(&format!("farblock volume create {same}"));
    for other in [
        format!("create {}", same.replace("1M", "2M")),
        format!("create {}", same.replace(" 9 ", " 8 ")),
        format!("create {same} --shared"),
        format!("create {same} --block-size 4096"),
        format!("create {same} --dhchap-secret-file key"),
        "create db --size 1M --max-iops 9".into(),
        "create clone --size 1M".into(),
        "add --keep kept=other.img".into(),
        "add db=other.img".into(),
    ] {
        sandbox
            .try_sh(&format!("farblock volume {other} --json"))
            .failed_with("volume_exists");
    }
}

#[test]
fn nothing_is_deleted_by_accident() {
    let sandbox = Sandbox::new();
    let mut target = sandbox.serve(Tcp, "--pool pool plain.img --size 1M");
    sandbox.sh("farblock volume create db --size 1M; farblock snapshot create db@a
                farblock volume add --keep kept.img --size 1M; farblock volume add --keep second.img --size 1M");
    let refused = |command: &str, kind| {
        sandbox
            .try_sh(&format!("farblock volume {command} --json"))
            .failed_with(kind)
    };
    for mounted in ["db", "db@a"] {
        let mount = sandbox.mount(&target.url_of(mounted), "");
        refused("delete db --snapshots", "volume_in_use");
        assert_eq!(mount.counters().get("reconnects"), 0);
        mount.unmount();
    }
    refused("delete db", "has_snapshots");
    refused("remove db", "invalid_volume");
    refused("delete plain", "not_in_pool");
    refused("delete nothing", "no_such_volume");
    refused(
        "add --keep inner=pool/db/snapshots/a/image.raw --read-only",
        "invalid_volume",
    );
    refused("create odd --size 1000", "image");

    sandbox.sh("farblock volume delete db --snapshots; farblock volume delete kept; farblock volume remove second");
    assert_eq!(
        sandbox.sh("ls -A pool; ls *.img"),
        ".lock\nkept.img\nplain.img\nsecond.img\n"
    );
    target.restart();
    assert_eq!(column(&volumes(&sandbox), "name"), ["plain"]);
}

#[test]
fn taking_the_last_host_away_lets_no_other_in() {
    let sandbox = Sandbox::new();
    let mut target = sandbox.serve(Tcp, "--pool pool");
    sandbox.sh(&format!("farblock volume create db --size 1M --allow-host {WRITER}; farblock volume set db --deny-host {WRITER}"));
    target.restart();
    mount_is_refused(&sandbox, &target.url_of("db"), &["allow"]);
    sandbox.sh(&format!(
        "farblock volume set db --allow-any-host --deny-host {WRITER}"
    ));
    mount_is_refused(
        &sandbox,
        &format!("{} --hostnqn {WRITER}", target.url_of("db")),
        &["allow"],
    );
    sandbox.mount(&target.url_of("db"), "").unmount();
    let restricted = format!("farblock volume set db --allow-host {READER} --access ro --json");
    sandbox.try_sh(&restricted).failed_with("invalid_volume");
}

#[test]
fn a_mount_does_not_resume_on_another_image_at_a_kept_path() {
    let sandbox = Sandbox::new();
    let mut target = sandbox.serve(Tcp, "--pool pool");
    sandbox.sh("farblock volume add --keep kept.img --size 1M; truncate -s 1M other.img");
    let (mount, uuid) = (
        sandbox.mount(&target.url_of("kept"), ""),
        volume(&target, "kept")["uuid"].take(),
    );
    target.restart();
    sandbox.sh(&format!("cmp {} kept.img", mount.file()));
    target.kill();
    sandbox.sh("mv other.img kept.img");
    target.restart();
    mount.wait_for_state("displaced");
    assert_eq!(volume(&target, "kept")["uuid"], uuid);
}

/// The target checks names itself, whatever sends them.
#[test]
fn no_name_reaches_outside_the_pool() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "--pool pool");
    sandbox.sh("farblock volume create db --size 1M; farblock snapshot create db@a
                cp -r pool/db outside; ln -s ../outside pool/link; ln -s ../../../outside/snapshots/a pool/db/snapshots/link");
    let listing =
        || sandbox.sh("find pool outside -printf '%p %s\\n' | sort; ls --ignore='unused*'");
    let before = listing();
    let socket = target.status()["control"].as_str().unwrap().to_owned();
    for name in [
        "../outside",
        "..",
        ".",
        "/tmp",
        "db/../../outside",
        "link",
        ".lock",
        "a/b",
        "",
        "a\0",
    ] {
        let snapshot = format!("db@{name}");
        for request in [
            json!({"command": "create_volume", "volume": {"name": name, "size": 4096}, "content": "zeros"}),
            json!({"command": "create_volume", "volume": {"name": "x"}, "content": {"clone": snapshot}}),
            json!({"command": "delete_volume", "name": name, "snapshots": true}),
            json!({"command": "create_snapshot", "name": snapshot, "max_pause": {"secs": 1, "nanos": 0}}),
            json!({"command": "delete_snapshot", "name": snapshot}),
            json!({"command": "delete_snapshot", "name": format!("{name}@a")}),
            json!({"command": "roll_back", "name": snapshot}),
        ] {
            let (mut stream, mut answer) = (UnixStream::connect(&socket).unwrap(), String::new());
            writeln!(stream, "{}", json!({"v2": request})).unwrap();
            BufReader::new(stream).read_line(&mut answer).unwrap();
            assert!(answer.starts_with(r#"{"error""#), "{request}: {answer}");
        }
    }
    let nqn = volume(&target, "db")["nqn"].as_str().unwrap().to_owned();
    for name in ["../../../outside/snapshots/a", "link"] {
        mount_is_refused(
            &sandbox,
            &target.url_of(&format!("{nqn}@{name}")),
            &["has no"],
        );
    }
    assert_eq!(listing(), before);
}

#[test]
fn one_target_serves_a_pool() {
    let sandbox = Sandbox::new();
    let _first = sandbox.serve(Tcp, "--pool pool");
    let serve =
        |pool: &str| sandbox.try_sh(&format!("farblock serve --pool {pool} {}", Tcp.listen()));
    serve("pool").refused(&["another target"]);
    serve("unmounted/pool").refused(&["cannot use the pool"]);
    serve("unmounted/pool --check").refused(&["cannot use the pool"]);
    serve("new --check").succeeded();
    assert!(!sandbox.path("new").exists());
}
