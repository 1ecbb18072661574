//! Scratch file systems and block devices, and data to put on them.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::Sandbox;

/// A file system that is mounted until it is dropped.
#[must_use = "dropping it unmounts it"]
pub struct FileSystem {
    sandbox: Sandbox,
    dir: String,
}

/// A block device over a file, until it is dropped.
pub struct LoopDevice {
    sandbox: Sandbox,
    path: String,
}

/// A file system that blocks every write until this is dropped.
#[must_use = "dropping it thaws the file system"]
pub struct FrozenFileSystem<'a>(&'a Sandbox, &'a str);

impl Drop for FrozenFileSystem<'_> {
    fn drop(&mut self) {
        self.0.clean_up(&format!("fsfreeze --unfreeze {}", self.1));
    }
}

impl Sandbox {
    /// Freezes the file system that is mounted on a folder.
    #[track_caller]
    pub fn freeze_file_system<'a>(&'a self, dir: &'a str) -> FrozenFileSystem<'a> {
        self.sh(&format!("fsfreeze --freeze {dir}"));
        FrozenFileSystem(self, dir)
    }

    /// Mounts a tmpfs of `size`, such as `64M`, on a new folder.
    #[track_caller]
    pub fn tmpfs(&self, dir: &str, size: &str) -> FileSystem {
        self.mount_file_system(&format!("-t tmpfs -o size={size} tmpfs"), dir)
    }

    /// Mounts an empty ext4 of `size`, on a loop device, on a new folder. Anybody may write to it.
    #[track_caller]
    pub fn ext4(&self, dir: &str, size: &str) -> FileSystem {
        self.file_system("ext4 -b 4096 -m 0", dir, size)
    }

    /// The same for any type, which may come with options for its `mkfs`. XFS needs 300 MiB.
    #[track_caller]
    pub fn file_system(&self, kind: &str, dir: &str, size: &str) -> FileSystem {
        let image = self.fresh_name(".file-system-");
        self.sh(&format!(
            "truncate -s {size} {image}; mkfs.{kind} -q {image}"
        ));
        let kind = kind.split(' ').next().unwrap();
        let mounted = self.mount_file_system(&format!("-t {kind} -o loop {image}"), dir);
        self.sh(&format!("chmod 1777 {dir}"));
        mounted
    }

    /// Runs `mount SOURCE DIR`, where the source may come with options.
    #[track_caller]
    pub fn mount_file_system(&self, source: &str, dir: &str) -> FileSystem {
        self.sh(&format!("mkdir -p {dir}; mount {source} {dir}"));
        FileSystem {
            sandbox: self.clone(),
            dir: dir.to_owned(),
        }
    }

    /// Makes a block device of a file, which may come with options for `losetup`.
    #[track_caller]
    pub fn loop_device(&self, file: &str) -> LoopDevice {
        let path = self.sh(&format!("losetup --find --show {file}"));
        LoopDevice {
            sandbox: self.clone(),
            path: path.trim().to_owned(),
        }
    }
}

impl FileSystem {
    /// Unmounts the file system, which must succeed.
    #[track_caller]
    pub fn unmount(self) {
        self.sandbox.sh(&format!("umount {}", self.dir));
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        if self.sandbox.is_mounted(&self.dir) {
            self.sandbox
                .clean_up(&format!("umount --lazy {}", self.dir));
        }
    }
}

impl LoopDevice {
    /// The device's path, such as `/dev/loop3`.
    pub fn path(&self) -> &str {
        &self.path
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        self.sandbox
            .clean_up(&format!("losetup --detach {}", self.path));
    }
}

/// Bytes that look random, and are the same for the same seed.
pub fn noise(seed: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.try_into().unwrap()];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Reads a range that must be there in full.
#[track_caller]
pub fn read_at(file: &File, offset: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.try_into().unwrap()];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

/// Like `assert_eq!`, but names the first difference instead of printing megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    if actual != expected {
        let at = actual
            .iter()
            .zip(expected)
            .take_while(|(a, b)| a == b)
            .count();
        panic!(
            "byte {at} is {:#04x}, not {:#04x}",
            actual[at], expected[at]
        );
    }
}
