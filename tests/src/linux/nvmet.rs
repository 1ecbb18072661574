//! Linux's NVMe target, set up through configfs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use super::{entries, load_module};
use crate::{Sandbox, Transport};

/// One subsystem of `nvmet`, named `disk`, on a port of its own. Any host is admitted.
pub struct Nvmet {
    sandbox: Sandbox,
    nqn: String,
    url: String,
    subsystem: PathBuf,
    port: PathBuf,
}

impl Nvmet {
    /// Where `nvmet` is configured.
    pub const ROOT: &str = "/sys/kernel/config/nvmet";

    /// A subsystem with no namespace, that does not [`listen`](Self::listen) yet.
    #[track_caller]
    pub fn new(sandbox: &Sandbox, transport: Transport) -> Self {
        Self::on_new_port(sandbox, transport, None)
    }

    /// The same subsystem on a further port, which does not listen yet. Dropping either removes the namespaces.
    #[track_caller]
    pub fn on_another_port(&self, transport: Transport) -> Self {
        Self::on_new_port(&self.sandbox, transport, Some(self.nqn.clone()))
    }

    #[track_caller]
    fn on_new_port(sandbox: &Sandbox, transport: Transport, nqn: Option<String>) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(14420);
        load_module(sandbox, &format!("nvmet_{transport}"));
        let (address, port) = (
            transport.address(),
            NEXT_PORT.fetch_add(1, Ordering::Relaxed),
        );
        let nqn = nqn.unwrap_or_else(|| format!("nqn.2026-12.io.farblock:nvmet{port}:disk"));
        let nvmet = Self {
            sandbox: sandbox.clone(),
            url: format!("{transport}://{address}:{port}/{nqn}"),
            subsystem: Path::new(Self::ROOT).join("subsystems").join(&nqn),
            port: Path::new(Self::ROOT).join(format!("ports/{port}")),
            nqn,
        };
        fs::create_dir_all(&nvmet.subsystem).unwrap();
        fs::create_dir(&nvmet.port).unwrap();
        nvmet.set("attr_allow_any_host", "1");
        nvmet.set_port("addr_trtype", &transport.to_string());
        nvmet.set_port("addr_adrfam", "ipv4");
        nvmet.set_port("addr_traddr", &address.to_string());
        nvmet.set_port("addr_trsvcid", &port.to_string());
        nvmet
    }

    /// Adds the next namespace, from a block device or from a file in the sandbox.
    #[track_caller]
    pub fn add_namespace(&self, path: &str) {
        let namespaces = self.subsystem.join("namespaces");
        let namespace = namespaces.join((entries(&namespaces).len() + 1).to_string());
        fs::create_dir(&namespace).unwrap();
        write(
            &namespace.join("device_path"),
            self.sandbox.path(path).to_str().unwrap(),
        );
        write(&namespace.join("enable"), "1");
    }

    /// Sets an attribute of the subsystem, such as `attr_qid_max` or `namespaces/1/enable`.
    #[track_caller]
    pub fn set(&self, attribute: &str, value: &str) {
        write(&self.subsystem.join(attribute), value);
    }

    /// Sets an attribute of the port, such as `param_inline_data_size`, before it listens.
    #[track_caller]
    pub fn set_port(&self, attribute: &str, value: &str) {
        write(&self.port.join(attribute), value);
    }

    /// Starts listening.
    #[track_caller]
    pub fn listen(&self) {
        symlink(&self.subsystem, self.link()).unwrap();
    }

    /// Stops listening, and drops every host.
    pub fn stop_listening(&self) {
        fs::remove_file(self.link()).ok();
    }

    fn link(&self) -> PathBuf {
        self.port.join("subsystems").join(&self.nqn)
    }

    /// The URL by which `farblock` mounts the subsystem.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The subsystem's NQN.
    pub fn nqn(&self) -> &str {
        &self.nqn
    }

    /// The subsystem's folder in configfs.
    pub fn subsystem(&self) -> &Path {
        &self.subsystem
    }
}

impl Drop for Nvmet {
    fn drop(&mut self) {
        self.stop_listening();
        for host in entries(self.subsystem.join("allowed_hosts")) {
            fs::remove_file(host).ok();
        }
        let namespaces = entries(self.subsystem.join("namespaces"));
        for dir in namespaces.iter().chain([&self.subsystem, &self.port]) {
            fs::remove_dir(dir).ok();
        }
    }
}

#[track_caller]
fn write(attribute: &Path, value: &str) {
    if let Err(error) = fs::write(attribute, value) {
        panic!("cannot set {} to {value}: {error}", attribute.display());
    }
}
