//! The ublk driver's control commands, with farblock's choice of features and limits.

use std::io::{self, ErrorKind};

use farblock_common::ublk::{
    Attributes, Control, DeviceId, DeviceInfo, DeviceState, Features, Geometry,
};
use rustix::io::Errno;

use super::DeviceError;
use crate::Namespace;

const QUEUE_DEPTH: u16 = 128;
/// It fits the smallest pool of buffers, which a successor may have. The channel splits a request
/// further if the target needs that.
const MAX_TRANSFER: u32 = 1 << 20;
/// The block layer counts a request's bytes in 32 bits.
const MAX_ERASE: u32 = 1 << 30;
/// The driver takes no logical block above a page. The channel writes parts of a larger block.
const MAX_LOGICAL_BLOCK: u32 = 4096;

/// With `NEED_GET_DATA` a tag holds a buffer only while it has a request, and only of that size.
const REQUIRED: Features = Features::NEED_GET_DATA
    .union(Features::USER_RECOVERY)
    .union(Features::USER_RECOVERY_REISSUE);

/// A ublk driver that has what farblock needs. Every method blocks.
pub struct Driver {
    pub(super) control: Control,
    features: Features,
}

impl Driver {
    /// Opens the control device.
    pub fn open() -> Result<Self, DeviceError> {
        let mut control = Control::open().map_err(classify)?;
        let features = control.features().map_err(|_| DeviceError::OldDriver)?;
        if !features.contains(REQUIRED) {
            return Err(DeviceError::OldDriver);
        }
        Ok(Self { control, features })
    }

    /// True if the disks that it makes can grow.
    pub fn can_grow(&self) -> bool {
        self.features.contains(Features::UPDATE_SIZE)
    }

    /// `None` if there is no such device.
    pub fn info(&mut self, id: DeviceId) -> Result<Option<DeviceInfo>, DeviceError> {
        self.control.info(id).map_err(classify)
    }

    /// Removes the disk. If it has no server, its requests fail.
    pub fn stop(&mut self, id: DeviceId) -> Result<(), DeviceError> {
        self.control.stop(id).map_err(DeviceError::of(id, "stop"))
    }

    /// Removes the disk and the device.
    pub fn delete(&mut self, id: DeviceId) -> Result<(), DeviceError> {
        (self.control.delete(id)).map_err(DeviceError::of(id, "delete"))
    }

    pub(super) fn add(
        &mut self,
        namespace: &Namespace,
        queues: u16,
        cookie: u64,
    ) -> Result<DeviceInfo, DeviceError> {
        let features = REQUIRED | (self.features & Features::UPDATE_SIZE);
        let added = (self.control).add(queues, QUEUE_DEPTH, MAX_TRANSFER, features, cookie);
        let info = added.map_err(classify)?;
        if let Err(error) = self.control.set_geometry(info.id(), &geometry(namespace)) {
            let _ = self.delete(info.id());
            return Err(DeviceError::of(info.id(), "set the geometry of")(error));
        }
        Ok(info)
    }

    /// Returns false while the kernel has not finished with the last server.
    pub(super) fn start_recovery(&mut self, id: DeviceId) -> Result<bool, DeviceError> {
        let Err(error) = self.control.start_recovery(id) else {
            return Ok(true);
        };
        let is_quiesced = self.info(id)?.map(|it| it.state()) == Some(DeviceState::Quiesced);
        match Errno::from_io_error(&error) {
            Some(Errno::BUSY) => Ok(false),
            // Linux 6.12 answers so if the last server ended just after this step.
            Some(Errno::INVAL) if is_quiesced => Ok(true),
            _ => Err(DeviceError::of(id, "take over")(error)),
        }
    }
}

fn classify(error: io::Error) -> DeviceError {
    match error.kind() {
        ErrorKind::NotFound => DeviceError::NoDriver,
        ErrorKind::PermissionDenied => DeviceError::NotPermitted,
        _ => DeviceError::Driver(error),
    }
}

fn geometry(namespace: &Namespace) -> Geometry {
    Geometry {
        size: namespace.size,
        logical_block: namespace.block_size.min(MAX_LOGICAL_BLOCK),
        physical_block: namespace.block_size,
        max_transfer: MAX_TRANSFER,
        max_erase: if namespace.read_only { 0 } else { MAX_ERASE },
        // A later controller may have a cache although this one has none, and only a flush reports
        // lost writes.
        attributes: if namespace.read_only {
            Attributes::READ_ONLY
        } else {
            Attributes::VOLATILE_CACHE | Attributes::FUA
        },
    }
}
