//! Offers and grants the extensions: see `docs/protocol.md`.

use farblock_common::wire::Status;
use farblock_common::wire::extensions::Extensions;

use crate::queue::command::SEQUENCE_ERROR;
use crate::queue::state::QueueState;
use crate::registry::{Registry, Role, forbidden_extensions};
use crate::spec::OneSided;
use crate::transport::TransportCaps;

pub(super) fn grant(
    registry: &mut Registry,
    state: &QueueState,
    caps: &TransportCaps,
    wanted: Extensions,
) -> Result<Extensions, Status> {
    let mut granted = wanted & offered(registry, state, caps);
    let controller = &mut registry.controllers[state.controller];
    if controller.is_active || controller.role != Role::Unclaimed {
        return Err(SEQUENCE_ERROR);
    }
    // A one-sided read bypasses the target's CPU, so it cannot have a checksum.
    if granted.contains(Extensions::CHECKSUMS) {
        granted.remove(Extensions::ONE_SIDED_READ);
    }
    if granted.contains(Extensions::READ_ONLY) {
        granted.remove(
            Extensions::WRITE_SLOTS
                | Extensions::PACKED_WRITES
                | Extensions::ATOMICS
                | Extensions::OWNERSHIP,
        );
    }
    controller.extensions = granted;
    Ok(granted)
}

/// The extensions that the connection, the volume, its reservation and the host's access all allow.
pub(super) fn offered(registry: &Registry, state: &QueueState, caps: &TransportCaps) -> Extensions {
    let Some(subsystem) = &state.subsystem else {
        return Extensions::empty();
    };
    // One-sided access would escape a rate limit.
    let one_sided = (subsystem.one_sided).filter(|_| subsystem.namespace.throttle().is_none());
    let is_writable = !state.gate.read_only;
    let mut useful = Extensions::IMMEDIATE
        | Extensions::CHECKSUMS
        | Extensions::BUNDLES
        | Extensions::COMPLETION_BUNDLES;
    // With a mapping, a write slot would only add a copy. A small write has that copy in a capsule too.
    useful.set(Extensions::PACKED_WRITES, is_writable);
    let is_mapped = subsystem.namespace.state().geometry.mapping.is_some();
    useful.set(Extensions::WRITE_SLOTS, is_writable && !is_mapped);
    useful.set(Extensions::ONE_SIDED_READ, one_sided.is_some());
    let has_atomics = one_sided == Some(OneSided::Atomic);
    useful.set(Extensions::ATOMICS, is_writable && has_atomics);
    useful.remove(forbidden_extensions(
        registry.rights(&registry.controllers[state.controller]),
    ));
    let everywhere = Extensions::FENCE
        | Extensions::CACHE_EPOCH
        | Extensions::OWNERSHIP
        | Extensions::READ_ONLY
        | Extensions::ALLOCATION
        | Extensions::MULTIPATH
        | Extensions::REPLACES;
    caps.extensions & useful | everywhere
}
