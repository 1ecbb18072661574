//! Executes Fence and Fence Path, which are extensions: see `docs/protocol.md`.

use farblock_common::wire::Status;
use farblock_common::wire::extensions::Extensions;

use crate::queue::command::SEQUENCE_ERROR;
use crate::queue::context::Context;
use crate::queue::state::QueueState;

/// Checks that the controller may fence another path: a Fence must have told it of its own. A standby
/// cannot, since that path may lead to the gateway that owns the volume.
pub(super) fn check_path(cx: &Context, state: &QueueState) -> Result<(), Status> {
    if cx
        .shared
        .with_registry(|registry| registry.is_standby(&state.identity.subsystem))
    {
        return Err(Status::ANA_INACCESSIBLE);
    }
    state.with_controller(cx, |controller| {
        if !controller.extensions.contains(Extensions::MULTIPATH) {
            return Err(Status::INVALID_OPCODE.permanent());
        }
        controller.label.map(drop).ok_or(SEQUENCE_ERROR)
    })
}
