//! A running `farblock mount`.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use serde_json::Value;

use crate::{Counters, Process, Sandbox, control, wait_until, within};

/// A mounted volume. Dereferences to its [`Process`].
pub struct Mount {
    process: Process,
    sandbox: Sandbox,
    dir: String,
    command: String,
    volume: String,
}

/// Whether the kernel has FUSE over io_uring switched on. Every mount must then use it.
pub fn has_fuse_uring() -> bool {
    farblock_initiator::fuse::is_uring_enabled() == Some(true)
}

impl Sandbox {
    /// Runs `farblock mount -f` on a new folder, and waits until the volume is there. In the lab the
    /// connection crosses the cable. Where the URL names no volume, it is taken to be `disk`.
    #[track_caller]
    pub fn mount(&self, url: &str, options: &str) -> Mount {
        let dir = self.fresh_name("vol");
        self.create_dir(&dir);
        let command = format!(
            "farblock mount {url} {dir} -f {} {options}",
            self.across_cable(url)
        );
        let volume = url.split('/').nth(3).filter(|volume| !volume.is_empty());
        let volume = volume
            .and_then(|nqn| nqn.rsplit(':').next())
            .unwrap_or("disk");
        let mount = Mount {
            process: self.spawn(&command),
            sandbox: self.clone(),
            dir,
            command,
            volume: volume.to_owned(),
        };
        mount.wait_until_usable();
        // The first release does not say.
        if let Some(transport) = mount.status()["fuse_transport"].as_str() {
            let wants_uring =
                has_fuse_uring() && !options.replace('_', "-").contains("no-fuse-uring");
            assert_eq!(transport, if wants_uring { "io_uring" } else { "device" });
        }
        mount
    }
}

impl Mount {
    #[track_caller]
    fn wait_until_usable(&self) {
        // A killed mount stays in the table, so the process must also respond.
        wait_until("the mount", || {
            assert!(self.is_running(), "the mount has ended");
            self.sandbox.is_mounted(&self.dir) && self.try_status().is_ok()
        });
    }

    /// Kills the process if it still runs, and runs the same command again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.end();
        self.process = self.sandbox.spawn(&self.command);
        self.wait_until_usable();
    }

    /// The mount point, relative to the sandbox.
    pub fn dir(&self) -> &str {
        &self.dir
    }

    /// The volume's file, relative to the sandbox.
    pub fn file(&self) -> String {
        format!("{}/{}", self.dir, self.volume)
    }

    /// The volume's file, as a full path.
    pub fn path(&self) -> PathBuf {
        self.sandbox.path(self.file())
    }

    /// Opens the volume for reading and writing, and runs `work` on it under a deadline.
    #[track_caller]
    pub fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> T + Send + 'static,
    ) -> T {
        let path = self.path();
        within("I/O on the mounted file", move || {
            work(&File::options().read(true).write(true).open(path).unwrap())
        })
    }

    /// The mount's status, as `farblock status --json` prints it.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.try_status().expect("the mount gave no status")
    }

    fn try_status(&self) -> io::Result<Value> {
        let mount_point = self.sandbox.path(&self.dir);
        control::status(&control::mount_socket(
            self.sandbox.runtime_dir(),
            &mount_point,
        ))
    }

    /// Waits until the mount's paths are in these states.
    #[track_caller]
    pub fn wait_for_paths(&self, states: &[&str]) {
        wait_until(&format!("the paths to be {states:?}"), || {
            let status = self.status();
            let paths = status["paths"].as_array().unwrap().iter();
            paths.map(|path| &path["state"]).eq(states)
        });
    }

    /// The mount's current counters.
    #[track_caller]
    pub fn counters(&self) -> Counters {
        Counters::of(&self.status())
    }

    /// Runs `farblock unmount`. That command and the mount's process must both exit with 0.
    #[track_caller]
    pub fn unmount(mut self) {
        self.sandbox.sh(&format!("farblock unmount {}", self.dir));
        assert!(!self.sandbox.is_mounted(&self.dir), "still mounted");
        self.process.wait().succeeded();
    }
}

impl Deref for Mount {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Mount {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
