//! Makes sure, through an active path, that the other paths' lost controllers can no longer write.

use std::time::{Duration, Instant};

use farblock_common::wire::AdminCommand;
use farblock_common::wire::extensions::Extensions;
use tracing::debug;

use crate::admin::EnabledController;
use crate::fabrics::{AwaitedCommand, Result};
use crate::volume::{Association, AssociationId, Volume};

/// The delay before a Fence Path that has failed with a path error is sent again.
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Every active path has one, since any of them may be the next to fall silent. It sends one command
/// at a time and without a timeout, so a fence that waits for a disk disturbs nothing else.
#[derive(Default)]
pub(super) struct Fencer {
    outstanding: Option<(AssociationId, AwaitedCommand)>,
    /// When to look for unfenced writes next.
    due: Option<Instant>,
}

impl Fencer {
    /// Records that the volume's state has changed.
    pub fn notify(&mut self, now: Instant) {
        self.due = Some(now);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.due.filter(|_| self.outstanding.is_none())
    }

    pub fn poll(
        &mut self,
        volume: &Volume,
        own: &Association,
        controller: &EnabledController,
    ) -> Result<()> {
        let (client, span) = (controller.client(), &controller.span);
        let now = client.now();
        if let Some((lost, command)) = self.outstanding {
            let Some(response) = client.take_response(command) else {
                return Ok(());
            };
            debug!(parent: span, ?lost, status = %response.status, "Fence Path completed");
            self.outstanding = None;
            if response.status.is_ana_error() && own.controller.reports_ana {
                volume.update(|state| state.suspend(own.id.path, now));
            } else if response.status.is_path_error() {
                self.due = Some(now + RETRY_DELAY);
            } else {
                response.require_success("to fence another path")?;
                volume.update(|state| state.path(lost.path).set_fenced(lost.generation));
            }
        }
        if self.due.take_if(|due| *due <= now).is_some() {
            self.fence_next(volume, own, controller);
        }
        Ok(())
    }

    /// Sends the next Fence Path, and waits out the controllers that cannot be fenced.
    fn fence_next(&mut self, volume: &Volume, own: &Association, controller: &EnabledController) {
        let can_fence = own.controller.extensions.contains(Extensions::MULTIPATH);
        for path in volume.paths() {
            let mut state = volume.lock();
            if !state.path(own.id.path).is_active() {
                return;
            }
            let Some(unfenced) = state.path(path).unfenced_writes() else {
                continue;
            };
            // Until the queues have drained, a channel may still be sending, which moves the time.
            let (is_drained, skip) = (state.path(path).is_drained(), state.skip_path_fence);
            drop(state);
            let lost = unfenced.association;
            let has_expired = is_drained && unfenced.until <= controller.client().now();
            if can_fence && unfenced.has_label && !skip {
                let command = AdminCommand::FencePath(volume.label(lost).attempt);
                self.outstanding = Some((lost, controller.submit(command)));
                return;
            } else if has_expired || skip {
                debug!(parent: &controller.span, ?lost, "the lost controller has timed out");
                volume.update(|state| state.path(path).set_fenced(lost.generation));
            } else if is_drained {
                self.due = self.due.into_iter().chain([unfenced.until]).min();
            }
        }
    }
}
