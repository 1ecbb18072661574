//! What each card reports and refuses, as its provider in rdma-core and its driver in Linux show.

use std::sync::LazyLock;

use rdma_sys::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Card {
    /// ConnectX at 100 Gb/s. It pins its queues, and its verbs wait for firmware.
    Mlx5,
    /// At 100 Gb/s. It fails Send with Invalidate and `ibv_alloc_mw`, though it reports both, and its resize is unsafe.
    BnxtRe,
    /// An E810 in RoCE mode: no SRQ, atomics or type-2 windows.
    Irdma,
    /// No WRITE with immediate, no retry without a receive, and no `IBV_EVENT_QP_LAST_WQE_REACHED`.
    /// A READ's sink must allow remote writes.
    Iwarp,
    /// No real card: a WRITE with immediate loses its last 8 bytes, and reports success.
    Faulty,
    /// No real card either: it does the same to the first of several buffers that a WRITE gathers.
    FaultyGather,
}

pub static CARD: LazyLock<Card> =
    LazyLock::new(|| match std::env::var("FARBLOCK_CARD").as_deref() {
        Ok("mlx5") => Card::Mlx5,
        Ok("bnxt_re") => Card::BnxtRe,
        Ok("irdma") => Card::Irdma,
        Ok("iwarp") => Card::Iwarp,
        Ok("faulty") => Card::Faulty,
        Ok("faulty_gather") => Card::FaultyGather,
        other => panic!("FARBLOCK_CARD names no card: {other:?}"),
    });

impl Card {
    pub fn describe(self, device: &mut ibv_device_attr) {
        device.vendor_id = match self {
            Self::Mlx5 | Self::Faulty | Self::FaultyGather => 0x02c9,
            Self::BnxtRe => 0x14e4,
            Self::Irdma => 0x8086,
            Self::Iwarp => 0x1425,
        };
        if matches!(self, Self::Irdma | Self::Iwarp) {
            let type_2 = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
                | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
            device.device_cap_flags &= !type_2.0;
            device.atomic_cap = ibv_atomic_cap::IBV_ATOMIC_NONE;
        }
        if self == Self::Irdma {
            (device.max_srq, device.max_qp_wr) = (0, 4063);
        }
    }

    pub fn refuses(self, opcode: ibv_wr_opcode::Type) -> bool {
        use ibv_wr_opcode::*;
        let is_atomic = matches!(
            opcode,
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD
        );
        match self {
            Self::Mlx5 | Self::Faulty | Self::FaultyGather => false,
            Self::BnxtRe => matches!(opcode, IBV_WR_SEND_WITH_INV | IBV_WR_BIND_MW),
            Self::Irdma => is_atomic,
            Self::Iwarp => is_atomic || opcode == IBV_WR_RDMA_WRITE_WITH_IMM,
        }
    }
}

/// The bytes that mlx5 pins for a queue pair: two rings, each a power of two, and a doorbell record.
pub fn mlx5_queue_pair(caps: &ibv_qp_cap) -> usize {
    let data = (caps.max_inline_data as usize + 4).max(caps.max_send_sge as usize * 16);
    let sends = caps.max_send_wr as usize * (192 + data).next_multiple_of(64);
    sends.next_power_of_two() + (caps.max_recv_wr as usize * 32).next_power_of_two() + 4096
}

/// The same for a CQ or an SRQ.
pub fn mlx5_ring(entries: usize) -> usize {
    (entries + 1).next_power_of_two() * 64
}
