//! How a command fails: one line, and an exit status.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::output::{self, Escaped};

/// The result of a command.
pub type Outcome<T = ()> = Result<T, Failure>;

/// The category of a [`Failure`], for programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorKind {
    /// The command line makes no sense.
    Usage,
    /// No such target or mount runs.
    NotRunning,
    /// The configuration file is missing or invalid.
    Config,
    /// An image cannot be opened, resized or synced.
    Image,
    /// A secret cannot be read, or is not acceptable.
    Secret,
    /// A volume's name or settings are invalid, or do not suit the listeners.
    InvalidVolume,
    /// Another volume has the name, the NQN or the UUID.
    VolumeExists,
    NoSuchVolume,
    VolumeInUse,
    NoSuchSnapshot,
    /// The volume cannot be deleted without its snapshots.
    HasSnapshots,
    /// The target has no pool, or the volume is not one of those that the command is for.
    NotInPool,
    /// Ceph, its libraries or its configuration cannot be used.
    Ceph,
    /// The pool cannot be read or changed.
    Pool,
    /// A record in the pool is damaged, or of a later version.
    Damaged,
    /// A snapshot of a volume in use needs reflinks.
    NoReflinks,
    /// A snapshot would pause the volume for too long.
    LongPause,
    /// A file system or a destination lacks space.
    NoSpace,
    /// The destination of a copy holds data.
    WouldOverwrite,
    /// A read, a write or a flush has failed.
    Io,
    /// The target cannot be reached, or the connection to it has broken.
    Unreachable,
    /// The target does not admit this host.
    NotAllowed,
    /// DH-HMAC-CHAP has failed.
    Authentication,
    /// A listener cannot be bound.
    Listen,
    /// A limit of farblock or of the machine is reached.
    Limit,
    /// A disk does not complete its operations.
    Stalled,
    /// The process or the target lacks what the request needs.
    Unsupported,
    /// The kernel has no ublk driver, or one that is too old.
    NoUblk,
    /// The user may not use the ublk driver.
    NotPermitted,
    NoSuchDevice,
    DeviceInUse,
    /// Any other, including the kinds of later versions.
    #[serde(other)]
    Other,
}

/// Why a command failed. Any error converts into one, and should name the cause and the cure.
#[derive(Clone, Debug)]
pub struct Failure {
    kind: ErrorKind,
    message: String,
    status: u8,
}

impl Failure {
    /// The command was understood, and failed.
    pub fn new(message: impl Display) -> Self {
        Self {
            kind: ErrorKind::Other,
            message: message.to_string(),
            status: 1,
        }
    }

    /// The command line makes no sense.
    pub fn usage(message: impl Display) -> Self {
        Self::new(message)
            .with_status(2)
            .with_kind(ErrorKind::Usage)
    }

    /// The same failure, for a caller that expects other statuses than ours.
    pub fn with_status(self, status: u8) -> Self {
        Self { status, ..self }
    }

    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same failure, as `prefix: message`.
    pub fn prefixed(self, prefix: impl Display) -> Self {
        let message = format!("{prefix}: {}", self.message);
        Self { message, ..self }
    }

    /// Prints the line, and with `--json` the error too. Gives the status to exit with.
    pub fn report(&self) -> u8 {
        output::note(self);
        output::report_error(
            &serde_json::json!({"error": {"kind": self.kind, "message": self.message}}),
        );
        self.exit_code()
    }

    pub fn exit_code(&self) -> u8 {
        self.status
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Escaped(&self.message).fmt(f)
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

/// Says what was being done when an error happened.
pub trait Context<T> {
    /// Fails with `what: error`.
    fn context(self, what: impl Display) -> Outcome<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Outcome<T> {
        self.map_err(|error| Failure::new(format_args!("{what}: {error}")))
    }
}
