//! Prepares a controller for I/O queues: extensions, the fence, the volume's identity, the claim and
//! the limits.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use farblock_common::wire::extensions::{Claimed, Extensions, SessionId};
use farblock_common::wire::{
    AdminCommand, Cns, CommandSetLimits, ControllerId, FeatureId, NamespaceId, Notices,
    OptionalCommands, QueueCounts, SglSupport, Version,
};
use tracing::{Span, debug};

use super::claim::claim;
use super::lifetime::max_lifetime;
use super::namespaces::check_same_volume;
use super::{EnabledController, NamespaceInfo, scan_namespaces};
use crate::ConnectErrorKind::{Protocol, Unsupported};
use crate::Transport;
use crate::fabrics::{Result, TransportId};

/// Larger requests are split even if MDTS allows them, so that their parts overlap in time.
const MAX_TRANSFER: u32 = 1 << 20;

/// What earlier controllers of the path require of a new one.
pub(crate) struct ReconnectParams {
    pub session_id: SessionId,
    /// The namespaces found so far. The new controller must have at least one of them.
    pub known: Vec<NamespaceInfo>,
    /// True if the session will never write.
    pub read_only: bool,
    /// The generation of the session's last claim, which is 0 if its target took none. `None` until
    /// the session has been a writer.
    pub generation: Option<u32>,
    pub unfenced: Option<UnfencedWrites>,
    /// True only in the simulator's test that a missing fence is detected.
    pub skip_fence: bool,
}

/// Writes that were in flight on a lost controller, and that the target may still execute.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnfencedWrites {
    /// When that controller's Keep Alive Timer is certain to have expired.
    pub until: Instant,
    /// That controller's address, if it was given the session id. A Fence command at the same address
    /// then ends it. Another address may be another machine's.
    pub fenceable_at: Option<SocketAddr>,
}

/// The size limits of one I/O command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CommandLimits {
    /// Bytes in a Read or Write, from MDTS.
    pub transfer: u32,
    /// Bytes in a Write Zeroes, from WZSL. `None` if the command is not supported.
    pub zeroes: Option<u32>,
    /// Blocks in a Dataset Management, from DMRSL and DMSL. `None` if it is not supported.
    pub discard: Option<u32>,
}

/// What a thread needs to connect I/O queues to a controller and to use them.
pub(crate) struct ControllerInfo {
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
    pub claimed: Option<Claimed>,
    /// How long the controller can go on executing commands after the host's last.
    pub max_lifetime: Duration,
    pub span: Span,
}

/// The result of [`configure`].
pub(crate) struct Configuration {
    pub info: ControllerInfo,
    pub namespaces: Vec<NamespaceInfo>,
    /// True if the controller sends Namespace Attribute Changed notices.
    pub sends_notices: bool,
}

/// Prepares a controller for the I/O queues of `channels` channels. On success, no write that was
/// sent to an earlier controller of the path can execute any more.
pub(crate) async fn configure(
    controller: &EnabledController,
    reconnect: &ReconnectParams,
    channels: u16,
) -> Result<Configuration> {
    let span = &controller.span;
    let extensions = negotiate_extensions(controller, reconnect.read_only).await?;
    debug!(parent: span, ?extensions, "extensions negotiated");
    let can_fence = extensions.contains(Extensions::FENCE);
    if can_fence && !reconnect.skip_fence {
        // The first release's target keeps only the last id.
        let alias = controller
            .options()
            .session_alias
            .map(|id| SessionId(id.as_u128()));
        for session in alias.into_iter().chain([reconnect.session_id]) {
            let response = controller.execute(AdminCommand::Fence(session)).await?;
            response.require_success("to fence the last connection")?;
        }
        debug!(parent: span, "earlier controllers fenced");
    }
    // Before the scan, so that every later change causes a notice.
    let sends_notices = enable_notices(controller).await?;
    let namespaces = scan_namespaces(controller, extensions).await?;
    check_same_volume(controller, &namespaces, &reconnect.known)?;
    let mut claimed = None;
    if extensions.contains(Extensions::OWNERSHIP) {
        claimed = claim(controller, reconnect.generation).await?;
    }
    let limits = command_limits(controller).await?;

    // Before the I/O queues connect: a farblock target delays new I/O queues for the disk writes
    // of a controller that has ended, but not for those of a controller that ends later.
    if let Some(unfenced) = reconnect.unfenced
        && !reconnect.skip_fence
        && !(can_fence && unfenced.fenceable_at == Some(controller.transport_id.peer))
    {
        let remaining = unfenced.until - controller.client().now();
        debug!(parent: span, ?remaining, "waiting for the lost controller's KATO to expire");
        controller.client().sleep_until(unfenced.until).await?;
    }
    let queues_per_channel = allocate_io_queues(controller, channels).await?;
    let queue_size = queue_size(controller)?;
    debug!(parent: span, queues_per_channel, queue_size, ?limits, "controller configured");
    let device = (controller.client().queues().device()).map(Into::into);
    let info = ControllerInfo {
        transport_id: controller.transport_id.clone(),
        id: controller.id,
        device,
        extensions,
        limits,
        queues_per_channel,
        queue_size,
        in_capsule: in_capsule_size(controller),
        claimed,
        max_lifetime: max_lifetime(controller).await?,
        span: span.clone(),
    };
    Ok(Configuration {
        info,
        namespaces,
        sends_notices,
    })
}

/// Enables the extensions that both ends and both RDMA devices support.
async fn negotiate_extensions(
    controller: &EnabledController,
    read_only: bool,
) -> Result<Extensions> {
    let options = controller.options();
    let device = (controller.client().queues().device()).map(|device| device.limits());
    let mut wanted = Extensions::FENCE | Extensions::CACHE_EPOCH | Extensions::ALLOCATION;
    wanted.set(Extensions::READ_ONLY, read_only);
    wanted.set(Extensions::OWNERSHIP, !read_only);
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
    Ok(granted)
}

/// Enables Namespace Attribute Notices in the Asynchronous Event Configuration, if OAES has them.
async fn enable_notices(controller: &EnabledController) -> Result<bool> {
    let wanted = Notices::NAMESPACE_CHANGED;
    if !controller.identify.oaes.contains(wanted) {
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
