//! `farblock doctor`: checks what farblock needs of this machine, and says how to cure what is missing.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;
use std::{env, iter};

use farblock_common::memory::lockable;
use farblock_common::ring::Uring;
use farblock_common::shell::Word;
use farblock_common::units::format_size;
use farblock_common::verbs::{self, OpenedDevice, PortInfo};
use farblock_initiator::fuse::is_uring_enabled;
use farblock_initiator::ublk::{DeviceError, Driver};
use farblock_target::server::check_locked_memory;
use rustix::process::geteuid;
use serde::Serialize;

use crate::failure::{Failure, Outcome};
use crate::output;

const MIN_KERNEL: (u32, u32) = (6, 1);
/// Linux 6.14 and 6.15 have the feature, and a mount cannot ask for it there.
const MIN_FUSE_URING_KERNEL: (u32, u32) = (6, 16);
/// Below this, RDMA runs with smaller buffers and transfers.
const RECOMMENDED_LOCKED_MEMORY: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Severity {
    Ok,
    /// Serving and mounting over TCP are not affected.
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    severity: Severity,
    subject: &'static str,
    message: String,
    /// Commands, and remarks that a shell would take as comments.
    remedy: Vec<String>,
}

impl Finding {
    fn ok(subject: &'static str, message: impl Into<String>) -> Self {
        Self::new(Severity::Ok, subject, message, &[])
    }

    fn new(
        severity: Severity,
        subject: &'static str,
        message: impl Into<String>,
        remedy: &[&str],
    ) -> Self {
        Self {
            severity,
            subject,
            message: message.into(),
            remedy: remedy.iter().map(|&line| line.into()).collect(),
        }
    }

    fn rows(&self) -> impl Iterator<Item = [String; 3]> {
        let severity = match self.severity {
            Severity::Ok => "ok",
            Severity::Warning => "warning",
            Severity::Problem => "PROBLEM",
        };
        let remedy = self
            .remedy
            .iter()
            .map(|line| [String::new(), String::new(), format!("  {line}")]);
        iter::once([severity, self.subject, &self.message].map(String::from)).chain(remedy)
    }
}

pub fn run() -> Outcome {
    let mut findings = vec![kernel(), io_uring(), fuse()];
    findings.extend(fuse_over_io_uring());
    findings.extend([ublk(), locked_memory()]);
    findings.extend(rdma());
    let table = || output::table(findings.iter().flat_map(Finding::rows));
    output::report(&serde_json::json!({"findings": findings}), table)?;

    let problems = findings
        .iter()
        .filter(|it| it.severity == Severity::Problem);
    match problems
        .map(|it| it.subject)
        .collect::<Vec<_>>()
        .join(" and ")
    {
        none if none.is_empty() => Ok(()),
        subjects => Err(Failure::new(format_args!(
            "this machine has trouble with {subjects}; the cure is above"
        ))),
    }
}

pub fn kernel_release() -> String {
    (rustix::system::uname().release().to_string_lossy()).into_owned()
}

fn kernel_is_at_least(version: (u32, u32)) -> bool {
    let release = kernel_release();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .flat_map(str::parse);
    numbers.next().zip(numbers.next()) >= Some(version)
}

fn kernel() -> Finding {
    let release = kernel_release();
    if kernel_is_at_least(MIN_KERNEL) {
        return Finding::ok("Linux", release);
    }
    let (major, minor) = MIN_KERNEL;
    let message = format!("{release} is older than {major}.{minor}");
    Finding::new(
        Severity::Problem,
        "Linux",
        message,
        &["# install a newer kernel, and reboot"],
    )
}

fn io_uring() -> Finding {
    let Err(error) = Uring::new() else {
        return Finding::ok("io_uring", "works");
    };
    let setting = fs::read_to_string("/proc/sys/kernel/io_uring_disabled");
    let remedy: &[&str] = match setting.is_ok_and(|setting| setting.trim() != "0") {
        true => &[
            "sudo sysctl kernel.io_uring_disabled=0",
            "# and for later boots:",
            "echo kernel.io_uring_disabled=0 | sudo tee /etc/sysctl.d/90-farblock.conf",
        ],
        false => &[],
    };
    Finding::new(Severity::Problem, "io_uring", error.to_string(), remedy)
}

fn fuse() -> Finding {
    let path = env::var_os("PATH").unwrap_or_default();
    let has_helper = env::split_paths(&path).any(|dir| dir.join("fusermount3").exists());
    let (message, remedy): (_, &[_]) =
        match File::options().read(true).write(true).open("/dev/fuse") {
            Ok(_) if has_helper || geteuid().is_root() => return Finding::ok("FUSE", "works"),
            Ok(_) => (
                "fusermount3 is missing".into(),
                &["sudo apt-get install fuse3"],
            ),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => (
                "you may not open /dev/fuse".into(),
                &["sudo chmod 666 /dev/fuse"],
            ),
            Err(error) => (
                format!("/dev/fuse: {error}"),
                &[
                    "sudo modprobe fuse",
                    "# or, for a container: --device /dev/fuse --cap-add SYS_ADMIN",
                ],
            ),
        };
    Finding::new(
        Severity::Problem,
        "FUSE",
        format!("{message}, so `mount` cannot work"),
        remedy,
    )
}

fn fuse_over_io_uring() -> Option<Finding> {
    if is_uring_enabled().filter(|_| kernel_is_at_least(MIN_FUSE_URING_KERNEL))? {
        return Some(Finding::ok("FUSE", "over io_uring is switched on"));
    }
    let remedy = [
        "echo Y | sudo tee /sys/module/fuse/parameters/enable_uring",
        "# and for later boots, add fuse.enable_uring=1 to the kernel's command line",
    ];
    let message = "over io_uring is switched off, which costs a mount two system calls an I/O";
    Some(Finding::new(Severity::Warning, "FUSE", message, &remedy))
}

fn ublk() -> Finding {
    let error = match Driver::open() {
        Ok(driver) if driver.can_grow() => return Finding::ok("ublk", "works"),
        Ok(_) => {
            return Finding::ok(
                "ublk",
                "works, but devices grow live only from Linux 6.16 on",
            );
        }
        Err(error) => error,
    };
    let remedy: &[&str] = match error {
        DeviceError::NoDriver => &[
            "sudo modprobe ublk_drv",
            "# and for later boots:",
            "echo ublk_drv | sudo tee /etc/modules-load.d/farblock.conf",
            "# without that module, install Linux 6.12 or later",
        ],
        DeviceError::OldDriver => &["# install Linux 6.12 or later, and reboot"],
        DeviceError::NotPermitted => &["# run `farblock attach` as root"],
        _ => &[],
    };
    let message = format!("{error}, so `attach` cannot work");
    Finding::new(Severity::Warning, "ublk", message, remedy)
}

fn locked_memory() -> Finding {
    const SUBJECT: &str = "locked memory";
    let bytes = lockable();
    let size = format_size(bytes as u64);
    let message = match bytes {
        usize::MAX => return Finding::ok(SUBJECT, "unlimited"),
        RECOMMENDED_LOCKED_MEMORY.. => return Finding::ok(SUBJECT, size),
        _ => match check_locked_memory() {
            Ok(()) => format!("{size}, which limits RDMA's buffers"),
            Err(error) => {
                let needed = format_size(error.needed as u64);
                format!("{size}, which is too low for RDMA to work at all: a target needs {needed}")
            }
        },
    };
    let remedy = [
        "sudo prlimit --memlock=unlimited --pid $$",
        "# and for later logins:",
        "echo \"$USER - memlock unlimited\" | sudo tee /etc/security/limits.d/farblock.conf",
    ];
    Finding::new(Severity::Warning, SUBJECT, message, &remedy)
}

fn rdma() -> Vec<Finding> {
    let mut findings = Vec::new();
    for device in verbs::devices() {
        match &device.opened {
            Ok(OpenedDevice { ports, features }) => {
                findings.extend(ports.iter().map(|it| port(&device.name, it)));
                let message = format!(
                    "{} is used with {}",
                    device.name,
                    output::list(features.iter())
                );
                findings.push(Finding::ok("RDMA", message));
            }
            Err(error) => {
                let remedy = "sudo chmod 666 /dev/infiniband/uverbs* /dev/infiniband/rdma_cm";
                findings.push(rdma_warning(format!("{}: {error}", device.name), &[remedy]));
            }
        }
    }
    if findings.is_empty() {
        findings.push(no_device());
    } else if !Path::new("/dev/infiniband/rdma_cm").exists() {
        let message = "the connection manager's driver is not loaded";
        findings.push(rdma_warning(message, &["sudo modprobe rdma_ucm"]));
    }
    findings
}

fn port(device: &str, port: &PortInfo) -> Finding {
    let PortInfo {
        number,
        state,
        link_layer,
        ..
    } = port;
    let message = format!("{device} port {number} ({link_layer}) is {state}");
    let sysfs = Path::new("/sys/class/infiniband").join(device);
    let interface = fs::read_to_string(sysfs.join(format!("ports/{number}/gid_attrs/ndevs/0")));
    let interface = interface.ok().map(|name| name.trim().to_owned());
    match interface {
        Some(interface) if port.active => Finding::ok("RDMA", format!("{message} on {interface}")),
        None if port.active => Finding::ok("RDMA", message),
        _ if *link_layer == "InfiniBand" => {
            let remark = "# check the cable; and if the fabric has no subnet manager:";
            rdma_warning(message, &[remark, "sudo apt-get install opensm"])
        }
        _ => {
            let interface = Word(interface.as_deref().unwrap_or("INTERFACE"));
            rdma_warning(
                message,
                &[
                    &format!("sudo ip link set {interface} up"),
                    "# and check the cable",
                ],
            )
        }
    }
}

fn no_device() -> Finding {
    let mut known = fs::read_dir("/sys/class/infiniband")
        .into_iter()
        .flatten()
        .flatten();
    if let Some(device) = known.next() {
        return rdma_warning(
            format!(
                "Linux has {}, but libibverbs cannot use it",
                device.file_name().display()
            ),
            &[
                "sudo apt-get install rdma-core ibverbs-providers",
                "sudo modprobe --all ib_uverbs rdma_ucm",
                "# or, for a container: --device /dev/infiniband",
            ],
        );
    }
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let interface = routes
        .lines()
        .nth(1)
        .and_then(|route| route.split('\t').next());
    rdma_warning(
        "no device, so only tcp:// works",
        &[
            "# Soft-RoCE makes one of any Ethernet interface:",
            "sudo apt-get install rdma-core ibverbs-providers",
            "sudo modprobe --all rdma_rxe rdma_ucm",
            &format!(
                "sudo rdma link add rxe0 type rxe netdev {}",
                Word(interface.unwrap_or("INTERFACE"))
            ),
        ],
    )
}

fn rdma_warning(message: impl Into<String>, remedy: &[&str]) -> Finding {
    Finding::new(Severity::Warning, "RDMA", message, remedy)
}
