//! One attempt to connect a path, from closing the old queues to connecting the new I/O queues.

use std::sync::Arc;
use std::time::Instant;

use farblock_common::wire::extensions::Extensions;
use tracing::{debug, info};

use super::live::LiveController;
use super::refresh::Refresher;
use super::survey::Surveyor;
use crate::ConnectError;
use crate::admin::{
    AdminQueue, EnabledController, LastLocation, configure, enable_notices, locate,
    negotiate_extensions, relocate,
};
use crate::fabrics::{Result, poll_until};
use crate::volume::{Association, AssociationId, PathId, Readiness, Survey, Volume};

pub(super) struct Attempt {
    pub volume: Arc<Volume>,
    pub id: AssociationId,
    pub admin: AdminQueue,
    /// `None` until the path has been connected. The attempt then finds the subsystem from the URL.
    pub last: Option<LastLocation>,
    pub refresher: Refresher,
    /// When the backoff ends.
    pub start: Instant,
}

impl Attempt {
    /// Returns once every channel has connected its I/O queues.
    pub async fn run(self) -> Result<(LiveController, Survey)> {
        disconnect(&self.volume, self.id.path, &self.admin).await;
        self.admin.client.sleep_until(self.start).await?;
        if self.id.generation > 1 {
            let (path, client) = (self.id.path, &self.admin.client);
            self.refresher.run(&self.volume, path, client).await?;
        }
        let controller = match &self.last {
            Some(last) => relocate(&self.admin, last).await?,
            None => locate(&self.admin).await?,
        };
        let peer = controller.transport_id.peer;
        let result = self.connect_io_queues(controller).await;
        result.map_err(|error| self.admin.client.params().error_at(peer, error))
    }

    async fn connect_io_queues(
        &self,
        controller: EnabledController,
    ) -> Result<(LiveController, Survey)> {
        let (volume, client) = (&self.volume, &self.admin.client);
        let (path, channels) = (self.id.path, volume.channel_count());
        let read_only = volume.lock().namespaces.read_only;
        let extensions = negotiate_extensions(&controller, read_only).await?;
        // Before the scan, so that every later change causes a notice.
        let sends_notices = enable_notices(&controller).await?;
        let surveyor = Surveyor {
            volume,
            id: self.id,
            controller: &controller,
            extensions,
        };
        let survey = surveyor.prepare().await?;
        self.outlast_lost_controller(&controller, extensions)
            .await?;
        self.outlast_predecessor(&controller, extensions).await?;
        // A standby's Fence says nothing of the gateway that the path may have led to before.
        if !extensions.contains(Extensions::FENCE)
            || matches!(survey.readiness, Readiness::Ready(_))
        {
            volume.update(|state| state.path(path).set_fenced(self.id.generation - 1));
        }

        let info = configure(&controller, extensions, channels).await?;
        if let Some(recovery) = volume.recovery() {
            recovery.record_controller(&info, volume.paths().count());
        }
        let association = Arc::new(Association::new(self.id, info, channels, client.now()));
        volume.update(|state| state.path(path).publish(Arc::clone(&association)));
        // Each channel applies the connect timeout to its own queues.
        let are_connected = || {
            volume
                .lock()
                .path(path)
                .are_queues_connected()
                .then_some(())
        };
        let connected = client.wait_for(None, are_connected).await;
        // Without Claim, this refusal is how a writer learns that it has lost the volume.
        let was_owner = volume.lock().generation().is_some() && controller.is_farblock();
        match connected {
            Err(error) if read_only && error == ConnectError::in_use() => {
                Err(ConnectError::no_reader_beside_writer())
            }
            Err(error) if was_owner && error == ConnectError::in_use() => {
                Err(ConnectError::displaced())
            }
            Err(error) => Err(error),
            Ok(_) => Ok((
                LiveController::new(volume, controller, association, sends_notices),
                survey,
            )),
        }
    }

    /// Returns once no write of a killed session that this one succeeds can execute.
    async fn outlast_predecessor(
        &self,
        controller: &EnabledController,
        extensions: Extensions,
    ) -> Result<()> {
        let (client, paths) = (&self.admin.client, self.volume.paths().count());
        let until = (self.volume.recovery()).and_then(|it| it.unfenced_until(extensions, paths));
        let Some(until) = until.filter(|&until| until > client.now()) else {
            return Ok(());
        };
        let remaining = until - client.now();
        info!(parent: &controller.span, ?remaining, "cannot fence the last process's connection, so waiting for it to time out");
        client.sleep_until(until).await
    }

    /// Returns once no write that was sent to an earlier controller of the path can execute.
    ///
    /// This precedes the I/O queues: a farblock target delays new I/O queues for the disk writes of a
    /// controller that has ended, but not for those of a controller that ends later.
    async fn outlast_lost_controller(
        &self,
        controller: &EnabledController,
        extensions: Extensions,
    ) -> Result<()> {
        let (volume, client, path) = (&self.volume, &self.admin.client, self.id.path);
        let unfenced = || volume.lock().path(path).unfenced_writes();
        let fenced_at =
            (extensions.contains(Extensions::FENCE)).then_some(controller.transport_id.peer);
        if let Some(writes) = unfenced()
            && !volume.lock().skip_fence
            && (fenced_at.is_none() || writes.fenceable_at != fenced_at)
        {
            let remaining = writes.until - client.now();
            debug!(parent: &controller.span, ?remaining, "waiting for the lost controller's KATO to expire");
            let is_fenced_elsewhere = || unfenced().is_none().then_some(());
            client
                .wait_for(Some(writes.until), is_fenced_elsewhere)
                .await?;
        }
        Ok(())
    }
}

/// Closes the admin queue and every channel's I/O queues, and waits until they have drained.
pub(super) async fn disconnect(volume: &Volume, path: PathId, admin: &AdminQueue) {
    volume.update(|state| state.path(path).withdraw());
    admin.disconnect().await;
    close_io_queues(volume, path).await;
    debug!("all queues are drained");
}

/// Closes every channel's I/O queues, and waits until they have drained.
pub(super) async fn close_io_queues(volume: &Volume, path: PathId) {
    volume.update(|state| state.path(path).withdraw());
    poll_until(|| volume.lock().path(path).is_drained().then_some(())).await;
}
