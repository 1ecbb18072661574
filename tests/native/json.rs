//! With `--json`, every command prints one JSON value, whether it succeeds or fails.

use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::operations::WRITER;
use farblock_tests::{Sandbox, wait_until};
use serde_json::Value;

#[test]
fn every_command_has_a_result() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "--pool pool");
    let url = target.url_of("db");
    sandbox.sh("mkdir vol");
    for (command, field) in [
        ("volume create db --size 1M", "/volume/uuid"),
        ("volume add x.img --size 1M", "/volume/nqn"),
        ("volume remove x", "/name"),
        ("volume resize db 2M", "/volume/size"),
        ("volume set db --max-iops 99k", "/volume/max_iops"),
        (&format!("volume evict db {WRITER}"), "/volume/evicted/0"),
        ("volume clear db", "/name"),
        ("volume list", "/volumes/0/free"),
        ("snapshot create db@a", "/snapshot/created"),
        ("snapshot list db", "/snapshots/0/volume"),
        ("snapshot rollback db@a", "/volume/name"),
        ("snapshot delete db@a", "/name"),
        (&format!("mount {url} vol"), "/directory"),
        ("status vol", "/state"),
        ("unmount vol", "/directory"),
        (&format!("discover {url}"), "/volumes/0"),
        (&format!("bench {url} --runtime 10ms"), "/iops"),
        (&format!("copy {url} out.img"), "/size"),
        ("status", "/targets/0/pool"),
        ("reload", "/changes"),
        ("volume delete db", "/name"),
        (
            &format!("serve x.img --check {}", Tcp.listen()),
            "/volumes/0/name",
        ),
        ("hostnqn", "/hostnqn"),
        ("gen-key", "/secret"),
        ("gen-key key", "/file"),
        ("doctor", "/findings/0/severity"),
        ("man pages", "/directory"),
        ("completions bash", "/script"),
    ] {
        let result = sandbox.json(&format!("farblock {command} --json"));
        assert!(
            result.pointer(field).is_some_and(|it| !it.is_null()),
            "{command}: {result}"
        );
    }
    let mut second = sandbox.spawn(&format!("farblock --json serve x.img {}", Tcp.listen()));
    wait_until("its status", || {
        serde_json::from_str::<Value>(&second.stdout())
            .is_ok_and(|it| it["volumes"][0]["name"] == "x")
    });
    second.stop();
}

#[test]
fn every_failure_has_a_kind() {
    let sandbox = Sandbox::new();
    let fails = |command: &str, kind| {
        sandbox
            .try_sh(&format!("farblock {command} --json"))
            .failed_with(kind)
    };
    sandbox.sh("mkdir vol");
    fails("volume list", "not_running");
    fails("status vol", "not_running");
    fails("volume create ../x --size 1M", "usage");
    fails("volume set db", "usage");
    fails("snapshot create db", "usage");
    fails("serve --config missing.toml", "config");
    fails(
        &format!("mount tcp://{}:1 vol", Tcp.address()),
        "unreachable",
    );
    let target = sandbox.serve(Tcp, &format!("disk.img --size 1M --allow-host {WRITER}"));
    fails("volume create db --size 1M", "not_in_pool");
    fails("volume resize other 2M", "no_such_volume");
    fails(&format!("mount {} vol", target.url()), "not_allowed");
    fails(
        &format!("bench {} --hostnqn {WRITER}", target.url_of("other")),
        "no_such_volume",
    );
}

#[test]
fn watching_shows_the_busiest_first_until_the_reader_leaves() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "idle.img loaded.img --size 1M --max-iops 500");
    let _idle = sandbox.mount(&target.url_of("idle"), "");
    let _load = sandbox.spawn(&format!(
        "farblock bench {} --runtime 1h --hostnqn {WRITER}",
        target.url_of("loaded")
    ));
    wait_until("the load", || target.counters().get("reads") > 0);
    let frame = sandbox.sh("farblock status --watch | head -n 10");
    let names: Vec<_> = frame
        .lines()
        .map(|line| line.split(' ').next().unwrap())
        .collect();
    assert_eq!(
        names[..6],
        ["VOLUME", "loaded", "idle", "", "HOST", WRITER],
        "{frame}"
    );
    let line = sandbox.json("farblock status --watch --json | head -n 1");
    assert_eq!(line["targets"][0]["volumes"][1]["name"], "loaded");
}
