//! Finds out whether a block device is in use.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use farblock_initiator::ublk::DeviceId;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::failure::{Context, ErrorKind, Failure, Outcome};

/// udev opens a device for a moment after each program that has written it.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Opens a device that nothing uses. Nothing can mount it while the file is open.
pub fn claim(device: DeviceId) -> Outcome<File> {
    let deadline = Instant::now() + PROBE_TIMEOUT;
    loop {
        match try_claim(device) {
            Err(failure)
                if failure.kind() == ErrorKind::DeviceInUse && Instant::now() < deadline =>
            {
                thread::sleep(CHECK_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}

fn try_claim(device: DeviceId) -> Outcome<File> {
    let in_use = |user: &str| {
        let message = format!("{device} is in use by {user}; end that use, or add --force");
        Failure::new(message).with_kind(ErrorKind::DeviceInUse)
    };
    if let Some(user) = process_using(device).or_else(|| loop_device_using(device)) {
        return Err(in_use(&user));
    }
    let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::CLOEXEC;
    match rustix::fs::open(device.to_string(), flags, Mode::empty()) {
        Err(Errno::BUSY) => Err(in_use("a file system, swap, LVM or RAID")),
        opened => (opened.map(File::from)).context(format_args!("cannot open {device}")),
    }
}

/// Goes by names, since `stat` of another process's file can block.
fn process_using(device: DeviceId) -> Option<String> {
    let has_it_open = |process: &PathBuf| {
        let mut files = entries(&process.join("fd")).flat_map(fs::read_link);
        files.any(|file| is_part_of(&file, device))
    };
    let process = entries(Path::new("/proc")).find(has_it_open)?;
    let name = fs::read_to_string(process.join("comm")).unwrap_or_default();
    let id = process.file_name()?.display();
    Some(format!("process {id} ({})", name.trim_end()))
}

fn loop_device_using(device: DeviceId) -> Option<String> {
    let is_backed_by_it = |disk: &PathBuf| {
        let file = fs::read_to_string(disk.join("loop/backing_file"));
        file.is_ok_and(|file| is_part_of(Path::new(file.trim_end()), device))
    };
    let disk = entries(Path::new("/sys/block")).find(is_backed_by_it)?;
    Some(format!("/dev/{}", disk.file_name()?.display()))
}

/// True for the disk, and for each of its partitions.
fn is_part_of(file: &Path, device: DeviceId) -> bool {
    let disk = file.to_str().and_then(|name| name.split('p').next());
    disk.and_then(|disk| DeviceId::of_path(Path::new(disk))) == Some(device)
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_is_part_of_its_own_disk_only() {
        let is_part = |name: &str| is_part_of(Path::new(name), DeviceId(1));
        assert!(is_part("/dev/ublkb1") && is_part("/dev/ublkb1p2"));
        assert!(!is_part("/dev/ublkb10") && !is_part("/dev/ublkb12p1") && !is_part("/dev/ublkc1"));
    }
}
