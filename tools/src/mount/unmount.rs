//! `farblock unmount`: ends a mount, and waits for the result of its last flush.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use farblock_initiator::fuse;

use super::Query;
use crate::control::{self, PROMPTLY};
use crate::failure::Outcome;
use crate::output;

/// After this long, the user is told what the wait is for.
const LONG_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct Unmount {
    /// The mount point.
    #[arg(value_name = "DIR")]
    directory: PathBuf,

    /// Fail all I/O that is waiting, and unmount even if the file is open or the target is away.
    #[arg(short, long)]
    force: bool,
}

impl Unmount {
    pub fn run(self) -> Outcome {
        let Self { directory, force } = self;
        let socket = match control::find_mount(&directory) {
            Ok(socket) => socket,
            Err(_) if fuse::remove_dead_mount(&control::mount_point(&directory)?)? => {
                output::note(
                    "the mount's process had died; writes since the last flush may not be durable",
                );
                return Ok(());
            }
            Err(failure) => return Err(failure),
        };
        if !force {
            let _ = thread::Builder::new().spawn(|| {
                thread::sleep(LONG_WAIT);
                output::note(
                    "waiting for the target to flush; `farblock unmount --force` gives up",
                );
            });
        }
        let trouble: Option<String> = control::ask(
            &socket,
            &Query::Unmount { force },
            force.then_some(PROMPTLY),
        )?;
        trouble.into_iter().for_each(output::note);
        Ok(())
    }
}
