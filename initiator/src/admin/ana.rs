//! Reads a controller's Asymmetric Namespace Access (ANA) states (NVMe Base 2.0, section 8.1).

use farblock_common::wire::{AnaLog, LogId};
use tracing::debug;

use super::EnabledController;
use crate::ConnectErrorKind::Protocol;
use crate::fabrics::Result;
use crate::memory::ADMIN_DATA;

/// Bounds the memory that a target can make the host allocate.
const MAX_LOG_LENGTH: usize = 1 << 20;

/// Reads the ANA log page, which also unmasks its notice. The log is empty without ANA.
pub(super) async fn read_ana_log(controller: &EnabledController) -> Result<AnaLog> {
    if !controller.reports_ana() {
        return Ok(AnaLog::default());
    }
    let identify = &controller.identify;
    let namespaces = identify.mnan.get().max(identify.nn.get());
    let length = usize::try_from(AnaLog::length(identify.nanagrpid.get(), namespaces));
    let length = length.map_or(MAX_LOG_LENGTH, |length| length.min(MAX_LOG_LENGTH));
    // Most logs end within the first part, although their targets allow for a thousand namespaces.
    let mut bytes = Vec::new();
    while bytes.len() < length {
        let part = (length - bytes.len()).min(ADMIN_DATA);
        let response = controller.get_log_page(LogId::ANA, bytes.len() as u64, part);
        bytes.extend(response.await?.require_success("NVMe's ANA log")?.data);
        if let Some(log) = AnaLog::decode(&bytes) {
            debug!(parent: &controller.span, change_count = log.change_count, "ANA log read");
            return Ok(log);
        }
    }
    Err(Protocol.because("the target's ANA log is longer than its limits allow"))
}
