//! The command line of `farblock snapshot`.

use std::time::Duration;

use farblock_common::units::parse_duration;
use farblock_target::SnapshotName;

use super::TargetSelector;
use crate::failure::Outcome;
use crate::protocol::Request;

#[derive(Debug, clap::Args)]
#[command(arg_required_else_help = false)]
#[command(after_help = "A host mounts a snapshot, read-only, as URL/VOLUME@SNAPSHOT.")]
pub struct SnapshotArgs {
    #[command(subcommand)]
    command: SnapshotCommand,
    #[command(flatten)]
    selector: TargetSelector,
}

#[derive(Debug, clap::Args)]
struct Snapshot {
    /// The volume, and the snapshot's own name.
    #[arg(value_name = "VOLUME@SNAPSHOT")]
    name: SnapshotName,
}

#[derive(Debug, clap::Subcommand)]
enum SnapshotCommand {
    /// Keep a volume's contents as they are now. A snapshot that exists is left as it is.
    ///
    /// On XFS and btrfs, the volume's hosts pause for a moment. Elsewhere it must have none.
    Create {
        #[command(flatten)]
        snapshot: Snapshot,
        /// Refuse if the number of the image's extents predicts a longer pause. Hosts time out at 30 s.
        #[arg(long, value_name = "DURATION", default_value = "10", value_parser = parse_duration)]
        max_pause: Duration,
    },
    /// Delete a snapshot that no host has mounted. Its clones stay.
    Delete(Snapshot),
    /// Give a volume that has no host the contents of its snapshot. What it holds now is lost.
    Rollback(Snapshot),
    /// List the snapshots.
    List {
        /// Only this volume's.
        volume: Option<String>,
    },
}

pub fn run(args: SnapshotArgs) -> Outcome {
    args.selector.send(&match args.command {
        SnapshotCommand::Create {
            snapshot,
            max_pause,
        } => Request::CreateSnapshot {
            name: snapshot.name,
            max_pause,
        },
        SnapshotCommand::Delete(Snapshot { name }) => Request::DeleteSnapshot { name },
        SnapshotCommand::Rollback(Snapshot { name }) => Request::RollBack { name },
        SnapshotCommand::List { volume } => Request::ListSnapshots { volume },
    })
}
