//! Agrees with a controller on extensions, notices, limits and the number of I/O queues.

use std::time::Duration;

use farblock_common::wire::extensions::Extensions;
use farblock_common::wire::{
    Cns, CommandSetLimits, ControllerId, FeatureId, FusedOperations, NamespaceId, Notices,
    OptionalCommands, QueueCounts, SglSupport, Version,
};
use tracing::{Span, debug};

use super::EnabledController;
use super::lifetime::max_lifetime;
use crate::ConnectErrorKind::{Protocol, Unsupported};
use crate::Transport;
use crate::fabrics::{Result, TransportId};

/// Larger requests are split even if MDTS allows them, so that their parts overlap in time.
const MAX_TRANSFER: u32 = 1 << 20;

/// The size limits of one I/O command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommandLimits {
    /// Bytes in a Read or Write, from MDTS.
    pub transfer: u32,
    /// Bytes in a Write Zeroes, from WZSL. `None` if the command is not supported.
    pub zeroes: Option<u32>,
    /// Blocks in a Dataset Management, from DMRSL and DMSL. `None` if it is not supported.
    pub discard: Option<u32>,
    /// Blocks in a Compare and Write, from ACWU. 0 if it is not supported.
    pub compare_and_write: u32,
}

/// What a thread needs to connect I/O queues to a controller and to use them.
pub(crate) struct ControllerInfo {
    pub transport: Transport,
    pub transport_id: TransportId,
    pub id: ControllerId,
    /// The admin queue's RDMA device.
    pub device: Option<crate::DeviceInUse>,
    pub extensions: Extensions,
    pub limits: CommandLimits,
    pub queues_per_channel: u16,
    pub queue_size: u16,
    /// The most in-capsule data on an I/O queue, in bytes.
    pub in_capsule: u32,
    pub reports_ana: bool,
    /// Whether payloads are checked: by an extension over RDMA, and by digests over TCP.
    pub checksums: bool,
    /// How long the controller can go on executing commands after the host's last.
    pub max_lifetime: Duration,
    pub span: Span,
}

/// Prepares a controller, which has granted `extensions`, for the I/O queues of `channels` channels.
pub(crate) async fn configure(
    controller: &EnabledController,
    extensions: Extensions,
    channels: u16,
) -> Result<ControllerInfo> {
    let span = &controller.span;
    let limits = command_limits(controller).await?;
    let queues_per_channel = allocate_io_queues(controller, channels).await?;
    let queue_size = queue_size(controller)?;
    debug!(parent: span, queues_per_channel, queue_size, ?limits, "controller configured");
    let device = (controller.client().queues().device()).map(Into::into);
    Ok(ControllerInfo {
        transport: controller.client().params().url.transport,
        transport_id: controller.transport_id.clone(),
        id: controller.id,
        device,
        extensions,
        limits,
        queues_per_channel,
        queue_size,
        in_capsule: in_capsule_size(controller),
        reports_ana: controller.reports_ana(),
        checksums: controller.options().checksums,
        max_lifetime: max_lifetime(controller).await?,
        span: span.clone(),
    })
}

/// Enables the extensions that both ends and both RDMA devices support.
pub(crate) async fn negotiate_extensions(
    controller: &EnabledController,
    read_only: bool,
) -> Result<Extensions> {
    let options = controller.options();
    let device = (controller.client().queues().device()).map(|device| device.limits());
    let mut wanted = Extensions::FENCE
        | Extensions::CACHE_EPOCH
        | Extensions::ALLOCATION
        | Extensions::MULTIPATH;
    wanted.set(Extensions::READ_ONLY, read_only);
    wanted.set(Extensions::OWNERSHIP, !read_only);
    wanted.set(Extensions::REPLACES, options.replaces_contents);
    if let Some(device) = device {
        wanted.insert(Extensions::BUNDLES);
        wanted.set(Extensions::IMMEDIATE, device.immediate);
        wanted.set(Extensions::CHECKSUMS, options.checksums);
        wanted.set(Extensions::WRITE_SLOTS, !read_only);
        // One-sided reads bypass the target's CPU, so they cannot be checksummed.
        wanted.set(Extensions::ONE_SIDED_READ, !options.checksums);
        wanted.set(Extensions::ATOMICS, device.atomics && !read_only);
    }
    wanted.remove(options.disabled_extensions);
    // These are switched off with the extensions that they build on.
    wanted.set(
        Extensions::COMPLETION_BUNDLES,
        wanted.contains(Extensions::BUNDLES),
    );
    let can_pack = wanted.contains(Extensions::BUNDLES | Extensions::WRITE_SLOTS);
    wanted.set(Extensions::PACKED_WRITES, can_pack);
    let offered = controller.identify.offer.extensions();
    let mut granted = Extensions::empty();
    if let Some(offered) = offered.filter(|_| options.extensions) {
        let response = controller.set_feature(FeatureId::EXTENSIONS, (wanted & offered).bits());
        let response = (response.await?).require_success("to switch its extensions on")?;
        granted = wanted & Extensions::from_bits_truncate(response.dw0());
    }
    if wanted.contains(Extensions::CHECKSUMS) && !granted.contains(Extensions::CHECKSUMS) {
        return Err(Unsupported.because(if options.extensions {
            "only a farblock target has checksums over RDMA; use tcp://, or drop --checksums"
        } else {
            "checksums over RDMA are an extension; drop --no-extensions or --checksums"
        }));
    }
    debug!(parent: &controller.span, extensions = ?granted, "extensions negotiated");
    Ok(granted)
}

/// Enables those of the Namespace Attribute and ANA Change notices that OAES has. Returns true if
/// the controller will send any.
pub(crate) async fn enable_notices(controller: &EnabledController) -> Result<bool> {
    let wanted = (Notices::NAMESPACE_CHANGED | Notices::ANA_CHANGED) & controller.identify.oaes;
    if wanted.is_empty() {
        return Ok(false);
    }
    let response = controller.set_feature(FeatureId::ASYNC_EVENTS, wanted.bits());
    Ok(response.await?.status.is_success())
}

async fn command_limits(controller: &EnabledController) -> Result<CommandLimits> {
    let mut reported: Option<CommandSetLimits> = None;
    if controller.version >= Version::new(1, 2, 0) {
        let identify = controller.try_identify(Cns::COMMAND_SET_CONTROLLER, NamespaceId::NONE);
        reported = identify.await?;
    }
    let (reported, identify) = (reported.unwrap_or_default(), &controller.identify);
    let transfer = identify.max_transfer().unwrap_or(u32::MAX);
    let dmsl = u32::try_from(reported.dmsl.get()).unwrap_or(u32::MAX);
    let discard = [reported.dmrsl.get(), dmsl].into_iter();
    let supports = |command| identify.oncs.contains(command);
    Ok(CommandLimits {
        transfer: transfer.min(MAX_TRANSFER),
        zeroes: supports(OptionalCommands::WRITE_ZEROES)
            .then(|| reported.max_write_zeroes().unwrap_or(transfer)),
        discard: supports(OptionalCommands::DATASET_MANAGEMENT)
            .then(|| discard.filter(|&limit| limit > 0).min().unwrap_or(u32::MAX)),
        compare_and_write: match identify.fuses.contains(FusedOperations::COMPARE_AND_WRITE) {
            true => u32::from(identify.acwu.get()) + 1,
            false => 0,
        },
    })
}

/// Sets the Number of Queues feature, and returns each channel's share of the queues granted.
async fn allocate_io_queues(controller: &EnabledController, channels: u16) -> Result<u16> {
    let wanted = controller.options().io_queues.saturating_mul(channels);
    let response = controller.set_feature(FeatureId::NUMBER_OF_QUEUES, QueueCounts::new(wanted).0);
    let response = response.await?.require_success("to grant NVMe queues")?;
    let granted = wanted.min(QueueCounts(response.dw0()).pairs().unwrap_or(u16::MAX));
    match granted / channels {
        0 => Err(Unsupported.because(format_args!(
            "the target grants {granted} I/O queues, and {channels} threads need one each"
        ))),
        share => Ok(share),
    }
}

fn queue_size(controller: &EnabledController) -> Result<u16> {
    let device = (controller.client().queues().device()).map(|device| device.limits());
    let bounds = [
        Some(controller.cap.mqes().saturating_add(1)),
        // MAXCMD counts commands, and a queue of that many entries holds one command fewer.
        Some(controller.identify.maxcmd.get()).filter(|&maxcmd| maxcmd > 1),
        device.and_then(|device| device.queue_entries.try_into().ok()),
    ];
    let wanted = controller.options().queue_size;
    match bounds.into_iter().flatten().fold(wanted, u16::min) {
        0 | 1 => Err(Protocol.because("the target's NVMe queues have no room for a command")),
        entries => Ok(entries),
    }
}

/// In-capsule data is used only if ICDOFF is 0 and, over RDMA, if SGLS allows offsets.
fn in_capsule_size(controller: &EnabledController) -> u32 {
    let identify = &controller.identify;
    let is_supported = identify.icdoff.get() == 0
        && (controller.client().params().url.transport == Transport::Tcp
            || identify.sgls.contains(SglSupport::IN_CAPSULE));
    if is_supported {
        identify.in_capsule()
    } else {
        0
    }
}
