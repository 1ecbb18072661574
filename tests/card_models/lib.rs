//! Makes Soft-RoCE act like one card, when it is loaded by `LD_PRELOAD` with `FARBLOCK_CARD` set.
//!
//! Each function stands in for the one of libibverbs or librdmacm that has its name, and has its contract.
//! Registrations, connection requests and firmware commands are logged to standard error, on lines that
//! start with `card:`.
#![allow(unsafe_code)]

mod card;
mod pins;

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Duration;
use std::{mem, ptr};

use rdma_sys::*;

use self::card::{CARD, Card};
use self::pins::Pin;

type PostSend = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

type AllocMw = unsafe extern "C" fn(*mut ibv_pd, ibv_mw_type::Type) -> *mut ibv_mw;
type DeallocMw = unsafe extern "C" fn(*mut ibv_mw) -> c_int;

static POST_SEND: OnceLock<PostSend> = OnceLock::new();
static WINDOW_OPS: OnceLock<(AllocMw, DeallocMw)> = OnceLock::new();
/// The lkeys of the regions that a peer may write.
static WRITABLE: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

/// Defines each function, and a static that holds the library's own. The body is given pointers that the
/// library's contract makes valid, and passes them on.
macro_rules! interpose {
    ($($real:ident = $version:literal fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        static $real: LazyLock<unsafe extern "C" fn($($type),*) -> $result> = LazyLock::new(|| {
            let name = concat!(stringify!($name), "\0").as_ptr().cast();
            // SAFETY: both strings end with a zero, and the symbol is a function of this type.
            unsafe { mem::transmute_copy(&libc::dlvsym(libc::RTLD_NEXT, name, $version.as_ptr())) }
        });

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract of the function that this stands in for.
            unsafe { $body }
        }
    )*};
}

interpose! {
    OPEN_DEVICE = c"IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        let context = OPEN_DEVICE(device);
        if let Some(context) = context.as_mut() {
            POST_SEND.get_or_init(|| context.ops.post_send.unwrap());
            context.ops.post_send = Some(post_send);
            match *CARD {
                Card::BnxtRe => context.ops.alloc_mw = Some(refuse_window),
                Card::Iwarp => (*device).transport_type = ibv_transport_type::IBV_TRANSPORT_IWARP,
                Card::Mlx5 => {
                    let ops = &mut context.ops;
                    WINDOW_OPS.get_or_init(|| (ops.alloc_mw.unwrap(), ops.dealloc_mw.unwrap()));
                    ops.alloc_mw = Some(alloc_mw);
                    ops.dealloc_mw = Some(dealloc_mw);
                }
                Card::Irdma | Card::Faulty | Card::FaultyGather => {}
            }
        }
        context
    }

    QUERY_DEVICE = c"IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, device: *mut ibv_device_attr) -> c_int {
        let status = QUERY_DEVICE(context, device);
        CARD.describe(&mut *device);
        status
    }

    QUERY_PORT = c"IBVERBS_1.1" fn ibv_query_port(context: *mut ibv_context, number: u8, port: *mut ibv_port_attr) -> c_int {
        let status = QUERY_PORT(context, number, port);
        if let Card::Mlx5 | Card::BnxtRe = *CARD {
            // Four lanes of 25 Gb/s. That sizes the SRQ, and Soft-RoCE in 6.1 fails Linux's host if it runs empty.
            ((*port).active_width, (*port).active_speed) = (2, 32);
        }
        status
    }

    REG_MR = c"IBVERBS_1.1" fn ibv_reg_mr(domain: *mut ibv_pd, start: *mut c_void, bytes: usize, access: c_int) -> *mut ibv_mr {
        wait_for_firmware("reg_mr");
        let has = |bit: u32| access & 1 << bit != 0;
        log(&format!("register {bytes} read={} write={} relaxed={}", has(2), has(1), has(20)));
        let region = REG_MR(domain, start, bytes, access);
        if let Some(region) = region.as_ref() {
            let mut writable = WRITABLE.lock().unwrap();
            let _ = if has(1) { writable.insert(region.lkey) } else { writable.remove(&region.lkey) };
        }
        region
    }

    DEREG_MR = c"IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
        wait_for_firmware("dereg_mr");
        DEREG_MR(region)
    }

    CREATE_QP = c"IBVERBS_1.1" fn ibv_create_qp(domain: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
        create((*domain).context, card::mlx5_queue_pair(&(*init).cap), || CREATE_QP(domain, init))
    }

    DESTROY_QP = c"IBVERBS_1.1" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
        wait_for_firmware("destroy_qp");
        Pin::release(qp);
        DESTROY_QP(qp)
    }

    MODIFY_QP = c"IBVERBS_1.1" fn ibv_modify_qp(qp: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int {
        wait_for_firmware("modify_qp");
        MODIFY_QP(qp, attributes, mask)
    }

    CREATE_CQ = c"IBVERBS_1.1" fn ibv_create_cq(context: *mut ibv_context, entries: c_int, user: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int) -> *mut ibv_cq {
        let bytes = card::mlx5_ring(entries.try_into().unwrap());
        create(context, bytes, || CREATE_CQ(context, entries, user, channel, vector))
    }

    DESTROY_CQ = c"IBVERBS_1.1" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
        wait_for_firmware("destroy_cq");
        Pin::release(cq);
        DESTROY_CQ(cq)
    }

    RESIZE_CQ = c"IBVERBS_1.1" fn ibv_resize_cq(cq: *mut ibv_cq, entries: c_int) -> c_int {
        assert!(*CARD != Card::BnxtRe, "a failed resize would unmap the CQ");
        RESIZE_CQ(cq, entries)
    }

    CREATE_SRQ = c"IBVERBS_1.1" fn ibv_create_srq(domain: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
        assert!(*CARD != Card::Irdma, "the card has no SRQ");
        create((*domain).context, card::mlx5_ring((*init).attr.max_wr as usize), || CREATE_SRQ(domain, init))
    }

    DESTROY_SRQ = c"IBVERBS_1.1" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
        wait_for_firmware("destroy_srq");
        Pin::release(srq);
        DESTROY_SRQ(srq)
    }

    GET_ASYNC_EVENT = c"IBVERBS_1.1" fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
        loop {
            let status = GET_ASYNC_EVENT(context, event);
            let is_last_wqe = || (*event).event_type == ibv_event_type::IBV_EVENT_QP_LAST_WQE_REACHED;
            if status != 0 || *CARD != Card::Iwarp || !is_last_wqe() {
                break status;
            }
            ibv_ack_async_event(event);
        }
    }

    CONNECT = c"RDMACM_1.0" fn rdma_connect(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
        log(&format!("connect initiator_depth={}", (*param).initiator_depth));
        limit_retries(&mut *param);
        CONNECT(id, param)
    }

    ACCEPT = c"RDMACM_1.0" fn rdma_accept(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
        limit_retries(&mut *param);
        ACCEPT(id, param)
    }
}

/// One write, so that no other thread's output splits the line.
fn log(event: &str) {
    io::stderr()
        .write_all(format!("card: {event}\n").as_bytes())
        .unwrap();
}

/// The count is for the peer, whose connection then fails at the first message that finds no receive.
fn limit_retries(param: &mut rdma_conn_param) {
    if *CARD == Card::Iwarp {
        param.rnr_retry_count = 0;
    }
}

fn wait_for_firmware(command: &str) {
    if *CARD == Card::Mlx5 {
        let thread = std::fs::read_to_string("/proc/thread-self/comm").unwrap();
        log(&format!("firmware {command} on {}", thread.trim_end()));
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Creates a queue, for which mlx5 pins `bytes`.
///
/// # Safety
/// The context stays open for as long as the queue exists.
unsafe fn create<T>(
    context: *mut ibv_context,
    bytes: usize,
    real: impl FnOnce() -> *mut T,
) -> *mut T {
    if *CARD != Card::Mlx5 {
        return real();
    }
    wait_for_firmware("create_queue");
    // SAFETY: the pin is released with the queue.
    let Some(pin) = (unsafe { Pin::new(context, bytes) }) else {
        return ptr::null_mut();
    };
    let queue = real();
    pin.keep_for(queue);
    queue
}

unsafe extern "C" fn alloc_mw(domain: *mut ibv_pd, kind: ibv_mw_type::Type) -> *mut ibv_mw {
    wait_for_firmware("alloc_mw");
    // SAFETY: the caller keeps the contract of the provider's function.
    unsafe { WINDOW_OPS.get().unwrap().0(domain, kind) }
}

unsafe extern "C" fn dealloc_mw(window: *mut ibv_mw) -> c_int {
    wait_for_firmware("dealloc_mw");
    // SAFETY: the caller keeps the contract of the provider's function.
    unsafe { WINDOW_OPS.get().unwrap().1(window) }
}

extern "C" fn refuse_window(_: *mut ibv_pd, _: ibv_mw_type::Type) -> *mut ibv_mw {
    // SAFETY: every thread has an `errno`.
    unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
    ptr::null_mut()
}

unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the caller gives a list of whole requests, and a READ has an SGE.
    unsafe {
        for request in std::iter::successors(first.as_ref(), |request| request.next.as_ref()) {
            let is_read = request.opcode == ibv_wr_opcode::IBV_WR_RDMA_READ;
            let has_sink = || WRITABLE.lock().unwrap().contains(&(*request.sg_list).lkey);
            if CARD.refuses(request.opcode) || (*CARD == Card::Iwarp && is_read && !has_sink()) {
                *bad = first;
                return libc::EINVAL;
            }
            let has_immediate = request.opcode == ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
            let gathers = request.opcode == ibv_wr_opcode::IBV_WR_RDMA_WRITE && request.num_sge > 1;
            if (*CARD == Card::Faulty && has_immediate && request.num_sge > 0)
                || (*CARD == Card::FaultyGather && gathers)
            {
                (*request.sg_list).length -= 8;
            }
        }
        POST_SEND.get().unwrap()(qp, first, bad)
    }
}
