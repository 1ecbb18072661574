//! `rbd://POOL` and `rbd://POOL/IMAGE[@SNAPSHOT]`, which stand where a path would.

use std::fmt;
use std::path::{Path, PathBuf};

use super::error::{CephError, CephErrorKind};

use crate::spec::RBD_SCHEME as SCHEME;

/// A Ceph pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolUrl(String);

/// An RBD image, or a snapshot of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ImageUrl {
    pub(crate) pool: PoolUrl,
    pub(crate) image: String,
    pub(crate) snapshot: Option<String>,
}

fn part(text: &str) -> Option<String> {
    let is_valid = !text.is_empty() && !text.contains(|c: char| c.is_control() || "/@".contains(c));
    is_valid.then(|| text.into())
}

/// `Ok(None)` for a path.
fn parse<T>(
    path: &Path,
    form: &'static str,
    parts: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, CephError> {
    let rest = path.to_str().and_then(|text| text.strip_prefix(SCHEME));
    let invalid = || CephErrorKind::Url(form).of(path.display().to_string().escape_debug());
    rest.map(|rest| parts(rest.trim_end_matches('/')).ok_or_else(invalid))
        .transpose()
}

impl PoolUrl {
    /// `Ok(None)` for a directory.
    pub(crate) fn parse(path: &Path) -> Result<Option<Self>, CephError> {
        parse(path, "rbd://POOL", |rest| part(rest).map(Self))
    }

    pub(crate) fn name(&self) -> &str {
        &self.0
    }

    pub(crate) fn image(&self, name: &str) -> ImageUrl {
        ImageUrl {
            pool: self.clone(),
            image: name.into(),
            snapshot: None,
        }
    }
}

impl ImageUrl {
    /// `Ok(None)` for a file or a device.
    pub(crate) fn parse(path: &Path) -> Result<Option<Self>, CephError> {
        parse(path, "rbd://POOL/IMAGE", |rest| {
            let (pool, rest) = rest.split_once('/')?;
            let (image, snapshot) = match rest.split_once('@') {
                Some((image, snapshot)) => (image, Some(part(snapshot)?)),
                None => (rest, None),
            };
            Some(Self {
                pool: PoolUrl(part(pool)?),
                image: part(image)?,
                snapshot,
            })
        })
    }

    pub(crate) fn at(&self, snapshot: &str) -> Self {
        Self {
            snapshot: Some(snapshot.into()),
            ..self.clone()
        }
    }

    /// `IMAGE` or `IMAGE@SNAPSHOT`.
    pub(crate) fn within_pool(&self) -> String {
        match &self.snapshot {
            Some(snapshot) => format!("{}@{snapshot}", self.image),
            None => self.image.clone(),
        }
    }

    pub(crate) fn to_path(&self) -> PathBuf {
        self.to_string().into()
    }
}

impl fmt::Display for PoolUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}", self.0)
    }
}

impl fmt::Display for ImageUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.pool, self.within_pool())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_exactly_a_pool_or_an_image() {
        let image = |text: &str| {
            ImageUrl::parse(text.as_ref())
                .map(|url| url.map(|it| it.to_string()))
                .ok()
        };
        for text in ["rbd://p/i", "rbd://p/i@s", "rbd://p.1/vm 1.disk"] {
            assert_eq!(image(text), Some(Some(text.into())));
        }
        for text in [
            "rbd://",
            "rbd://p",
            "rbd://p/",
            "rbd:///i",
            "rbd://p/n/i",
            "rbd://p/i@",
            "rbd://p/@s",
            "rbd://p/i\n",
        ] {
            assert_eq!(image(text), None, "{text}");
        }
        assert_eq!(image("/srv/rbd://p/i"), Some(None));
        assert_eq!(
            PoolUrl::parse("rbd://p/".as_ref()).unwrap().unwrap().name(),
            "p"
        );
        PoolUrl::parse("rbd://p/i".as_ref()).unwrap_err();
    }
}
