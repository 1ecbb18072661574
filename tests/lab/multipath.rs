//! A mount with several paths: over both transports, and to the ports of Linux's target.

use farblock_tests::Transport::{Rdma, Tcp};
use farblock_tests::faults::{SHORT_KATO, load};
use farblock_tests::linux::Nvmet;
use farblock_tests::{Cable, Sandbox, Target, wait_until};

/// The writes of the target's controller on this transport.
fn writes_over(target: &Target, transport: &str) -> u64 {
    let status = target.status();
    let mut hosts = status["volumes"][0]["hosts"].as_array().unwrap().iter();
    let host = hosts.find(|host| host["transport"] == transport);
    host.map_or(0, |host| host["counters"]["writes"].as_u64().unwrap())
}

#[test]
fn rdma_falls_back_to_tcp_and_comes_back() {
    let sandbox = Sandbox::new();
    let cable = Cable::new(&sandbox);
    let target = sandbox.serve(Rdma, &format!("disk.img --size 4M {}", Tcp.listen()));
    let options = format!(
        "{SHORT_KATO} --connect-timeout 4 --path {}",
        target.url_with("tcp://")
    );
    let mount = sandbox.mount(&target.url_with("rdma://"), &options);
    mount.wait_for_paths(&["connected"; 2]);
    let job = load(&sandbox, &mount);
    assert_ne!(writes_over(&target, "rdma"), 0);

    cable.cut();
    mount.wait_for_paths(&["reconnecting", "connected"]);
    job.wait_for_progress();
    assert_ne!(writes_over(&target, "tcp"), 0);
    assert_eq!(mount.status()["device"], serde_json::Value::Null);

    cable.restore();
    mount.wait_for_paths(&["connected"; 2]);
    wait_until("writes over RDMA", || writes_over(&target, "rdma") > 0);
    job.finish();
    mount.unmount();
}

#[test]
fn the_ana_states_of_nvmet_are_obeyed() {
    let sandbox = Sandbox::new().off_the_cable();
    sandbox.sh("truncate -s 4M disk.img");
    let device = sandbox.loop_device("disk.img");
    let first = Nvmet::new(&sandbox, Rdma);
    first.add_namespace(device.path());
    let second = first.on_another_port(Tcp);
    let set = |port: &Nvmet, state| port.set_port("ana_groups/1/ana_state", state);
    set(&first, "inaccessible");
    first.listen();
    second.listen();
    let mount = sandbox.mount(first.url(), &format!("--path {}", second.url()));
    mount.wait_for_paths(&["standby", "connected"]);
    let job = load(&sandbox, &mount);

    set(&second, "change");
    mount.wait_for_paths(&["standby"; 2]);
    assert_eq!(mount.status()["state"], "reconnecting");
    set(&first, "non-optimized");
    mount.wait_for_paths(&["connected", "standby"]);
    job.wait_for_progress();
    set(&second, "optimized");
    mount.wait_for_paths(&["connected"; 2]);
    job.finish();

    let status = mount.status();
    assert_eq!(status["paths"][0]["ana_state"], "non-optimized");
    assert_eq!(status["device"], serde_json::Value::Null);
    for path in status["paths"].as_array().unwrap() {
        assert!(path["last_error"].is_null(), "{path}");
    }
    mount.unmount();
}
