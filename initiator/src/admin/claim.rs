//! Claims the right to write a volume, with an extension: see `docs/protocol.md`.

use farblock_common::wire::extensions::Claimed;
use farblock_common::wire::{AdminCommand, Status};
use tracing::debug;

use super::EnabledController;
use crate::ConnectError;
use crate::ConnectErrorKind::Busy;
use crate::fabrics::Result;

/// The answers to Claim that leave the controller connected.
pub(crate) enum Claim {
    Granted(Claimed),
    /// The host may only read.
    ReadOnly,
    /// The controller cannot reach the volume for now.
    Inaccessible,
}

/// `resume` is the generation of the session's last claim, if it has had the volume before.
pub(crate) async fn claim(controller: &EnabledController, resume: Option<u32>) -> Result<Claim> {
    let response = controller.execute(AdminCommand::Claim { resume }).await?;
    match (response.status.code(), response.status.is_permanent()) {
        (Status::RESERVATION_CONFLICT, true) => Err(ConnectError::displaced()),
        (Status::RESERVATION_CONFLICT, false) => Err(ConnectError::in_use()),
        (Status::NAMESPACE_NOT_READY, _) => Err(Busy.because(
            "the target has just started, and keeps the volume for the host that had it in use; \
             try again shortly",
        )),
        (Status::WRITE_PROTECTED, _) => Ok(Claim::ReadOnly),
        (code, _) if code.is_ana_error() => Ok(Claim::Inaccessible),
        _ => {
            let claimed = Claimed::decode(response.require_success("to grant the volume")?.result);
            debug!(parent: &controller.span, ?claimed, "volume claimed");
            Ok(Claim::Granted(claimed))
        }
    }
}
