//! A load that knows what each block must hold, and so notices any write that is lost or lands late.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::fs::OFlags;

use crate::{assert_same, noise, wait_until, within};

const WRITERS: usize = 4;
const BLOCKS_EACH: usize = 8;
const BLOCK: usize = 16 << 10;

/// Threads that each read one of their blocks, compare it with their last write, and write it anew.
pub struct Ledger {
    shared: Arc<Shared>,
    /// Each returns its blocks.
    writers: Vec<JoinHandle<Vec<u8>>>,
}

#[derive(Default)]
struct Shared {
    rounds: [AtomicUsize; WRITERS],
    must_stop: AtomicBool,
}

#[repr(align(4096))]
struct Aligned([u8; BLOCK]);

impl Ledger {
    /// Starts on a file or a device whose first 512 KiB are zeros.
    pub fn start(path: impl AsRef<Path>) -> Self {
        let direct = OFlags::DIRECT.bits().cast_signed();
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(direct)
            .open(path)
            .unwrap();
        let shared = Arc::<Shared>::default();
        let start = |writer| {
            let (file, shared) = (file.try_clone().unwrap(), Arc::clone(&shared));
            thread::spawn(move || write(&file, writer, &shared))
        };
        let ledger = Self {
            writers: (0..WRITERS).map(start).collect(),
            shared,
        };
        ledger.wait_for_progress();
        ledger
    }

    /// Waits until every thread has done some more rounds.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        for (rounds, writer) in self.shared.rounds.iter().zip(&self.writers) {
            let before = rounds.load(Relaxed);
            wait_until("the load to make progress", || {
                assert!(!writer.is_finished(), "the load has failed");
                rounds.load(Relaxed) > before + BLOCKS_EACH
            });
        }
    }

    /// Stops the load, and returns what the volume must start with.
    #[track_caller]
    pub fn finish(mut self) -> Vec<u8> {
        self.wait_for_progress();
        self.shared.must_stop.store(true, Relaxed);
        let writers = std::mem::take(&mut self.writers);
        within("the load to end", || {
            writers
                .into_iter()
                .flat_map(|it| it.join().unwrap())
                .collect()
        })
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.shared.must_stop.store(true, Relaxed);
    }
}

fn write(file: &File, writer: usize, shared: &Shared) -> Vec<u8> {
    let (mut blocks, mut buffer) = (
        vec![vec![0; BLOCK]; BLOCKS_EACH],
        Box::new(Aligned([0; BLOCK])),
    );
    while !shared.must_stop.load(Relaxed) {
        let round = shared.rounds[writer].fetch_add(1, Relaxed);
        let (offset, block) = (
            ((writer * BLOCKS_EACH + round % BLOCKS_EACH) * BLOCK) as u64,
            &mut blocks[round % BLOCKS_EACH],
        );
        file.read_exact_at(&mut buffer.0, offset).unwrap();
        assert_same(&buffer.0, block);
        *block = noise((round * WRITERS + writer) as u64, BLOCK as u64);
        buffer.0.copy_from_slice(block);
        file.write_all_at(&buffer.0, offset).unwrap();
        if round.is_multiple_of(5) {
            file.sync_data().unwrap();
        }
        // Leaves the processors to other tests.
        thread::sleep(Duration::from_millis(2));
    }
    blocks.concat()
}
