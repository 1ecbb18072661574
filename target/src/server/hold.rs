//! Keeps a volume's contents from changing, for as long as a guard lives.

use std::time::Duration;

use farblock_common::nqn::Nqn;

use super::Server;
use crate::subsystem::Subsystem;

/// The volume's hosts stay connected, and their commands wait.
#[must_use = "dropping it resumes the volume"]
pub(crate) struct Pause<'a>(&'a Server, &'a Subsystem);

/// The volume admits no host.
#[must_use = "dropping it lets hosts connect"]
pub(crate) struct Suspension<'a>(&'a Server, &'a Subsystem);

impl Server {
    /// Pauses a volume that is not written through a mapping, and waits until the commands that
    /// have reached its backend are complete. `None` if the timeout expires first.
    pub(crate) fn pause<'a>(
        &'a self,
        subsystem: &'a Subsystem,
        timeout: Duration,
    ) -> Option<Pause<'a>> {
        self.set_paused(subsystem, true);
        Some(Pause(self, subsystem)).filter(|_| subsystem.namespace.wait_until_quiet(timeout))
    }

    fn set_paused(&self, subsystem: &Subsystem, is_paused: bool) {
        subsystem.namespace.set_paused(is_paused);
        // A queue has a channel to the namespace before it belongs to a controller.
        self.runtime.shared.notify_all();
    }

    /// Suspends a volume, or fails with the NQNs of the hosts that use it. Controllers that have
    /// ended may still be draining.
    pub(crate) fn suspend<'a>(
        &'a self,
        subsystem: &'a Subsystem,
    ) -> Result<Suspension<'a>, Vec<Nqn>> {
        self.runtime.shared.with_registry(|registry| {
            let hosts = registry.controllers.hosts(&subsystem.nqn);
            if !hosts.is_empty() {
                return Err(hosts);
            }
            registry.set_suspended(&subsystem.nqn, true);
            Ok(())
        })?;
        Ok(Suspension(self, subsystem))
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.set_paused(self.1, false);
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        (self.0.runtime.shared)
            .with_registry(|registry| registry.set_suspended(&self.1.nqn, false));
    }
}
