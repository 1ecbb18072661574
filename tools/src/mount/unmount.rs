//! `farblock unmount`: ends a mount, and waits for the result of its last flush.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use farblock_initiator::fuse;

use super::MountRequest;
use crate::control::{self, TIMEOUT};
use crate::failure::Outcome;
use crate::output;

/// After this long, the user is told what the wait is for.
const NOTICE_DELAY: Duration = Duration::from_secs(5);

#[derive(Debug, clap::Args)]
pub struct UnmountArgs {
    /// The mount point.
    #[arg(value_name = "DIR")]
    directory: PathBuf,

    /// Fail all I/O that is waiting, and unmount even if the file is open or the target is away.
    #[arg(short, long)]
    force: bool,
}

impl UnmountArgs {
    pub fn run(self) -> Outcome {
        let Self { directory, force } = self;
        let report = |warning: Option<&str>| {
            warning.into_iter().for_each(output::note);
            let (directory, warnings) = (directory.to_string_lossy(), warning.as_slice());
            output::report_json(&serde_json::json!({"directory": directory, "warnings": warnings}))
        };
        let socket = match control::find_mount(&directory) {
            Ok(socket) => socket,
            Err(_) if fuse::remove_dead_mount(&control::mount_point(&directory)?)? => {
                return report(Some(
                    "the mount's process had died; writes since the last flush may not be durable",
                ));
            }
            Err(failure) => return Err(failure),
        };
        if !force {
            let _ = thread::Builder::new().spawn(|| {
                thread::sleep(NOTICE_DELAY);
                output::note(
                    "waiting for the target to flush; `farblock unmount --force` gives up",
                );
            });
        }
        let warning: Option<String> = control::call(
            &socket,
            &MountRequest::Unmount { force },
            force.then_some(TIMEOUT),
        )?;
        report(warning.as_deref())
    }
}
