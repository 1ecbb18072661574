//! The typed requests and errors of a target's control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use farblock_tests::Transport::Tcp;
use farblock_tests::{RawHost, Sandbox, Target, wait_until};
use serde_json::{Value, json};

fn ask(target: &Target, request: &Value) -> Value {
    let socket = target.status()["control"].as_str().unwrap().to_owned();
    let mut stream = UnixStream::connect(socket).unwrap();
    writeln!(stream, "{request}").unwrap();
    let line = BufReader::new(stream).lines().next().unwrap();
    serde_json::from_str(&line.unwrap()).unwrap()
}

#[test]
fn a_change_is_answered_with_data() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    let volume = json!({"name": "new", "path": sandbox.path("new.img"), "size": 4096});
    let reply = ask(
        &target,
        &json!({"v2": {"command": "add_volume", "volume": volume}}),
    );
    let added = &reply["ok"]["added"];
    assert_eq!(added["volume"]["size"], 4096, "{reply}");
    assert_eq!(
        added["hosts"],
        json!({"any": false, "local_users": true, "listed": []})
    );

    let resize = json!({"v2": {"command": "resize_volume", "name": "new", "size": 8192}});
    assert_eq!(
        ask(&target, &resize)["ok"]["resized"]["volume"]["size"],
        8192
    );
    let remove = json!({"v2": {"command": "remove_volume", "name": "new", "force": false}});
    assert_eq!(ask(&target, &remove)["ok"]["removed"]["origin"], "request");
}

#[test]
fn a_refusal_has_a_kind() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    let _host = RawHost::connect(&target);
    let add = |name, hosts: Value| {
        let volume = json!({"name": name, "path": sandbox.path("missing.img"), "hosts": hosts});
        json!({"command": "add_volume", "volume": volume})
    };
    let cases = [
        (add("disk", json!({})), "volume_exists"),
        (add("a b", json!({})), "invalid_volume"),
        (add("new", json!({})), "image"),
        (
            add("new", json!({"secret_file": sandbox.path("missing.key")})),
            "secret",
        ),
        (
            json!({"command": "clear_failed_sync", "name": "other"}),
            "no_such_volume",
        ),
        (
            json!({"command": "remove_volume", "name": "disk", "force": false}),
            "volume_in_use",
        ),
        (json!({"command": "reload"}), "config"),
        (json!({"command": "of_a_later_version"}), "unsupported"),
    ];
    for (request, kind) in cases {
        let reply = ask(&target, &json!({"v2": request}));
        assert_eq!(reply["error"]["kind"], kind, "{request}: {reply}");
        assert!(reply["error"]["message"].is_string(), "{reply}");
    }
}

#[test]
fn the_first_releases_requests_are_answered_with_text() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    let resize = |name| {
        ask(
            &target,
            &json!({"command": "resize", "name": name, "size": 2 << 20}),
        )
    };
    assert_eq!(
        resize("disk"),
        json!({"ok": ["disk has 2 MiB. That outlasts a restart."]})
    );
    let refused = json!({"error": "there is no volume other; the target has disk"});
    assert_eq!(resize("other"), refused);
}

/// A killed target can take a while to die. This one dies once its successor waits for it.
#[test]
fn a_start_waits_for_the_socket_of_a_dying_target() {
    let sandbox = Sandbox::new();
    let mut old = sandbox.serve(Tcp, "disk.img --size 1M");
    old.freeze();
    let new = sandbox.spawn(&format!(
        "farblock serve disk.img {} {}",
        Tcp.listen(),
        old.control()
    ));
    wait_until("the new target to wait", || {
        assert!(new.is_running(), "it has given up");
        let sleeps = new.status_field("voluntary_ctxt_switches").unwrap();
        sleeps.parse::<u32>().unwrap() >= 8
    });
    old.kill();
    wait_until("the new target to serve", || new.stdout().contains("URL"));
}
