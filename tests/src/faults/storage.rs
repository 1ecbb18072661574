//! A fault in one volume's storage affects no other volume.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{SHORT_KATO, assert_fails, load};
use crate::{KIB, MIB, Sandbox, Transport, assert_same, noise, read_at, wait_until};

/// Writes fail with ENOSPC, reads go on, and freeing space restores writes.
pub fn a_full_file_system_gives_enospc(transport: Transport) {
    let sandbox = Sandbox::new();
    let _store = sandbox.tmpfs("store", "1M");
    let target = sandbox.serve(transport, "store/disk.img --size 4M");
    let mount = sandbox.mount(&target.url(), "");
    mount.with_file(|file| file.write_all_at(&noise(1, 64 * KIB), 0).unwrap());
    sandbox
        .try_sh("cat /dev/zero >store/litter")
        .refused(&["No space"]);
    mount.with_file(|file| {
        for length in [100, 4 * KIB, 256 * KIB] {
            assert_fails(file.write_all_at(&noise(2, length), MIB), Errno::NOSPC);
        }
        assert_same(&read_at(file, 0, 64 * KIB), &noise(1, 64 * KIB));
        assert_same(&read_at(file, 2 * MIB, 4 * KIB), &[0; 4096]);
    });
    sandbox.sh("rm store/litter");
    mount.with_file(|file| {
        file.write_all_at(&noise(2, 256 * KIB), MIB).unwrap();
        file.sync_all().unwrap();
        assert_same(&read_at(file, MIB, 256 * KIB), &noise(2, 256 * KIB));
    });
    assert_eq!(mount.counters().get("reconnects"), 0);
}

/// I/O past the end of a truncated image fails. The target and its other volume keep working.
pub fn a_truncated_image_fails_only_its_volume(transport: Transport) {
    let sandbox = Sandbox::new();
    let _store = sandbox.tmpfs("store", "8M");
    for backend in ["uring", "mmap"] {
        let images = format!("cut=store/cut-{backend} disk=store/{backend} --size 1M");
        let mut target = sandbox.serve(transport, &format!("{images} --backend {backend}"));
        let [cut, whole] = ["/cut", "/disk"].map(|name| sandbox.mount(&target.url_with(name), ""));
        sandbox.sh(&format!("truncate -s 4K store/cut-{backend}"));
        cut.with_file(|file| {
            let read = file.read_exact_at(&mut [0; 8192], 512 * KIB);
            let written = file.write_all_at(&noise(1, 256 * KIB), 256 * KIB);
            assert_fails(read.and(written).and(file.sync_all()), Errno::IO);
        });
        whole.with_file(|file| {
            file.write_all_at(b"whole", 0).unwrap();
            assert_same(&read_at(file, 0, 5), b"whole");
        });
        assert_eq!(whole.counters().get("reconnects"), 0);
        whole.unmount();
        assert!(target.is_running());
        target.kill();
    }
}

/// While one volume's disk stalls under 16 MiB of writes, another volume
/// on the same thread works, and so do both hosts' keep-alives.
pub fn a_stalled_volume_delays_nothing_else(transport: Transport) {
    let sandbox = Sandbox::new();
    let _store = sandbox.ext4("store", "32M");
    let target = sandbox.serve(transport, "store/slow.img disk.img --size 16M --threads 1");
    let [slow, fast] =
        ["/slow", "/disk"].map(|name| sandbox.mount(&target.url_with(name), SHORT_KATO));
    let fio = load(&sandbox, &fast);
    let frozen = sandbox.freeze_file_system("store");
    let mut writer = sandbox.spawn(&format!(
        "fio --name=stalled --filename={} --thread --clocksource=clock_gettime --direct=1 \
         --ioengine=libaio --rw=write --bs=256k --iodepth=64",
        slow.file()
    ));
    wait_until("the writes to pile up", || {
        target.status()["buffers_in_use"].as_u64() >= Some(256 * KIB)
    });

    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(3) {
        fio.wait_for_progress();
    }
    assert_eq!(slow.counters().get("writes"), 0);
    drop(frozen);
    fio.finish();
    writer.wait().succeeded();
    for mount in [slow, fast] {
        assert_eq!(mount.counters().get("reconnects"), 0);
    }
}
