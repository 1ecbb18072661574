//! The configuration file of `serve --config`, and the files that it includes.

mod diagnostic;
mod file;
mod hosts;
mod schema;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::mem;
use std::net::SocketAddr;
use std::num::NonZeroU64;
use std::path::Path;

use farblock_target::{
    CephAccess, Error, ImageSpec, Policy, RateLimits, Settings, VolumeSpec, limits,
};
use toml::Spanned;

use self::diagnostic::Diagnostic;
use self::file::{Budget, Location, MAX_TOKENS, Source};
use self::hosts::{HostGroups, check_any_host};
use self::schema::{TargetTable, VolumeTable, required, value};
use crate::values;

/// What a target is to serve, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub settings: Settings,
    pub metrics: Option<SocketAddr>,
    pub volumes: Vec<VolumeSpec>,
}

/// Why a configuration file was refused.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {file}: {cause}")]
    Unreadable { file: String, cause: String },
    #[error("{file} is too large to be a configuration; give an image without --config")]
    TooLarge { file: String },
    #[error(
        "{file} has more than {MAX_TOKENS} keys, values and marks; spread its volumes over several targets"
    )]
    TooManyTokens { file: String },
    #[error("{file}, line {line}: {cause}")]
    Invalid {
        file: String,
        line: usize,
        cause: String,
    },
}

/// Where a configuration names each volume's image.
#[derive(Debug)]
pub struct ImageLines(Vec<Location>);

impl ImageLines {
    /// An error about the image of the volume at this index.
    pub fn error_at(mut self, volume: usize, cause: impl Display) -> ConfigError {
        self.0.swap_remove(volume).error(cause)
    }
}

impl Config {
    /// Reads a file, those that it includes, and the secrets that they name.
    pub fn read(path: &Path) -> Result<(Self, ImageLines), ConfigError> {
        let mut files = read_files(path)?;
        let mut groups = HostGroups::default();
        for (source, table) in &mut files {
            for group in mem::take(&mut table.host_group).0 {
                groups
                    .define(group, source)
                    .map_err(|it| source.error(it))?;
            }
        }
        let (mut volumes, mut lines, mut names) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (source, table) in &mut files {
            for table in mem::take(&mut table.volume).0 {
                let read = volume(table, source, &mut groups, &mut names);
                let (volume, offset) = read.map_err(|it| source.error(it))?;
                volumes.push(volume);
                lines.push(source.locate(offset));
            }
        }
        let (source, root) = files.swap_remove(0);
        let listen = root.listen.0.into_iter();
        let config = Self {
            settings: Settings {
                listen: listen.map(|url| url.into_inner().0).collect(),
                threads: value(root.threads),
                cpus: value(root.cpus).map_or(Vec::new(), |list| list.0),
                buffer_memory: value(root.buffer_memory).map(|size| size.0),
                tos: value(root.tos).map(|tos| tos.0),
                wait_for_images: root.wait_for_images.0,
                pool: value(root.pool).map(|pool| source.resolve(&pool)),
                ceph: CephAccess {
                    conf: value(root.ceph_conf).map(|file| source.resolve(&file)),
                    user: value(root.ceph_user).map(|user| user.0),
                },
                ..Settings::default()
            },
            metrics: value(root.metrics),
            volumes,
        };
        Ok((config, ImageLines(lines)))
    }
}

/// The main file, and then those that it includes.
fn read_files(path: &Path) -> Result<Vec<(Source, TargetTable)>, ConfigError> {
    let mut budget = Budget::default();
    let (source, mut root) = Source::read(path, false, &mut budget)?;
    let mut included = Vec::new();
    for entry in mem::take(&mut root.include).0 {
        let directory = source.resolve(&entry.get_ref().0);
        let files = file::files_in(&directory).map_err(|error| {
            let message = format!(
                "`include` must name a directory: {}: {error}",
                directory.display()
            );
            source.error(Diagnostic::new(entry.span(), message))
        })?;
        for file in files {
            included.push(Source::read(&file, true, &mut budget)?);
        }
    }
    included.insert(0, (source, root));
    Ok(included)
}

/// Also returns the offset of the volume's `path`. `names` has those of the earlier volumes.
fn volume(
    table: Spanned<VolumeTable>,
    source: &Source,
    groups: &mut HostGroups,
    names: &mut BTreeSet<String>,
) -> Result<(VolumeSpec, usize), Diagnostic> {
    let (header, table) = (table.span(), table.into_inner());
    let name_span = table.name.as_ref().map_or(header.clone(), Spanned::span);
    let (path_span, path) = required(table.path, "path", header.clone())?;
    let name = value(table.name.map(Spanned::into_inner));
    let name = name.map_or_else(
        || values::default_name(&source.resolve(&path)),
        |name| name.0,
    );
    if !names.insert(name.clone()) {
        let message = format!("an earlier volume is named {name}; give this another `name`");
        return Err(Diagnostic::new(name_span, message));
    } else if names.len() > limits::VOLUMES {
        return Err(Diagnostic::new(header, Error::TooManyVolumes));
    }
    let (one_sided, has_groups) = (value(table.one_sided), !table.host_groups.0.is_empty());
    let any_host = table.allow_any_host.filter(|flag| flag.get_ref().0);
    let hosts = groups.hosts_of(table.host, table.host_groups, source)?;
    check_any_host(any_host.as_ref().map(Spanned::span), &hosts)?;
    let spec = VolumeSpec {
        name,
        nqn: value(table.nqn),
        image: ImageSpec {
            path: source.resolve(&path),
            preallocate: table.preallocate.0,
            read_only: table.read_only.0,
            cache: table.cache.0,
            backend: values::backend(value(table.backend), one_sided),
            block_size: value(table.block_size),
            uuid: value(table.uuid),
            ..ImageSpec::default()
        },
        policy: Policy {
            shared: table.shared.0,
            any_host: any_host.is_some(),
            listed_only: has_groups,
            hosts,
            ..Policy::default()
        },
        one_sided: one_sided.map(Into::into),
        limits: RateLimits {
            max_iops: value(table.max_iops).and_then(|it| NonZeroU64::new(it.0)),
            max_bandwidth: value(table.max_bandwidth).and_then(|it| NonZeroU64::new(it.0)),
        },
        owner_directory: None,
    };
    Ok((spec, path_span.start))
}
