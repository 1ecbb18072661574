//! Follows where a volume's hosts are connected, and smooths over their reconnects.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use farblock_common::mutex::lock;
use farblock_common::nqn::Nqn;

use super::contender::Contender;
use super::election::{Demand, suits_better};
use super::roster::Roster;

/// How long a host counts as being here after its last controller has ended.
const GRACE: Duration = Duration::from_secs(1);
/// How long another gateway must suit a volume better before this one sends its hosts there.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct DemandMonitor {
    last_host: Option<Instant>,
    outdone_since: Option<Instant>,
}

impl DemandMonitor {
    /// `hosts` are those of this gateway. Also tells the subsystem whether its owner is elsewhere.
    pub(super) fn observe(
        &mut self,
        contender: &Contender,
        roster: &Roster,
        hosts: &BTreeSet<Nqn>,
        now: Instant,
    ) -> Demand {
        let others = || {
            let users = roster.users(&contender.backend.url.image);
            users
                .filter(|(beat, _)| beat.address != contender.membership.address)
                .map(|(_, theirs)| theirs)
        };
        let is_outdone = contender
            .subsystem()
            .filter(|_| contender.backend.has_lock())
            .is_some_and(|subsystem| {
                let owner = contender.owners.current_owner();
                let is_outdone = others().any(|theirs| {
                    suits_better(hosts, theirs, subsystem.is_shared(), owner.as_ref())
                });
                *lock(&subsystem.owner_elsewhere) =
                    owner.filter(|owner| others().any(|theirs| theirs.contains(owner)));
                is_outdone
            });
        self.outdone_since = is_outdone.then(|| self.outdone_since.unwrap_or(now));
        self.last_host = self.last_host.max((!hosts.is_empty()).then_some(now));
        Demand {
            here: self.last_host.is_some_and(|last| now < last + GRACE),
            elsewhere: others().any(|theirs| !theirs.is_empty()),
            is_outdone: self
                .outdone_since
                .is_some_and(|since| now > since + PATIENCE),
        }
    }
}
