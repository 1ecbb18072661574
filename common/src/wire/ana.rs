//! The Asymmetric Namespace Access (ANA) log page (NVMe Base 2.0, sections 5.16.1.13 and 8.1).

use std::fmt;

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use super::NamespaceId;

layouts! {
    /// The start of the log page.
    pub struct AnaHeader {
        pub(super) change_count: U64,
        pub(super) groups: U16,
        reserved10: [u8; 6],
    }

    /// An ANA Group Descriptor, without the NSIDs that follow it.
    pub struct AnaDescriptor {
        pub(super) id: U32,
        pub(super) namespaces: U32,
        pub(super) change_count: U64,
        pub(super) state: u8,
        reserved17: [u8; 15],
    }
}

/// How well a controller can reach a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AnaState {
    /// At its best.
    Optimized = 0x1,
    /// Less well than another controller may.
    NonOptimized = 0x2,
    /// Not for now.
    Inaccessible = 0x3,
    /// Never again.
    PersistentLoss = 0x4,
    /// Not until it has reached another of these states.
    Change = 0xF,
}

impl AnaState {
    /// A reserved value counts as inaccessible.
    const fn decode(byte: u8) -> Self {
        match byte & 0xF {
            0x1 => Self::Optimized,
            0x2 => Self::NonOptimized,
            0x4 => Self::PersistentLoss,
            0xF => Self::Change,
            _ => Self::Inaccessible,
        }
    }

    /// True if the controller executes I/O commands in this state.
    pub const fn is_usable(self) -> bool {
        matches!(self, Self::Optimized | Self::NonOptimized)
    }
}

impl fmt::Display for AnaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Optimized => "optimized",
            Self::NonOptimized => "non-optimized",
            Self::Inaccessible => "inaccessible",
            Self::PersistentLoss => "persistent-loss",
            Self::Change => "change",
        })
    }
}

/// Namespaces that have one ANA state on each controller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AnaGroup {
    /// ANAGRPID.
    pub id: u32,
    /// Rises with each change of the group.
    pub change_count: u64,
    /// The state on the controller that returns the log page.
    pub state: AnaState,
    /// In ascending order.
    pub namespaces: Vec<NamespaceId>,
}

/// The whole log page.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AnaLog {
    /// Rises with each change of the log page.
    pub change_count: u64,
    /// The groups that have a namespace attached to the controller, and perhaps others.
    pub groups: Vec<AnaGroup>,
}

impl AnaLog {
    /// The length of a log page with so many groups, and so many namespaces in all.
    pub const fn length(groups: u32, namespaces: u32) -> u64 {
        AnaHeader::SIZE as u64
            + AnaDescriptor::SIZE as u64 * groups as u64
            + size_of::<U32>() as u64 * namespaces as u64
    }

    /// Reads the log page. `None` if `bytes` end before its last descriptor does.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, mut rest) = AnaHeader::ref_from_prefix(bytes).ok()?;
        let next_group = |_| {
            let (descriptor, after) = AnaDescriptor::ref_from_prefix(rest).ok()?;
            let (count, ids) = (descriptor.namespaces.get() as usize, after);
            let (ids, after) = <[U32]>::ref_from_prefix_with_elems(ids, count).ok()?;
            rest = after;
            Some(AnaGroup {
                id: descriptor.id.get(),
                change_count: descriptor.change_count.get(),
                state: AnaState::decode(descriptor.state),
                namespaces: ids.iter().map(|id| NamespaceId(id.get())).collect(),
            })
        };
        Some(Self {
            change_count: header.change_count.get(),
            groups: (0..header.groups.get())
                .map(next_group)
                .collect::<Option<_>>()?,
        })
    }

    /// The log page, without padding.
    pub fn encode(&self) -> Vec<u8> {
        let groups = u16::try_from(self.groups.len()).expect("a log page has room for the groups");
        let header = AnaHeader {
            change_count: self.change_count.into(),
            groups: groups.into(),
            ..AnaHeader::default()
        };
        let mut bytes = header.as_bytes().to_vec();
        for group in &self.groups {
            let count = u32::try_from(group.namespaces.len()).expect("NSIDs have 32 bits");
            let descriptor = AnaDescriptor {
                id: group.id.into(),
                namespaces: count.into(),
                change_count: group.change_count.into(),
                state: group.state as u8,
                ..AnaDescriptor::default()
            };
            bytes.extend(descriptor.as_bytes());
            bytes.extend(group.namespaces.iter().flat_map(|id| id.0.to_le_bytes()));
        }
        bytes
    }

    /// The state of the group that lists a namespace.
    pub fn state_of(&self, namespace: NamespaceId) -> Option<AnaState> {
        let lists_it = |group: &&AnaGroup| group.namespaces.contains(&namespace);
        self.groups.iter().find(lists_it).map(|group| group.state)
    }
}
