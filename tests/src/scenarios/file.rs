//! The mounted file acts as a block device does.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::thread;

use rustix::fs::{FallocateFlags, fallocate};

use crate::{KIB, MIB, Sandbox, Transport, assert_same, noise, read_at};

/// Writes, holes and reads at any offset and length agree with a plain array of bytes.
pub fn unaligned_io_matches_a_model(transport: Transport) {
    const SIZE: usize = 256 << 10;
    let sandbox = Sandbox::new();
    let target = sandbox.serve(transport, "disk.img --size 256K --block-size 4096");
    let mount = sandbox.mount(&target.url(), "");
    let model = mount.with_file(|file| {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut model = vec![0; SIZE];
        for _ in 0..300 {
            let start = rng.usize(..SIZE);
            let longest = (SIZE - start).min(1 << rng.u32(1..17));
            let range = &mut model[start..][..rng.usize(1..=longest)];
            let (offset, length) = (start as u64, range.len() as u64);
            match rng.u8(..6) {
                0 => {
                    let (punch, zero) = (FallocateFlags::PUNCH_HOLE, FallocateFlags::ZERO_RANGE);
                    let keep = FallocateFlags::KEEP_SIZE;
                    let mode = rng.choice([punch | keep, zero, zero | keep]).unwrap();
                    fallocate(file, mode, offset, length).unwrap();
                    range.fill(0);
                }
                1..=3 => {
                    rng.fill(range);
                    file.write_all_at(range, offset).unwrap();
                }
                _ => assert_same(&read_at(file, offset, length), range),
            }
        }
        model
    });
    assert_same(&fs::read(sandbox.path("disk.img")).unwrap(), &model);
}

/// Writers to different bytes of one block do not undo each other.
pub fn writers_share_a_block(transport: Transport) {
    const BYTES_PER_WRITER: usize = 100;
    let sandbox = Sandbox::new();
    let target = sandbox.serve(transport, "disk.img --size 1M");
    let mount = sandbox.mount(&target.url(), "");
    mount.with_file(|file| {
        thread::scope(|scope| {
            for offset in (0..6 * BYTES_PER_WRITER as u64).step_by(BYTES_PER_WRITER) {
                scope.spawn(move || {
                    for round in 1..=40 {
                        file.write_all_at(&[round; BYTES_PER_WRITER], offset)
                            .unwrap();
                        assert_same(
                            &read_at(file, offset, BYTES_PER_WRITER as u64),
                            &[round; BYTES_PER_WRITER],
                        );
                    }
                });
            }
        });
        assert_same(
            &read_at(file, 0, 6 * BYTES_PER_WRITER as u64),
            &[40; 6 * BYTES_PER_WRITER],
        );
    });
}

/// It cannot grow, shrink or go away, and it looks fully allocated.
pub fn the_size_is_fixed(transport: Transport) {
    let sandbox = Sandbox::new();
    let target = sandbox.serve(transport, "disk.img --size 1M");
    let mount = sandbox.mount(&target.url(), "");
    assert_eq!(sandbox.sh(&format!("ls -A {}", mount.dir())), "disk\n");
    let path = mount.path();
    mount.with_file(move |file| {
        assert_eq!(file.write_at(&[1; 100], MIB - 10).unwrap(), 10);
        assert_eq!(
            file.write_at(&[1], MIB).unwrap_err().kind(),
            ErrorKind::StorageFull
        );
        assert_eq!(file.read_at(&mut [0; 100], MIB - 10).unwrap(), 10);
        assert_eq!(file.read_at(&mut [0; 100], MIB).unwrap(), 0);

        file.set_len(MIB).unwrap();
        file.set_len(0).unwrap_err();
        file.set_len(2 * MIB).unwrap_err();
        File::create(&path).unwrap_err();
        fs::remove_file(&path).unwrap_err();
        File::create(path.with_file_name("another")).unwrap_err();

        assert_eq!(file.metadata().unwrap().len(), MIB);
    });
}

/// A read-only image may end in mid-block, is open to many hosts, and takes no write.
pub fn a_read_only_image_is_padded_and_shared(transport: Transport) {
    let sandbox = Sandbox::new();
    let mut content = noise(1, 64 * KIB + 100);
    fs::write(sandbox.path("disk.img"), &content).unwrap();
    content.resize((64 << 10) + 512, 0);
    for backend in ["uring", "mmap"] {
        let target = sandbox.serve(
            transport,
            &format!("disk.img --read-only --backend {backend}"),
        );
        let mounts = ["one", "other"].map(|host| {
            sandbox.mount(
                &target.url(),
                &format!("--hostnqn nqn.2026-12.io.farblock:{host}"),
            )
        });
        for mount in &mounts {
            sandbox.sh(&format!("cat {} >copy", mount.file()));
            assert_same(&fs::read(sandbox.path("copy")).unwrap(), &content);
        }
        let write = format!(
            "dd if=/dev/zero of={} count=1 conv=notrunc",
            mounts[0].file()
        );
        sandbox.try_sh(&write).refused(&["read-only"]);
    }
}
