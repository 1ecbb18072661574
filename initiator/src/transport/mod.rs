//! NVMe queues over RDMA and TCP: their connections, their commands in flight, and their teardown.

mod bundles;
mod commands;
mod connector;
mod queue;
mod rdma;
mod rdma_context;
mod tcp;
mod write_slots;

use std::sync::Arc;
use std::time::{Duration, Instant};

use farblock_common::counters::Stats;
use farblock_common::memory::Pool;
use farblock_common::platform::rdma::{Access, Device};
use farblock_common::wire::extensions::{Advertisement, Extensions};

pub(crate) use self::commands::{CommandOwner, CompletedCommand, JobPart, Operation, Payload};
use self::connector::Connector;
pub(crate) use self::connector::QueueConnectParams;
use self::queue::Queue;
pub(crate) use self::rdma::pinned_by_queue;
use self::rdma_context::RdmaContext;
pub(crate) use self::tcp::hung_up_in_handshake;
use crate::ConnectError;
use crate::reactor::Reactor;

/// How often a poll group with closing queue pairs is serviced.
const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The load that a queue takes before the next queue is used. Fewer queues give larger batches.
const LOAD_PER_QUEUE: usize = 32;

/// The negotiated settings of an I/O queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct QueueConfig {
    /// The most in-capsule data in bytes, from IOCCSZ.
    pub in_capsule: u32,
    /// Those that the controller has granted. TCP's digests are negotiated by ICReq and ICResp.
    pub extensions: Extensions,
    /// The volume's memory, if the target allows one-sided access.
    pub volume: Option<Advertisement>,
}

/// The memory that a queue set's transfers use.
pub(crate) struct Pools {
    /// For Connect, authentication and other commands that carry none of the volume's data. An RDMA
    /// target can reach it from the start.
    pub commands: Pool,
    /// Each with what an RDMA target may do to it, from [`QueueSet::register_payload_pools`] on.
    pub payloads: Vec<(Pool, Access)>,
}

/// A queue's position in its [`QueueSet`]. This is not its NVMe queue id.
#[derive(Clone, Copy)]
pub(crate) struct QueueIndex(usize);

/// Queues of one controller on one thread: the admin queue, or one channel's I/O queues.
///
/// The first error on any queue closes them all. Once they have drained, [`Self::reset`] makes the
/// set ready for a new controller.
pub(crate) struct QueueSet {
    // Before the queues, so that the memory is deregistered before their payloads are freed.
    rdma: Option<RdmaContext>,
    connector: Option<Connector>,
    queues: Vec<Queue>,
    pools: Pools,
    stats: Arc<Stats>,
    /// Why the queues are closing or closed.
    error: Option<ConnectError>,
    made_progress: bool,
}

impl QueueSet {
    pub fn new(pools: Pools, stats: Arc<Stats>) -> Self {
        Self {
            rdma: None,
            connector: None,
            queues: Vec::new(),
            pools,
            stats,
            error: None,
            made_progress: false,
        }
    }

    /// Starts to connect one more queue. The previous queue must be open.
    pub fn open(&mut self, params: QueueConnectParams) -> QueueIndex {
        (self.connector, self.made_progress) = (Some(Connector::new(params)), true);
        QueueIndex(self.queues.len())
    }

    /// The queue, once its socket or queue pair exists.
    pub fn get(&self, index: QueueIndex) -> Option<&Queue> {
        self.queues.get(index.0)
    }

    /// The RDMA device, once a queue has been opened on one.
    pub fn device(&self) -> Option<&dyn Device> {
        Some(&*self.rdma.as_ref()?.device)
    }

    /// Lets the target reach the pools of payloads. Call it once every queue has authenticated.
    pub fn register_payload_pools(&self) -> Result<(), ConnectError> {
        (self.rdma.as_ref()).map_or(Ok(()), |rdma| rdma.register(&self.pools.payloads))
    }

    /// Applies the negotiated settings to a connected I/O queue.
    pub fn configure(&mut self, index: QueueIndex, config: QueueConfig, now: Instant) {
        self.queues[index.0].configure(config, now);
    }

    /// The queue for the next command, or `None` if all are full.
    pub fn choose(&self) -> Option<QueueIndex> {
        let (index, _) = (self.queues.iter().enumerate())
            .filter(|(_, queue)| queue.commands.has_room())
            .min_by_key(|(_, queue)| queue.commands.load() / LOAD_PER_QUEUE)?;
        Some(QueueIndex(index))
    }

    /// The number of commands that have been submitted and have not completed.
    pub fn outstanding(&self) -> usize {
        self.queues.iter().map(|queue| queue.commands.len()).sum()
    }

    /// Queues a command. The queue must have room.
    pub fn submit(
        &mut self,
        index: QueueIndex,
        owner: CommandOwner,
        operation: Operation,
        payload: Payload,
        now: Instant,
    ) {
        self.made_progress = true;
        self.queues[index.0].submit(owner, operation, payload, now);
    }

    /// When the oldest outstanding command was submitted.
    pub fn oldest_command(&self) -> Option<Instant> {
        let oldest = |queue: &Queue| queue.commands.oldest();
        self.queues.iter().filter_map(oldest).min()
    }

    /// Since when some queue has had commands outstanding, and has completed none.
    pub fn stalled_since(&self) -> Option<Instant> {
        self.queues.iter().filter_map(Queue::stalled_since).min()
    }

    /// Sends the queued commands, or continues closing after an error.
    pub fn start_io(&mut self, reactor: &mut Reactor) {
        if self.error.is_none() {
            let result = self.flush(reactor);
            self.fail_on_error(result);
        }
        if self.error.is_some() && !self.is_drained() {
            self.drain(reactor);
        }
    }

    fn flush(&mut self, reactor: &mut Reactor) -> Result<(), ConnectError> {
        if let Some(connector) = &mut self.connector
            && let Some(mut queue) =
                connector.poll(reactor, &mut self.rdma, &self.pools.commands)?
        {
            let result = queue.establish(reactor);
            // A queue that failed to establish must still be closed and drained.
            self.queues.push(queue);
            (self.connector, self.made_progress) = (None, true);
            result?;
        }
        self.queues.iter_mut().try_for_each(|queue| {
            queue.update_write_slots(&self.pools.commands, reactor.now());
            queue.flush(reactor, &self.stats)
        })
    }

    /// Closes the queues, and frees them once neither the kernel nor a device uses their memory.
    fn drain(&mut self, reactor: &mut Reactor) {
        for queue in self.queues.iter_mut().rev() {
            queue.close(reactor);
        }
        self.connector
            .take_if(|connector| connector.cancel(reactor));
        if self.connector.is_none() && self.queues.iter().all(Queue::is_drained) {
            if let Some(rdma) = self.rdma.take() {
                reactor.poll_groups().release(rdma.poll_group);
            }
            for queue in self.queues.drain(..) {
                queue.destroy(reactor);
            }
            self.made_progress = true;
        } else if let Some(rdma) = &self.rdma {
            reactor.poll_groups().service_draining(rdma.poll_group);
        }
    }

    /// Handles the queues' events, and passes each completed command to `completed`.
    pub fn finish_io(
        &mut self,
        reactor: &mut Reactor,
        mut completed: impl FnMut(CompletedCommand),
    ) {
        for index in 0..self.queues.len() {
            while let Some(event) = reactor.next_event(self.queues[index].event_queue) {
                self.made_progress = true;
                let result = self.queues[index].handle_event(event, &self.stats);
                self.fail_on_error(result);
            }
            while let Some(command) = self.queues[index].next_completed(reactor.now(), &self.stats)
            {
                completed(command);
            }
        }
    }

    /// True if anything was queued or handled since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.made_progress)
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        match &self.error {
            Some(_) => self.rdma.as_ref().map(|_| now + DRAIN_POLL_INTERVAL),
            None => self.queues.iter().filter_map(Queue::deadline).min(),
        }
    }

    fn fail_on_error(&mut self, result: Result<(), ConnectError>) {
        if let Err(error) = result {
            self.fail(error);
        }
    }

    /// Closes every queue. No command completes after the next [`Self::start_io`].
    pub fn fail(&mut self, cause: ConnectError) {
        self.made_progress |= self.error.is_none();
        self.error.get_or_insert(cause);
    }

    /// Lets the sockets end with FIN and not with a reset, unless the queues have failed.
    pub fn close_in_order(&self) {
        if self.error.is_none() {
            self.queues.iter().for_each(Queue::close_in_order);
        }
    }

    /// The first error since the last [`Self::reset`].
    pub fn error(&self) -> Option<&ConnectError> {
        self.error.as_ref()
    }

    /// True if there are no queues, and neither the kernel nor a device holds any of their memory.
    pub fn is_drained(&self) -> bool {
        self.queues.is_empty() && self.rdma.is_none() && self.connector.is_none()
    }

    /// Clears the error of a drained set.
    pub fn reset(&mut self) {
        debug_assert!(self.is_drained());
        self.error = None;
    }
}
