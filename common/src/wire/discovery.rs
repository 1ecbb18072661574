//! The discovery log page: a header, then an entry for each port of each subsystem (NVMe Base 2.0,
//! section 5.16.1.23).

use std::net::SocketAddr;

use zerocopy::little_endian::{U16, U64};

use super::{ControllerId, Text};
use crate::nqn::Nqn;
use crate::url::{Transport, Url};

codes! {
    /// TRTYPE: the transport of an entry.
    pub struct TransportType {
        /// RDMA.
        RDMA = 1,
        /// TCP.
        TCP = 3,
    }

    /// ADRFAM: the address family of an entry.
    pub struct AddressFamily {
        /// IPv4.
        IPV4 = 1,
        /// IPv6.
        IPV6 = 2,
    }

    /// SUBTYPE: the type of subsystem that an entry describes.
    pub struct SubsystemType {
        /// Another discovery service.
        REFERRAL = 1,
        /// A subsystem with namespaces.
        NVM = 2,
        /// The discovery service that is answering.
        CURRENT_DISCOVERY = 3,
    }
}

flags! {
    /// TREQ: the requirements for a connection to an entry.
    pub struct TransportRequirements: u8 {
        /// A secure channel is required.
        const SECURE_CHANNEL_REQUIRED = 1 << 0;
        /// A secure channel is not required.
        const SECURE_CHANNEL_NOT_REQUIRED = 1 << 1;
        /// SQ flow control can be disabled.
        const FLOW_CONTROL_OPTIONAL = 1 << 2;
    }
}

layouts! {
    /// The start of the discovery log.
    pub struct DiscoveryHeader {
        /// GENCTR: changes when the entries do, and only then.
        pub generation: U64,
        /// NUMREC: the number of entries.
        pub records: U64,
        /// RECFMT: always 0.
        pub format: U16,
        reserved18: [u8; 1006],
    }

    /// One port of one subsystem.
    pub struct DiscoveryEntry {
        /// TRTYPE: the transport.
        pub transport: TransportType,
        /// ADRFAM: the family of `address`.
        pub family: AddressFamily,
        /// SUBTYPE: the type of subsystem.
        pub subsystem_type: SubsystemType,
        /// TREQ: the requirements for a connection.
        pub requirements: TransportRequirements,
        /// PORTID: the port's identifier within the subsystem.
        pub port_id: U16,
        /// CNTLID: the controller to request in Connect.
        pub controller: U16,
        /// ASQSZ: the most entries that the admin queue may have.
        pub admin_queue_size: U16,
        /// EFLAGS. Bit 0: other entries of this discovery service return the same log.
        pub flags: U16,
        reserved12: [u8; 20],
        /// TRSVCID: the TCP or RDMA port number.
        pub service: Text<32>,
        reserved64: [u8; 192],
        /// SUBNQN: the subsystem's NQN.
        pub subsystem: Text<256>,
        /// TRADDR: the IP address.
        pub address: Text<256>,
        /// TSAS: the transport specific address subtype.
        pub transport_specific: [u8; 256],
    }
}

impl DiscoveryHeader {
    /// The header of a log with so many entries.
    pub fn new(generation: u64, records: u64) -> Self {
        Self {
            generation: generation.into(),
            records: records.into(),
            ..Self::default()
        }
    }
}

/// A reliable connection, over any provider, made by the RDMA connection manager.
const RDMA_SPECIFIC: [u8; 3] = [1, 1, 1];
/// SECTYPE, the first byte of NVMe/TCP's TSAS.
const SECTYPE_TLS_1_3: u8 = 2;
const ADMIN_QUEUE_SIZE: u16 = 32;

impl DiscoveryEntry {
    /// The entry for `subsystem` at `address`. The discovery NQN makes it the service's own.
    pub fn new(transport: Transport, address: SocketAddr, port_id: u16, subsystem: &Nqn) -> Self {
        let ip = address.ip().to_canonical();
        let mut entry = Self {
            transport: TransportType::TCP,
            family: if ip.is_ipv4() {
                AddressFamily::IPV4
            } else {
                AddressFamily::IPV6
            },
            subsystem_type: if subsystem.is_discovery() {
                SubsystemType::CURRENT_DISCOVERY
            } else {
                SubsystemType::NVM
            },
            // libnvme 1.3 takes "not required" for an offer of TLS, and then fails for lack of a key.
            requirements: TransportRequirements::empty(),
            port_id: port_id.into(),
            controller: ControllerId::DYNAMIC.0.into(),
            admin_queue_size: ADMIN_QUEUE_SIZE.into(),
            service: Text::terminated(&address.port().to_string()),
            subsystem: subsystem.into(),
            address: Text::terminated(&ip.to_string()),
            ..Self::default()
        };
        if transport == Transport::Rdma {
            entry.transport = TransportType::RDMA;
            entry.transport_specific[..RDMA_SPECIFIC.len()].copy_from_slice(&RDMA_SPECIFIC);
        }
        entry
    }

    /// The same TCP entry, for a subsystem that requires TLS 1.3.
    #[must_use]
    pub fn requiring_tls(mut self) -> Self {
        self.requirements = TransportRequirements::SECURE_CHANNEL_REQUIRED;
        self.transport_specific[0] = SECTYPE_TLS_1_3;
        self
    }

    /// The entry's URL, with the whole NQN as the volume. `None` if the entry is malformed or has
    /// another transport.
    pub fn url(&self) -> Option<Url> {
        let transport = match self.transport {
            TransportType::RDMA => Transport::Rdma,
            TransportType::TCP => Transport::Tcp,
            _ => return None,
        };
        let host = self.address.to_string();
        crate::url::is_host(&host).then_some(Url {
            transport,
            host,
            port: Some(self.service.to_string().parse().ok()?),
            volume: Some(self.subsystem.nqn().ok()?.into()),
        })
    }
}
