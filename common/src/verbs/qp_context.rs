//! The device's side of a reliable-connected queue pair (QP), and its state changes. Any thread may
//! make them, and a card's firmware carries them out.

use std::ffi::c_int;
use std::mem;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex};

use rdma_sys::ibv_qp_state::*;
use rdma_sys::*;

use super::cm::CmId;
use super::completions::CqReservation;
use super::error::{check, check_created, check_destroyed, explain_memlock};
use super::receives::Srq;
use crate::mutex::lock;
use crate::platform::rdma::{ConnParam, QpCaps, Result};

/// `min_rnr_timer`: a sender that finds no posted receive retries after 0.12 ms. The default is 655
/// ms.
const RNR_TIMER: u8 = 7;

pub(super) struct QpContext {
    raw: NonNull<ibv_qp>,
    /// The longest message that can be sent inline.
    pub(super) inline: usize,
    /// The most SGEs in a send work request.
    pub(super) send_sges: usize,
    /// Destroyed after the QP, so that the peer loses access before it learns of the disconnect.
    pub(super) id: Arc<CmId>,
    /// The memory of the work requests that never completed.
    retained: Mutex<Option<Box<dyn Send>>>,
    srq: Option<Arc<Srq>>,
    pub(super) reservation: CqReservation,
}

// SAFETY: libibverbs is thread-safe, and only it changes the queue pair.
unsafe impl Send for QpContext {}
// SAFETY: as above.
unsafe impl Sync for QpContext {}

impl QpContext {
    /// A queue pair that sends up to `inline` bytes inline, if the device can.
    pub(super) fn new(
        id: Arc<CmId>,
        reservation: CqReservation,
        srq: Option<Arc<Srq>>,
        caps: QpCaps,
        inline: usize,
        send_sges: usize,
    ) -> Result<Self> {
        let [inline, max_send_sge] =
            [inline, send_sges].map(|it| u32::try_from(it).expect("a few"));
        let create = |max_inline_data| {
            let mut attributes = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: reservation.queue(),
                recv_cq: reservation.queue(),
                srq: srq.as_ref().map_or(ptr::null_mut(), |srq| srq.as_ptr()),
                cap: ibv_qp_cap {
                    max_send_wr: caps.sends + 1,
                    max_recv_wr: caps.receives.unwrap_or(0),
                    max_send_sge,
                    max_recv_sge: caps.receives.map_or(0, |_| 2),
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the queue pair keeps the domain and both kinds of queue alive.
            let raw = unsafe { ibv_create_qp(reservation.device().domain(), &raw mut attributes) };
            check_created("ibv_create_qp", raw).map(|raw| (raw, attributes.cap.max_inline_data))
        };
        // No attribute reports the inline limit, so try the size and fall back to none.
        let (raw, inline) = create(inline)
            .or_else(|_| create(0))
            .map_err(explain_memlock(caps.pinned_bytes()))?;
        Ok(Self {
            raw,
            inline: inline as usize,
            send_sges,
            id,
            retained: Mutex::default(),
            srq,
            reservation,
        })
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_qp {
        self.raw.as_ptr()
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.as_ptr()).qp_num }
    }

    pub(super) fn shares_receives(&self) -> bool {
        self.srq.is_some()
    }

    /// Keeps memory until the QP is destroyed.
    pub(super) fn retain(&self, memory: impl Send + 'static) {
        *lock(&self.retained) = Some(Box::new(memory));
    }

    /// Moves to the INIT state, in which receives can be posted.
    pub(super) fn to_init_state(&self) -> Result<()> {
        let (attributes, mask) = self.id.attributes(IBV_QPS_INIT)?;
        self.modify(attributes, mask)
    }

    /// Moves through RTR to RTS, with the RDMA READ depths of `param`, or else those that the peer
    /// granted.
    pub(super) fn to_rts_state(&self, param: Option<&ConnParam>) -> Result<()> {
        // Repeat the INIT transition, because the remote access flags are known only now.
        self.to_init_state()?;
        let (mut receiving, mask) = self.id.attributes(IBV_QPS_RTR)?;
        receiving.min_rnr_timer = RNR_TIMER;
        if let Some(param) = param {
            receiving.max_dest_rd_atomic = param.responder_resources;
        }
        self.modify(receiving, mask)?;
        let (mut sending, mask) = self.id.attributes(IBV_QPS_RTS)?;
        if let Some(param) = param {
            sending.max_rd_atomic = param.initiator_depth;
        }
        self.modify(sending, mask)
    }

    /// Moves to the error state, which ends the peer's access and flushes every posted work
    /// request.
    pub(super) fn to_error_state(&self) -> Result<()> {
        // SAFETY: the attributes are plain numbers.
        let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
        attributes.qp_state = IBV_QPS_ERR;
        self.modify(attributes, ibv_qp_attr_mask::IBV_QP_STATE.0.cast_signed())
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the queue pair is alive.
        let status = unsafe { ibv_modify_qp(self.as_ptr(), &raw mut attributes, mask) };
        check("ibv_modify_qp", status)
    }
}

impl Drop for QpContext {
    fn drop(&mut self) {
        (self.reservation.device().event_router).unsubscribe(self.as_ptr());
        // SAFETY: the queue pair is ours, and its events are acknowledged as they are read.
        if !check_destroyed("ibv_destroy_qp", unsafe { ibv_destroy_qp(self.as_ptr()) }) {
            // The device may still access this memory, so it must never be reused.
            mem::forget(lock(&self.retained).take());
        }
    }
}
