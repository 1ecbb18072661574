//! Executes Fence and Fence Path, which are extensions: see `docs/protocol.md`.

use farblock_common::wire::Status;
use farblock_common::wire::extensions::Extensions;

use crate::queue::command::SEQUENCE_ERROR;
use crate::queue::context::Context;
use crate::queue::state::QueueState;

/// Checks that the controller may fence another path: a Fence must have told it of its own.
pub(super) fn check_path(cx: &Context, state: &QueueState) -> Result<(), Status> {
    state.with_controller(cx, |controller| {
        if !controller.extensions.contains(Extensions::MULTIPATH) {
            return Err(Status::INVALID_OPCODE.permanent());
        }
        controller.label.map(drop).ok_or(SEQUENCE_ERROR)
    })
}
