//! TLS between our two ends: what is on the wire, who gets in, and where the keys are kept.

use std::fs;
use std::io::Read;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::thread;

use farblock_common::nqn::Nqn;
use farblock_common::tls::{Credentials, Derivation, TlsKey, Version};
use farblock_common::wire::{ControllerId, QueueId, Status, TransportRequirements};
use farblock_tests::Transport::Tcp;
use farblock_tests::ceph::Cluster;
use farblock_tests::fio::{self, Job};
use farblock_tests::scenarios::refusals::mount_is_refused;
use farblock_tests::{
    KIB, Ledger, MIB, Proxy, RawHost, RawQueue, Sandbox, Target, assert_same, faults, noise,
    read_at, relay, wait_until,
};

const HOST: &str = RawHost::NQN;
const OTHER: &str = "nqn.2026-12.com.example:other";
const VOLUME: &str = "nqn.2026-12.com.example:disk";
const SECOND: &str = "nqn.2026-12.com.example:second";
const PLAIN: &str = "nqn.2026-12.com.example:plain";
const AS_HOST: &str = "--hostnqn nqn.2026-12.io.farblock:raw-host --tls-key-file key";

/// Three volumes. On the first two both hosts have a key, which is `key` on the first.
fn serve_three(sandbox: &Sandbox) -> Target {
    let volume = |nqn: &str, key: &str| {
        let name = nqn.rsplit(':').next().unwrap();
        let host = |nqn| format!("[[volume.host]]\nnqn = '{nqn}'\n{key}\n");
        sandbox.sh(&format!("truncate -s 1M {name}.img"));
        format!(
            "[[volume]]\npath = '{name}.img'\nnqn = '{nqn}'\n{}{}",
            host(HOST),
            host(OTHER)
        )
    };
    let config = volume(VOLUME, "tls-key-file = 'key'")
        + &volume(SECOND, "tls-key-file = 'second'")
        + &volume(PLAIN, "");
    fs::write(sandbox.path("c.toml"), config).unwrap();
    sandbox.sh("farblock gen-key --tls key; farblock gen-key --tls second");
    sandbox.serve(Tcp, "--config c.toml")
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn a_capture_has_no_payload_unless_tls_is_off() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    let plain = format!("--hostnqn {HOST}");
    for (volume, options, is_visible) in [("plain", &*plain, true), ("disk", AS_HOST, false)] {
        let proxy = Proxy::start(&target.url_of(volume));
        proxy.start_capture();
        let mount = sandbox.mount(proxy.url(), options);
        mount.with_file(|file| {
            for length in [4096, 256 << 10] {
                let payload = Proxy::MARKER.repeat(length / Proxy::MARKER.len());
                file.write_all_at(&payload, 0).unwrap();
                assert_same(&read_at(file, 0, length as u64), &payload);
            }
        });
        mount.unmount();
        for bytes in proxy.capture() {
            assert!(bytes.len() > 256 << 10);
            assert_eq!(contains(&bytes, Proxy::MARKER), is_visible);
        }
        // Discovery, which finds the volume by its short name, lists the others too.
        let [_, to_host] = proxy.capture();
        assert_eq!(contains(&to_host, SECOND.as_bytes()), is_visible);
    }
}

#[test]
fn data_survives_with_both_hashes_on_both_backends() {
    let sandbox = Sandbox::new();
    let _store = sandbox.tmpfs("store", "32M");
    sandbox.sh("farblock gen-key secret");
    for (hash, backend, more) in [
        ("sha256", "mmap --block-size 4096", ""),
        ("sha384", "uring", "--dhchap-secret-file secret"),
    ] {
        sandbox.sh(&format!(
            "rm -f key; farblock gen-key --tls --hash {hash} key"
        ));
        let volume = format!("disk=store/{hash} --size 8M --backend {backend}");
        let hosts = format!("--allow-host {HOST} --tls-key-file key {more}");
        let target = sandbox.serve(Tcp, &format!("{volume} {hosts}"));
        let proxy = Proxy::start(&target.url());
        proxy.split(1);
        let paths = format!("--path {} --path-policy round-robin", proxy.url());
        let checksums = if more.is_empty() { "" } else { "--checksums" };
        let mount = sandbox.mount(
            &target.url(),
            &format!("{AS_HOST} {paths} {more} {checksums}"),
        );
        mount.wait_for_paths(&["connected", "connected"]);
        let jobs =
            [(4 * KIB, 32), (60 * KIB, 4), (MIB, 1)].map(|(size, depth)| Job::new(size, depth));
        fio::verify(&sandbox, &mount.file(), &jobs);
        assert_eq!(mount.counters().get("reconnects"), 0);
        let hosts = target.status()["volumes"][0]["hosts"].clone();
        assert!(hosts[0]["tls"] == true && hosts[1]["tls"] == true);
        mount.unmount();
        faults::wait_until_no_connections(&target);
        assert!(!target.stderr().contains("WARN"), "{}", target.stderr());
    }
}

#[test]
fn every_command_takes_the_key() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    let url = target.url_of("disk");
    fs::write(sandbox.path("source"), noise(1, MIB)).unwrap();
    sandbox.sh(&format!(
        "farblock copy source {url} --destroy-data {AS_HOST}; cmp source disk.img
         farblock bench {url} --runtime 50ms {AS_HOST}
         mkdir m; farblock mount {url} m -o hostnqn={HOST},tls_key_file=key
         cmp source m/disk; farblock unmount m"
    ));
    let found = sandbox.json(&format!("farblock discover {url} {AS_HOST} --json"));
    assert_eq!(found["volumes"][0]["size"], MIB);
    // Discovery takes any of the host's keys.
    let second = format!("--hostnqn {HOST} --tls-key-file second");
    sandbox.mount(&target.url_of("second"), &second).unmount();
}

#[test]
fn a_host_without_its_key_is_told_why() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    sandbox.sh("farblock gen-key --tls wrong; farblock gen-key secret");
    let key = fs::read_to_string(sandbox.path("key")).unwrap();
    for (volume, options, words) in [
        ("disk", "", &["only by TLS", "--tls-key-file"][..]),
        ("disk", "--tls-key-file wrong", &["TLS handshake", HOST]),
        ("disk", "--tls-key-file second", &["TLS handshake", VOLUME]),
        ("plain", "--tls-key-file key", &["TLS handshake", PLAIN]),
        (
            "disk",
            "--tls-key-file secret",
            &["secret", "gen-key --tls"],
        ),
        (
            "disk",
            &format!("--tls-key-file {key}"),
            &["in place of a file"],
        ),
        (
            "disk",
            "--tls-key-file key --path rdma://127.0.0.1",
            &["rdma://"],
        ),
    ] {
        let arguments = format!("{} --hostnqn {HOST} {options}", target.url_of(volume));
        mount_is_refused(&sandbox, &arguments, words);
    }
    mount_is_refused(
        &sandbox,
        &format!("rdma://127.0.0.1/disk {AS_HOST}"),
        &["cannot cover"],
    );
    for why in [
        "must connect by TLS",
        "has another TLS key",
        "has no TLS key",
    ] {
        target.wait_for_log(why);
    }
    assert!(target.status()["logins"]["failed"].as_u64() > Some(0));
    for (options, words) in [
        ("--allow-any-host", "--tls-key-file"),
        (
            &format!("--allow-host {HOST} --listen rdma://127.0.0.1"),
            "tcp://",
        ),
    ] {
        let serve = format!("farblock serve new.img --size 1M --tls-key-file key {options}");
        sandbox.try_sh(&serve).refused(&[words]);
    }
}

#[test]
fn a_mount_with_a_key_sends_only_client_hellos_to_a_target_without_tls() {
    let sandbox = Sandbox::new();
    sandbox.sh("farblock gen-key --tls key");
    let listener = TcpListener::bind((Tcp.address(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let (report, first_bytes) = std::sync::mpsc::channel();
    thread::spawn(move || {
        for mut host in listener.incoming().flatten() {
            let mut first = [0; 2];
            host.read_exact(&mut first).unwrap();
            report.send(first).unwrap();
        }
    });
    let arguments = format!("tcp://{address}/{VOLUME} {AS_HOST}");
    mount_is_refused(&sandbox, &arguments, &["hung up", "has TLS"]);
    assert_eq!(first_bytes.try_iter().collect::<Vec<_>>(), [[22, 3]; 3]);
}

#[test]
fn a_target_without_any_key_starts_no_handshake() {
    let sandbox = Sandbox::new();
    sandbox.sh("farblock gen-key --tls key");
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    let arguments = format!("{} {AS_HOST}", target.url());
    mount_is_refused(&sandbox, &arguments, &["hung up", "has TLS"]);
    target.wait_for_log("no host has a TLS key here");
}

#[test]
fn a_mount_with_a_key_goes_to_the_address_that_discovery_names() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    let other = format!("other.img --size 1M --allow-host {HOST} --tls-key-file key");
    let other = sandbox.serve(Tcp, &other);
    // The front has the first target's discovery service, and only the second's volume.
    let front = TcpListener::bind((Tcp.address(), 0)).unwrap();
    let (address, behind) = (
        front.local_addr().unwrap(),
        [&other, &target].map(Target::address),
    );
    thread::spawn(move || {
        for host in front.incoming().flatten() {
            let mut hello = [0; 4096];
            let length = host.peek(&mut hello).unwrap();
            let is_discovery = contains(&hello[..length], Nqn::discovery().as_str().as_bytes());
            let target = TcpStream::connect(behind[usize::from(is_discovery)]).unwrap();
            relay(&host, &target);
        }
    });
    let mount = sandbox.mount(&format!("tcp://{address}/disk"), AS_HOST);
    other.wait_for_log("has no TLS key");
    assert_eq!(target.status()["volumes"][0]["hosts"][0]["tls"], true);
    mount.unmount();
}

/// An address at which `openssl s_client` takes one plain connection to the target, by TLS as `host`
/// for `VOLUME`.
fn tunnel(
    sandbox: &Sandbox,
    target: &Target,
    host: &str,
    form: (Version, Derivation),
) -> SocketAddr {
    let credentials = Credentials {
        key: TlsKey::read(sandbox.path("key")).unwrap(),
        host: Nqn::new(host).unwrap(),
        subsystem: Nqn::new(VOLUME).unwrap(),
    };
    let psk = credentials.derive(form.0, form.1).unwrap();
    let hex: Vec<_> = psk.reveal().iter().map(|it| format!("{it:02x}")).collect();
    let mut client = Command::new("openssl");
    client
        .args("s_client -tls1_3 -quiet -no_ign_eof -nocommands -connect".split(' '))
        .args([&target.address().to_string(), "-psk", &hex.concat()])
        .args(["-psk_identity", &psk.identity().to_string()]);
    let listener = TcpListener::bind((Tcp.address(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let socket = OwnedFd::from(listener.accept().unwrap().0);
        client.stdin(socket.try_clone().unwrap()).stdout(socket);
        client.stderr(Stdio::null()).status().unwrap();
    });
    address
}

#[test]
fn a_queue_gets_in_only_by_tls_and_as_its_identity() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    let open_as = |host, form| RawQueue::open(tunnel(&sandbox, &target, host, form));
    let open = || open_as(HOST, (Version::V1, Derivation::Standard));
    let discovery = Nqn::discovery();
    let connect = |queue: &mut RawQueue, subsystem| {
        let response = queue.connect(subsystem, QueueId::ADMIN, ControllerId::DYNAMIC);
        response.status().code()
    };
    for version in [Version::V0, Version::V1] {
        for derivation in [Derivation::Standard, Derivation::Compat] {
            let mut queue = open_as(HOST, (version, derivation));
            assert_eq!(connect(&mut queue, VOLUME), Status::SUCCESS);
        }
    }
    // The other host has the same key.
    let mut other = open_as(OTHER, (Version::V1, Derivation::Standard));
    assert_eq!(connect(&mut other, VOLUME), Status::CONNECT_INVALID_HOST);
    for subsystem in [SECOND, PLAIN, discovery.as_str()] {
        assert_eq!(
            connect(&mut open(), subsystem),
            Status::CONNECT_INVALID_HOST
        );
    }

    let admin = tunnel(&sandbox, &target, HOST, (Version::V1, Derivation::Standard));
    let (_admin, controller) = RawQueue::enabled_admin(admin, VOLUME, None);
    let join = |mut io: RawQueue| io.connect(VOLUME, QueueId(1), controller).status().code();
    let in_plain_text = RawQueue::open(target.address());
    assert_eq!(join(in_plain_text), Status::AUTHENTICATION_REQUIRED);
    assert_eq!(join(other), Status::CONNECT_INVALID_HOST);
    assert_eq!(join(open()), Status::SUCCESS);

    let mut early = open();
    sandbox.sh(&format!(
        "cp second key; farblock reload {}",
        target.control()
    ));
    assert_eq!(connect(&mut early, VOLUME), Status::CONNECT_INVALID_HOST);
}

#[test]
fn the_discovery_log_says_which_volumes_need_tls() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    let entries = RawQueue::discover(target.address());
    assert_eq!(entries.len(), 4);
    for entry in entries {
        let expected = match &*entry.subsystem.to_string() {
            VOLUME | SECOND => (TransportRequirements::SECURE_CHANNEL_REQUIRED, 2),
            _ => (TransportRequirements::empty(), 0),
        };
        assert_eq!((entry.requirements, entry.transport_specific[0]), expected);
    }
}

#[test]
fn a_key_changes_under_load_and_is_never_shown() {
    let sandbox = Sandbox::new().with_env("RUST_LOG", "debug");
    let target = serve_three(&sandbox);
    let mount = sandbox.mount(&target.url_of("disk"), AS_HOST);
    let load = Ledger::start(mount.path());
    let old = fs::read_to_string(sandbox.path("key")).unwrap();
    sandbox.sh(&format!(
        "farblock gen-key --tls --hash sha384 new; mv new key; farblock reload {}",
        target.control()
    ));
    wait_until("the reconnect", || mount.counters().get("reconnects") == 1);
    let written = load.finish();
    assert_same(
        &faults::start_of(&sandbox, "disk.img", written.len() as u64),
        &written,
    );

    let printed = sandbox.sh("farblock status --json; farblock serve --config c.toml --check");
    assert!(printed.contains("by TLS"), "{printed}");
    let shown = [target.stdout(), target.stderr(), mount.stderr(), printed].concat();
    assert!(shown.contains("queue connected"));
    for key in [old, fs::read_to_string(sandbox.path("key")).unwrap()] {
        assert!(!shown.contains(&key[16..32]));
    }
}

#[test]
fn stalled_handshakes_keep_nobody_waiting() {
    let sandbox = Sandbox::new();
    let target = serve_three(&sandbox);
    // The start of a record with a ClientHello of 508 bytes.
    let stalled = [(); 100].map(|()| {
        let mut queue = RawQueue::dial(target.address());
        queue.send_bytes(&[22, 3, 1, 2, 0, 1, 0, 1, 252, 3, 3]);
        queue
    });
    let mount = sandbox.mount(&target.url_of("disk"), AS_HOST);
    fio::verify(&sandbox, &mount.file(), &[Job::new(4 * KIB, 8)]);
    assert!(!target.stderr().contains("in time"), "they ended too soon");
    drop(stalled);
    mount.unmount();
    faults::wait_until_no_connections(&target);
}

#[test]
fn a_pool_keeps_a_key_in_format_2_only_while_it_has_one() {
    let sandbox = Sandbox::new();
    let mut target = sandbox.serve(Tcp, "--pool pool");
    let record = || sandbox.json("cat pool/db/volume.json");
    sandbox.sh(&format!(
        "farblock gen-key --tls key; farblock volume create db --size 1M --allow-host {OTHER}
         farblock snapshot create db@monday"
    ));
    assert_eq!(record()["format"], 1);
    sandbox.sh(&format!(
        "farblock volume set db --allow-host {HOST} --tls-key-file key
         farblock volume set db --allow-host {HOST} --access read-write"
    ));
    assert_eq!(record()["format"], 2);
    assert_eq!(record()["hosts"][1]["tls_key"], sandbox.sh("cat key"));

    target.restart();
    for volume in ["db", "db@monday"] {
        let url = target.url_of(volume);
        mount_is_refused(
            &sandbox,
            &format!("{url} --hostnqn {HOST}"),
            &["by TLS|no nqn"],
        );
        sandbox.mount(&url, AS_HOST).unmount();
    }
    sandbox.sh(
        "cp pool/db/volume.json kept; sed -i 's/tls_key\": \"/tls_kye\": \"/' pool/db/volume.json",
    );
    target.restart();
    target.wait_for_log("missing field `tls_key`");
    sandbox.sh(&format!(
        "cp kept pool/db/volume.json; farblock reload; farblock volume set db --deny-host {HOST}"
    ));
    assert_eq!(record()["format"], 1);
}

#[test]
fn every_gateway_to_ceph_has_the_pools_key() {
    let cluster = Cluster::start();
    let sandbox = &cluster.sandbox;
    let [a, b] = [(); 2].map(|()| cluster.gateway(Tcp, "--pool rbd://rbd"));
    let give_key = format!("--allow-host {HOST} --tls-key-file key");
    sandbox.sh("farblock gen-key --tls key; chmod a+r key");
    sandbox.sh(&a.command(&format!("volume create db --size 4M {give_key}")));
    let stored =
        sandbox.json("rados -p rbd getomapval farblock volume/db entry 2>&1 >&- | :; cat entry");
    assert_eq!(stored["format"], 2);
    mount_is_refused(
        sandbox,
        &format!("{} --hostnqn {HOST}", b.url_of("db")),
        &["by TLS"],
    );

    let mount = sandbox.mount(&a.url_of("db"), AS_HOST);
    let load = Ledger::start(mount.path());
    sandbox.sh("farblock gen-key --tls new; chmod a+r new; mv new key");
    sandbox.sh(&b.command(&format!("volume set db {give_key}")));
    wait_until("the reconnect", || mount.counters().get("reconnects") == 1);
    cluster.assert_starts_with("db", &load.finish());
}
