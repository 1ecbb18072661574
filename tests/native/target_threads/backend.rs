//! A backend without a file or a ring, whose operations the test completes from its own thread.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread;

use farblock_common::slab::Key;
use farblock_common::wire::BlockSize;
use farblock_target::VolumeFault;
use farblock_target::backend::{
    Backend, BackendChannel, BackendInfo, BlockCompletion, BlockIo, Geometry, IoContext,
};
use uuid::Uuid;

/// An operation that the target has submitted.
pub struct Operation {
    pub io: BlockIo,
    /// The name of the thread that submitted it.
    pub thread: String,
    tag: Key,
    completions: Sender<Key>,
    waker: Waker,
}

impl Operation {
    pub fn complete(self) {
        self.completions.send(self.tag).unwrap();
        self.waker.wake();
    }
}

pub struct ManualBackend {
    operations: Sender<Operation>,
    /// While the test holds this, an I/O thread that submits an operation blocks.
    pub io_blocker: Mutex<()>,
    /// While the test holds this, the thread that executes Identify Namespace blocks.
    pub identify_blocker: Mutex<()>,
}

impl ManualBackend {
    pub fn new() -> (Arc<Self>, Receiver<Operation>) {
        let (operations, submitted) = mpsc::channel();
        let backend = Self {
            operations,
            io_blocker: Mutex::default(),
            identify_blocker: Mutex::default(),
        };
        (Arc::new(backend), submitted)
    }
}

impl Backend for ManualBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            path: "manual".into(),
            uuid: Uuid::max(),
            nguid: Uuid::max(),
            block_size: BlockSize::B512,
            read_only: false,
            in_memory: false,
            discards: true,
        }
    }

    fn geometry(&self) -> Geometry {
        Geometry {
            size: 1 << 20,
            stored: 1 << 20,
            mapping: None,
            canary: None,
        }
    }

    fn cache_epoch(&self) -> u64 {
        drop(self.identify_blocker.lock());
        1
    }

    fn fault(&self) -> Option<VolumeFault> {
        None
    }

    fn open_channel(self: Arc<Self>, _: Geometry, waker: Waker) -> Box<dyn BackendChannel> {
        let (completions, completed) = mpsc::channel();
        Box::new(Channel {
            backend: self,
            completions,
            completed,
            waker,
            outstanding: 0,
        })
    }
}

struct Channel {
    backend: Arc<ManualBackend>,
    completions: Sender<Key>,
    completed: Receiver<Key>,
    waker: Waker,
    outstanding: usize,
}

impl BackendChannel for Channel {
    fn submit(&mut self, _: &mut IoContext<'_>, tag: Key, io: BlockIo) {
        self.outstanding += 1;
        let operation = Operation {
            io,
            thread: thread::current().name().unwrap().into(),
            tag,
            completions: self.completions.clone(),
            waker: self.waker.clone(),
        };
        self.backend.operations.send(operation).unwrap();
        drop(self.backend.io_blocker.lock());
    }

    fn ring_completed(&mut self, _: &mut IoContext<'_>, _: u64, _: io::Result<usize>) {
        unreachable!("nothing is pushed to the ring");
    }

    fn needs_poll(&self) -> bool {
        self.outstanding > 0
    }

    fn poll(&mut self, _: &mut IoContext<'_>) -> bool {
        false
    }

    fn next_completion(&mut self) -> Option<BlockCompletion> {
        let tag = self.completed.try_recv().ok()?;
        self.outstanding -= 1;
        let (result, extents) = (Ok(()), None);
        Some(BlockCompletion {
            tag,
            result,
            extents,
        })
    }

    fn cancel_all(&mut self) {}

    fn set_geometry(&mut self, _: Geometry) {}

    fn check(&self) -> io::Result<()> {
        Ok(())
    }
}
