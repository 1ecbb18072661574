//! A pool's layout and records, and the record of evictions. All have format 1.

use std::fs;

use farblock_tests::Sandbox;
use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::refusals::mount_is_refused;
use serde_json::{Value, json};

const UUID: &str = "11111111-2222-4333-8444-555555555555";
const EVICTED: &str = "nqn.2026-12.com.example:evicted";
const VOLUME: &str = r#"{
  "format": 1,
  "name": "db",
  "nqn": "nqn.2026-12.io.farblock:first-name:db",
  "uuid": "11111111-2222-4333-8444-555555555555",
  "nguid": "99999999-2222-4333-8444-555555555555",
  "image": null,
  "source": "base@golden",
  "block_size": 4096,
  "read_only": false,
  "preallocate": false,
  "cache": false,
  "backend": "uring",
  "one_sided": null,
  "max_iops": 5000,
  "max_bandwidth": null,
  "shared": true,
  "any_host": false,
  "listed_only": false,
  "hosts": [
    {"nqn": "nqn.2026-12.com.example:host", "read_only": false, "secret": "SECRET", "controller_secret": null},
    {"nqn": "nqn.2026-12.com.example:evicted", "read_only": true, "secret": null, "controller_secret": null}
  ],
  "evicted": ["nqn.2026-12.com.example:evicted"]
}"#;
const SNAPSHOT: &str = r#"{
  "format": 1,
  "uuid": "33333333-2222-4333-8444-555555555555",
  "size": 8192,
  "created": "2026-12-31T09:00:00.000000Z"
}"#;

#[test]
fn a_pool_is_served_and_written_again_in_its_format() {
    let sandbox = Sandbox::new();
    let secret = include_str!("release/example-secret.txt").trim();
    sandbox.sh(
        "mkdir -p pool/db/snapshots/monday; truncate -s 1M pool/db/image.raw
                yes | head -c 8192 >pool/db/snapshots/monday/image.raw",
    );
    let record = VOLUME.replace("SECRET", secret);
    for (path, text) in [
        ("key", secret),
        ("pool/db/volume.json", &record),
        ("pool/db/snapshots/monday/snapshot.json", SNAPSHOT),
    ] {
        fs::write(sandbox.path(path), text).unwrap();
    }
    let target = sandbox.serve(Tcp, "--pool pool");
    let host = "--hostnqn nqn.2026-12.com.example:host --dhchap-secret-file key";
    let status = sandbox
        .mount(&target.url_of("db"), &format!("{host} --uuid {UUID}"))
        .status();
    assert_eq!(status["nqn"], "nqn.2026-12.io.farblock:first-name:db");
    assert_eq!(status["namespaces"][0]["block_size"], 4096);
    mount_is_refused(
        &sandbox,
        &format!("{} --hostnqn {EVICTED}", target.url_of("db")),
        &["allow"],
    );
    let snapshot = sandbox.mount(&target.url_of("db@monday"), host);
    sandbox.sh(&format!("yes | head -c 8192 | cmp - {}", snapshot.file()));
    let listed = sandbox.json("farblock snapshot list --json");
    assert_eq!(
        listed["snapshots"][0]["created"],
        "2026-12-31T09:00:00.000000Z"
    );

    sandbox.sh("farblock volume set db --max-iops 6000");
    let mut changed: Value = serde_json::from_str(&record).unwrap();
    changed["max_iops"] = json!(6000);
    assert_eq!(sandbox.json("cat pool/db/volume.json"), changed);
}

#[test]
fn a_record_of_evictions_is_obeyed() {
    let sandbox = Sandbox::new();
    let sandbox = sandbox.with_env("XDG_STATE_HOME", sandbox.path("").to_str().unwrap());
    let record = format!(r#"{{"format": 1, "volume": "disk", "hosts": ["{EVICTED}"]}}"#);
    sandbox.sh(&format!(
        "mkdir farblock; echo '{record}' >farblock/evicted-{UUID}.json"
    ));
    let target = sandbox.serve(Tcp, &format!("disk.img --size 1M --uuid {UUID}"));
    mount_is_refused(
        &sandbox,
        &format!("{} --hostnqn {EVICTED}", target.url()),
        &["allow"],
    );
    sandbox.mount(&target.url(), "").unmount();
}
