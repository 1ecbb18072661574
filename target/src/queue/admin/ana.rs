//! Reports a gateway's Asymmetric Namespace Access state (NVMe Base 2.0, section 8.1).

use farblock_common::wire::{AnaGroup, AnaLog, AnaState, IdentifyController, MultipathFlags};

use crate::queue::context::Context;
use crate::subsystem::Subsystem;

/// The one ANA group, which has the one namespace.
pub(super) const GROUP: u32 = 1;
/// ANACAP: the states Optimized and Inaccessible are reported, and a namespace stays in its group.
const CAPABILITIES: u8 = 1 << 0 | 1 << 2 | 1 << 6;
/// ANATT, in seconds. It must not be 0, although the state Change is never reported.
const TRANSITION_TIME: u8 = 15;

pub(super) fn describe(id: &mut IdentifyController) {
    id.cmic |= MultipathFlags::ANA;
    (id.anatt, id.anacap) = (TRANSITION_TIME, CAPABILITIES);
    id.anagrpmax.set(GROUP);
    id.nanagrpid.set(1);
    // Linux refuses a controller with ANA whose MNAN is 0.
    id.mnan.set(1);
}

pub(super) fn log_page(cx: &Context, subsystem: &Subsystem) -> Vec<u8> {
    let ana = cx
        .shared
        .with_registry(|registry| registry.ana(&subsystem.nqn));
    let (state, change_count) = ana.map_or((AnaState::Inaccessible, 0), |ana| {
        (ana.state, ana.change_count)
    });
    let group = AnaGroup {
        id: GROUP,
        change_count,
        state,
        namespaces: vec![subsystem.namespace.id],
    };
    AnaLog {
        change_count,
        groups: vec![group],
    }
    .encode()
}
