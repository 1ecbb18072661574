//! Executes Property Get and Property Set (NVMe Base 2.0, sections 3.1.3, 6.5 and 6.6).

use farblock_common::wire::{Cap, Cc, Csts, FabricsCommand, Property, Status};
use tracing::debug;

use super::identify::VERSION;
use crate::queue::command::{INVALID_FIELD, Outcome};
use crate::queue::context::Context;
use crate::queue::state::{Phase, QueueState};
use crate::registry::{Controller, Role};
use crate::transport::TransportCaps;

/// CAP.TO, in units of 500 ms. CSTS.RDY follows CC.EN at once.
const READY_TIMEOUT: u8 = 15;

pub(in crate::queue) fn execute(
    cx: &Context,
    state: &mut QueueState,
    caps: &TransportCaps,
    command: FabricsCommand,
) -> Result<Outcome, Status> {
    match command {
        FabricsCommand::PropertyGet { property, width } if width == property.width() => {
            get(cx, state, caps, property).map(Outcome::Result)
        }
        FabricsCommand::PropertySet {
            property: Property::CC,
            width,
            value,
        } if width == Property::CC.width() => set_cc(
            cx,
            state,
            Cc(u32::try_from(value).map_err(|_| INVALID_FIELD)?),
        ),
        _ => Err(INVALID_FIELD),
    }
}

fn get(
    cx: &Context,
    state: &QueueState,
    caps: &TransportCaps,
    property: Property,
) -> Result<u64, Status> {
    let cc = state.with_controller(cx, |controller| controller.cc);
    let csts = Csts {
        ready: cc.is_enabled(),
        fatal: false,
        shut_down: cc.wants_shutdown(),
    };
    Ok(match property {
        Property::CAP => Cap::new(caps.entries - 1, READY_TIMEOUT).0,
        Property::VERSION => VERSION.0.into(),
        Property::CC => cc.0.into(),
        Property::CSTS => csts.encode().into(),
        _ => return Err(INVALID_FIELD),
    })
}

/// A shutdown completes only after a flush, if the host may have written on any of its paths.
fn set_cc(cx: &Context, state: &mut QueueState, cc: Cc) -> Result<Outcome, Status> {
    let is_valid = cc.is_supported() && (cc.has_standard_entries() || state.is_discovery());
    if cc.is_enabled() && !is_valid {
        return Err(INVALID_FIELD);
    }
    let may_have_written = cx.shared.with_registry(|registry| {
        let controllers = &registry.controllers;
        let mut paths = controllers.other_paths(state.controller);
        paths.push(state.controller);
        let writes = |it: &Controller| it.is_active && it.role == Role::Writer;
        let may_have_written = paths.iter().any(|&id| writes(&controllers[id]));
        registry.set_cc(state.controller, cc);
        may_have_written
    });
    let (enabled, shutdown) = (cc.is_enabled(), cc.wants_shutdown());
    debug!(enabled, shutdown, "controller configured");
    state.phase = if enabled {
        Phase::Ready
    } else {
        Phase::Disabled
    };
    Ok(if shutdown && may_have_written {
        Outcome::Backend
    } else {
        Outcome::SUCCESS
    })
}
