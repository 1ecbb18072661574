//! NVMe qualified names (NQNs), which identify hosts and subsystems (NVMe Base 2.0, section 4.5).

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
const UUID_PREFIX: &str = "nqn.2014-08.org.nvmexpress:uuid:";
const VOLUME_PREFIX: &str = "nqn.2026-12.io.farblock:";

/// The name of a host or a subsystem. Cheap to clone, and safe to print even if a peer chose it.
///
/// Linux lets a name be any text, so the `nqn.` form is not demanded: see [`Nqn::is_qualified`].
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Nqn(Arc<str>);

/// Why some text is no NQN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NqnError {
    /// The text is empty.
    #[error("the NQN is empty; one looks like nqn.2026-12.com.example:name")]
    Empty,
    /// The text is too long: it has this many bytes.
    #[error("the NQN is {0} bytes long; shorten it to {max} or fewer", max = Nqn::MAX_LENGTH)]
    TooLong(usize),
    /// The text is not UTF-8, or has a control or formatting character.
    #[error("the NQN holds a character that cannot be printed; use plain text")]
    Unprintable,
}

/// True if a character can end a line, control a terminal, or hide or reorder text.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{200B}'..='\u{200F}' | '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}' | '\u{FEFF}')
}

impl Nqn {
    /// The most bytes in an NQN.
    pub const MAX_LENGTH: usize = 223;

    /// Checks a name.
    pub fn new(text: &str) -> Result<Self, NqnError> {
        match text.len() {
            0 => Err(NqnError::Empty),
            length if length > Self::MAX_LENGTH => Err(NqnError::TooLong(length)),
            _ if text.contains(is_unprintable) => Err(NqnError::Unprintable),
            _ => Ok(Self(text.into())),
        }
    }

    /// Checks a name that may not be UTF-8.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, NqnError> {
        Self::new(str::from_utf8(bytes).map_err(|_| NqnError::Unprintable)?)
    }

    /// The well-known name of every discovery service.
    pub fn discovery() -> Self {
        Self(DISCOVERY.into())
    }

    /// The name of the volume `name` on the machine `hostname`.
    #[doc(hidden)]
    pub fn for_volume(hostname: &str, name: &str) -> Result<Self, NqnError> {
        Self::new(&format!("{VOLUME_PREFIX}{hostname}:{name}"))
    }

    /// True for a name that [`Self::for_volume`] makes, whose last part is the volume's own name.
    #[doc(hidden)]
    pub fn is_for_volume(&self) -> bool {
        self.0.starts_with(VOLUME_PREFIX)
    }

    /// The name of a snapshot of the volume that has this name.
    #[doc(hidden)]
    pub fn for_snapshot(&self, snapshot: &str) -> Result<Self, NqnError> {
        Self::new(&format!("{self}@{snapshot}"))
    }

    /// The inverse of [`Self::for_snapshot`].
    #[doc(hidden)]
    pub fn split_snapshot(&self) -> Option<(Self, &str)> {
        let (volume, snapshot) = self.0.rsplit_once('@')?;
        Some((Self::new(volume).ok()?, snapshot))
    }

    /// The standard name of whatever has this UUID, usually a host.
    pub fn for_uuid(uuid: Uuid) -> Self {
        Self(format!("{UUID_PREFIX}{uuid}").into())
    }

    /// The UUID in a name like those of [`for_uuid`](Self::for_uuid).
    pub fn uuid(&self) -> Option<Uuid> {
        self.0.strip_prefix(UUID_PREFIX)?.parse().ok()
    }

    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is the discovery service's name.
    pub fn is_discovery(&self) -> bool {
        &*self.0 == DISCOVERY
    }

    /// True if the name begins with `nqn.`, as the standard requires.
    pub fn is_qualified(&self) -> bool {
        self.0.starts_with("nqn.")
    }

    /// The part after the last colon, made safe as the name of a file.
    pub fn short_name(&self) -> String {
        let last = self
            .0
            .rsplit(':')
            .find(|part| !part.is_empty())
            .unwrap_or("volume");
        if matches!(last, "." | "..") {
            last.replace('.', "_")
        } else {
            last.replace('/', "_")
        }
    }
}

impl FromStr for Nqn {
    type Err = NqnError;

    /// Parses a name, ignoring white space around it.
    fn from_str(text: &str) -> Result<Self, NqnError> {
        Self::new(text.trim_start_matches('\u{FEFF}').trim())
    }
}

impl TryFrom<String> for Nqn {
    type Error = NqnError;

    fn try_from(text: String) -> Result<Self, NqnError> {
        text.parse()
    }
}

impl From<Nqn> for String {
    fn from(nqn: Nqn) -> Self {
        nqn.as_str().into()
    }
}

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_checked() {
        assert_eq!(
            "\u{FEFF}nqn.x\r\n".parse::<Nqn>().unwrap().as_str(),
            "nqn.x"
        );
        assert!(Nqn::new(&"n".repeat(223)).is_ok());
        assert_eq!(Nqn::new(&"n".repeat(224)), Err(NqnError::TooLong(224)));
        assert_eq!(" ".parse::<Nqn>(), Err(NqnError::Empty));
        for name in [
            &b"a\nb"[..],
            b"a\x1b[2J",
            b"a\0",
            b"\xFF",
            "a\u{202E}b".as_bytes(),
            "\u{9B}".as_bytes(),
        ] {
            assert_eq!(Nqn::from_bytes(name), Err(NqnError::Unprintable));
        }
    }

    #[test]
    fn standard_names_have_their_forms() {
        assert_eq!(
            Nqn::for_volume("box", "disk").unwrap().as_str(),
            "nqn.2026-12.io.farblock:box:disk"
        );
        assert_eq!(Nqn::for_uuid(Uuid::max()).uuid(), Some(Uuid::max()));
        assert!(Nqn::discovery().is_discovery());
    }

    #[test]
    fn a_short_name_stays_in_its_directory() {
        for (name, short) in [
            ("nqn.x:box:disk", "disk"),
            ("test", "test"),
            ("a:b:", "b"),
            ("a:..", "__"),
            ("a:../b", ".._b"),
            (":", "volume"),
        ] {
            assert_eq!(Nqn::new(name).unwrap().short_name(), short);
        }
    }
}
