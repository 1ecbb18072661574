//! Ends a session's earlier controllers, with an extension: see `docs/protocol.md`.

use farblock_common::wire::AdminCommand;
use farblock_common::wire::extensions::{Extensions, PathLabel, SessionId};
use tracing::debug;

use super::EnabledController;
use crate::fabrics::Result;

/// Sends Fence, if it has been granted. The path's earlier controllers at this target have then
/// drained, and so have those of a killed program with the same session id.
pub(crate) async fn fence(
    controller: &EnabledController,
    extensions: Extensions,
    session: SessionId,
    label: PathLabel,
) -> Result<()> {
    if !extensions.contains(Extensions::FENCE) {
        return Ok(());
    }
    // The first release's target keeps only the last id.
    let alias = (controller.options().session_alias).map(|id| SessionId(id.as_u128()));
    for session in alias.into_iter().chain([session]) {
        let command = if extensions.contains(Extensions::MULTIPATH) {
            let label = Some(label);
            AdminCommand::Fence { session, label }
        } else {
            // To such a target each path is a session, or the paths would end each other.
            let session = SessionId(session.0 ^ u128::from(label.attempt.path) << 64);
            AdminCommand::Fence {
                session,
                label: None,
            }
        };
        let response = controller.execute(command).await?;
        response.require_success("to fence the last connection")?;
    }
    debug!(parent: &controller.span, "earlier controllers fenced");
    Ok(())
}
