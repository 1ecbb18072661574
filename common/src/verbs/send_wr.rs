//! Builds linked lists of `ibv_send_wr`, so that many work requests take one doorbell.

use std::ffi::c_int;
use std::{mem, ptr};

use rdma_sys::ibv_wr_opcode::*;
use rdma_sys::*;

use super::capabilities::count;
use super::completions::WrId;
use crate::platform::rdma::{Atomic, Sge};
use crate::wire::{RemoteAddr, RemoteKey};

/// The most SGEs in a work request. On ConnectX, they fit the send queue entry that an inline command needs.
pub(super) const MAX_SGES: usize = 8;

/// The value of an unused SGE.
pub(super) const EMPTY_SGE: ibv_sge = ibv_sge {
    addr: 0,
    length: 0,
    lkey: 0,
};

/// Converts an SGE to the verbs structure.
pub(super) fn entry(local: &Sge) -> ibv_sge {
    assert!(!local.span.is_empty(), "an empty entry can mean 2 GiB");
    ibv_sge {
        addr: local.span.address(),
        length: local.span.len().try_into().expect("a transfer under 4 GiB"),
        lkey: local.key.0,
    }
}

/// A list of work requests. It allocates only to grow past its longest so far.
#[derive(Default)]
pub(super) struct SendWrList {
    requests: Vec<ibv_send_wr>,
    entries: Vec<[ibv_sge; MAX_SGES]>,
}

// SAFETY: its pointers are followed only within the call that has set them.
unsafe impl Send for SendWrList {}

impl SendWrList {
    pub(super) fn reserve(&mut self, len: usize) {
        self.requests.reserve(len);
        self.entries.reserve(len);
    }

    pub(super) fn len(&self) -> usize {
        self.requests.len()
    }

    pub(super) fn clear(&mut self) {
        self.requests.clear();
        self.entries.clear();
    }

    /// Appends a request, and returns the builder that sets its operation.
    pub(super) fn push(&mut self, id: WrId, signaled: bool) -> SendWrBuilder<'_> {
        let index = self.requests.len();
        // SAFETY: a work request is numbers and pointers.
        self.requests.push(unsafe { mem::zeroed() });
        self.entries.push([EMPTY_SGE; MAX_SGES]);
        let mut builder = SendWrBuilder {
            request: &mut self.requests[index],
            entries: &mut self.entries[index],
        };
        builder.set_completion(id, signaled);
        builder
    }

    /// The last request, if it is a plain WRITE with data that ends at `end`, and has fewer than `sges` SGEs.
    pub(super) fn write_ending_at(
        &mut self,
        end: RemoteAddr,
        sges: usize,
    ) -> Option<SendWrBuilder<'_>> {
        let (request, entries) = (self.requests.last_mut()?, self.entries.last_mut()?);
        let used = count(request.num_sge) as usize;
        if request.opcode != IBV_WR_RDMA_WRITE || !(1..sges).contains(&used) {
            return None;
        }
        // SAFETY: a WRITE uses this member of the union.
        let start = unsafe { request.wr.rdma };
        let len: u64 = entries[..used].iter().map(|it| u64::from(it.length)).sum();
        (start.rkey == end.key.0 && start.remote_addr.checked_add(len) == Some(end.address))
            .then_some(SendWrBuilder { request, entries })
    }

    /// Links the requests, and returns the first. They stay valid until the chain is changed.
    pub(super) fn link(&mut self) -> *mut ibv_send_wr {
        let mut next = ptr::null_mut();
        for (request, entries) in self.requests.iter_mut().zip(&mut self.entries).rev() {
            request.sg_list = entries.as_mut_ptr();
            request.next = next;
            next = request;
        }
        next
    }
}

/// The first bytes of a SEND.
pub(super) enum Head<'a> {
    /// The provider copies these bytes in `ibv_post_send`, so they must not move before that.
    Inline(&'a [u8]),
    Staged(Sge),
}

/// Sets the operation of one work request.
pub(super) struct SendWrBuilder<'a> {
    request: &'a mut ibv_send_wr,
    entries: &'a mut [ibv_sge; MAX_SGES],
}

impl SendWrBuilder<'_> {
    fn set_completion(&mut self, id: WrId, signaled: bool) {
        self.request.wr_id = id.into();
        if signaled {
            self.request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
    }

    fn set(&mut self, opcode: ibv_wr_opcode::Type, first: Option<ibv_sge>) {
        self.request.opcode = opcode;
        self.request.num_sge = c_int::from(first.is_some());
        self.entries[0] = first.unwrap_or(EMPTY_SGE);
    }

    fn set_remote(&mut self, at: RemoteAddr) {
        self.request.wr.rdma = rdma_t {
            remote_addr: at.address,
            rkey: at.key.0,
        };
    }

    pub(super) fn send(mut self, head: Head, body: Option<&Sge>, invalidate: Option<RemoteKey>) {
        let head = match head {
            Head::Staged(local) => entry(&local),
            Head::Inline(bytes) => {
                self.request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                ibv_sge {
                    addr: bytes.as_ptr().expose_provenance() as u64,
                    length: bytes.len().try_into().expect("a short message"),
                    lkey: 0,
                }
            }
        };
        let opcode = invalidate.map_or(IBV_WR_SEND, |_| IBV_WR_SEND_WITH_INV);
        self.set(opcode, Some(head).filter(|head| head.length > 0));
        self.request
            .imm_data_invalidated_rkey_union
            .invalidated_rkey = invalidate.unwrap_or_default().0;
        if let Some(body) = body {
            self.entries[1] = entry(body);
            self.request.num_sge = 2;
        }
    }

    pub(super) fn write(mut self, from: Option<&Sge>, to: RemoteAddr, immediate: Option<u32>) {
        let opcode = immediate.map_or(IBV_WR_RDMA_WRITE, |_| IBV_WR_RDMA_WRITE_WITH_IMM);
        self.set(opcode, from.map(entry));
        self.set_remote(to);
        self.request.imm_data_invalidated_rkey_union.imm_data = immediate.unwrap_or(0).to_be();
    }

    /// Adds the data of a later WRITE. The request takes its id, and is signalled if either is.
    pub(super) fn gather(mut self, from: &Sge, id: WrId, signaled: bool) {
        self.entries[count(self.request.num_sge) as usize] = entry(from);
        self.request.num_sge += 1;
        self.set_completion(id, signaled);
    }

    pub(super) fn read(mut self, into: &Sge, from: RemoteAddr) {
        self.set(IBV_WR_RDMA_READ, Some(entry(into)));
        self.set_remote(from);
    }

    pub(super) fn atomic(mut self, into: &Sge, at: RemoteAddr, op: Atomic) {
        let (opcode, compare_add, swap) = match op {
            Atomic::CompareAndSwap { expected, new } => (IBV_WR_ATOMIC_CMP_AND_SWP, expected, new),
            Atomic::FetchAndAdd(addend) => (IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
        };
        self.set(opcode, Some(entry(into)));
        self.request.wr.atomic = atomic_t {
            remote_addr: at.address,
            compare_add,
            swap,
            rkey: at.key.0,
        };
    }

    pub(super) fn bind(mut self, bind_info: bind_mw_t) {
        self.set(IBV_WR_BIND_MW, None);
        self.request.bind_mw_tso_union.bind_mw = bind_info;
    }
}
