//! Decides what a gateway does about an image's exclusive lock.
//!
//! The lock moves only when a gateway fails or stops, or when its hosts have lost their paths to it.

use std::collections::BTreeSet;

use farblock_common::nqn::Nqn;

/// Who holds the lock, as the cluster has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// Nobody, or a client that no longer has the image open, which librbd blocklists.
    Nobody,
    ThisGateway,
    OtherGateway,
    /// A client that is no gateway, such as a virtual machine. It is left alone.
    OtherClient,
}

/// Where the volume's hosts are connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Demand {
    pub(super) here: bool,
    pub(super) elsewhere: bool,
    /// True if this gateway owns the volume, and another has for some time [suited it better](suits_better).
    pub(super) is_outdone: bool,
}

/// Whether a gateway with the hosts `theirs` should own a volume instead of one with `ours`. `owner` is
/// the host that has the volume, unless that is shared. A rival must not count, or it would draw the
/// lock to each gateway in turn.
pub(super) fn suits_better(
    ours: &BTreeSet<Nqn>,
    theirs: &BTreeSet<Nqn>,
    is_shared: bool,
    owner: Option<&Nqn>,
) -> bool {
    match owner {
        _ if is_shared => theirs.len() > ours.len() && theirs.is_superset(ours),
        Some(owner) => theirs.contains(owner) && !ours.contains(owner),
        None => false,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Stay,
    Acquire,
    Release,
    /// The lock was taken away, so nothing that this gateway knows of the image can be trusted.
    Abandon,
}

/// `is_owner` is true if this gateway has acquired the lock, and has not released it.
pub(super) fn decide(is_owner: bool, holder: Holder, demand: Demand) -> Step {
    let is_only_wanted_elsewhere = demand.elsewhere && !demand.here;
    match (is_owner, holder) {
        (true, Holder::ThisGateway) if is_only_wanted_elsewhere || demand.is_outdone => {
            Step::Release
        }
        (true, Holder::ThisGateway) => Step::Stay,
        (true, _) => Step::Abandon,
        // librbd takes a free lock by itself for a resize or a snapshot.
        (false, Holder::ThisGateway) => Step::Acquire,
        (false, Holder::Nobody) if !is_only_wanted_elsewhere => Step::Acquire,
        (false, _) => Step::Stay,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lets three gateways decide in turn. Returns the last owner, and how often one has acquired the lock.
    fn settle(mut owner: Option<usize>, hosts: [bool; 3], first: usize) -> (Option<usize>, usize) {
        let mut acquisitions = 0;
        for gateway in (first..first + 12).map(|turn| turn % 3) {
            let holder = match owner {
                None => Holder::Nobody,
                Some(owner) if owner == gateway => Holder::ThisGateway,
                Some(_) => Holder::OtherGateway,
            };
            let elsewhere = (0..3).any(|other| other != gateway && hosts[other]);
            match decide(
                owner == Some(gateway),
                holder,
                Demand {
                    here: hosts[gateway],
                    elsewhere,
                    is_outdone: false,
                },
            ) {
                Step::Acquire => (owner, acquisitions) = (Some(gateway), acquisitions + 1),
                Step::Release => owner = None,
                step => assert_eq!(step, Step::Stay),
            }
        }
        (owner, acquisitions)
    }

    #[test]
    fn the_lock_moves_at_most_once_and_to_a_gateway_with_hosts() {
        for bits in 0..8 {
            let hosts = [0, 1, 2].map(|gateway| bits >> gateway & 1 == 1);
            let suits = |gateway: usize| hosts[gateway] || bits == 0;
            for (start, first) in [None, Some(0)]
                .into_iter()
                .flat_map(|start| [0, 1, 2].map(|first| (start, first)))
            {
                let (owner, acquisitions) = settle(start, hosts, first);
                assert!(owner.is_some_and(suits));
                assert_eq!(acquisitions, usize::from(!start.is_some_and(suits)));
            }
        }
    }
}
