//! Real RDMA connections that a test drives directly, one step at a time.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use farblock_common::memory::{Pool, Span};
use farblock_common::platform::rdma::{
    Access, Atomic, ConnParam, Device, DisconnectReason, Endpoint, Event, MemoryRegion, PollGroup,
    QpCaps, QpEvent, QpId, RecvWr, SendOp, SendWr, Sge, WindowId,
};
use farblock_common::platform::{Op, Ring, Route, Token};
use farblock_common::ring::Uring;
use farblock_common::slab::Key;
use farblock_common::verbs::{Devices, Listener};
use farblock_common::wire::RemoteAddr;

use crate::{lab_source, timeout, wait_for};

/// Resolves a route across the lab's cable.
#[track_caller]
pub fn resolve_route(devices: &Devices, peer: SocketAddr) -> Box<dyn Endpoint> {
    let route = Route {
        peer,
        source: Some(lab_source()),
        tos: None,
    };
    let mut resolver = devices.resolve_route(&route).unwrap();
    wait_for("a route", || resolver.advance().unwrap())
}

/// Waits for a listener's next request.
#[track_caller]
pub fn accept_request(listener: &Listener) -> Box<dyn Endpoint> {
    wait_for("a connection request", || listener.accept().unwrap())
}

/// Connection parameters that allow RDMA READs and atomics in both directions.
pub fn conn_param(private_data: &[u8]) -> ConnParam {
    ConnParam {
        initiator_depth: 4,
        responder_resources: 4,
        private_data: private_data.to_vec(),
    }
}

/// Asserts that the peer's device refused a request for its key.
#[track_caller]
pub fn assert_denied<T: std::fmt::Debug>(outcome: Result<T, DisconnectReason>) {
    match outcome {
        Err(DisconnectReason::Failed(error)) => {
            assert_eq!(error.cause.kind(), ErrorKind::PermissionDenied)
        }
        other => panic!("{other:?} in place of an access error"),
    }
}

/// One of a [`RdmaPeer`]'s queue pairs.
#[derive(Clone, Copy, Debug)]
pub struct QpHandle {
    /// The queue pair's id in its poll group.
    pub id: QpId,
    owner: Key,
}

/// A poll group with a registered pool. Waits on the group's descriptor, as the product does.
pub struct RdmaPeer {
    /// The completion queue and its queue pairs.
    pub poll_group: Box<dyn PollGroup>,
    /// The memory that [`Self::buffer`] leases.
    pub pool: Pool,
    /// The pool's registration, which gives peers no access.
    pub registration: MemoryRegion,
    /// The device.
    pub device: Arc<dyn Device>,
    /// The SRQ receives that the poll group has returned.
    pub returned: Vec<RecvWr>,
    unread: VecDeque<(Key, QpEvent)>,
    qps: u64,
    ring: Uring,
}

impl RdmaPeer {
    /// Allocates a pool of 1 MiB, and an SRQ of that size unless it is zero.
    pub fn new(device: Arc<dyn Device>, shared_receives: u32) -> Self {
        let pool = Pool::new(1 << 20).unwrap();
        Self {
            poll_group: device.poll_group(shared_receives).unwrap(),
            registration: device.register(pool.region(), Access::empty()).unwrap(),
            pool,
            device,
            returned: Vec::new(),
            unread: VecDeque::new(),
            qps: 0,
            ring: Uring::new().unwrap(),
        }
    }

    /// Leased memory that holds these bytes.
    pub fn buffer(&self, bytes: &[u8]) -> Sge {
        let span = Span::from(self.pool.take(bytes.len()).unwrap()).slice(0..bytes.len());
        span.write(0, bytes);
        self.registration.local(span)
    }

    /// Posts receives of `len` bytes each: to a queue pair's own receive queue, or to the SRQ.
    pub fn post_receives(&mut self, qp: Option<QpHandle>, count: usize, len: usize) {
        let all = self.buffer(&vec![0; count * len]).span;
        let receive = |index| RecvWr {
            head: self
                .registration
                .local(all.slice(index * len..(index + 1) * len)),
            body: None,
        };
        let mut receives = (0..count).map(receive).collect();
        let qp_id = qp.map(|qp| qp.id);
        self.poll_group.post_receives(qp_id, &mut receives).unwrap();
    }

    /// Gives an endpoint a queue pair.
    #[track_caller]
    pub fn attach(&mut self, endpoint: Box<dyn Endpoint>, caps: QpCaps) -> QpHandle {
        self.qps += 1;
        let owner = self.qps.into();
        let created = self.poll_group.create_qp(endpoint, caps)().unwrap();
        let id = self.poll_group.add_qp(created, owner);
        QpHandle { id, owner }
    }

    /// Gives a queue pair a window over a span of the pool. The caller must post its bind.
    #[track_caller]
    pub fn expose(&mut self, qp: QpHandle, span: Span, access: Access) -> (WindowId, RemoteAddr) {
        let created = self
            .poll_group
            .create_window(&self.registration, span, access)();
        self.poll_group.add_window(qp.id, created.unwrap())
    }

    /// Posts one chain, of which the last request is signalled.
    #[track_caller]
    pub fn post(&mut self, qp: QpHandle, work: impl IntoIterator<Item = SendOp>) {
        let request = |work| SendWr {
            work,
            signaled: false,
        };
        let mut chain: Vec<_> = work.into_iter().map(request).collect();
        chain.last_mut().unwrap().signaled = true;
        self.poll_group.post(qp.id, &mut chain).unwrap();
    }

    /// Posts one chain and waits for it, unless the connection is lost first.
    #[track_caller]
    pub fn run(
        &mut self,
        qp: QpHandle,
        work: impl IntoIterator<Item = SendOp>,
    ) -> Result<u64, DisconnectReason> {
        self.post(qp, work);
        self.sends_completed(qp)
    }

    /// Waits for a signalled request, and returns how many have completed with it and before it.
    #[track_caller]
    pub fn sends_completed(&mut self, qp: QpHandle) -> Result<u64, DisconnectReason> {
        match self.wait(qp, |event| {
            matches!(event, QpEvent::SendsCompleted(_) | QpEvent::Lost(_))
        }) {
            QpEvent::SendsCompleted(count) => Ok(count),
            QpEvent::Lost(reason) => Err(reason),
            _ => unreachable!(),
        }
    }

    /// Reads the peer's memory.
    #[track_caller]
    pub fn read(
        &mut self,
        qp: QpHandle,
        from: RemoteAddr,
        len: usize,
    ) -> Result<Vec<u8>, DisconnectReason> {
        let into = self.buffer(&vec![0; len]);
        let span = into.span.clone();
        self.run(qp, [SendOp::Read { into, from }])
            .map(|_| span.to_vec())
    }

    /// Writes the peer's memory.
    #[track_caller]
    pub fn write(
        &mut self,
        qp: QpHandle,
        to: RemoteAddr,
        bytes: &[u8],
    ) -> Result<(), DisconnectReason> {
        let from = Some(self.buffer(bytes));
        self.run(
            qp,
            [SendOp::Write {
                from,
                to,
                immediate: None,
            }],
        )
        .map(drop)
    }

    /// Runs an atomic on the peer's memory, and returns the word's earlier value.
    #[track_caller]
    pub fn atomic(
        &mut self,
        qp: QpHandle,
        at: RemoteAddr,
        op: Atomic,
    ) -> Result<u64, DisconnectReason> {
        let into = self.buffer(&[0; 8]);
        let span = into.span.clone();
        self.run(qp, [SendOp::Atomic { into, at, op }])?;
        Ok(u64::from_ne_bytes(span.to_vec().try_into().unwrap()))
    }

    /// Waits until the connection is established, and returns the peer's private data.
    #[track_caller]
    pub fn established(&mut self, qp: QpHandle) -> Result<Vec<u8>, DisconnectReason> {
        match self.wait(qp, |event| {
            matches!(event, QpEvent::Established(_) | QpEvent::Lost(_))
        }) {
            QpEvent::Established(private_data) => Ok(private_data),
            QpEvent::Lost(reason) => Err(reason),
            _ => unreachable!(),
        }
    }

    /// Waits for a SEND's bytes, or for an immediate.
    #[track_caller]
    pub fn received(&mut self, qp: QpHandle) -> (Vec<u8>, Option<u32>) {
        match self.wait(qp, |event| {
            matches!(event, QpEvent::Received { .. } | QpEvent::Lost(_))
        }) {
            QpEvent::Received {
                receive,
                len,
                immediate: None,
            } => {
                let mut bytes = receive.head.span.to_vec();
                bytes.extend(receive.body.iter().flat_map(|body| body.span.to_vec()));
                bytes.truncate(len);
                (bytes, None)
            }
            QpEvent::Received { immediate, .. } => (Vec::new(), immediate),
            other => panic!("{other:?} in place of a message"),
        }
    }

    /// Waits until the connection is lost.
    #[track_caller]
    pub fn lost(&mut self, qp: QpHandle) -> DisconnectReason {
        match self.wait(qp, |event| matches!(event, QpEvent::Lost(_))) {
            QpEvent::Lost(reason) => reason,
            _ => unreachable!(),
        }
    }

    /// Closes the queue pair, and waits until it has drained.
    #[track_caller]
    pub fn close(&mut self, qp: QpHandle) {
        self.poll_group.close(qp.id);
        self.wait(qp, |event| matches!(event, QpEvent::Drained));
    }

    /// The queue pair's first unread event of a kind. Nothing but the descriptor ends a sleep, so a
    /// lost wake-up fails the test, and so does a drain that would end only by its time limit.
    #[track_caller]
    fn wait(&mut self, qp: QpHandle, wanted: impl Fn(&QpEvent) -> bool) -> QpEvent {
        let mut events = Vec::new();
        loop {
            let mut unread = self.unread.iter();
            if let Some(index) = unread.position(|(key, event)| *key == qp.owner && wanted(event)) {
                return self.unread.remove(index).unwrap().1;
            }
            self.poll_group.arm();
            self.poll_group.poll(&mut events);
            if events.is_empty() {
                self.sleep();
                self.poll_group.service(&mut events);
            }
            for event in events.drain(..) {
                match event {
                    Event::Qp(owner, qp_event) => self.unread.push_back((owner, qp_event)),
                    Event::ReceiveReturned(receive) => self.returned.push(receive),
                }
            }
        }
    }

    #[track_caller]
    fn sleep(&mut self) {
        let token = Token {
            kind: 0,
            owner: 0.into(),
            detail: 0,
        };
        self.ring.push(token, Op::Readable(self.poll_group.fd()));
        let deadline = Instant::now() + timeout();
        while self.ring.pop().is_none() {
            assert!(Instant::now() < deadline, "the poll group had no event");
            self.ring.sleep(deadline);
        }
    }
}
