//! A user's mistake gets one clear line and a non-zero status, and changes nothing on disk.

use std::io::Write;
use std::net::TcpListener;
use std::thread;

use farblock_tests::Transport::Tcp;
use farblock_tests::scenarios::refusals::mount_is_refused;
use farblock_tests::{NOBODY, Sandbox, scenarios};

scenarios!(Tcp, refusals:
    nobody_listens,
    a_host_is_not_allowed,
    a_second_writer_must_wait,
    the_volume_is_unknown_or_unnamed,
);

#[track_caller]
fn serve_is_refused(sandbox: &Sandbox, arguments: &str, words: &[&str]) {
    let files = || sandbox.sh("find . -maxdepth 1 -type f -printf '%p %s %b %T@\\n' | sort");
    let before = files();
    let listen = if arguments.contains("--listen") {
        String::new()
    } else {
        Tcp.listen()
    };
    sandbox
        .spawn(&format!("farblock serve {arguments} {listen}"))
        .wait()
        .refused(words);
    assert_eq!(files(), before);
}

#[test]
fn the_image_is_missing() {
    let sandbox = Sandbox::new();
    serve_is_refused(&sandbox, "absent.img", &["absent.img", "--size"]);
    serve_is_refused(&sandbox, "nowhere/disk.img --size 1M", &["nowhere"]);
}

#[test]
fn the_image_is_a_directory() {
    let sandbox = Sandbox::new();
    sandbox.sh("mkdir folder");
    serve_is_refused(&sandbox, "folder", &["folder", "directory"]);
    // The first image is not left behind.
    serve_is_refused(
        &sandbox,
        "new.img folder --size 1M",
        &["folder", "directory"],
    );
}

#[test]
fn the_image_is_locked() {
    let sandbox = Sandbox::new();
    let _first = sandbox.serve(Tcp, "disk.img --size 1M");
    serve_is_refused(&sandbox, "disk.img", &["disk.img", "locked|in use"]);
    serve_is_refused(
        &sandbox,
        "disk.img --read-only",
        &["disk.img", "locked|in use"],
    );
}

#[test]
fn the_device_is_in_use() {
    let sandbox = Sandbox::new();
    sandbox.sh("mkdir store; truncate -s 16M store/backing; mkfs.ext4 -q store/backing");
    let device = sandbox.loop_device("store/backing");
    let _mounted = sandbox.mount_file_system(device.path(), "busy");
    serve_is_refused(&sandbox, device.path(), &[device.path(), "in use"]);
}

#[test]
fn the_size_is_wrong() {
    let sandbox = Sandbox::new();
    sandbox.sh("truncate -s 1000 odd.img; truncate -s 1M even.img; touch empty.img");
    serve_is_refused(&sandbox, "odd.img", &["odd.img", "512"]);
    serve_is_refused(&sandbox, "empty.img", &["empty.img"]);
    serve_is_refused(&sandbox, "new.img --size 1000", &["512"]);
    serve_is_refused(
        &sandbox,
        "new.img --size 6K --block-size 4096",
        &["4096|4 KiB"],
    );
    serve_is_refused(&sandbox, "even.img --size 2M", &["even.img", "size"]);
    serve_is_refused(&sandbox, "new.img --size lots", &["lots"]);
}

#[test]
fn two_volumes_have_one_name() {
    serve_is_refused(
        &Sandbox::new(),
        "disk.img disk.raw --size 1M",
        &["disk", "name"],
    );
}

#[test]
fn the_port_is_taken() {
    let taken = TcpListener::bind((Tcp.address(), 0)).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let arguments = format!("new.img --size 1M --listen tcp://{address}");
    serve_is_refused(&Sandbox::new(), &arguments, &[&address, "in use"]);
}

#[test]
fn the_network_needs_an_allow_option() {
    let sandbox = Sandbox::new();
    for url in ["tcp://0.0.0.0:0", "rdma://127.0.0.1:0"] {
        for volume in ["new.img --size 1M", ""] {
            serve_is_refused(
                &sandbox,
                &format!("{volume} --listen {url}"),
                &["--allow-host"],
            );
        }
    }
}

#[test]
fn there_is_no_rdma_device() {
    // The verbs library looks for devices in the kernel's network namespace and in /dev.
    let sandbox = Sandbox::new();
    let hidden = "[ ! -d /dev/infiniband ] || set -- unshare --mount sh -c \
                  'mount -t tmpfs none /dev/infiniband && exec \"$@\"' sh";
    for command in [
        "serve new.img --size 1M --listen rdma://127.0.0.1 --allow-any-host",
        "discover rdma://127.0.0.1:14419",
    ] {
        sandbox
            .try_sh(&format!("{hidden}; exec \"$@\" farblock {command}"))
            .refused(&["no RDMA device", "tcp"]);
    }
    assert!(!sandbox.path("new.img").exists());
}

#[test]
fn the_mount_point_is_missing_or_a_file() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    for dir in ["absent", "disk.img"] {
        sandbox
            .try_sh(&format!("farblock mount {} {dir}", target.url()))
            .refused(&[dir]);
    }
    assert!(!sandbox.path("absent").exists());
}

#[test]
fn nothing_is_mounted_there() {
    let sandbox = Sandbox::new();
    let _other = sandbox.tmpfs("other", "1M");
    sandbox.sh("mkdir plain");
    for command in ["unmount plain", "unmount other", "status plain"] {
        sandbox
            .try_sh(&format!("farblock {command}"))
            .refused(&["plain|other"]);
    }
    assert!(sandbox.is_mounted("other"));
}

#[test]
fn the_url_is_wrong() {
    let sandbox = Sandbox::new();
    mount_is_refused(
        &sandbox,
        "http://127.0.0.1:14419/disk",
        &["tcp://", "rdma://"],
    );
    mount_is_refused(&sandbox, "tcp://127.0.0.1:99999/disk", &["port"]);
}

#[test]
fn the_port_is_not_nvme() {
    let sandbox = Sandbox::new();
    let [web, silent] = [(); 2].map(|()| TcpListener::bind((Tcp.address(), 0)).unwrap());
    let url = |server: &TcpListener| format!("tcp://{}/disk", server.local_addr().unwrap());
    let web_url = url(&web);
    let server = thread::spawn(move || {
        let (mut client, _) = web.accept().unwrap();
        client
            .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            .unwrap();
        client
    });
    mount_is_refused(&sandbox, &web_url, &["NVMe"]);
    server.join().unwrap();
    mount_is_refused(&sandbox, &url(&silent), &["NVMe"]);
}

#[test]
fn bench_writes_only_when_told_to() {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(Tcp, "disk.img --size 1M");
    for job in ["write", "randwrite", "randrw"] {
        sandbox
            .try_sh(&format!("farblock bench {} --rw {job}", target.url()))
            .refused(&["--destroy-data"]);
    }
    sandbox.sh("cmp -n 1M disk.img /dev/zero");
}

#[test]
fn by_default_only_the_owner_and_root_get_in() {
    let root = Sandbox::new();
    let (owner, stranger) = (root.as_user(NOBODY), root.as_user(NOBODY - 1));
    let target = owner.serve(Tcp, "disk.img --size 1M");
    let by_nqn = format!("tcp://{}/{}", target.address(), target.nqn());
    for url in [target.url(), by_nqn] {
        stranger
            .try_sh(&format!("farblock bench {url} --runtime 100ms"))
            .refused(&["allow"]);
        for user in [&owner, &root] {
            user.bench(&url, "--runtime 100ms");
        }
    }
}
