//! Connects one channel's I/O queues to a controller.

use std::sync::Arc;

use farblock_common::wire::extensions::{Access, Advertisement, Extensions, Region};
use farblock_common::wire::{IoCommand, NamespaceId, QueueId};
use tracing::{debug, debug_span};

use crate::fabrics::{CommandClient, CommandData, QueueAddress, Result, connect_queue};
use crate::transport::{QueueConfig, QueueIndex};
use crate::volume::{Association, ChannelId};

/// Returns the one-sided access to the volume that every one of the queues has.
pub(super) async fn connect_io_queues(
    client: CommandClient,
    association: Arc<Association>,
    channel: ChannelId,
) -> Result<Access> {
    let controller = &association.controller;
    let span = debug_span!(parent: &controller.span, "channel", index = channel.0);
    let (count, extensions) = (controller.queues_per_channel, controller.extensions);
    let mut access = Access::all();
    // The channels share the controller's queue ids out in consecutive runs.
    for queue_id in (1..=count).map(|nth| QueueId(channel.0 * count + nth)) {
        let address = QueueAddress {
            transport_id: &controller.transport_id,
            controller: controller.id,
            queue_id,
            device: controller.device.as_ref().map(|device| &*device.name),
            is_one_sided: extensions.intersects(Extensions::ONE_SIDED_READ | Extensions::ATOMICS),
            span: &span,
        };
        let (queue, _) = connect_queue(&client, address, controller.queue_size).await?;
        let volume = advertise_volume(&client, queue, extensions).await?;
        access &= volume.map_or(Access::empty(), |volume| volume.access);
        let config = QueueConfig {
            in_capsule: controller.in_capsule,
            extensions,
            volume,
        };
        client.queues().configure(queue, config, client.now());
    }
    client.queues().register_payload_pools()?;
    debug!(parent: &span, count, "I/O queues connected");
    Ok(access)
}

/// Asks for one-sided access to the volume's memory, if an extension that uses it is enabled.
async fn advertise_volume(
    client: &CommandClient,
    queue: QueueIndex,
    extensions: Extensions,
) -> Result<Option<Advertisement>> {
    let mut wanted = Access::empty();
    wanted.set(
        Access::READ,
        extensions.contains(Extensions::ONE_SIDED_READ),
    );
    wanted.set(Access::ATOMIC, extensions.contains(Extensions::ATOMICS));
    if wanted.is_empty() {
        return Ok(None);
    }
    let sqe = IoCommand::Advertise(Region::Volume).encode(NamespaceId::FIRST);
    let data = CommandData::Receive(Advertisement::SIZE);
    let response = client.execute(queue, sqe, data).await?;
    Ok(response.status.is_success().then(|| {
        let mut volume: Advertisement = response.parse();
        volume.access &= wanted;
        volume
    }))
}
