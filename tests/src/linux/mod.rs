//! Linux's own NVMe host and target, as peers. Only the lab has them.

mod host;
mod log;
mod nvmet;

pub use host::{Host, nvme_options};
pub use log::KernelLog;
pub use nvmet::Nvmet;

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Sandbox, in_lab};

/// The last step before a test changes the kernel's state, which only the lab's may suffer.
#[track_caller]
fn load_module(sandbox: &Sandbox, module: &str) {
    assert!(in_lab(), "this test needs the lab: run tools/test --lab");
    if !Path::new("/sys/module").join(module).exists() {
        sandbox.sh(&format!("modprobe {module}"));
    }
}

/// What a folder of sysfs or configfs holds, in order. It may have just gone.
fn entries(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
