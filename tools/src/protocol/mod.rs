//! The requests that a target's control socket takes, and its responses.
//!
//! A request is `{"v2":{"command":...}}`, and its error is `{"kind":...,"message":...}`. An upgrade
//! restarts nothing, so both ends also speak the first release's protocol: see [`v1`]. The status
//! request, `{"command":"status"}`, is the same in every version.

pub mod v1;
mod volume;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use farblock_common::nqn::Nqn;
use farblock_target::manager::{Change, Content, Origin, Taken};
use farblock_target::{
    ListenerStatus, SnapshotName, SnapshotStatus, TargetStatus, VolumeFault, VolumeStatus,
};
use serde::{Deserialize, Deserializer, Serialize};

pub use self::volume::{AllowedHosts, Authentication, Hosts, NewVolume, VolumeUpdate};
use crate::control::{self, RemoteError, TIMEOUT};
use crate::failure::{ErrorKind, Failure, Outcome};

/// A change to a running target. A volume is named by its short name or by its NQN.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Request {
    AddVolume {
        volume: Box<NewVolume>,
    },
    RemoveVolume {
        name: String,
        force: bool,
    },
    ResizeVolume {
        name: String,
        size: Option<u64>,
    },
    ClearFailedSync {
        name: String,
    },
    Reload,
    CreateVolume {
        volume: Box<NewVolume>,
        content: Content,
    },
    DeleteVolume {
        name: String,
        snapshots: bool,
    },
    ListVolumes,
    SetVolume {
        name: String,
        update: Box<VolumeUpdate>,
    },
    EvictHost {
        name: String,
        host: Nqn,
    },
    CreateSnapshot {
        name: SnapshotName,
        max_pause: Duration,
    },
    DeleteSnapshot {
        name: SnapshotName,
    },
    RollBack {
        name: SnapshotName,
    },
    ListSnapshots {
        volume: Option<String>,
    },
}

/// What a [`Request`] did. `config` is the target's configuration file, if it has one.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response {
    Added {
        volume: Box<VolumeStatus>,
        listeners: Vec<ListenerStatus>,
        hosts: AllowedHosts,
        config: Option<PathBuf>,
        /// False if the pool had the volume already.
        changed: bool,
    },
    Changed {
        volume: Box<VolumeStatus>,
        hosts: AllowedHosts,
        config: Option<PathBuf>,
    },
    Evicted {
        volume: Box<VolumeStatus>,
        host: Nqn,
        was_connected: bool,
    },
    /// A volume or a snapshot.
    Deleted {
        name: String,
        /// An image outside the pool.
        kept_image: Option<PathBuf>,
    },
    Volumes {
        volumes: Vec<VolumeStatus>,
    },
    Taken(Taken),
    RolledBack {
        volume: Box<VolumeStatus>,
        snapshot: SnapshotName,
    },
    Snapshots {
        snapshots: Vec<SnapshotStatus>,
        /// Why any others cannot be listed.
        errors: Vec<String>,
    },
    Removed {
        name: String,
        origin: Origin,
        /// The trouble that it had.
        #[serde(default)]
        trouble: Option<VolumeFault>,
        config: Option<PathBuf>,
    },
    Resized {
        volume: Box<VolumeStatus>,
    },
    Cleared {
        name: String,
        /// The trouble that it still has.
        #[serde(default)]
        trouble: Option<VolumeFault>,
    },
    Reloaded {
        config: Option<PathBuf>,
        changes: Vec<Change>,
        /// The keys whose new values take effect only at a restart.
        needs_restart: Vec<String>,
    },
}

/// What `farblock status` shows of a target.
#[derive(Debug, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub pid: u32,
    pub version: String,
    pub uptime_s: f64,
    pub control: PathBuf,
    pub config: Option<PathBuf>,
    /// The address of the metrics, if any. The outer `None` is from a target that does not say.
    #[serde(
        default,
        deserialize_with = "present",
        skip_serializing_if = "Option::is_none"
    )]
    #[expect(clippy::option_option, reason = "absent is not null")]
    pub metrics: Option<Option<SocketAddr>>,
    #[serde(flatten)]
    pub target: TargetStatus,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

/// A request of any version.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Envelope {
    /// Parsed later, so that a request which this version lacks still gets a typed error.
    V2 {
        v2: serde_json::Value,
    },
    V1(v1::Request),
}

/// The answer to a request of any version.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    Status(Box<ServiceStatus>),
    Change(ChangeReport),
}

/// What a target answers when it has made a change.
#[derive(Serialize)]
#[serde(untagged)]
pub enum ChangeReport {
    V2(Response),
    /// The lines to print.
    V1(Vec<String>),
}

/// The process id and the socket's path are those that the caller can use. A target in a container
/// knows others.
pub fn query_status(socket: &Path) -> Outcome<ServiceStatus> {
    let mut status: ServiceStatus = control::call(socket, &v1::Request::Status, Some(TIMEOUT))?;
    status.pid = control::server_pid(socket).unwrap_or(status.pid);
    if let Ok(ours) = socket.canonicalize()
        && status.control.canonicalize().ok().as_ref() != Some(&ours)
    {
        status.control = ours;
    }
    Ok(status)
}

/// Sends a request to a target of any version. There is no timeout, because allocating or syncing
/// an image can take any time.
pub fn send(socket: &Path, request: &Request) -> Outcome<ChangeReport> {
    let v2 = serde_json::to_value(request)?;
    match control::exchange(socket, &Envelope::V2 { v2 }, None)? {
        Ok(response) => Ok(ChangeReport::V2(response)),
        Err(error @ RemoteError::Typed { .. }) => Err(error.into()),
        // The first release cannot parse the envelope, so it has done nothing.
        Err(RemoteError::Text(_)) => {
            let too_old = || {
                Failure::new(
                    "the target is too old for this command or one of its options, such as --cache; restart it",
                )
            };
            let request = v1::Request::downgrade(request.clone());
            let request = request.ok_or_else(|| too_old().with_kind(ErrorKind::Unsupported))?;
            control::call(socket, &request, None).map(ChangeReport::V1)
        }
    }
}
