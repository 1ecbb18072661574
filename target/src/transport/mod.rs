//! Receives a connection's commands, moves their data and sends their responses. Nothing here knows
//! a backend.

mod close;
pub(crate) mod device;
pub(crate) mod rdma;
mod resources;
pub(crate) mod tcp;

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use farblock_common::counters::Stats;
use farblock_common::memory::{Region, Span};
use farblock_common::platform::rdma::{Device, MemoryRegion, QpEvent};
use farblock_common::slab::Key;
use farblock_common::tls::Credentials;
use farblock_common::wire::extensions::{self, Advertisement, Extensions};
use farblock_common::wire::{Cqe, Direction, QueueId, Sqe, Status};

pub(crate) use self::close::CloseReason;
pub(crate) use self::resources::Resources;

/// One connection, which is one NVMe queue pair. Calls only queue work, and [`Self::flush`] starts
/// all of it together.
pub(crate) trait Transport: Send {
    fn caps(&self) -> TransportCaps;

    /// What the host has proved in a TLS handshake, if the connection has had one.
    fn credentials(&self) -> Option<&Credentials> {
        None
    }

    fn tx_state(&self) -> TxState;

    /// Takes a completion that the thread has collected for this connection. Completions must be
    /// delivered until the transport [is drained](Self::is_drained).
    fn complete(
        &mut self,
        resources: &mut Resources,
        completion: TransportCompletion,
        stats: &Stats,
    ) -> Result<(), CloseReason>;

    fn next_event(&mut self, stats: &Stats) -> Result<Option<Event>, CloseReason>;

    /// Starts to transfer a command's [`Data::Inline`] or [`Data::Remote`] from the host.
    ///
    /// `block` is 1, or else a size up to [`TransportCaps::max_whole_block`]. Each block of `into`
    /// then changes wholly or not at all, even if the host dies meanwhile.
    fn fetch(&mut self, request: Key, command: &Sqe, into: Span, block: usize);

    /// Discards the [`Data::Inline`] that is next on the stream, if there is any.
    fn skip(&mut self) {}

    fn respond(&mut self, response: Response<'_>, stats: &Stats);

    fn flush(&mut self, resources: &mut Resources, stats: &Stats) -> Result<(), CloseReason>;

    /// How long the host has sent nothing. A command may have waited on a stream for much longer.
    fn silence(&self) -> Duration {
        Duration::ZERO
    }

    /// Sends something that the peer's hardware must acknowledge, so that a dead path is noticed.
    fn probe(&mut self) {}

    fn close(&mut self, resources: &mut Resources, why: &CloseReason, stats: &Stats);

    /// True if it is closed, and neither the kernel nor a device will access its memory again.
    fn is_drained(&self) -> bool;

    /// Prepares to move to another thread. Returns true once nothing is in flight on this one. Only
    /// called if [`TransportCaps::queue`] is `None`.
    fn detach(&mut self, _resources: &mut Resources) -> bool {
        unreachable!("the transport starts on the thread that suits its queue")
    }

    /// Resumes on another thread, as the queue with this key.
    fn attach(&mut self, _queue: Key) {}

    /// The transport's RDMA features, if it has any.
    fn rdma(&mut self) -> Option<&mut dyn RdmaTransport> {
        None
    }
}

/// What only an RDMA connection has: registered memory, memory windows, and extensions that change
/// the work requests.
pub(crate) trait RdmaTransport {
    /// Sets the extensions that were negotiated for the queue.
    fn set_extensions(&mut self, extensions: Extensions);

    /// Sets the namespace's mapping, given its memory region on each device.
    fn set_mapping(&mut self, registrations: &[(Arc<dyn Device>, MemoryRegion)]);

    /// Registers one region other than the thread's pool for transfers, unless it is registered.
    /// The result is false on failure. The queue is woken when a pending registration ends, unless the
    /// previous one failed.
    fn register(&mut self, region: &Region) -> Poll<bool>;

    /// Deregisters a region that no transfer uses.
    fn deregister(&mut self, region: &Region);

    /// Gives the host the access to a region that the negotiated extensions allow. If this or
    /// [`Self::withdraw`] is pending, the queue will be notified, and must repeat that call first.
    fn advertise(
        &mut self,
        resources: &mut Resources,
        region: extensions::Region,
    ) -> Poll<Result<Advertisement, Status>>;

    /// Revokes that access.
    fn withdraw(
        &mut self,
        resources: &mut Resources,
        region: extensions::Region,
    ) -> Poll<Result<(), Status>>;
}

/// A completion from the thread's ring or from one of its poll groups.
pub(crate) enum TransportCompletion {
    /// A socket operation's `Token::detail`, and its result.
    Socket(u64, io::Result<usize>),
    Qp(QpEvent),
}

/// What a transport delivers to its queue.
pub(crate) enum Event {
    /// A command, and where its data is. The status is that of an invalid SGL.
    Command(Sqe, Result<Data, Status>),
    /// The end of a [`Transport::fetch`]. `intact` is false if the data digest is wrong.
    Fetched { request: Key, intact: bool },
}

/// Where a command's data is, or is to go.
#[derive(Debug)]
pub(crate) enum Data {
    None,
    /// In-capsule data that has been received.
    Received(Span),
    /// In a write slot, where the host can still change it. It must never be parsed.
    Slot(Span),
    /// Likewise, in one page of a slot.
    Packed(Span),
    /// In-capsule data of this length, next on the stream. No other event is delivered until it has
    /// been fetched or skipped.
    Inline(usize),
    /// A buffer of this length at the host.
    Remote(usize),
}

impl Data {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::Received(span) | Self::Slot(span) | Self::Packed(span) => span.len(),
            Self::Inline(len) | Self::Remote(len) => *len,
        }
    }
}

/// A response capsule, and the data that precedes it.
pub(crate) struct Response<'a> {
    pub(crate) command: &'a Sqe,
    pub(crate) completion: Cqe,
    /// The data to transfer to the host.
    pub(crate) data: Option<Span>,
}

/// What a connection supports.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TransportCaps {
    /// The QID, if the host stated it when it set the connection up.
    pub(crate) queue: Option<QueueId>,
    /// The most bytes of in-capsule data on an I/O queue.
    pub(crate) in_capsule: u32,
    /// The most entries of an I/O queue.
    pub(crate) entries: u16,
    /// The extensions that the fabric and the device support.
    pub(crate) extensions: Extensions,
    /// True if data can move directly to and from the namespace's mapping.
    pub(crate) reaches_mapping: bool,
    /// The largest block that a fetch can keep whole.
    pub(crate) max_whole_block: u32,
    /// True if a fetch gives the host write access to the whole destination region, as on iWARP.
    /// That region must then be private to the connection.
    pub(crate) fetch_exposes: bool,
}

/// A connection's unfinished transfers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TxState {
    /// The messages that cannot be sent until the host has taken earlier ones.
    pub(crate) backlog: usize,
    /// The bytes of pool buffers that responses hold.
    pub(crate) leased: usize,
    /// True if a transfer waits for the host.
    pub(crate) waiting: bool,
    /// A count that rises whenever a transfer makes progress.
    pub(crate) progress: u64,
}

/// Checks that an in-capsule SGL descriptor describes exactly the data that was received.
fn check_in_capsule(
    command: &Sqe,
    offset: u64,
    length: u32,
    received: usize,
) -> Result<(), Status> {
    if command.direction() != Direction::ToController {
        Err(Status::SGL_TYPE_INVALID.permanent())
    } else if offset != 0 {
        Err(Status::SGL_OFFSET_INVALID.permanent())
    } else if length as usize != received {
        Err(Status::SGL_LENGTH_INVALID.permanent())
    } else {
        Ok(())
    }
}
