//! Verbs and the RDMA connection manager, as far as farblock uses them.
//!
//! A [`Device`] is shared by threads. Each thread opens a [`PollGroup`] on it: a completion queue
//! (CQ) and the queue pairs (QPs) that complete to it. A poll group keeps the [`Span`] of every
//! posted work request (WR) until the device has finished with that memory, so no call here is
//! `unsafe`.

use std::any::Any;
use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use super::Fd;
use crate::memory::{PAGE, Region, Span};
use crate::slab::Key;
use crate::wire::{RemoteAddr, RemoteKey};

/// A failed call.
#[derive(Debug, thiserror::Error)]
#[error("{call}: {cause}")]
pub struct Error {
    /// The verb or event, such as `ibv_reg_mr`.
    pub call: &'static str,
    /// The cause, with the remedy where one is known.
    pub cause: io::Error,
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Verbs that wait for a card's [firmware](crate::firmware). Any thread may run them.
pub type Command<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// A device's limits, and those of its capabilities that are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceAttr {
    /// The most entries in a send or receive queue.
    pub queue_entries: u32,
    /// The most entries in a shared receive queue (SRQ), or zero if the device has no SRQs.
    pub shared_receives: u32,
    /// The most RDMA READs and atomics that a QP can have outstanding (`max_qp_init_rd_atom`).
    pub initiator_depth: u8,
    /// The most RDMA READs and atomics that a QP can serve at once (`max_qp_rd_atom`).
    pub responder_resources: u8,
    /// WRITE with immediate, which iWARP lacks.
    pub immediate: bool,
    /// Compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Type-2 memory windows.
    pub windows: bool,
    /// SEND with Invalidate.
    pub send_with_invalidate: bool,
    /// Whether memory is registered for PCIe's relaxed ordering.
    pub relaxed_ordering: bool,
}

impl DeviceAttr {
    /// The names of the optional features that are used, as `status` and `doctor` show them.
    pub fn features(&self) -> Vec<String> {
        let all = [
            ("write_with_immediate", self.immediate),
            ("send_with_invalidate", self.send_with_invalidate),
            ("shared_receive_queue", self.shared_receives > 0),
            ("memory_windows", self.windows),
            ("atomics", self.atomics),
            ("relaxed_ordering", self.relaxed_ordering),
        ];
        let used = all.into_iter().filter(|(_, is_used)| *is_used);
        used.map(|(name, _)| name.into()).collect()
    }

    /// True if an RDMA READ sends the peer the rkey of its destination, which then needs
    /// [`Access::WRITE`]. iWARP does this, because it delivers the response as a remote write.
    pub fn reads_disclose_sink(&self) -> bool {
        !self.immediate
    }
}

bitflags::bitflags! {
    /// What a peer may do with memory.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// RDMA READ.
        const READ = 1;
        /// RDMA WRITE.
        const WRITE = 1 << 1;
        /// Atomics.
        const ATOMIC = 1 << 2;
    }
}

/// An open device with a protection domain.
pub trait Device: Send + Sync {
    /// The device's name, such as `mlx5_0`.
    fn name(&self) -> &str;

    /// The device's limits and capabilities.
    fn limits(&self) -> DeviceAttr;

    /// True once a poll group or a listener has seen the device removed or fail fatally. The kernel
    /// may not finish a removal until the device is dropped, with all its poll groups and memory
    /// regions.
    fn is_gone(&self) -> bool;

    /// Registers a region (`ibv_reg_mr`). The device may read it, and write it if the region is
    /// writable. Memory windows need a writable region or a private copy. Every peer on this
    /// protection domain gets `remote` access.
    fn register(&self, region: &Region, remote: Access) -> Result<MemoryRegion>;

    /// Creates a poll group, with an SRQ of `shared_receives` entries unless that is zero.
    fn poll_group(&self, shared_receives: u32) -> Result<Box<dyn PollGroup>>;
}

/// An lkey: authorises local work requests to access a memory region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LocalKey(pub u32);

/// A memory region, which stays registered for as long as a clone lives.
#[derive(Clone)]
pub struct MemoryRegion {
    /// The registered memory.
    pub region: Region,
    /// The lkey, for local work requests.
    pub local_key: LocalKey,
    /// The rkey, for a peer's work requests.
    pub remote_key: RemoteKey,
    /// The implementation's object, which deregisters the memory when dropped.
    pub handle: Arc<dyn Any + Send + Sync>,
}

impl MemoryRegion {
    /// Whether the span lies in this region.
    pub fn covers(&self, span: &Span) -> bool {
        span.region_id() == self.region.id()
    }

    /// The SGE for a span of this region.
    pub fn local(&self, span: Span) -> Sge {
        debug_assert!(self.covers(&span));
        Sge {
            span,
            key: self.local_key,
        }
    }

    /// The address and rkey by which a peer reaches a span of this region.
    pub fn remote(&self, span: &Span) -> RemoteAddr {
        debug_assert!(self.covers(span));
        RemoteAddr {
            address: span.address(),
            key: self.remote_key,
        }
    }
}

/// A scatter/gather element (SGE). It is never empty, because verbs reads a length of zero as 2
/// GiB.
#[derive(Clone, Debug)]
pub struct Sge {
    /// The memory to transfer.
    pub span: Span,
    /// The lkey of the memory region that contains `span`.
    pub key: LocalKey,
}

/// An SQE or a CQE to SEND. The poll group sends it inline, or from a staging buffer.
#[derive(Clone, Copy)]
pub struct Message {
    bytes: [u8; Self::MAX],
    len: usize,
}

impl Message {
    /// The longest message.
    pub const MAX: usize = 64;

    /// A copy of at most [`Self::MAX`] bytes.
    pub fn new(bytes: &[u8]) -> Self {
        let mut message = Self {
            bytes: [0; Self::MAX],
            len: bytes.len(),
        };
        message.bytes[..bytes.len()].copy_from_slice(bytes);
        message
    }

    /// The message's bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().fmt(f)
    }
}

/// An operation on 8 aligned bytes of the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Atomic {
    CompareAndSwap { expected: u64, new: u64 },
    FetchAndAdd(u64),
}

/// The operation of a send work request.
#[derive(Debug)]
#[expect(missing_docs, reason = "the fields are the verbs' own")]
pub enum SendOp {
    /// SEND of a message, and of in-capsule data after it.
    Send { head: Message, body: Option<Sge> },
    /// SEND with Invalidate: also invalidates one of the peer's rkeys, as the peer asked.
    SendAndInvalidate { head: Message, key: RemoteKey },
    /// RDMA WRITE, of zero bytes if `from` is `None`. Immediate data consumes one of the peer's
    /// receives.
    Write {
        from: Option<Sge>,
        to: RemoteAddr,
        immediate: Option<u32>,
    },
    /// RDMA READ.
    Read { into: Sge, from: RemoteAddr },
    /// An atomic operation. The previous value is written to the 8 bytes of `into`, in native byte
    /// order.
    Atomic {
        into: Sge,
        at: RemoteAddr,
        op: Atomic,
    },
    /// Binds a memory window. Its rkey is valid for work requests posted after this one.
    Bind(WindowId),
}

impl SendOp {
    /// The memory that the request uses until it completes.
    pub fn memory(&self) -> Option<&Sge> {
        match self {
            Self::Send { body: local, .. } | Self::Write { from: local, .. } => local.as_ref(),
            Self::Read { into, .. } | Self::Atomic { into, .. } => Some(into),
            Self::SendAndInvalidate { .. } | Self::Bind(_) => None,
        }
    }
}

/// A send work request (`ibv_send_wr`).
#[derive(Debug)]
pub struct SendWr {
    /// The operation.
    pub work: SendOp,
    /// True if the request generates a work completion (`IBV_SEND_SIGNALED`).
    pub signaled: bool,
}

/// A receive work request (`ibv_recv_wr`). An incoming message fills `head`, then `body`.
#[derive(Debug)]
#[expect(missing_docs, reason = "described above")]
pub struct RecvWr {
    pub head: Sge,
    pub body: Option<Sge>,
}

/// Connection parameters (`rdma_conn_param`), always from the local side's point of view.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConnParam {
    /// The most RDMA READs and atomics that the local side may have outstanding.
    pub initiator_depth: u8,
    /// The most RDMA READs and atomics that the local side serves at once.
    pub responder_resources: u8,
    /// The protocol's private data. What arrives may be longer than what was sent.
    pub private_data: Vec<u8>,
}

/// Address and route resolution in progress (`rdma_resolve_addr`, `rdma_resolve_route`).
pub trait RouteResolver {
    /// Becomes readable when [`Self::advance`] has something to do.
    fn fd(&self) -> Fd;

    /// Handles pending CM events. Returns the endpoint once the route is resolved.
    fn advance(&mut self) -> Result<Option<Box<dyn Endpoint>>>;
}

/// A CM id that is bound to a device and has no QP yet: a resolved route, or a peer's connection
/// request. Dropping a request rejects it.
pub trait Endpoint: Any + Send {
    /// The device. Endpoints from the same [`Network`](super::Network) or listener share one `Arc`
    /// for each device.
    fn device(&self) -> Arc<dyn Device>;

    /// The local address.
    fn local(&self) -> SocketAddr;

    /// The peer's address.
    fn peer(&self) -> SocketAddr;

    /// The peer's parameters, if this is a connection request.
    fn request(&self) -> Option<&ConnParam>;

    /// Rejects a connection request (`rdma_reject`).
    fn reject(self: Box<Self>, private_data: &[u8]);
}

/// The capacities of a QP (`ibv_qp_cap`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpCaps {
    /// Entries in the send queue.
    pub sends: u32,
    /// Entries in the receive queue, or `None` to use the poll group's SRQ.
    pub receives: Option<u32>,
}

impl QpCaps {
    /// The bytes that an mlx5 card pins for such a QP: the most of any card whose provider was read.
    /// Each of its rings is a power of two, and a CQ may be four times what its QPs need.
    pub fn pinned_bytes(self) -> usize {
        let (sends, receives) = (self.sends as usize + 1, self.receives.unwrap_or(0) as usize);
        let rings = (sends * 320).next_power_of_two() + (receives * 32).next_power_of_two();
        rings + 4 * (sends + receives) * CQE_BYTES + 2 * PAGE
    }
}

/// What a card pins for each entry of a CQ or an SRQ.
pub const CQE_BYTES: usize = 64;

/// Identifies a QP within its poll group. Stale after [`QpEvent::Drained`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QpId(pub Key);

/// A QP that is not yet in its poll group.
pub struct NewQp(pub Box<dyn Any + Send>);

/// A memory window that has no QP yet.
pub struct NewWindow(pub Box<dyn Any + Send>);

/// Identifies a memory window within its QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowId(pub Key);

/// An event of a poll group.
#[derive(Debug)]
pub enum Event {
    /// An event of one QP, with the owner that was passed to [`PollGroup::add_qp`].
    Qp(Key, QpEvent),
    /// An SRQ receive that failed, or completed on a closed QP. It can be posted again.
    ReceiveReturned(RecvWr),
}

/// An event of one QP.
#[derive(Debug)]
pub enum QpEvent {
    /// The connection is established. On the active side, this holds the peer's private data.
    /// [`Self::Received`] may come first.
    Established(Vec<u8>),
    /// The QP's first `n` send work requests, counted from its creation, have completed, and the
    /// poll group has dropped their spans.
    SendsCompleted(u64),
    /// A SEND of `len` bytes arrived, or a WRITE with immediate data, which does not write to the
    /// receive's buffers.
    #[expect(missing_docs, reason = "described above")]
    Received {
        receive: RecvWr,
        len: usize,
        immediate: Option<u32>,
    },
    /// The connection has failed, and the owner must close the QP. Reported once.
    Lost(DisconnectReason),
    /// The only event after [`PollGroup::close`]. The QP is destroyed, and the device accesses no
    /// more memory for it, for local or remote work requests.
    Drained,
}

/// Why a connection failed.
#[derive(Debug, thiserror::Error)]
pub enum DisconnectReason {
    /// There is no listener at the address.
    #[error("connection refused")]
    Refused,
    /// The listener rejected the request, with this private data.
    #[error("the target rejected the connection")]
    Rejected(Vec<u8>),
    /// The peer disconnected.
    #[error("the peer disconnected")]
    Disconnected,
    /// A work request failed, the peer is unreachable, or the device was removed.
    #[error(transparent)]
    Failed(Error),
}

/// One thread's CQ on one device, with the QPs that complete to it. The CQ is always large enough
/// for every work request that those QPs can have outstanding.
pub trait PollGroup: Send {
    /// A file descriptor that becomes readable when [`Self::service`] has work: a CM event, an
    /// asynchronous event, the end of a firmware command, or a completion after [`Self::arm`].
    fn fd(&self) -> Fd;

    /// Reads and acknowledges the events that made [`Self::fd`] readable. Call it regularly while
    /// QPs are closing, since it also enforces their drain timeout.
    fn service(&mut self, events: &mut Vec<Event>);

    /// Polls a batch of work completions, without a system call.
    fn poll(&mut self, events: &mut Vec<Event>);

    /// Makes the next work completion signal [`Self::fd`] (`ibv_req_notify_cq`). Completions that
    /// are already in the CQ do not, so poll again before sleeping.
    fn arm(&mut self);

    /// Creates a QP for an endpoint of this device. On failure, a connection request is rejected for
    /// lack of resources.
    fn create_qp(&self, endpoint: Box<dyn Endpoint>, caps: QpCaps) -> Command<NewQp>;

    /// Takes in a QP that this poll group has created.
    fn add_qp(&mut self, qp: NewQp, owner: Key) -> QpId;

    /// Calls `rdma_connect` or `rdma_accept`. Post receives first, and no sends until the QP has had
    /// an event. A failure may also be reported as [`QpEvent::Lost`].
    fn establish(&mut self, qp: QpId, param: &ConnParam) -> Result<()>;

    /// Posts and empties `chain`, with one doorbell. The caller must not overflow the send queue.
    ///
    /// Consecutive WRITEs to adjacent remote memory may be gathered into one work request, and still
    /// count singly in [`QpEvent::SendsCompleted`]. Returns how many work requests the device got.
    fn post(&mut self, qp: QpId, chain: &mut Vec<SendWr>) -> Result<usize>;

    /// Posts and empties `receives`: to the QP's receive queue, or with `None` to the SRQ.
    fn post_receives(&mut self, qp: Option<QpId>, receives: &mut Vec<RecvWr>) -> Result<()>;

    /// Allocates a memory window over `span`. It keeps the memory region and the span until it is
    /// revoked or its QP has drained.
    fn create_window(&self, mr: &MemoryRegion, span: Span, access: Access) -> Command<NewWindow>;

    /// Gives a window to an open QP. It exposes its span to that QP's peer only, once
    /// [`SendOp::Bind`] is posted.
    fn add_window(&mut self, qp: QpId, window: NewWindow) -> (WindowId, RemoteAddr);

    /// Invalidates the rkey of an open QP's window whose bind has completed, without the peer's
    /// cooperation. If the command fails, only closing the QP does that.
    fn revoke(&mut self, qp: QpId, window: WindowId) -> Command<()>;

    /// Disconnects, moves the QP to the error state and starts draining it.
    fn close(&mut self, qp: QpId);
}
