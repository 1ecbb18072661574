//! A volume's state under its mutex, and the rules by which its paths' states add up to it.

use std::time::Instant;

use super::namespaces::NamespaceTable;
use super::start::Identity;
use super::{ChannelId, PathId, PathState, QueueStatus};
use crate::{ConnectError, State, Status};

pub(crate) struct VolumeState {
    pub(super) paths: Vec<PathState>,
    pub namespaces: NamespaceTable,
    /// For each channel that has been opened, whether it is closed.
    pub(super) closed: Vec<bool>,
    /// What [`Self::state`] returns until every path is closed.
    pub(super) state: State,
    /// When the last active path stopped being so.
    pub(super) outage_since: Option<Instant>,
    pub(super) generation: Option<u32>,
    /// Counts the changes of `namespaces` and `generation`.
    pub(super) revision: u64,
    /// What the first path to answer has found.
    pub(super) identity: Option<Identity>,
    /// True once some path has been active.
    pub has_been_connected: bool,
    /// Why the first connection failed. The volume then closes.
    pub connect_error: Option<ConnectError>,
    /// True only in the simulator's test that a missing Fence is detected.
    pub skip_fence: bool,
    /// The same for Fence Path.
    pub skip_path_fence: bool,
}

impl VolumeState {
    pub(super) fn new(paths: usize, channels: u16, read_only: bool) -> Self {
        Self {
            paths: (0..paths).map(|_| PathState::new(channels)).collect(),
            namespaces: NamespaceTable::new(channels, read_only),
            closed: Vec::new(),
            state: State::Connecting,
            outage_since: None,
            generation: None,
            revision: 0,
            identity: None,
            has_been_connected: false,
            connect_error: None,
            skip_fence: false,
            skip_path_fence: false,
        }
    }

    pub fn path(&mut self, path: PathId) -> &mut PathState {
        &mut self.paths[path.0]
    }

    pub fn paths(&self) -> &[PathState] {
        &self.paths
    }

    pub fn state(&self) -> State {
        let is_closed = self.paths.iter().all(|path| path.state() == State::Closed);
        if is_closed { State::Closed } else { self.state }
    }

    /// The generation of the session's last claim, which is 0 if its target took none. `None` until
    /// the session has been a writer.
    pub fn generation(&self) -> Option<u32> {
        self.generation
    }

    /// See [`Survey::revision`](super::Survey::revision).
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The volume is connected while any path is, and displaced for good once one has found it so.
    pub fn set_path_state(&mut self, path: PathId, state: State, now: Instant) {
        self.paths[path.0].set_state(state);
        let is_connected = self.paths.iter().any(|it| it.state() == State::Connected);
        self.has_been_connected |= is_connected;
        match self.state {
            State::Displaced => {}
            _ if state == State::Displaced => (self.state, self.outage_since) = (state, None),
            _ if is_connected => (self.state, self.outage_since) = (State::Connected, None),
            State::Connected => self.begin_outage(now),
            State::Connecting => self.end_start_without_active_path(now),
            _ => {}
        }
    }

    pub(super) fn begin_outage(&mut self, now: Instant) {
        (self.state, self.outage_since) = (State::Reconnecting, Some(now));
    }

    /// Since when requests have waited for a path, unless they fail by now.
    pub fn outage_since(&self) -> Option<Instant> {
        self.outage_since
    }

    /// Makes requests fail until a path is active. Returns false if the outage has ended meanwhile.
    pub fn time_out(&mut self, since: Instant) -> bool {
        let is_due = self.outage_since.take_if(|it| *it == since).is_some();
        if is_due {
            self.state = State::Failed;
        }
        is_due
    }

    /// Takes I/O off a path that has failed a command with an ANA status, until its next survey.
    pub fn suspend(&mut self, path: PathId, now: Instant) {
        if self.paths[path.0].is_active() {
            self.set_path_state(path, State::Standby, now);
            self.paths[path.0].request_survey();
        }
    }

    /// True if no channel has yet to notice that a path is no longer active.
    pub fn have_channels_settled(&self) -> bool {
        (self.paths.iter()).all(|path| path.is_active() || !path.has_submitter())
    }

    /// Records that a channel has finished its requests and its last flush.
    pub fn close_channel(&mut self, channel: ChannelId) {
        self.closed[channel.index()] = true;
    }

    /// Records that a channel no longer exists, so that nothing waits for it.
    pub fn remove_channel(&mut self, channel: ChannelId) {
        self.close_channel(channel);
        for path in &mut self.paths {
            path.set_queue_status(channel, QueueStatus::Removed);
        }
    }

    /// Brings a status up to date. It describes the connection of the first active path in the best
    /// ANA state, and keeps that of the last such path during an outage.
    pub(super) fn report(&self, status: &mut Status) {
        (status.state, status.namespaces) = (self.state(), self.namespaces.public());
        if let Some(identity) = &self.identity {
            status.nqn.clone_from(&identity.subsystem);
        }
        for (path, shown) in self.paths.iter().zip(&mut status.paths) {
            path.report(shown);
        }
        let active = self.paths.iter().filter(|path| path.is_active());
        if let Some(best) = active.min_by_key(|path| path.ana_state().map(|state| state as u8)) {
            best.report_connection(status);
        }
    }
}
