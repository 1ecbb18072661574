//! Stands in for storage that cannot be opened yet, so that its volume has a name and a status.

use std::path::PathBuf;
use std::sync::Arc;
use std::task::Waker;

use farblock_common::wire::BlockSize;
use uuid::Uuid;

use super::{Backend, BackendChannel, BackendInfo, Geometry};
use crate::status::VolumeFault;

/// A backend without blocks, whose fault [lacks an image](VolumeFault::lacks_image).
pub(crate) struct MissingBackend {
    pub(crate) path: PathBuf,
    pub(crate) read_only: bool,
    pub(crate) fault: VolumeFault,
}

impl Backend for MissingBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            path: self.path.clone(),
            uuid: Uuid::nil(),
            nguid: Uuid::nil(),
            block_size: BlockSize::B512,
            read_only: self.read_only,
            in_memory: false,
            discards: false,
        }
    }

    fn geometry(&self) -> Geometry {
        Geometry::default()
    }

    fn cache_epoch(&self) -> u64 {
        0
    }

    fn fault(&self) -> Option<VolumeFault> {
        Some(self.fault)
    }

    fn open_channel(self: Arc<Self>, _: Geometry, _: Waker) -> Box<dyn BackendChannel> {
        unreachable!("no host is admitted to a missing volume")
    }
}
