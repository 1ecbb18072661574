//! The thread that starts a disk and resizes it. Those commands block, and starting waits for I/O.

use std::fs;
use std::sync::mpsc::Receiver;

use farblock_common::ublk::{DeviceInfo, SECTOR};
use farblock_common::units::format_size;
use tracing::{debug, info, warn};

use super::{DeviceError, DeviceHandle, DeviceId, DeviceState, Driver};

/// Attributes of the disk's request queue in sysfs.
const QUEUE_SETTINGS: [(&str, &str); 2] = [
    // As Linux's NVMe host has it. The order that suits the storage is the target's business.
    ("scheduler", "none"),
    // In milliseconds. It fails no request. Linux 6.12 looks whether the server is alive when it
    // expires, and has no other way to notice the end of one that held every tag.
    ("io_timeout", "1000"),
];

pub(super) struct Supervisor {
    driver: Driver,
    /// As it was before this process served the device.
    info: DeviceInfo,
    first_size: u64,
    later_sizes: Receiver<u64>,
}

impl Supervisor {
    pub fn new(driver: Driver, info: DeviceInfo, size: u64, later_sizes: Receiver<u64>) -> Self {
        Self {
            driver,
            info,
            first_size: size,
            later_sizes,
        }
    }

    pub fn run(mut self, handle: &DeviceHandle, on_live: impl FnOnce()) {
        if let Err(error) = self.start() {
            return handle.fail(error);
        }
        // The volume may have grown while the device had no server.
        self.grow(self.first_size);
        on_live();
        let mut largest = self.first_size;
        while let Ok(size) = self.later_sizes.recv() {
            if size > largest {
                largest = size;
                self.grow(size);
            }
        }
    }

    fn start(&mut self) -> Result<(), DeviceError> {
        let (id, control) = (self.info.id(), &mut self.driver.control);
        if self.info.state() != DeviceState::Dead {
            return (control.end_recovery(id)).map_err(DeviceError::of(id, "take over"));
        }
        control.start(id).map_err(DeviceError::of(id, "start"))?;
        for (name, value) in QUEUE_SETTINGS {
            if let Err(error) = fs::write(id.sysfs().join("queue").join(name), value) {
                debug!(%error, name, "cannot set an attribute of the request queue");
            }
        }
        Ok(())
    }

    fn grow(&mut self, size: u64) {
        let (id, text) = (self.info.id(), format_size(size));
        if disk_size(id) == Some(size) {
            return;
        }
        if !self.driver.can_grow() {
            return warn!(
                "the volume has grown to {text}, and {id} cannot follow before Linux 6.16; detach \
                 it, and attach it again"
            );
        }
        match self.driver.control.resize(id, size) {
            Ok(()) => info!("{id} has grown to {text}"),
            Err(error) => warn!("cannot grow {id} to {text}: {error}"),
        }
    }
}

/// The capacity of a device's disk in bytes, if it has a disk.
pub fn disk_size(id: DeviceId) -> Option<u64> {
    let sectors = fs::read_to_string(id.sysfs().join("size")).ok()?;
    Some(sectors.trim().parse::<u64>().ok()? * SECTOR)
}
