//! Reads the Discovery Log Page (NVMe Base 2.0, section 5.16.1.23), and looks subsystems up in it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use farblock_common::wire::{DiscoveryEntry, DiscoveryHeader, LogId, PAGE_SIZE, SubsystemType};
use tracing::debug;
use zerocopy::FromBytes;

use super::EnabledController;
use crate::ConnectErrorKind::{NoSuchVolume, NotAllowed, Protocol};
use crate::fabrics::{Result, TransportId};
use crate::{Nqn, Transport, Url};

/// Bounds the memory that a target can make the host allocate.
const MAX_RECORDS: u64 = 16 * 1024;
/// How often the log is read while its generation counter keeps changing.
const MAX_READS: usize = 10;
const RECORDS_PER_COMMAND: u64 = (PAGE_SIZE as usize / DiscoveryEntry::SIZE) as u64;

/// The NVM subsystems that a discovery service offers this host.
pub(crate) struct DiscoveryLog {
    /// The address of the discovery service.
    pub peer: SocketAddr,
    /// Each subsystem once, in the log's order.
    subsystems: Vec<Nqn>,
    urls: BTreeMap<Nqn, Vec<Url>>,
    /// How many subsystems have each short name.
    short_names: BTreeMap<String, usize>,
}

impl DiscoveryLog {
    fn new(peer: SocketAddr, entries: Vec<(Nqn, Url)>) -> Self {
        let mut log = Self {
            peer,
            subsystems: Vec::new(),
            urls: BTreeMap::new(),
            short_names: BTreeMap::new(),
        };
        for (nqn, url) in entries {
            if !log.lists(&nqn) {
                *log.short_names.entry(nqn.short_name()).or_default() += 1;
                log.subsystems.push(nqn.clone());
            }
            let url = address(&url, peer).map_or(url.clone(), |at| Url::new(url.transport, at));
            log.urls.entry(nqn).or_default().push(url);
        }
        log
    }
    pub(super) async fn read(controller: &EnabledController) -> Result<Self> {
        let mut header = read_header(controller).await?;
        for _ in 0..MAX_READS {
            let entries = read_entries(controller, header.records.get().min(MAX_RECORDS)).await?;
            let before = std::mem::replace(&mut header, read_header(controller).await?);
            if (before.generation, before.records) == (header.generation, header.records) {
                debug!(parent: &controller.span, entries = entries.len(), "discovery log read");
                return Ok(Self::new(controller.transport_id.peer, entries));
            }
        }
        Err(Protocol.because("the NVMe discovery log changes faster than it can be read"))
    }

    /// Each subsystem once, in the log's order.
    pub fn subsystems(&self) -> &[Nqn] {
        &self.subsystems
    }

    pub fn lists(&self, subsystem: &Nqn) -> bool {
        self.urls.contains_key(subsystem)
    }

    /// The addresses that the log gives for a subsystem.
    pub fn urls(&self, subsystem: &Nqn) -> &[Url] {
        self.urls.get(subsystem).map_or(&[], Vec::as_slice)
    }

    /// The subsystem's short name if that is unique in the log, and otherwise its NQN.
    pub fn unique_name(&self, subsystem: &Nqn) -> String {
        let short = subsystem.short_name();
        if self.short_names.get(&short) > Some(&1) {
            subsystem.to_string()
        } else {
            short
        }
    }

    /// The subsystem that `wanted` names or, without a name, the only subsystem. The log lists no
    /// snapshot, so `VOLUME@SNAPSHOT` is found by its volume.
    pub(super) fn select(&self, wanted: Option<&str>, host: &Nqn) -> Result<Nqn> {
        let listed = self.select_listed(wanted, host);
        match (listed, wanted.and_then(|name| name.rsplit_once('@'))) {
            (Err(_), Some((volume, snapshot))) => {
                let volume = self.select_listed(Some(volume), host)?;
                (volume.for_snapshot(snapshot)).map_err(|error| NoSuchVolume.because(error))
            }
            (listed, _) => listed,
        }
    }

    fn select_listed(&self, wanted: Option<&str>, host: &Nqn) -> Result<Nqn> {
        let all: Vec<_> = self.subsystems.iter().collect();
        let exact = all.iter().find(|nqn| Some(nqn.as_str()) == wanted);
        let mut matches = all.clone();
        matches.retain(|nqn| wanted.is_none_or(|name| nqn.short_name() == name));
        // A volume that is called so goes before one whose NQN only ends so.
        if wanted.is_some() && matches.iter().any(|nqn| nqn.is_for_volume()) {
            matches.retain(|nqn| nqn.is_for_volume());
        }
        let names = |nqns: &[&Nqn]| {
            let names: Vec<_> = nqns.iter().map(|nqn| self.unique_name(nqn)).collect();
            names.join(", ")
        };
        match (exact, &matches[..], wanted) {
            (Some(&nqn), ..) | (None, &[nqn], _) => Ok(nqn.clone()),
            _ if all.is_empty() => Err(NotAllowed.because(format_args!(
                "the target offers no volume to the host {host}; {}",
                crate::error::ALLOW_HOST
            ))),
            (None, [], Some(name)) => Err(NoSuchVolume.because(format_args!(
                "the target has no volume {name} that it allows the host {host}; it offers {}",
                names(&all)
            ))),
            _ => Err(NoSuchVolume.because(format_args!(
                "the target has several volumes; end the URL with one of {}",
                names(&matches)
            ))),
        }
    }

    /// The log's addresses for a subsystem, other than the discovery service's own.
    pub(super) fn referrals(&self, subsystem: &Nqn, transport: Transport) -> Vec<TransportId> {
        let urls = self
            .urls(subsystem)
            .iter()
            .filter(|url| url.transport == transport);
        let peers = urls.filter_map(|url| address(url, self.peer));
        let transport_id = |peer| TransportId {
            peer,
            subsystem: subsystem.clone(),
        };
        peers
            .filter(|&peer| peer != self.peer)
            .map(transport_id)
            .collect()
    }
}

/// The address that an entry means to a host which reached the discovery service at `service`. A
/// wildcard stands for the service's address, and a link-local address is on the service's link.
fn address(entry: &Url, service: SocketAddr) -> Option<SocketAddr> {
    let (ip, port) = (
        entry.host.split('%').next()?.parse().ok()?,
        entry.port_or_default(),
    );
    let mut address = service;
    match (ip, service) {
        (IpAddr::V6(ip), SocketAddr::V6(service)) if ip.is_unicast_link_local() => {
            address = SocketAddrV6::new(ip, port, 0, service.scope_id()).into();
        }
        _ if ip.is_unspecified() => address.set_port(port),
        _ => address = SocketAddr::new(ip, port),
    }
    Some(address)
}

async fn read_header(controller: &EnabledController) -> Result<DiscoveryHeader> {
    let response = controller.get_log_page(LogId::DISCOVERY, 0, DiscoveryHeader::SIZE);
    let response = response.await?.require_success("NVMe's discovery log")?;
    Ok(response.parse())
}

async fn read_entries(controller: &EnabledController, records: u64) -> Result<Vec<(Nqn, Url)>> {
    let mut entries = Vec::new();
    for first in (0..records.div_ceil(RECORDS_PER_COMMAND)).map(|n| n * RECORDS_PER_COMMAND) {
        let offset = DiscoveryHeader::SIZE as u64 + first * DiscoveryEntry::SIZE as u64;
        let count = usize::try_from(RECORDS_PER_COMMAND.min(records - first)).expect("a page");
        let len = count * DiscoveryEntry::SIZE;
        let response = controller.get_log_page(LogId::DISCOVERY, offset, len);
        let response = response.await?;
        // The command fails if the log has shrunk, which the caller then sees in the header.
        if response.status.is_success() {
            let records = response.data.chunks_exact(DiscoveryEntry::SIZE);
            entries.extend(records.filter_map(parse_nvm_subsystem));
        }
    }
    Ok(entries)
}

fn parse_nvm_subsystem(record: &[u8]) -> Option<(Nqn, Url)> {
    let entry = DiscoveryEntry::ref_from_bytes(record).ok()?;
    (entry.subsystem_type == SubsystemType::NVM).then_some(())?;
    Some((entry.subsystem.nqn().ok()?, entry.url()?))
}
