//! The first release and the present code work together, in either role.
//!
//! An upgrade restarts nothing, so an old target meets new hosts and new commands, and the reverse.

use std::env;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

use super::mount::exercise;
use super::operations::{
    WRITER, configure, open_volume, serve_configured, serve_with_secrets, volume,
};
use super::refusals::mount_is_refused;
use crate::ceph::Cluster;
use crate::faults::order::{assert_a_queued_write_is_fenced, assert_first_block_is, blocked_write};
use crate::faults::takeover;
use crate::faults::{XfsIo, load, wait_until_no_connections};
use crate::{MIB, Proxy, Sandbox, Transport, binary, noise, wait_until};

/// The first release's `farblock`: `$FARBLOCK_FIRST_RELEASE`, or else from `tools/first-release`.
fn first_release() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("FARBLOCK_FIRST_RELEASE").map_or_else(build_first_release, PathBuf::from)
    });
    &BINARY
}

fn build_first_release() -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tools/first-release");
    let output = Command::new(script)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "tools/first-release failed");
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// The first release knows no ANA, so its I/O must wait at a standby until that has the volume.
pub fn a_mount_of_the_first_release_works_through_a_standby(transport: Transport) {
    let cluster = Cluster::start();
    let gateways = [(); 2].map(|()| cluster.gateway(transport, "rbd://rbd/disk --size 4M"));
    let old = Installation::new(&cluster.sandbox, first_release());
    let mount = old.sandbox.mount(&gateways[1].url(), "");
    load(&cluster.sandbox, &mount).finish();
    assert!(gateways[1].owns("disk"));
}

/// Both orders of the two versions.
fn pairings() -> [(&'static Path, &'static Path); 2] {
    [(first_release(), binary()), (binary(), first_release())]
}

/// One machine's `farblock`, which can be replaced under its running processes.
struct Installation {
    /// Runs commands with the installed version.
    sandbox: Sandbox,
    link: PathBuf,
}

impl Installation {
    fn new(sandbox: &Sandbox, program: &Path) -> Self {
        let programs = sandbox.path(sandbox.fresh_name("bin"));
        fs::create_dir(&programs).unwrap();
        let link = programs.join("farblock");
        symlink(program, &link).unwrap();
        let sandbox = sandbox.with_programs(&programs);
        Self { sandbox, link }
    }

    fn replace(&self, program: &Path) {
        fs::remove_file(&self.link).unwrap();
        symlink(program, &self.link).unwrap();
    }
}

/// Runs `test` in a new folder for each pairing, with the target's sandbox and the host's.
fn for_each_pairing(test: impl Fn(&Sandbox, &Sandbox)) {
    for (target, host) in pairings() {
        println!("target {}, host {}", target.display(), host.display());
        let sandbox = Sandbox::new();
        let [target, host] = [target, host].map(|program| Installation::new(&sandbox, program));
        test(&target.sandbox, &host.sandbox);
    }
}

/// Options of `serve` and of `mount`, the extensions that they give besides `fence` and
/// `cache_epoch`, and the mount's counters that show those in use.
type Case = (&'static str, &'static str, &'static str, &'static str);

const TCP_CASES: &[Case] = &[
    ("--backend uring", "", "", ""),
    // Over TCP, checksums are the standard's digests, so only the mount lists them.
    ("--backend mmap", "--checksums", "", ""),
];

const RDMA_CASES: &[Case] = &[
    (
        "--backend uring",
        "",
        "immediate bundles write_slots",
        "immediate_completions bundled_commands slot_writes",
    ),
    ("--backend mmap", "--checksums", "checksums", ""),
    (
        "--shared --one-sided atomic",
        "",
        "one_sided_reads atomics",
        "one_sided_reads",
    ),
];

/// Every kind of command moves the right data, with each extension that both ends agree on.
pub fn extensions_are_negotiated_and_data_is_verified(transport: Transport) {
    let cases = match transport {
        Transport::Tcp => TCP_CASES,
        Transport::Rdma => RDMA_CASES,
    };
    for_each_pairing(|server, client| {
        let _store = server.tmpfs("store", "16M");
        for (serve, options, extensions, counters) in cases {
            let image = format!("store/{}", server.fresh_name("image"));
            let target = server.serve(transport, &format!("disk={image} --size 4M {serve}"));
            let mount = client.mount(&target.url(), options);
            exercise(client, &mount.file(), &image);

            let (host, served) = (mount.status(), volume(&target, "disk"));
            for name in extensions
                .split_whitespace()
                .chain(["fence", "cache_epoch"])
            {
                assert_eq!(host["extensions"][name], true, "{name} in {host:#}");
                assert_eq!(
                    served["hosts"][0]["extensions"][name], true,
                    "{name} in {served:#}"
                );
            }
            assert_eq!(host["extensions"]["checksums"], *options == "--checksums");
            let counted = mount.counters();
            for name in counters.split_whitespace() {
                assert_ne!(counted.get(name), 0, "{name} in {counted:?}");
            }
            for name in ["errors", "checksum_errors", "reconnects"] {
                assert_eq!(counted.get(name), 0, "{name} in {counted:?}");
            }
            mount.unmount();
        }
    });
}

/// Discovery and every kind of command work in standard NVMe over Fabrics too.
pub fn data_is_verified_without_extensions(transport: Transport) {
    for_each_pairing(|server, client| {
        let target = server.serve(transport, "disk.img --size 4M");
        let url = format!("{transport}://{}", target.address());
        let listed = client.json(&format!("farblock discover {url} --json"));
        assert_eq!(listed["volumes"][0]["nqn"], target.nqn());
        let mount = client.mount(&url, "--no-extensions");
        exercise(client, &mount.file(), "disk.img");
        mount.unmount();
    });
}

/// Mutual DH-HMAC-CHAP succeeds, and a wrong secret at either end fails.
pub fn both_ends_authenticate(transport: Transport) {
    for_each_pairing(|server, client| {
        let target = serve_with_secrets(server, transport);
        let options = format!(
            "--hostnqn {WRITER} --dhchap-secret-file host.key --dhchap-ctrl-secret-file ctrl.key"
        );
        for key in ["host.key", "ctrl.key"] {
            let wrong = options.replace(key, "wrong.key");
            mount_is_refused(client, &format!("{} {wrong}", target.url()), &["secret"]);
        }
        let mount = client.mount(&target.url(), &options);
        assert_eq!(volume(&target, "disk")["hosts"][0]["authenticated"], true);
        client.sh(&format!(
            "echo proven | dd of={} conv=notrunc; echo proven | cmp -n 7 - disk.img",
            mount.file()
        ));
        mount.unmount();
    });
}

/// A write left on the old connection does not land over one sent after the reconnect.
pub fn a_reconnect_fences_the_old_connection(transport: Transport) {
    for_each_pairing(|server, client| {
        let target = server.serve(transport, "disk.img --size 1M");
        assert_a_queued_write_is_fenced(client, &target, "");
    });
}

/// The target restarts as the other version, under load and with unflushed writes. The volume's
/// UUID and its cache epoch must both stay the same, or the mount would not resume or `fsync` fail.
pub fn a_mount_resumes_on_the_other_version(transport: Transport) {
    for (before, after) in pairings() {
        let sandbox = Sandbox::new();
        let [server, client] = [(); 2].map(|()| Installation::new(&sandbox, before));
        let mut target = server.sandbox.serve(transport, "disk.img --size 4M");
        let mount = client.sandbox.mount(&target.url(), "");
        let (fio, writer) = (
            load(&sandbox, &mount),
            XfsIo::start(&sandbox, &mount.file()),
        );
        writer.run("pwrite 2m 4k");
        server.replace(after);
        target.restart();
        writer.run("fsync");
        fio.finish();
        let counters = mount.counters();
        assert!(
            counters.get("reconnects") > 0 && counters.get("errors") == 0,
            "{counters:?}"
        );
    }
}

/// A mount of one version fences the delayed write of a killed mount of the other. TCP only, since
/// a proxy delays the write.
pub fn a_killed_mount_is_fenced_by_the_other_version(transport: Transport) {
    for (before, after) in pairings() {
        let sandbox = Sandbox::new();
        let [server, client] = [(); 2].map(|()| Installation::new(&sandbox, before));
        let target = server.sandbox.serve(transport, "disk.img --size 1M");
        let proxy = Proxy::start(&target.url());
        let mut mount = client.sandbox.mount(proxy.url(), "--keep-alive-tmo 3600");
        proxy.hold_existing();
        let _delayed = blocked_write(&sandbox, &mount, 1);
        client.replace(after);
        mount.restart();
        fs::write(sandbox.path("later"), noise(2, 4096)).unwrap();
        sandbox.sh(&format!(
            "dd if=later of={} bs=4k conv=notrunc",
            mount.file()
        ));
        proxy.release();
        mount.unmount();
        wait_until_no_connections(&target);
        assert_first_block_is(&sandbox, 2);
    }
}

/// Each command of one version works on a target and a mount of the other.
pub fn commands_reach_processes_of_the_other_version(transport: Transport) {
    for_each_pairing(|processes, commands| {
        processes.sh("truncate -s 1M disk.img third.img; farblock gen-key host.key");
        configure(processes, &open_volume("disk"));
        let target = serve_configured(processes, transport);
        let mut mount = processes.mount(&target.url(), "");
        assert_status_is_shown(commands, target.id(), mount.id(), mount.dir());

        let added = commands.sh(&format!(
            "farblock volume add second.img --size 1M --block-size 4096 --shared --preallocate \
             --backend uring --allow-host {WRITER} --dhchap-secret-file host.key"
        ));
        assert!(added.contains("second"), "{added}");
        let second = volume(&target, "second");
        assert!(
            second["block_size"] == 4096 && second["shared"] == true,
            "{second:#}"
        );
        let url = target.url().replace("/disk", "/second");
        mount_is_refused(commands, &format!("{url} --hostnqn {WRITER}"), &["secret"]);

        commands.sh("farblock volume resize disk 2M; farblock volume clear disk");
        wait_until("the mount to grow", || {
            mount.status()["namespaces"][0]["size"] == 2 * MIB
        });
        commands
            .try_sh("farblock volume resize disk 1M")
            .refused(&["shrink"]);
        commands
            .try_sh("farblock volume remove disk")
            .refused(&["--force"]);
        commands.sh("farblock volume remove second");
        assert_eq!(volume(&target, "second"), Value::Null);

        configure(processes, "unknown = true");
        commands.try_sh("farblock reload").refused(&["line 1"]);
        configure(processes, &(open_volume("disk") + &open_volume("third")));
        assert!(commands.sh("farblock reload").contains("third"));
        assert_eq!(volume(&target, "third")["size"], MIB);

        let unmount = format!("farblock unmount {}", mount.dir());
        commands
            .try_sh(&format!("{unmount} <{}", mount.file()))
            .refused(&["--force"]);
        commands.sh(&unmount);
        mount.wait().succeeded();
        mount.restart();
        commands.sh("farblock volume remove disk --force");
        commands.sh(&format!("{unmount} --force"));
        assert!(!commands.is_mounted(mount.dir()));
    });
}

#[track_caller]
fn assert_status_is_shown(commands: &Sandbox, target: u32, mount: u32, dir: &str) {
    let all = commands.json("farblock status --json");
    assert_eq!(all["targets"][0]["pid"], target, "{all:#}");
    assert_eq!(
        all["targets"][0]["volumes"][0]["hosts"][0]["io_queues"], 2,
        "{all:#}"
    );
    assert_eq!(all["mounts"][0]["pid"], mount, "{all:#}");
    let one = commands.json(&format!("farblock status --json {dir}"));
    assert_eq!(one["state"], "connected", "{one:#}");
    let text = commands.sh("farblock status");
    assert!(text.contains("disk.img") && text.contains(dir), "{text}");
}

/// It sends no Claim, so the target remembers its session, also across a restart.
pub fn a_mount_of_the_first_release_is_displaced(transport: Transport) {
    for restarts in [false, true] {
        let new = Sandbox::new();
        let old = Installation::new(&new, first_release()).sandbox;
        let mut target = new.serve(transport, "disk.img --size 4M");
        let displaced = takeover::displace(&old, &new, &mut target, restarts);
        target.wait_for_log("displaced");
        takeover::mount_anew(&old, displaced);
    }
}
