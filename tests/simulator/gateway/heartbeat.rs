//! Renews a gateway's lease, and expels the gateways whose heartbeats stand still.

use std::collections::BTreeMap;
use std::time::Duration;

use farblock_common::nqn::Nqn;
use farblock_target::limits::LEASE;

use super::backend::StoreBackend;
use crate::world::{self, Beat, Client, Reply, Time};

/// The time between two heartbeats.
pub const ROUND: Duration = Duration::from_millis(250);
/// A gateway is silent once its heartbeat has stood still for so many of another's. That takes
/// longer than its lease lasts.
const SILENT_ROUNDS: u32 = 24;

/// The store's state just after a heartbeat.
pub struct Roster {
    pub members: BTreeMap<Client, Beat>,
    pub lock: Option<Client>,
}

impl Roster {
    /// The hosts of the gateways other than `client`.
    pub fn hosts_elsewhere(&self, client: Client) -> Vec<Nqn> {
        let others = self.members.iter().filter(|(member, _)| **member != client);
        others.flat_map(|(_, beat)| &beat.hosts).cloned().collect()
    }
}

#[derive(Default)]
pub struct Heartbeat {
    /// Whether an expulsion leaves the blocklist out, to see the model notice.
    pub skips_blocklist: bool,
    count: u64,
    next: Time,
    /// When the outstanding heartbeat was sent. Its result is `None` if this gateway is no member.
    outstanding: Option<(Time, Reply<Option<Roster>>)>,
    /// Each member's last count, and for how many rounds it has had that.
    silence: BTreeMap<Client, (u64, u32)>,
}

impl Heartbeat {
    pub fn due(&self) -> Option<Time> {
        match &self.outstanding {
            Some((_, reply)) => reply.has_arrived().then_some(Time::ZERO),
            None => Some(self.next),
        }
    }

    /// Sends a heartbeat if one is due. Returns the roster once the store has taken one.
    pub fn run(&mut self, backend: &StoreBackend, hosts: Vec<Nqn>) -> Option<Roster> {
        let now = world::now();
        if self.outstanding.is_none() && now >= self.next {
            self.outstanding = Some((now, self.send(backend.client, hosts)));
        }
        let (sent, reply) = self.outstanding.as_ref()?;
        let (sent, result) = (*sent, reply.take()?);
        (self.outstanding, self.next) = (None, now + ROUND);
        let Ok(Some(roster)) = result else {
            backend.access().is_abandoned = true;
            return None;
        };
        backend.access().lease_expiry = sent + LEASE;
        self.expel_silent(backend.client, &roster);
        Some(roster)
    }

    fn send(&mut self, client: Client, hosts: Vec<Nqn>) -> Reply<Option<Roster>> {
        self.count += 1;
        let count = self.count;
        super::ask(client, move |world| {
            let cluster = &mut world.cluster;
            (count == 1 || cluster.members.contains_key(&client)).then(|| {
                cluster.members.insert(client, Beat { count, hosts });
                Roster {
                    members: cluster.members.clone(),
                    lock: cluster.lock,
                }
            })
        })
    }

    fn expel_silent(&mut self, client: Client, roster: &Roster) {
        for (&member, beat) in &roster.members {
            let (count, rounds) = self.silence.entry(member).or_default();
            *rounds = if *count == beat.count { *rounds + 1 } else { 0 };
            *count = beat.count;
            if *rounds == SILENT_ROUNDS {
                let blocklisted = (!self.skips_blocklist).then_some(member);
                super::ask(client, move |world| {
                    world.note("expulsions");
                    world.cluster.blocklist.extend(blocklisted);
                    world.cluster.members.remove(&member);
                });
            }
        }
    }
}
