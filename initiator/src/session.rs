//! A reactor and a volume's only channel as one object, with the controller on the same thread.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use farblock_common::event_loop::EventLoop;
use farblock_common::platform::Ring;

use crate::block::{BlockChannel, Channel, Controller, Reactor, Volume};
use crate::{Buffers, Completion, ConnectError, Error, Monitor, Namespace, Options, Request};
use crate::{State, Url, system};

/// A connection to one volume, with many requests in flight.
///
/// A session has no thread of its own, and stays on the thread that made it. It makes progress, and
/// keeps the connection alive, only inside [`poll`](Self::poll) and [`wait`](Self::wait). If
/// neither is called for longer than [`Options::keep_alive`], the target disconnects, and the
/// session reconnects at the next call. For more speed than one core gives, use a session on each
/// of several threads.
///
/// Dropping a session disconnects at once. [`close`](Self::close) flushes first.
///
/// ```no_run
/// use farblock_initiator::{Options, Request, Session};
///
/// let mut session = Session::connect(&"tcp://127.0.0.1".parse()?, &Options::default())?;
/// for tag in 0..32 {
///     let buffer = session.buffers().take(4096).ok_or("no buffer")?;
///     session.submit(tag, Request::Read { offset: tag * 4096, buffer });
/// }
/// while session.outstanding() > 0 {
///     session.wait(None);
///     while let Some(completion) = session.completion() {
///         completion.result?;
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Session {
    // A reactor must be dropped before its channels.
    reactor: Reactor,
    channel: Channel,
}

/// How long a start waits for a standby to take over. That outlasts a gateway's failure, and the time
/// for which its successor keeps the volume for the last owner.
const TAKEOVER: Duration = Duration::from_secs(20);

impl Session {
    /// Connects to the volume that the URL names, or to the target's only one.
    pub fn connect(url: &Url, options: &Options) -> Result<Self, ConnectError> {
        system::retry_while_unreachable(options, || {
            let id = options.session_id.unwrap_or_else(system::random_session_id);
            let volume = Volume::new(url, options, id, 1)?;
            Self::start(Reactor::new()?, &volume)?.wait_until_connected(&volume, options)
        })
    }

    pub(crate) fn wait_until_connected(
        mut self,
        volume: &Volume,
        options: &Options,
    ) -> Result<Self, ConnectError> {
        while self.state() == State::Connecting {
            self.wait(None);
        }
        volume.connect_error().map_or(Ok(()), Err)?;
        // Only standbys have answered. A farblock gateway takes the volume over, unless it has hosts elsewhere.
        let deadline = Instant::now() + TAKEOVER.min(options.loss_timeout.unwrap_or(TAKEOVER));
        while !volume.lock().has_been_connected {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Err(ConnectError::only_standbys());
            };
            self.wait(Some(left));
        }
        Ok(self)
    }

    /// A session that connects as it is polled.
    pub(crate) fn start(mut reactor: Reactor, volume: &Arc<Volume>) -> Result<Self, ConnectError> {
        let channel = Channel::open(volume, &reactor)?;
        for path in volume.paths() {
            reactor.add_poller(Controller::new(volume, path, &reactor)?);
        }
        Ok(Self { reactor, channel })
    }

    /// The reactor, which also runs the controller, and the channel.
    #[doc(hidden)]
    pub fn into_parts(self) -> (Reactor, Channel) {
        (self.reactor, self.channel)
    }

    pub(crate) fn channel(&mut self) -> &mut Channel {
        &mut self.channel
    }

    /// The volume's namespaces, of which there is at least one. None is ever removed from the list,
    /// or shrinks. Requests for a namespace that the target has removed fail.
    pub fn namespaces(&self) -> &[Namespace] {
        self.channel.namespaces()
    }

    /// The pool that requests must take their buffers from.
    pub fn buffers(&self) -> &Buffers {
        self.channel.buffers()
    }

    /// Queues a request for the first namespace, to go out with the next [`poll`](Self::poll) or
    /// [`wait`](Self::wait). There is always room, and a bad request fails in its completion.
    pub fn submit(&mut self, tag: u64, request: Request) {
        self.channel.submit(None, tag, request);
    }

    /// Queues a request for the namespace with this [`id`](Namespace::id).
    pub fn submit_to(&mut self, namespace: u32, tag: u64, request: Request) {
        self.channel.submit(Some(namespace), tag, request);
    }

    /// Sends queued requests and handles received completions, without waiting. Returns true if
    /// anything happened, in which case another call may find more to do.
    pub fn poll(&mut self) -> bool {
        self.channel.poll(&mut self.reactor)
    }

    /// Works until there is a [`completion`](Self::completion), or the timeout has passed.
    ///
    /// Also returns when the [`waker`](Self::waker) is used, the [watched](Self::watch) descriptor
    /// is readable, the [`state`](Self::state) or the namespaces change, or a failed request's
    /// buffer is back in the pool. Busy-polls while events have been arriving quickly, and
    /// otherwise sleeps.
    pub fn wait(&mut self, timeout: Option<Duration>) {
        self.channel.wait(&mut self.reactor, timeout);
    }

    /// Takes the next completion. Completions come in no particular order.
    pub fn completion(&mut self) -> Option<Completion> {
        self.channel.completion()
    }

    /// How many requests have been submitted whose completions have not been taken.
    pub fn outstanding(&self) -> usize {
        self.channel.outstanding()
    }

    /// Fails the request with this tag at once. Returns true if it had not yet ended.
    ///
    /// The request is never sent again. If the target already has a cancelled write, later writes
    /// to the same blocks wait until that write has completed or been fenced.
    pub fn cancel(&mut self, tag: u64) -> bool {
        self.channel.cancel(tag)
    }

    /// Cancels every request.
    pub fn cancel_all(&mut self) {
        self.channel.cancel_all();
    }

    /// Lets any thread end the current or the next [`wait`](Self::wait).
    pub fn waker(&self) -> Waker {
        self.reactor.waker()
    }

    /// Makes [`wait`](Self::wait) return, once, when a descriptor is readable. Keep it open until
    /// then. While one watch is pending, another call does nothing.
    pub fn watch(&mut self, descriptor: &impl AsFd) {
        self.reactor.watch(descriptor);
    }

    /// Whether the watched descriptor has become readable since the last call.
    pub fn take_readable(&mut self) -> bool {
        self.reactor.take_readable()
    }

    /// Whether the [`namespaces`](Self::namespaces) have changed since the last call.
    #[doc(alias = "take_namespaces_changed")]
    pub fn take_changed(&mut self) -> bool {
        self.channel.take_namespaces_changed()
    }

    /// The state of the connection.
    pub fn state(&self) -> State {
        self.channel.state()
    }

    /// The status and the counters, for any thread.
    pub fn monitor(&self) -> Monitor {
        self.channel.monitor()
    }

    /// Finishes every request, flushes unflushed writes, and disconnects. Returns the result of the
    /// flush, which waits for a lost target like any request.
    pub fn close(self) -> Result<(), Error> {
        self.close_within(Duration::MAX)
    }

    /// Like [`close`](Self::close), but fails whatever has not finished within `timeout`.
    pub fn close_within(mut self, timeout: Duration) -> Result<(), Error> {
        self.channel.close(&mut self.reactor, timeout)
    }
}

/// Lets the simulator schedule a session's iterations.
#[doc(hidden)]
impl EventLoop for Session {
    fn run_once(&mut self) -> bool {
        self.poll()
    }

    fn arm(&mut self) {
        self.reactor.arm();
    }

    fn deadline(&self) -> Instant {
        self.reactor.sleep_deadline(self.channel.deadline())
    }

    fn ring(&mut self) -> &mut dyn Ring {
        self.reactor.ring()
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session")
            .field("url", &self.monitor().status().url)
            .field("state", &self.state())
            .field("outstanding", &self.outstanding())
            .finish_non_exhaustive()
    }
}
