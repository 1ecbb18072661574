//! Finds out what a controller makes of the volume, and prepares it to carry I/O.

use farblock_common::wire::AsyncEvent;
use farblock_common::wire::extensions::Extensions;
use std::time::Duration;

use crate::admin::{
    Claim, EnabledController, check_same_volume, claim, fence, scan_namespaces, unmask_event,
};
use crate::fabrics::Result;
use crate::volume::{AssociationId, Readiness, Survey, Volume};

/// How long the first path to answer waits for the others, so that a path to another volume is
/// refused before either volume has been claimed.
const START_GRACE: Duration = Duration::from_secs(1);

/// A controller of a volume, with the extensions that it has granted.
#[derive(Clone, Copy)]
pub(super) struct Surveyor<'a> {
    pub volume: &'a Volume,
    pub id: AssociationId,
    pub controller: &'a EnabledController,
    pub extensions: Extensions,
}

impl Surveyor<'_> {
    /// Reads the log page of the event, if there was one. An active path then only scans again.
    pub async fn resurvey(self, event: Option<AsyncEvent>) -> Result<Survey> {
        if let Some(event) = event {
            unmask_event(self.controller, event).await?;
        }
        let (revision, is_active) = {
            let mut state = self.volume.lock();
            (state.revision(), state.path(self.id.path).is_active())
        };
        if !is_active {
            return self.prepare().await;
        }
        Ok(Survey {
            revision,
            namespaces: scan_namespaces(self.controller, self.extensions).await?,
            readiness: Readiness::Unchecked,
        })
    }

    /// Takes every step that must precede I/O: the fence, the volume's identity, and the claim.
    pub async fn prepare(self) -> Result<Survey> {
        let (volume, controller) = (self.volume, self.controller);
        // No command from before a path was suspended may be taken for one from after its claim.
        let has_settled = || volume.lock().have_channels_settled().then_some(());
        controller.client().wait_for(None, has_settled).await?;
        if !volume.lock().skip_fence {
            fence(
                controller,
                self.extensions,
                volume.session_id(),
                volume.label(self.id),
            )
            .await?;
        }

        let (revision, resume, known) = {
            let state = volume.lock();
            (
                state.revision(),
                state.generation(),
                state.namespaces.infos(),
            )
        };
        let namespaces = scan_namespaces(controller, self.extensions).await?;
        let subsystem = &controller.transport_id.subsystem;
        volume.update(|state| state.check_identity(self.id.path, subsystem, &namespaces))?;
        check_same_volume(controller, &namespaces, &known)?;
        self.wait_for_other_paths().await?;

        let readiness = if !namespaces.iter().any(|info| info.is_usable()) {
            Readiness::Unchecked
        } else if self.extensions.contains(Extensions::OWNERSHIP) {
            match claim(controller, resume).await? {
                Claim::Granted(claimed) => Readiness::Ready(Some(claimed)),
                Claim::ReadOnly => Readiness::Ready(None),
                Claim::Inaccessible => Readiness::Refused,
            }
        } else {
            Readiness::Ready(None)
        };
        Ok(Survey {
            revision,
            namespaces,
            readiness,
        })
    }

    async fn wait_for_other_paths(self) -> Result<()> {
        let client = self.controller.client();
        let have_answered = || self.volume.lock().have_paths_answered().then_some(());
        let deadline = Some(client.now() + START_GRACE);
        client.wait_for(deadline, have_answered).await.map(drop)
    }
}
