//! The state that a volume's controllers and channels share, on any number of threads.

mod flush;
mod lock_filter;
mod namespaces;
mod notifier;
mod path;
mod range_locks;
mod recovery;
mod start;
mod state;
mod survey;

use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use farblock_common::wire::extensions::{PathAttempt, PathLabel, SessionId};
use tracing::{Span, debug_span};
use uuid::Uuid;

pub(crate) use self::flush::FlushMark;
pub(crate) use self::namespaces::NamespaceEntry;
pub(crate) use self::notifier::{ChannelNotifiers, Notifier};
pub use self::path::PathId;
pub(crate) use self::path::{Association, AssociationId, PathState, QueueStatus};
use self::range_locks::SharedLocks;
pub(crate) use self::range_locks::{LockOwner, RangeLock, RangeLocks};
pub use self::recovery::RecoveryState;
pub(crate) use self::state::VolumeState;
pub(crate) use self::survey::{Readiness, Survey, Verdict};
use crate::fabrics::ConnectParams;
use crate::{ConnectError, Monitor, Options, Url, system};

/// A channel's index in its volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChannelId(pub u16);

impl ChannelId {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// One remote volume: its paths, namespaces, range locks and flush accounting.
///
/// A volume does no I/O. Run one [`Controller`](crate::block::Controller) for each path, and open
/// one [`Channel`](crate::block::Channel) on each thread that submits requests. The volume becomes
/// connected once all its channels are open, and closes once all of them are closed or dropped.
///
/// The state mutex is taken only to connect, recover and close. Each change notifies every channel
/// and controller, which copy what they need.
pub struct Volume {
    session_id: SessionId,
    /// See [`PathLabel::instance`].
    instance: NonZero<u64>,
    span: Span,
    paths: Box<[Path]>,
    channels: Box<[ChannelNotifiers]>,
    /// `None` with one channel, which then owns the only lock table.
    range_locks: Option<Arc<SharedLocks>>,
    monitor: Monitor,
    recovery: Option<Arc<RecoveryState>>,
    state: Mutex<VolumeState>,
}

/// The parts of a path that never change.
struct Path {
    params: Arc<ConnectParams>,
    controller: Notifier,
}

impl Volume {
    /// Creates a volume with a path to `url` and one to each of [`Options::paths`], for exactly
    /// `channels` channels. Resolves the URLs' hosts, which may block.
    ///
    /// # Panics
    /// If `channels` is 0.
    pub fn new(
        url: &Url,
        options: &Options,
        session_id: Uuid,
        channels: u16,
    ) -> Result<Arc<Self>, ConnectError> {
        Self::with_instance(
            url,
            options,
            session_id,
            system::random_instance(),
            channels,
        )
    }

    pub(crate) fn with_instance(
        url: &Url,
        options: &Options,
        session_id: Uuid,
        instance: NonZero<u64>,
        channels: u16,
    ) -> Result<Arc<Self>, ConnectError> {
        assert!(channels > 0, "a volume needs a channel");
        let urls = start::path_urls(url, &options.paths)?;
        let paths = Path::resolve_all(&urls, options)?;
        let mut state = VolumeState::new(urls.len(), channels, options.read_only);
        if let Some(recovery) = &options.recovery {
            recovery.restore(&mut state, channels);
        }
        Ok(Arc::new(Self {
            session_id: SessionId(session_id.as_u128()),
            span: debug_span!("session", id = %format_args!("{:08x}", session_id.as_fields().0)),
            instance,
            monitor: Monitor::new(&urls, paths[0].params.host.clone(), channels),
            paths,
            channels: (0..channels).map(|_| ChannelNotifiers::default()).collect(),
            range_locks: (channels > 1).then(|| Arc::new(SharedLocks::new(channels))),
            recovery: options.recovery.clone(),
            state: Mutex::new(state),
        }))
    }

    /// The status, and the counters of all channels added up.
    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// Why the first connection failed. The volume then closes.
    pub fn connect_error(&self) -> Option<ConnectError> {
        self.lock().connect_error.clone()
    }

    /// The volume's paths.
    pub fn paths(&self) -> impl Iterator<Item = PathId> + use<> {
        (0..self.paths.len()).map(PathId)
    }

    pub(crate) fn params(&self, path: PathId) -> &Arc<ConnectParams> {
        &self.paths[path.0].params
    }

    pub(crate) fn recovery(&self) -> Option<&RecoveryState> {
        self.recovery.as_deref()
    }

    pub(crate) fn session_id(&self) -> SessionId {
        self.session_id
    }

    /// What the target knows an association by.
    pub(crate) fn label(&self, id: AssociationId) -> PathLabel {
        PathLabel {
            instance: self.instance,
            attempt: PathAttempt {
                path: u16::try_from(id.path.0).expect("the options limit the paths"),
                sequence: id.generation,
            },
        }
    }

    /// The parent of the volume's spans and events.
    pub(crate) fn span(&self) -> &Span {
        &self.span
    }

    pub(crate) fn channel_count(&self) -> u16 {
        u16::try_from(self.channels.len()).expect("given as a u16")
    }

    pub(crate) fn controller_notifier(&self, path: PathId) -> &Notifier {
        &self.paths[path.0].controller
    }

    pub(crate) fn channel_notifiers(&self, channel: ChannelId) -> &ChannelNotifiers {
        &self.channels[channel.index()]
    }

    /// Assigns the next channel its id.
    pub(crate) fn add_channel(&self) -> ChannelId {
        let closed = &mut self.lock().closed;
        assert!(closed.len() < self.channels.len(), "too many channels");
        closed.push(false);
        ChannelId(u16::try_from(closed.len() - 1).expect("fewer than the channel count"))
    }

    /// True once every channel has been opened and then closed or dropped.
    pub(crate) fn all_channels_closed(&self) -> bool {
        let closed = &self.lock().closed;
        closed.len() == self.channels.len() && closed.iter().all(|&closed| closed)
    }

    /// A new channel's handle to the range locks.
    pub(crate) fn range_locks(&self) -> RangeLocks {
        let shared = self.range_locks.clone();
        shared.map_or_else(|| RangeLocks::Local(Default::default()), RangeLocks::Shared)
    }

    /// Locks the state to read it, or for a change that no other thread waits for.
    pub(crate) fn lock(&self) -> MutexGuard<'_, VolumeState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and notifies every channel and controller.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut VolumeState) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        if let Some(recovery) = &self.recovery {
            recovery.save(&state);
        }
        let channels = self.channels.iter().map(|channel| &channel.state);
        let controllers = self.paths.iter().map(|path| &path.controller);
        channels.chain(controllers).for_each(Notifier::notify);
        // After the notifications, so that a request prompted by the new status sees the new state.
        state.report(&mut self.monitor.lock());
        result
    }
}

impl Path {
    /// Fails if no URL's host can be found. A path without an address looks again as it retries.
    fn resolve_all(urls: &[Url], options: &Options) -> Result<Box<[Self]>, ConnectError> {
        let unresolved = |url| {
            Ok(Self {
                params: Arc::new(ConnectParams::unresolved(url, options)?),
                controller: Notifier::default(),
            })
        };
        let paths: Box<[Self]> = urls.iter().map(unresolved).collect::<Result<_, _>>()?;
        let results: Vec<_> = paths.iter().map(|path| path.params.resolve()).collect();
        let errors: Option<Vec<_>> = results.iter().map(|it| it.as_ref().err()).collect();
        errors
            .and_then(|all| start::combine(&all))
            .map_or(Ok(paths), Err)
    }
}
