//! The names of volumes and snapshots. They end up in URLs, NQNs and paths, and on command lines
//! without quotes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A name that is one component of a path, and not a hidden one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Name(String);

/// `VOLUME@SNAPSHOT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SnapshotName {
    /// The volume that the snapshot was taken of.
    pub volume: Name,
    /// The snapshot's own name.
    pub snapshot: Name,
}

/// Why some text is no name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidName {
    /// The text, and what it was to name.
    #[error(
        "{0:?} cannot name a {1}; use up to {max} letters, digits and ._-+, \
         with no spaces, and no dot, dash or \"nqn.\" in front",
        max = Name::MAX_BYTES
    )]
    Form(String, &'static str),
    /// The text has no `@`.
    #[error("{0:?} names no snapshot; write VOLUME@SNAPSHOT")]
    NoSnapshot(String),
}

impl Name {
    /// The most bytes in a name.
    pub const MAX_BYTES: usize = 64;

    /// True if a name may have this character.
    pub fn allows(c: char) -> bool {
        c.is_alphanumeric() || "._-+".contains(c)
    }

    fn new(text: &str, what: &'static str) -> Result<Self, InvalidName> {
        let has_valid_start = !text.starts_with(['.', '-']) && !text.starts_with("nqn.");
        if (1..=Self::MAX_BYTES).contains(&text.len())
            && has_valid_start
            && text.chars().all(Self::allows)
        {
            return Ok(Self(text.into()));
        }
        Err(InvalidName::Form(text.into(), what))
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl SnapshotName {
    /// True if this name of something that is served is a snapshot's.
    pub(crate) fn is_one(served: &str) -> bool {
        served.contains('@')
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        Self::new(text, "volume")
    }
}

impl FromStr for SnapshotName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let parts = text.split_once('@');
        let (volume, snapshot) = parts.ok_or_else(|| InvalidName::NoSnapshot(text.into()))?;
        Ok(Self {
            volume: volume.parse()?,
            snapshot: Name::new(snapshot, "snapshot")?,
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Display for SnapshotName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.volume, self.snapshot)
    }
}

macro_rules! as_text {
    ($($name:ty),*) => {$(
        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(name: $name) -> Self {
                name.to_string()
            }
        }
    )*};
}

as_text!(Name, SnapshotName);

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            cases: 4096,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_name_is_one_visible_component_of_a_path(text in r"[a./\\\x00 é@]{0,3}@[a./\\\x00 é@]{0,3}") {
            for name in text.parse::<SnapshotName>().into_iter().flat_map(|it| [it.volume, it.snapshot]) {
                let components: Vec<_> = Path::new(name.as_str()).components().collect();
                prop_assert_eq!(components, [Component::Normal(name.as_str().as_ref())]);
                prop_assert!(!name.as_str().starts_with('.') && !name.as_str().contains(['\0', '@']));
            }
        }
    }
}
