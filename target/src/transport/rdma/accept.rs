//! Accepts or rejects an RDMA connection request (NVMe/RDMA 1.3, section 3.1.4).

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Poll, Waker, ready};

use farblock_common::firmware::Pending;
use farblock_common::platform::rdma::{
    self, Command, ConnParam, Device, DeviceAttr, Endpoint, NewQp, QpCaps,
};
use farblock_common::send_queue::SendQueue;
use farblock_common::slab::Key;
use farblock_common::wire::QueueId;
use farblock_common::wire::extensions::Extensions;
use farblock_common::wire::rdma_cm::{Accept, Reject, Request};
use tracing::warn;

use super::memory_windows::MemoryWindows;
use super::responses::Responder;
use super::{Rdma, State};
use crate::limits;
use crate::transport::device::DevicePoller;
use crate::transport::device::recv_pool::RecvPool;
use crate::transport::{CloseReason, Resources};

/// The largest send queue. Further work requests wait in a backlog, which needs no device memory.
const MAX_SEND_WRS: u32 = 128;

/// True if the request's private data is valid and names an I/O queue.
pub(crate) fn is_for_io_queue(endpoint: &dyn Endpoint) -> bool {
    let request = (endpoint.request()).and_then(|it| Request::decode(&it.private_data).ok());
    request.is_some_and(|request| !request.queue.is_admin())
}

/// The most entries that an I/O queue can have on a device.
pub(super) fn max_entries(device: &DeviceAttr) -> u16 {
    u16::try_from(device.queue_entries).map_or(limits::QUEUE_ENTRIES, |entries| {
        entries.min(limits::QUEUE_ENTRIES)
    })
}

/// The host's private data, and the parameters to accept the connection with.
fn negotiate(asked: &ConnParam, device: &DeviceAttr) -> Result<(Request, ConnParam), Reject> {
    let request = Request::decode(&asked.private_data)?;
    let max = if request.queue.is_admin() {
        limits::ADMIN_ENTRIES.min(max_entries(device))
    } else {
        max_entries(device)
    };
    if !(1..max).contains(&request.sq_size) {
        return Err(Reject::SQ_SIZE);
    } else if asked.initiator_depth == 0 {
        return Err(Reject::INBOUND_READS);
    }
    let accept = Accept {
        receive_entries: request.sq_size + 1,
    };
    let param = ConnParam {
        initiator_depth: asked.initiator_depth.min(device.initiator_depth),
        responder_resources: asked.responder_resources.min(device.responder_resources),
        private_data: accept.encode().into(),
    };
    Ok((request, param))
}

/// A valid request, whose set-up waits for the device's firmware in each step.
pub(crate) struct Accepting {
    queue: QueueId,
    entries: u32,
    param: ConnParam,
    device: Arc<dyn Device>,
    /// Until the queue pair's creation takes it.
    endpoint: Option<Box<dyn Endpoint>>,
    step: Step,
}

enum Step {
    Start,
    CreatingPoller(Pending<rdma::Result<DevicePoller>>),
    /// The queue's own receives, or those that the SRQ gains with it.
    CreatingReceives(Key, Pending<rdma::Result<Option<RecvPool>>>),
    CreatingQp(Key, Option<RecvPool>, Pending<rdma::Result<NewQp>>),
}

/// A transport, and the error if only `rdma_accept` has failed.
type Accepted = (Rdma, Option<CloseReason>);

impl Accepting {
    /// Rejects the request if it is invalid.
    pub(crate) fn start(
        resources: &mut Resources,
        endpoint: Box<dyn Endpoint>,
    ) -> Result<Self, Reject> {
        let device = endpoint.device();
        let asked = endpoint.request().ok_or(Reject::LENGTH);
        match asked.and_then(|asked| negotiate(asked, &device.limits())) {
            Ok((request, param)) => {
                resources.is_accepting = true;
                Ok(Self {
                    queue: request.queue,
                    entries: u32::from(request.sq_size) + 1,
                    param,
                    device,
                    endpoint: Some(endpoint),
                    step: Step::Start,
                })
            }
            Err(reason) => {
                endpoint.reject(&reason.encode());
                Err(reason)
            }
        }
    }

    /// Continues the set-up. The transport will belong to the queue with this key and this waker.
    pub(crate) fn poll(
        &mut self,
        resources: &mut Resources,
        queue: Key,
        waker: Waker,
    ) -> Poll<rdma::Result<Accepted>> {
        let created = ready!(self.create(resources));
        resources.is_accepting = false;
        if let Some(endpoint) = self.endpoint.take() {
            endpoint.reject(&Reject::NO_RESOURCES.encode());
        }
        Poll::Ready(created.map(|(poller, receives, qp)| {
            self.accept(
                &mut resources.pollers[poller],
                poller,
                receives,
                qp,
                queue,
                waker,
            )
        }))
    }

    fn create(
        &mut self,
        resources: &mut Resources,
    ) -> Poll<rdma::Result<(Key, Option<RecvPool>, NewQp)>> {
        loop {
            let waker = resources.ring.waker();
            self.step = match &mut self.step {
                Step::Start => self.find_poller(resources, waker),
                Step::CreatingPoller(pending) => {
                    resources.pollers.insert(ready!(pending.poll())?);
                    self.find_poller(resources, waker)
                }
                &mut Step::CreatingReceives(key, ref mut pending) => {
                    let (receives, poller) = (ready!(pending.poll())?, &resources.pollers[key]);
                    let endpoint = self
                        .endpoint
                        .take()
                        .expect("a request without a queue pair");
                    let create = poller.poll_group.create_qp(endpoint, self.caps(poller));
                    Step::CreatingQp(key, receives, Pending::start(waker, create))
                }
                Step::CreatingQp(key, receives, pending) => {
                    let qp = ready!(pending.poll())?;
                    return Poll::Ready(Ok((*key, receives.take(), qp)));
                }
            };
        }
    }

    fn find_poller(&self, resources: &Resources, waker: Waker) -> Step {
        let mut pollers = resources.pollers.iter();
        if let Some((key, poller)) = pollers.find(|(_, it)| it.serves(&self.device)) {
            return Step::CreatingReceives(key, Pending::start(waker, self.receives(poller)));
        }
        let (device, pool) = (Arc::clone(&self.device), resources.pool.clone());
        let (srq_entries, now) = (resources.srq_entries, resources.now);
        let create = move || DevicePoller::new(device, &pool, srq_entries, now);
        Step::CreatingPoller(Pending::start(waker, create))
    }

    /// An admin queue has its own receives, so that no other host can delay a Keep Alive.
    fn has_own_receives(&self, poller: &DevicePoller) -> bool {
        self.queue.is_admin() || poller.srq.is_none()
    }

    fn receives(&self, poller: &DevicePoller) -> Command<Option<RecvPool>> {
        let (device, entries) = (Arc::clone(&self.device), self.entries);
        if self.has_own_receives(poller) {
            // Of admin commands, only the first has room for data in its capsule.
            let with_data = if self.queue.is_admin() { 1 } else { entries };
            return Box::new(move || RecvPool::new(&*device, entries, with_data).map(Some));
        }
        let more = poller.srq_shortfall(entries);
        Box::new(move || {
            let created = (more > 0).then(|| RecvPool::new(&*device, more, more));
            Ok(created.transpose().unwrap_or_else(|error| {
                warn!("{}: cannot add receives: {error}", device.name());
                None
            }))
        })
    }

    fn caps(&self, poller: &DevicePoller) -> QpCaps {
        // A command takes up to two requests. Devices add an entry or two, and round up.
        let sends = (2 * self.entries)
            .next_power_of_two()
            .clamp(8, MAX_SEND_WRS)
            - 2;
        QpCaps {
            sends: sends.min(self.device.limits().queue_entries),
            receives: self.has_own_receives(poller).then_some(self.entries),
        }
    }

    fn accept(
        &self,
        poller: &mut DevicePoller,
        key: Key,
        mut receives: Option<RecvPool>,
        qp: NewQp,
        queue: Key,
        waker: Waker,
    ) -> Accepted {
        let qp = poller.poll_group.add_qp(qp, queue);
        poller.queue_pairs += 1;
        if !self.has_own_receives(poller) {
            poller.add_to_srq(self.entries, receives.take());
        }
        let mut rdma = Rdma {
            queue: self.queue,
            poller: key,
            sends: SendQueue::new(qp, self.caps(poller).sends),
            extensions: Extensions::empty(),
            responder: Responder::new(self.device.limits().send_with_invalidate),
            is_probe_due: false,
            own_receives: receives,
            entries: self.entries,
            overflow: None,
            events: VecDeque::new(),
            registrations: vec![poller.pool.clone()],
            registering: None,
            registration_failed: false,
            mapping: None,
            windows: MemoryWindows::new(waker.clone()),
            waker,
            state: State::Accepting,
            device: Arc::clone(&self.device),
            limits: self.device.limits(),
        };
        let accepted = (rdma.post_receives(&mut *poller.poll_group))
            .and_then(|()| poller.poll_group.establish(qp, &self.param));
        (rdma, accepted.err().map(CloseReason::from))
    }
}
