//! A session's status, readable from any thread.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use farblock_common::counters::Stats;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{AnaState, Counters, DeviceInUse, ExtensionsInUse, Histogram, Nqn, Url};

/// An NVMe namespace. A farblock volume has one, and other targets may have several.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Namespace {
    /// The namespace id (NSID).
    pub id: u32,
    /// A name that is safe for a file: the NQN's last part, with `.ID` after all but the first.
    pub name: String,
    /// The size in bytes, which can grow.
    pub size: u64,
    /// The logical block size in bytes.
    pub block_size: u32,
    /// Whether writes are refused, by the target or by [`Options::read_only`](crate::Options).
    pub read_only: bool,
    /// The namespace's UUID, if it has one.
    pub uuid: Option<Uuid>,
    /// Whether the target reports that the data is in memory only, and is lost when its machine
    /// stops.
    pub in_memory: bool,
    /// Whether the target reports that other hosts may write it while this session is connected.
    #[serde(default)]
    pub shared_writable: bool,
}

/// The state of a session, or of one of its paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum State {
    /// The first connection has not been made yet.
    Connecting,
    /// Requests are being served.
    Connected,
    /// The connection was lost. A session's requests wait, as they do if every path is a standby.
    Reconnecting,
    /// The path is connected and carries no I/O, because of its ANA state or its cache. A session is
    /// never in this state.
    Standby,
    /// The loss timeout has passed, and requests fail. Attempts to reconnect continue.
    Failed,
    /// The connection was lost, and the volume has since had another host, or been rolled back. Every
    /// request fails from now on, so that this session's old writes cannot land over other data.
    Displaced,
    /// The session has ended.
    Closed,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Connecting => "connecting",
            Self::Connected => "connected",
            Self::Reconnecting => "reconnecting",
            Self::Standby => "standby",
            Self::Failed => "failed",
            Self::Displaced => "displaced",
            Self::Closed => "closed",
        })
    }
}

/// A snapshot of one of a session's paths.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PathStatus {
    /// The URL that the path connects to.
    pub url: Url,
    /// The path's state, which is never [`State::Failed`].
    pub state: State,
    /// The best of its namespaces' ANA states, while it is connected to a target that reports them.
    pub ana_state: Option<AnaState>,
    /// Why the path was last lost or refused.
    pub last_error: Option<String>,
}

/// A snapshot of a session. With several paths, what concerns one connection is that of the first
/// connected path in the best ANA state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The URL that the session was given.
    pub url: Url,
    /// The address of the last connection. It is not one of the URL's if the target has referred
    /// the session to another.
    #[serde(default)]
    pub address: Option<Url>,
    /// The subsystem NQN. Until the first connection is made, this is the discovery NQN.
    pub nqn: Nqn,
    /// The host NQN.
    pub host_nqn: Nqn,
    /// The state of the connection.
    pub state: State,
    /// The path of `url`, and then those of [`Options::paths`](crate::Options).
    #[serde(default)]
    pub paths: Vec<PathStatus>,
    /// Why the connection was last lost, or why the last attempt to reconnect failed.
    pub last_error: Option<String>,
    /// True if, at the last connection, another session with the same host NQN could write a volume
    /// that is not shared.
    #[serde(default)]
    pub other_writer: bool,
    /// How many I/O queues the target granted.
    pub io_queues: u16,
    /// The number of entries in each I/O queue.
    pub queue_size: u16,
    /// The extensions in use.
    pub extensions: ExtensionsInUse,
    /// The RDMA device of the last connection.
    #[serde(default)]
    pub device: Option<DeviceInUse>,
    /// The volume's namespaces.
    pub namespaces: Vec<Namespace>,
    /// The bytes of storage that the volume took a few seconds ago, if its target says so.
    #[serde(default)]
    pub allocated: Option<u64>,
    /// The work done on the I/O queues so far.
    pub counters: Counters,

    /// The latency of I/O commands, from submission to completion.
    pub latency: Histogram,
}

/// A handle to a session's status that any thread can use, and that outlives the session.
#[derive(Clone, Debug)]
#[doc(alias = "StatusHandle")]
pub struct Monitor {
    /// One for each channel, so that every counter has a single writer.
    stats: Arc<[Arc<Stats>]>,
    status: Arc<Mutex<Status>>,
}

impl Monitor {
    pub(crate) fn new(urls: &[Url], host_nqn: Nqn, channels: u16) -> Self {
        let path = |url: &Url| PathStatus {
            url: url.clone(),
            state: State::Connecting,
            ana_state: None,
            last_error: None,
        };
        let status = Status {
            url: urls[0].clone(),
            paths: urls.iter().map(path).collect(),
            nqn: Nqn::discovery(),
            host_nqn,
            state: State::Connecting,
            address: None,
            last_error: None,
            other_writer: false,
            io_queues: 0,
            queue_size: 0,
            extensions: ExtensionsInUse::default(),
            device: None,
            namespaces: Vec::new(),
            allocated: None,
            counters: Counters::default(),

            latency: Histogram::default(),
        };
        Self {
            stats: (0..channels).map(|_| Arc::default()).collect(),
            status: Arc::new(Mutex::new(status)),
        }
    }

    /// The current status.
    pub fn status(&self) -> Status {
        let mut latency = Histogram::default();
        for stats in &*self.stats {
            latency += stats.latency.histogram();
        }
        Status {
            counters: self.counters(),

            latency,
            ..self.lock().clone()
        }
    }

    /// The counters alone, without a lock or an allocation.
    pub fn counters(&self) -> Counters {
        let mut total = Counters::default();
        for stats in &*self.stats {
            total += stats.counters();
        }
        total
    }

    /// Each thread's part of [`Self::counters`].
    #[doc(hidden)]
    pub fn counters_by_thread(&self) -> impl Iterator<Item = Counters> {
        self.stats.iter().map(|stats| stats.counters())
    }

    /// The counters that only this channel's thread may raise.
    pub(crate) fn channel_stats(&self, channel: usize) -> Arc<Stats> {
        Arc::clone(&self.stats[channel])
    }

    /// No channel raises this counter, and the status lock serializes the controllers that do.
    pub(crate) fn record_reconnect(&self) {
        let _status = self.lock();
        self.stats[0].reconnects.increment();
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
