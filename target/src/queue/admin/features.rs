//! Executes Get Features and Set Features (NVMe Base 2.0, sections 5.15 and 5.27).

use farblock_common::wire::extensions::Extensions;
use farblock_common::wire::{FeatureId, Notices, QueueCounts, Status};
use tracing::debug;

use super::events;
use crate::limits;
use crate::queue::command::{INVALID_FIELD, SEQUENCE_ERROR};
use crate::queue::context::Context;
use crate::queue::state::QueueState;
use crate::registry::Role;
use crate::spec::OneSided;
use crate::transport::TransportCaps;

/// WCE in the Volatile Write Cache feature.
const CACHE_ENABLED: u32 = 1;

pub(super) fn get(cx: &Context, state: &QueueState, feature: FeatureId) -> Result<u32, Status> {
    state.with_controller(cx, |controller| match feature {
        FeatureId::KEEP_ALIVE_TIMER => {
            let ms = state.keep_alive.timeout().unwrap_or_default().as_millis();
            Ok(u32::try_from(ms).unwrap_or(u32::MAX))
        }
        FeatureId::ASYNC_EVENTS => Ok(events::enabled(state, controller).bits()),
        _ if state.is_discovery() => Err(INVALID_FIELD),
        FeatureId::VOLATILE_WRITE_CACHE => Ok(CACHE_ENABLED),
        FeatureId::NUMBER_OF_QUEUES => Ok(QueueCounts::new(controller.max_io_queues).0),
        FeatureId::EXTENSIONS => Ok(controller.extensions.bits()),
        _ => Err(INVALID_FIELD),
    })
}

pub(super) fn set(
    cx: &Context,
    state: &QueueState,
    caps: &TransportCaps,
    feature: FeatureId,
    value: u32,
) -> Result<u32, Status> {
    debug!(?feature, value, "setting a feature");
    if feature == FeatureId::KEEP_ALIVE_TIMER {
        (state.keep_alive).set_timeout(limits::keep_alive_timeout(value, state.is_discovery()));
        // Each queue has its own deadline for this timer.
        state.with_controller(cx, |controller| controller.notify_queues());
        return Ok(0);
    }
    state.with_controller(cx, |controller| match feature {
        FeatureId::ASYNC_EVENTS => {
            events::enable(state, controller, Notices::from_bits_retain(value));
            // An event may be pending.
            controller.notify_queues();
            Ok(0)
        }
        _ if state.is_discovery() => Err(INVALID_FIELD),
        FeatureId::VOLATILE_WRITE_CACHE if value == CACHE_ENABLED => Ok(0),
        FeatureId::VOLATILE_WRITE_CACHE => Err(Status::FEATURE_NOT_CHANGEABLE.permanent()),
        FeatureId::NUMBER_OF_QUEUES | FeatureId::EXTENSIONS if controller.is_active => {
            Err(SEQUENCE_ERROR)
        }
        FeatureId::EXTENSIONS if controller.role != Role::Unclaimed => Err(SEQUENCE_ERROR),
        FeatureId::NUMBER_OF_QUEUES => {
            let wanted = QueueCounts(value).pairs().ok_or(INVALID_FIELD)?;
            controller.max_io_queues = wanted.min(limits::IO_QUEUES);
            Ok(QueueCounts::new(controller.max_io_queues).0)
        }
        FeatureId::EXTENSIONS => {
            let mut granted = Extensions::from_bits_retain(value) & offered_extensions(state, caps);
            // A one-sided read bypasses the target's CPU, so it cannot have a checksum.
            if granted.contains(Extensions::CHECKSUMS) {
                granted.remove(Extensions::ONE_SIDED_READ);
            }
            if granted.contains(Extensions::READ_ONLY) {
                granted
                    .remove(Extensions::WRITE_SLOTS | Extensions::ATOMICS | Extensions::OWNERSHIP);
            }
            controller.extensions = granted;
            Ok(granted.bits())
        }
        _ => Err(INVALID_FIELD),
    })
}

/// The extensions that the connection, the volume and the host's access all allow.
pub(super) fn offered_extensions(state: &QueueState, caps: &TransportCaps) -> Extensions {
    let Some(subsystem) = &state.subsystem else {
        return Extensions::empty();
    };
    // One-sided access would escape a rate limit.
    let one_sided = (subsystem.one_sided).filter(|_| subsystem.namespace.throttle().is_none());
    let is_writable = !state.gate.read_only;
    let mut useful = Extensions::IMMEDIATE | Extensions::CHECKSUMS | Extensions::BUNDLES;
    // With a mapping, a write slot would only add a copy.
    let is_mapped = subsystem.namespace.state().geometry.mapping.is_some();
    useful.set(Extensions::WRITE_SLOTS, is_writable && !is_mapped);
    useful.set(Extensions::ONE_SIDED_READ, one_sided.is_some());
    let has_atomics = one_sided == Some(OneSided::Atomic);
    useful.set(Extensions::ATOMICS, is_writable && has_atomics);
    let everywhere = Extensions::FENCE
        | Extensions::CACHE_EPOCH
        | Extensions::OWNERSHIP
        | Extensions::READ_ONLY
        | Extensions::ALLOCATION
        | Extensions::MULTIPATH
        | Extensions::REPLACES;
    caps.extensions & useful | everywhere
}
