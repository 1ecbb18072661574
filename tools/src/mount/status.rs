//! What a mount says of itself.

use std::path::Path;

use farblock_common::shell::Word;
use farblock_common::units::format_size;
use farblock_initiator::fuse::FuseTransport;
use farblock_initiator::{Counters, Monitor, Namespace, PathStatus, State, Status, Url};
use serde::{Deserialize, Serialize};

use super::MountRequest;
use crate::control::{self, TIMEOUT};
use crate::failure::Outcome;
use crate::{discover, output};

/// A mount at one moment.
#[derive(Debug, Serialize, Deserialize)]
pub struct MountStatus {
    pub directory: String,
    pub pid: u32,
    pub uptime_s: f64,
    #[serde(default)]
    pub fuse_transport: FuseTransport,
    #[serde(flatten)]
    pub session: Status,
    #[serde(default)]
    pub threads: Vec<ThreadStatus>,
}

/// One of a mount's or a device's I/O threads.
#[derive(Debug, Serialize, Deserialize)]
pub struct ThreadStatus {
    pub counters: Counters,
}

impl ThreadStatus {
    pub fn all(monitor: &Monitor) -> Vec<Self> {
        let counters = monitor.counters_by_thread();
        counters.map(|counters| Self { counters }).collect()
    }
}

/// Asks the mount on a directory.
pub fn query_directory(directory: &Path) -> Outcome<MountStatus> {
    query(&control::find_mount(directory)?)
}

/// Asks the mount behind a control socket.
pub fn query(socket: &Path) -> Outcome<MountStatus> {
    let status: MountStatus = control::call(socket, &MountRequest::Status, Some(TIMEOUT))?;
    let pid = control::server_pid(socket).unwrap_or(status.pid);
    Ok(MountStatus { pid, ..status })
}

/// The status as text.
pub fn render(mount: &MountStatus) -> String {
    let uptime = output::uptime(mount.uptime_s);
    let title = format!("{} (process {}, up {uptime})", mount.directory, mount.pid);
    let threads = format!(
        "{}, by {}",
        mount.threads.len().max(1),
        mount.fuse_transport
    );
    let rows =
        [("mount", title)]
            .into_iter()
            .chain(session_rows(&mount.session, "  file", threads));
    output::table(rows.map(|(name, value)| [name.into(), value]))
}

/// The rows that a mount and a device have in common. Each namespace's is called `label`.
pub fn session_rows(
    session: &Status,
    label: &'static str,
    threads: String,
) -> Vec<(&'static str, String)> {
    let state = match (session.state, &session.last_error) {
        (state, Some(error)) if state != State::Connected => format!("{state}: {error}"),
        (state, _) => state.to_string(),
    };
    let head = [
        ("  url", Word(&session.url).to_string()),
        (
            "  address",
            session.address.as_ref().map_or("-".into(), Url::to_string),
        ),
        ("  state", state),
        ("  nqn", session.nqn.to_string()),
        ("  host", session.host_nqn.to_string()),
    ];
    let is_plain = matches!(&session.paths[..], [only] if only.ana_state.is_none());
    let paths = (session.paths.iter().filter(|_| !is_plain)).map(|it| ("  path", path(it)));
    let files = session
        .namespaces
        .iter()
        .map(|namespace| (label, file(namespace)));
    let negotiated = [
        (
            "  queues",
            format!("{} of {} entries", session.io_queues, session.queue_size),
        ),
        ("  threads", threads),
        ("  extensions", output::list(session.extensions.names())),
    ];
    let device = session
        .device
        .iter()
        .map(|it| ("  device", output::device(it)));
    let work = output::io_rows(&session.counters, &session.latency);
    head.into_iter()
        .chain(paths)
        .chain(files)
        .chain(negotiated)
        .chain(device)
        .chain(work)
        .collect()
}

fn path(path: &PathStatus) -> String {
    let (url, state) = (Word(&path.url), path.state);
    match (path.ana_state, &path.last_error) {
        (Some(ana), _) if state == State::Connected || !ana.is_usable() => {
            format!("{url} {state}, ANA {ana}")
        }
        (_, Some(error)) if state != State::Connected => format!("{url} {state}: {error}"),
        _ => format!("{url} {state}"),
    }
}

fn file(namespace: &Namespace) -> String {
    let facts = [
        Some(namespace.name.clone()),
        Some(format_size(namespace.size)),
        Some(format!("blocks of {}", namespace.block_size)),
        Some(discover::access(namespace.read_only)),
        namespace.in_memory.then(|| "in memory".into()),
        namespace.uuid.map(|uuid| format!("UUID {uuid}")),
    ];
    output::list(facts.into_iter().flatten())
}
