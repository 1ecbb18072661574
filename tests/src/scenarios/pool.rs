//! A pool's volumes and snapshots, as hosts use them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use super::operations::volume;
use crate::faults::load;
use crate::{FileSystem, Mount, Sandbox, Target, Transport, read_at, wait_until};

/// How many blocks a [`CountingWriter`] writes in turn.
const BLOCKS: u64 = 64;

/// Serves the pool `store/pool`, on a new file system of this type, to any host.
#[track_caller]
pub fn serve_pool(
    sandbox: &Sandbox,
    transport: Transport,
    file_system: &str,
) -> (FileSystem, Target) {
    let store = sandbox.file_system(file_system, "store", "320M");
    (
        store,
        sandbox.serve(transport, "--pool store/pool --allow-any-host"),
    )
}

/// Fills block `n % BLOCKS` with the number `n`, for each `n` from 1 on, one write after another.
struct CountingWriter {
    acknowledged: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: thread::JoinHandle<()>,
}

impl CountingWriter {
    fn start(mount: &Mount) -> Self {
        let (acknowledged, stop) = (
            Arc::new(AtomicU64::new(0)),
            Arc::new(AtomicBool::new(false)),
        );
        let (count, stopped, path) = (Arc::clone(&acknowledged), Arc::clone(&stop), mount.path());
        let thread = thread::spawn(move || {
            let file = File::options().write(true).open(path).unwrap();
            for n in (1_u64..).take_while(|_| !stopped.load(SeqCst)) {
                file.write_all_at(&n.to_le_bytes().repeat(512), n % BLOCKS * 4096)
                    .unwrap();
                count.store(n, SeqCst);
            }
        });
        Self {
            acknowledged,
            stop,
            thread,
        }
    }

    /// Waits for a further round of writes, and returns the last number that has been acknowledged.
    fn advance(&self) -> u64 {
        let before = self.acknowledged.load(SeqCst);
        wait_until("more writes", || {
            self.acknowledged.load(SeqCst) > before + BLOCKS
        });
        self.acknowledged.load(SeqCst)
    }
}

/// The last number in an image, which must hold exactly the writes up to that one.
fn last_number(image: &File) -> u64 {
    let blocks = read_at(image, 0, BLOCKS * 4096);
    let number = |block: &[u8]| {
        assert!(block == block[..8].repeat(512), "a block is torn");
        u64::from_le_bytes(block[..8].try_into().unwrap())
    };
    let mut numbers: Vec<_> = blocks.chunks(4096).map(number).collect();
    numbers.sort_unstable();
    assert!(
        numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]),
        "{numbers:?}"
    );
    numbers[numbers.len() - 1]
}

/// Each snapshot has every write that was acknowledged before it, and none after a missing one. No
/// host sees an error, and mounts and clones of it stay as it was.
pub fn a_snapshot_under_load_is_one_moment(transport: Transport, file_system: &str) {
    let sandbox = Sandbox::new();
    let (_store, target) = serve_pool(&sandbox, transport, file_system);
    sandbox.sh("farblock volume create db --size 100G; farblock volume create other --size 8M");
    let [db, other] = ["db", "other"].map(|name| sandbox.mount(&target.url_of(name), ""));
    let (writer, neighbour) = (CountingWriter::start(&db), load(&sandbox, &other));
    let mut numbers = Vec::new();
    for round in 0..4 {
        let acknowledged = writer.advance();
        sandbox.sh(&format!("farblock snapshot create other@{round}"));
        let taken = sandbox.json(&format!("farblock snapshot create db@{round} --json"));
        assert!(
            taken["pause_s"].is_f64() && taken["snapshot"]["size"] == 100_u64 << 30,
            "{taken}"
        );
        let image = File::open(taken["snapshot"]["path"].as_str().unwrap()).unwrap();
        numbers.push(last_number(&image));
        assert!(numbers[round] >= acknowledged);
    }
    writer.advance();

    sandbox.sh("farblock volume create clone --from db@1");
    let [snapshot, clone] = ["db@2", "clone"].map(|name| sandbox.mount(&target.url_of(name), ""));
    assert_eq!(
        last_number(&File::open(snapshot.path()).unwrap()),
        numbers[2]
    );
    assert_eq!(clone.with_file(last_number), numbers[1]);
    let write = |mount: &Mount| {
        sandbox.try_sh(&format!(
            "dd if=/dev/zero of={} count=8 conv=notrunc status=none",
            mount.file()
        ))
    };
    write(&snapshot).refused(&["read-only"]);
    write(&clone).succeeded();
    let source = File::open(sandbox.path("store/pool/db/snapshots/1/image.raw")).unwrap();
    assert_eq!(last_number(&source), numbers[1]);
    sandbox
        .try_sh("farblock snapshot delete db@2 --json")
        .failed_with("volume_in_use");
    snapshot.unmount();
    wait_until("the snapshot to be closed", || {
        volume(&target, "db@2").is_null()
    });
    sandbox.sh("farblock snapshot delete db@2");

    writer.stop.store(true, SeqCst);
    writer.thread.join().unwrap();
    neighbour.finish();
    for counters in [db.counters(), other.counters()] {
        assert_eq!((counters.get("errors"), counters.get("reconnects")), (0, 0));
    }
}
