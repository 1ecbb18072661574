//! Executes Claim, an extension: see `docs/protocol.md`.

use farblock_common::wire::Status;
use farblock_common::wire::extensions::Extensions;
use tracing::warn;

use crate::queue::context::Context;
use crate::queue::state::QueueState;
use crate::registry::ClaimError;

/// Makes the controller a writer of its volume.
pub(super) fn start(cx: &Context, state: &QueueState, resume: Option<u32>) -> Result<(), Status> {
    cx.shared.with_registry(|registry| {
        let controller = &registry.controllers[state.controller];
        if !controller.extensions.contains(Extensions::OWNERSHIP) {
            return Err(Status::INVALID_OPCODE.permanent());
        } else if registry.is_standby(&state.identity.subsystem) {
            return Err(Status::ANA_INACCESSIBLE);
        } else if controller.is_read_only() && !registry.is_displaced(controller, resume) {
            return Err(Status::WRITE_PROTECTED.permanent());
        }
        let claimed = registry.claim(state.controller, resume, cx.now());
        claimed.map_err(|error| {
            warn!("{}: refused: {error}", state.identity);
            registry.count_login(Some(&state.identity.subsystem), |it| it.refused += 1);
            match error {
                ClaimError::Displaced => Status::RESERVATION_CONFLICT.permanent(),
                ClaimError::InUse(_) => Status::RESERVATION_CONFLICT,
                ClaimError::Reserved(_) => Status::NAMESPACE_NOT_READY,
                ClaimError::Standby => Status::ANA_INACCESSIBLE,
                ClaimError::Ended => Status::ABORTED,
            }
        })
    })
}
