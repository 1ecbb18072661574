//! A real Ceph cluster, and gateways to it that can be cut off from it.

use std::fs::{self, File};
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

use crate::{Process, Sandbox, Target, Transport, assert_same, in_lab, wait_for, wait_until};

const ADDRESS: &str = "127.254.0.1";
/// Each gateway runs as a user of its own, by which a routing rule can tell its packets.
const FIRST_USER: u32 = 64000;

/// A cluster with the pool `rbd`. Outside the lab, the calling thread moves to a network namespace of
/// its own, with all that it starts.
pub struct Cluster {
    /// Where Ceph's tools, and `farblock`, find the cluster.
    pub sandbox: Sandbox,
    _script: Process,
}

/// A target on the cluster. Dereferences to its [`Target`].
pub struct Gateway {
    target: Target,
    sandbox: Sandbox,
    user: u32,
}

/// What can happen to a gateway.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// SIGKILL.
    Kill,
    /// SIGTERM.
    Stop,
    /// SIGSTOP.
    Freeze,
    /// Its packets to Ceph are dropped.
    Partition,
}

impl Cluster {
    /// Starts it, and waits until it takes images.
    pub fn start() -> Self {
        let sandbox = Sandbox::new();
        let sandbox = sandbox.with_env(
            "CEPH_CONF",
            sandbox.path("ceph/ceph.conf").to_str().unwrap(),
        );
        // The lab has made room for rules already.
        if !in_lab() {
            let holder = sandbox.spawn("unshare --net sh -c 'echo made >&2; exec sleep infinity'");
            holder.wait_for_log("made");
            let namespace = File::open(format!("/proc/{}/ns/net", holder.id())).unwrap();
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            // No rule could otherwise come before that for local addresses.
            sandbox
                .sh("ip link set lo up; ip rule add pref 100 lookup local; ip rule delete pref 0");
        }
        let script = sandbox.spawn(&format!(
            "{}/../tools/ceph-cluster ceph {ADDRESS}",
            env!("CARGO_MANIFEST_DIR")
        ));
        wait_until("the cluster", || {
            assert!(script.is_running(), "the cluster has ended");
            script.stdout().contains("ready")
        });
        sandbox.sh("chmod a+r ceph/keyring");
        Self {
            sandbox,
            _script: script,
        }
    }

    /// Runs `farblock serve ARGUMENTS` as Ceph's user `farblock`, on a machine called `gatewayN`.
    #[track_caller]
    pub fn gateway(&self, transport: Transport, arguments: &str) -> Gateway {
        let name = self.sandbox.fresh_name("gateway");
        let user = FIRST_USER + name["gateway".len()..].parse::<u32>().unwrap();
        let machine = self.sandbox.with_host_name(&name).as_user(user);
        let allow = if arguments.contains("--allow-") {
            ""
        } else {
            "--allow-any-host"
        };
        let target = machine.serve(
            transport,
            &format!("{arguments} {allow} --ceph-user farblock --threads 1"),
        );
        Gateway {
            target,
            sandbox: self.sandbox.clone(),
            user,
        }
    }

    /// Stops the OSD with SIGSTOP, or lets it go on.
    pub fn set_stalled(&self, is_stalled: bool) {
        let pid = fs::read_to_string(self.sandbox.path("ceph/osd.pid")).unwrap();
        let signal = if is_stalled {
            Signal::STOP
        } else {
            Signal::CONT
        };
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal).unwrap();
    }

    /// Asserts what an image starts with, as Ceph's own tool reads it.
    #[track_caller]
    pub fn assert_starts_with(&self, image: &str, expected: &[u8]) {
        let file = self.sandbox.fresh_name("export");
        self.sandbox
            .sh(&format!("rbd export --no-progress {image} {file}"));
        assert_same(
            &fs::read(self.sandbox.path(file)).unwrap()[..expected.len()],
            expected,
        );
    }
}

impl Gateway {
    /// The status of a volume, or null.
    pub fn volume(&self, name: &str) -> Value {
        let status = self.status();
        status["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == name)
            .cloned()
            .unwrap_or_default()
    }

    /// Whether it reports that it serves a volume's I/O.
    pub fn owns(&self, volume: &str) -> bool {
        self.volume(volume)["ana_state"] == "optimized"
    }

    /// `farblock COMMAND`, for this gateway.
    pub fn command(&self, command: &str) -> String {
        format!("farblock {command} {}", self.control())
    }

    fn rule(&self, verb: &str) -> String {
        format!(
            "ip rule {verb} pref 5 uidrange {0}-{0} to {ADDRESS} blackhole",
            self.user
        )
    }

    /// Makes a fault begin.
    pub fn suffer(&mut self, fault: Fault) {
        match fault {
            Fault::Kill => self.kill(),
            Fault::Stop => self.stop(),
            Fault::Freeze => self.freeze(),
            Fault::Partition => drop(self.sandbox.sh(&self.rule("add"))),
        }
    }

    /// Ends a fault in which another gateway has taken a volume over, and waits until this one has come
    /// back as its standby.
    #[track_caller]
    pub fn recover(&mut self, fault: Fault, volume: &str) {
        let rejoined = |gateway: &Self| gateway.stderr().matches("joins the others anew").count();
        let before = rejoined(self);
        match fault {
            Fault::Kill | Fault::Stop => self.restart(),
            Fault::Freeze => self.thaw(),
            Fault::Partition => drop(self.sandbox.sh(&self.rule("delete"))),
        }
        if matches!(fault, Fault::Freeze | Fault::Partition) {
            wait_until("the gateway to learn that it was blocklisted", || {
                rejoined(self) > before
            });
        }
        wait_until("the gateway to be a standby", || {
            let status = self.volume(volume);
            status["ana_state"] == "inaccessible" && status["trouble"].is_null()
        });
    }
}

/// Waits until exactly one gateway owns a volume, and returns its index.
#[track_caller]
pub fn owner(gateways: &[Gateway], volume: &str) -> usize {
    wait_for("one gateway to own the volume", || {
        let owners: Vec<_> = (0..gateways.len())
            .filter(|&index| gateways[index].owns(volume))
            .collect();
        (owners.len() == 1).then(|| owners[0])
    })
}

impl Deref for Gateway {
    type Target = Target;

    fn deref(&self) -> &Target {
        &self.target
    }
}

impl DerefMut for Gateway {
    fn deref_mut(&mut self) -> &mut Target {
        &mut self.target
    }
}
