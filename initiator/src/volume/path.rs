//! How a path's controller and the channels agree on connecting, losing and fencing it.
//!
//! 1. The controller waits until no channel has queues on the path. It then connects, fences, and
//!    publishes an [`Association`].
//! 2. Each channel joins the association and connects its I/O queues.
//! 3. When all have, the controller applies its [`Survey`](super::Survey), which makes the path active
//!    or a standby. Channels submit commands only on an active path, and each later survey or an ANA
//!    status may change which it is.
//! 4. The first error on any queue withdraws the association. Each channel stops, rewinds its jobs,
//!    reports whether it had writes in flight, and drains its queues. Then step 1 repeats.
//! 5. Those writes wait until the association has been fenced: by step 1, or through another path.
//!
//! The wait in step 1 ensures that every write completion of the lost controller has been counted
//! before the cache epochs are compared, and that every write in flight is known before the fence.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farblock_common::memory::CacheAligned;
use farblock_common::wire::extensions::{Access, Extensions};

use super::{ChannelId, RangeLock};
use crate::admin::{ControllerInfo, NamespaceInfo};
use crate::{AnaState, ConnectError, ExtensionsInUse, PathStatus, State, Status, Url};

/// A path's index in its volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathId(pub(crate) usize);

/// Names one controller in the succession of a path's controllers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AssociationId {
    pub path: PathId,
    /// Increases with each attempt to connect the path.
    pub generation: u32,
}

/// An association between this host and a controller that is ready for I/O queues.
pub(crate) struct Association {
    pub id: AssociationId,
    pub controller: ControllerInfo,
    created: Instant,
    /// For each channel, when a command last completed on its queues, in ns since `created`.
    last_responses: Box<[CacheAligned<AtomicU64>]>,
}

impl Association {
    pub fn new(id: AssociationId, controller: ControllerInfo, channels: u16, now: Instant) -> Self {
        Self {
            id,
            controller,
            created: now,
            last_responses: (0..channels).map(|_| CacheAligned::default()).collect(),
        }
    }

    pub fn record_response(&self, channel: ChannelId, now: Instant) {
        let nanos = u64::try_from((now - self.created).as_nanos()).unwrap_or(u64::MAX);
        self.last_responses[channel.index()].0.store(nanos, Relaxed);
    }

    /// True if a command has completed on any I/O queue.
    pub fn has_responded(&self) -> bool {
        self.last_response() > self.created
    }

    /// When a command last completed on any I/O queue.
    pub fn last_response(&self) -> Instant {
        let nanos = self.last_responses.iter().map(|time| time.0.load(Relaxed));
        self.created + Duration::from_nanos(nanos.max().unwrap_or(0))
    }
}

/// The state of one channel's I/O queues on one path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueStatus {
    Disconnected,
    Connecting,
    /// The queues are open or draining. The channel submits nothing, and counts no write that completes.
    Idle,
    /// The channel takes the path to be active.
    Submitting,
    /// The channel has been dropped.
    Removed,
}

/// Writes that were in flight on a lost controller, and that the target may still execute.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnfencedWrites {
    pub association: AssociationId,
    /// When that controller's Keep Alive Timer is certain to have expired.
    pub until: Instant,
    /// That controller's address, if it was given the session id. A Fence command at the same address
    /// then ends it. Another address may be another machine's.
    pub fenceable_at: Option<SocketAddr>,
    /// True if a Fence Path on another path can name that controller.
    pub has_label: bool,
}

pub(crate) struct PathState {
    /// [`State::Connected`] if channels may submit commands on `association`.
    state: State,
    association: Option<Arc<Association>>,
    /// The one-sided access that all of the association's I/O queues have.
    access: Access,
    /// By NSID, as of the association's last survey.
    ana_states: Vec<(u32, AnaState)>,
    /// True if the controller must survey the volume again.
    wants_survey: bool,
    /// True once the path has been found to lead to the volume.
    pub(super) has_answered: bool,
    /// From the path's last claim.
    pub(super) has_other_writer: bool,
    /// Why the path was last lost or refused.
    pub last_error: Option<ConnectError>,
    /// The error with which a channel withdrew the association.
    error: Option<ConnectError>,
    /// By channel.
    queues: Vec<QueueStatus>,
    /// The last live association, and when the last thread stopped sending on it.
    lost: Option<(Arc<Association>, Instant)>,
    has_unfenced_writes: bool,
    /// No controller of this generation, or of an earlier one, can execute a write any more.
    fenced_generation: u32,
    /// The range locks of unfenced writes whose jobs have ended, each with its generation.
    unfenced_locks: Vec<(u32, RangeLock)>,
}

impl PathState {
    pub(super) fn new(channels: u16) -> Self {
        Self {
            state: State::Connecting,
            association: None,
            access: Access::empty(),
            ana_states: Vec::new(),
            wants_survey: false,
            has_answered: false,
            has_other_writer: false,
            last_error: None,
            error: None,
            queues: vec![QueueStatus::Disconnected; channels.into()],
            lost: None,
            has_unfenced_writes: false,
            fenced_generation: 0,
            unfenced_locks: Vec::new(),
        }
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub(super) fn set_state(&mut self, state: State) {
        self.state = state;
    }

    /// True if no channel has queues on the path.
    pub fn is_drained(&self) -> bool {
        let is_drained =
            |status| matches!(status, QueueStatus::Disconnected | QueueStatus::Removed);
        self.queues.iter().copied().all(is_drained)
    }

    pub fn publish(&mut self, association: Arc<Association>) {
        debug_assert!(self.is_drained());
        (self.association, self.access) = (Some(association), Access::all());
    }

    pub fn has_association(&self) -> bool {
        self.association.is_some()
    }

    /// Returns the association, if there is one, and records that `channel` is connecting to it.
    pub fn join(&mut self, channel: ChannelId) -> Option<Arc<Association>> {
        let association = self.association.clone()?;
        self.set_queue_status(channel, QueueStatus::Connecting);
        Some(association)
    }

    pub fn set_queue_status(&mut self, channel: ChannelId, status: QueueStatus) {
        self.queues[channel.index()] = status;
    }

    /// Records that a channel has connected its queues, which all have this one-sided access.
    pub fn set_connected(&mut self, channel: ChannelId, access: Access) {
        self.access &= access;
        self.set_queue_status(channel, QueueStatus::Idle);
    }

    /// True once every channel has connected its queues to the association.
    pub fn are_queues_connected(&self) -> bool {
        let is_connected = |status| matches!(status, QueueStatus::Idle | QueueStatus::Removed);
        self.has_association() && self.queues.iter().copied().all(is_connected)
    }

    /// True if channels may submit commands.
    pub fn is_active(&self) -> bool {
        self.state == State::Connected && self.has_association()
    }

    pub(super) fn has_submitter(&self) -> bool {
        self.queues.contains(&QueueStatus::Submitting)
    }

    pub(super) fn set_ana_states(&mut self, namespaces: &[NamespaceInfo]) {
        let state = |info: &NamespaceInfo| Some((info.namespace.id, info.ana_state?));
        self.ana_states = namespaces.iter().filter_map(state).collect();
    }

    /// A namespace without a state counts as optimized.
    pub fn ana_state_of(&self, nsid: u32) -> AnaState {
        let found = self.ana_states.iter().find(|(id, _)| *id == nsid);
        found.map_or(AnaState::Optimized, |&(_, state)| state)
    }

    /// The best state of any namespace.
    pub fn ana_state(&self) -> Option<AnaState> {
        let states = self.ana_states.iter().map(|&(_, state)| state);
        states.min_by_key(|&state| state as u8)
    }

    pub(super) fn request_survey(&mut self) {
        self.wants_survey = true;
    }

    pub fn take_survey_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_survey)
    }

    /// Withdraws the association after an error on a channel's queues. The first error is kept.
    pub fn fail(&mut self, cause: ConnectError) {
        if self.association.take().is_some() {
            self.error = Some(cause);
        }
    }

    pub fn error(&self) -> Option<&ConnectError> {
        self.error.as_ref()
    }

    /// Withdraws the association on the controller's behalf, and clears a channel's error.
    pub fn withdraw(&mut self) {
        (self.association, self.error) = (None, None);
        self.ana_states.clear();
    }

    /// Records that a thread has stopped sending on an association that was live.
    pub fn record_loss(&mut self, association: &Arc<Association>, now: Instant, had_writes: bool) {
        if association.id.generation <= self.fenced_generation {
            return;
        }
        let latest = self.lost.as_ref().map_or(now, |(_, time)| now.max(*time));
        self.lost = Some((Arc::clone(association), latest));
        self.has_unfenced_writes |= had_writes;
    }

    pub fn unfenced_writes(&self) -> Option<UnfencedWrites> {
        let (association, stopped) = self.lost.as_ref().filter(|_| self.has_unfenced_writes)?;
        let controller = &association.controller;
        Some(UnfencedWrites {
            association: association.id,
            has_label: controller.extensions.contains(Extensions::MULTIPATH),
            until: *stopped + controller.max_lifetime,
            fenceable_at: (controller.extensions.contains(Extensions::FENCE))
                .then_some(controller.transport_id.peer),
        })
    }

    /// Records that no controller up to that of `generation` can execute a write any more.
    pub fn set_fenced(&mut self, generation: u32) {
        self.fenced_generation = self.fenced_generation.max(generation);
        if (self
            .lost
            .take_if(|(lost, _)| lost.id.generation <= generation))
        .is_some()
        {
            self.has_unfenced_writes = false;
        }
    }

    pub fn fenced_generation(&self) -> u32 {
        self.fenced_generation
    }

    /// Keeps a range lock held until `generation` has been fenced.
    pub fn hold_until_fenced(&mut self, generation: u32, lock: RangeLock) {
        self.unfenced_locks.push((generation, lock));
    }

    /// The held locks whose generations have been fenced, for the caller to release.
    pub fn take_fenced_locks(&mut self) -> impl Iterator<Item = RangeLock> {
        let fenced = self.fenced_generation;
        let locks = self
            .unfenced_locks
            .extract_if(.., move |(it, _)| *it <= fenced);
        locks.map(|(_, lock)| lock)
    }

    pub(super) fn report(&self, status: &mut PathStatus) {
        (status.state, status.ana_state) = (self.state, self.ana_state());
        status.last_error = self.last_error.as_ref().map(ToString::to_string);
    }

    /// Describes the association as the session's connection.
    pub(super) fn report_connection(&self, status: &mut Status) {
        let Some(Association { controller, .. }) = self.association.as_deref() else {
            return;
        };
        status.address = Some(Url::new(controller.transport, controller.transport_id.peer));
        status.device.clone_from(&controller.device);
        status.other_writer = self.has_other_writer;
        let channels = u16::try_from(self.queues.len()).expect("given as a u16");
        status.io_queues = controller.queues_per_channel * channels;
        status.queue_size = controller.queue_size;
        status.extensions = ExtensionsInUse::from(controller.extensions);
        status.extensions.one_sided_reads = self.access.contains(Access::READ);
        status.extensions.atomics = self.access.contains(Access::ATOMIC);
        status.extensions.checksums = controller.checksums;
    }
}
