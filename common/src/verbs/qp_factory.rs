//! Creates the queue pairs of one poll group, on any thread.

use std::io::ErrorKind;
use std::sync::Arc;

use super::cm::{CmChannel, CmId};
use super::completions::CqAllocator;
use super::device::Device;
use super::endpoint::Endpoint;
use super::error::{device_gone, failure};
use super::qp_context::QpContext;
use super::queue_pair::QueuePair;
use super::receives::Srq;
use super::send_wr::MAX_SGES;
use crate::platform::rdma::{Device as _, QpCaps, Result};
use crate::wire::Sqe;
use crate::wire::bundle::CompletionBundle;
use crate::wire::rdma_cm::Reject;

const CALL: &str = "ibv_create_qp";
/// The inline data sizes to request. A larger size than is used enlarges every send queue entry.
const COMMAND_BYTES: usize = Sqe::SIZE;
const RESPONSE_BYTES: usize = CompletionBundle::MAX_SIZE;
/// A SEND of a command and its data has this many.
const MIN_SGES: usize = 2;

pub(super) struct QpFactory {
    pub(super) srq: Option<Arc<Srq>>,
    pub(super) cqs: CqAllocator,
    pub(super) cm_channel: Arc<CmChannel>,
    pub(super) device: Arc<Device>,
}

impl QpFactory {
    /// Creates a QP in the INIT state, and moves the endpoint's CM events to the poll group. Returns
    /// the QP, and whether it is the connection's active side.
    pub(super) fn create(&self, endpoint: Endpoint, caps: QpCaps) -> Result<(QueuePair, bool)> {
        let (mut id, is_active) = (endpoint.id, endpoint.request.is_none());
        let migrated =
            (self.check(&endpoint.device, caps)).and_then(|()| id.migrate(&self.cm_channel));
        let id = Arc::new(id);
        let created = migrated.and_then(|()| self.queue_pair(Arc::clone(&id), caps, is_active));
        if created.is_err() && !is_active {
            id.reject(&Reject::NO_RESOURCES.encode());
        }
        Ok((created?, is_active))
    }

    fn check(&self, device: &Arc<Device>, caps: QpCaps) -> Result<()> {
        let max = self.device.limits().queue_entries;
        let cause = if self.device.is_gone() {
            return Err(device_gone(CALL));
        } else if !Arc::ptr_eq(device, &self.device) {
            "the connection is on another device".into()
        } else if caps.sends == 0 || caps.sends.max(caps.receives.unwrap_or(0)) > max {
            format!("the device's queues hold from 1 to {max} entries")
        } else if caps.receives.is_none() && self.srq.is_none() {
            "the poll group has no shared receive queue".into()
        } else {
            return Ok(());
        };
        Err(failure(CALL, ErrorKind::InvalidInput, cause))
    }

    fn queue_pair(&self, id: Arc<CmId>, caps: QpCaps, is_active: bool) -> Result<QueuePair> {
        let srq = self.srq.clone().filter(|_| caps.receives.is_none());
        let reservation = self.cqs.reserve(QueuePair::completions(caps))?;
        // Only a host has WRITEs to gather.
        let (inline, sges) = if is_active {
            (
                COMMAND_BYTES,
                self.device.send_sges.clamp(MIN_SGES, MAX_SGES),
            )
        } else {
            (RESPONSE_BYTES, MIN_SGES)
        };
        let context = QpContext::new(id, reservation, srq, caps, inline, sges)?;
        context.to_init_state()?;
        // A command with in-capsule data cannot be sent inline. Register the staging buffer now, so
        // that a lack of locked memory fails the connect and not an I/O.
        let needs_staging = is_active || context.inline < inline;
        let mut queue_pair = QueuePair::new(context, caps);
        if needs_staging {
            queue_pair.staging()?;
        }
        Ok(queue_pair)
    }
}
