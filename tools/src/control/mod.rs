//! The control socket of a target, a mount or a device.
//!
//! A client sends one line of JSON, such as `{"command":"status"}`, and gets one line back:
//! `{"ok":...}` or `{"error":...}`. Only the socket's owner and root are answered.

mod paths;
mod server;

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{Mode, OFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::{Context, ErrorKind as FailureKind, Failure, Outcome};

pub use paths::{
    ProcessKind, device_file, files, find_mount, live_sockets, mount_point, new_mount_socket,
    new_target_socket,
};
pub use server::{Server, check_socket_path};

/// How long to wait for a process that has only to look something up.
pub const TIMEOUT: Duration = Duration::from_secs(10);

const MAX_LINE_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reply<T> {
    Ok(T),
    Error(RemoteError),
}

/// Why a process has refused a request.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum RemoteError {
    Typed {
        kind: FailureKind,
        message: String,
    },
    /// The only form that the first release's commands can read.
    Text(String),
}

impl RemoteError {
    pub fn typed(failure: Failure) -> Self {
        let (kind, message) = (failure.kind(), failure.to_string());
        Self::Typed { kind, message }
    }
}

impl From<Failure> for RemoteError {
    fn from(failure: Failure) -> Self {
        Self::Text(failure.to_string())
    }
}

impl From<RemoteError> for Failure {
    fn from(error: RemoteError) -> Self {
        match error {
            RemoteError::Typed { kind, message } => Self::new(message).with_kind(kind),
            RemoteError::Text(message) => Self::new(message),
        }
    }
}

/// Sends a request and waits for its answer: for `timeout`, or for as long as the process lives.
pub fn call<T: DeserializeOwned>(
    socket: &Path,
    request: &impl Serialize,
    timeout: Option<Duration>,
) -> Outcome<T> {
    Ok(exchange(socket, request, timeout)??)
}

/// Like [`call`], but tells a refusal from a failure to get an answer.
pub fn exchange<T: DeserializeOwned>(
    socket: &Path,
    request: &impl Serialize,
    timeout: Option<Duration>,
) -> Outcome<Result<T, RemoteError>> {
    let round_trip = || {
        let stream = connect(socket, TIMEOUT)?;
        stream.set_read_timeout(timeout)?;
        send(&stream, request)?;
        receive(&stream)
    };
    let line = round_trip().map_err(|error| io_failure(socket, &error))?;
    let unreadable = "cannot read the answer; is another version of farblock running?";
    Ok(match serde_json::from_str(&line).context(unreadable)? {
        Reply::Ok(answer) => Ok(answer),
        Reply::Error(error) => Err(error),
    })
}

/// The id that the process behind a socket has in the caller's PID namespace, if it has one there.
pub fn server_pid(socket: &Path) -> Option<u32> {
    let credentials = getsockopt(&connect(socket, TIMEOUT).ok()?, PeerCredentials).ok()?;
    u32::try_from(credentials.pid()).ok().filter(|&pid| pid > 0)
}

fn io_failure(socket: &Path, error: &io::Error) -> Failure {
    let socket = socket.display();
    let kind = match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => FailureKind::NotRunning,
        ErrorKind::WouldBlock | ErrorKind::TimedOut => FailureKind::Stalled,
        _ => FailureKind::Other,
    };
    Failure::new(match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            format!("nothing listens on {socket}; `farblock status` lists what runs")
        }
        ErrorKind::PermissionDenied => {
            format!("{socket} belongs to another user; run this as that user, or as root")
        }
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("the process behind {socket} does not answer; see whether it is stopped")
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            format!("the process behind {socket} left without answering; see its log")
        }
        _ => format!("cannot use {socket}: {error}"),
    })
    .with_kind(kind)
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

fn receive(stream: &UnixStream) -> io::Result<String> {
    let mut line = String::new();
    match BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        _ => Ok(line),
    }
}

fn new_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC;
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

fn connect(path: &Path, timeout: Duration) -> io::Result<UnixStream> {
    let socket = new_socket()?;
    // This bounds `connect` too, which waits while a stopped process's backlog is full.
    set_socket_timeout(&socket, Timeout::Send, Some(timeout))?;
    with_address(path, |address| rustix::net::connect(&socket, address))?;
    Ok(socket.into())
}

fn is_socket(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|found| found.file_type().is_socket())
}

/// Whether this is a socket that a dead process left behind.
fn is_stale(path: &Path) -> bool {
    let refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
    is_socket(path) && connect(path, Duration::from_millis(100)).is_err_and(refused)
}

/// An address holds only 108 bytes, so a longer path is reached through its open directory.
fn with_address(
    path: &Path,
    act: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> io::Result<()> {
    let address = SocketAddrUnix::new(path);
    let (Err(_), Some(parent), Some(name)) = (&address, path.parent(), path.file_name()) else {
        return Ok(act(&address?)?);
    };
    let parent = rustix::fs::open(parent, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short = Path::new("/proc/self/fd")
        .join(parent.as_raw_fd().to_string())
        .join(name);
    Ok(act(&SocketAddrUnix::new(short)?)?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::UnixListener;

    use super::*;

    fn halver(path: &Path) -> Outcome<Server> {
        Server::start(path, |n: u32| match n % 2 {
            0 => Ok(n / 2),
            _ => Err(Failure::new("odd").into()),
        })
    }

    fn half(path: &Path, n: u32) -> Result<u32, String> {
        call(path, &n, Some(TIMEOUT)).map_err(|failure| failure.to_string())
    }

    #[test]
    fn answers_and_failures_get_past_a_stuck_client() {
        let directory = tempfile::tempdir().unwrap();
        let deep = directory.path().join("d".repeat(200));
        fs::create_dir(&deep).unwrap();
        let path = deep.join("control");
        let server = halver(&path).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        let _stuck = connect(&path, TIMEOUT).unwrap();
        assert_eq!(half(&path, 8), Ok(4));
        assert_eq!(half(&path, 7), Err("odd".into()));
        drop(server);
        assert!(half(&path, 8).unwrap_err().starts_with("nothing listens"));
    }

    #[test]
    fn only_a_stale_socket_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let [socket, file] = ["socket", "file"].map(|name| directory.path().join(name));
        drop(UnixListener::bind(&socket).unwrap());
        let _server = halver(&socket).unwrap();
        assert!(halver(&socket).is_err());
        assert_eq!(half(&socket, 2), Ok(1));

        fs::write(&file, "precious").unwrap();
        assert!(halver(&file).is_err());
        assert_eq!(fs::read(&file).unwrap(), b"precious");
    }
}
