//! Combines the options of `serve`, its configuration file and the defaults.

use std::env;
use std::path::PathBuf;

use farblock_target::manager::Finding;
use farblock_target::{CephAccess, Manager, Settings};
use rustix::process::geteuid;

use super::args::{ServeArgs, VolumeOptions};
use crate::config::{Config, ConfigError, ImageLines};
use crate::failure::{ErrorKind, Failure, Outcome};
use crate::values;
use crate::wording::error::{Syntax, explain};

const DEFAULT_LISTENER: &str = "tcp://127.0.0.1";

/// What the command line and its configuration file ask for now, checked.
///
/// `check_images` comes last, so that other errors also show on a machine without the images.
pub fn load(
    args: &ServeArgs,
    check_images: impl FnOnce(&Config) -> Result<(), Finding>,
) -> Outcome<Config> {
    let invalid = |error: ConfigError| Failure::new(error).with_kind(ErrorKind::Config);
    let (file, lines): (_, Option<ImageLines>) = match &args.config {
        Some(_) if args.volume != VolumeOptions::default() => {
            return Err(Failure::usage(
                "with --config, the options for volumes and hosts belong in the file; move them there",
            ));
        }
        Some(path) => {
            let (config, lines) = Config::read(path).map_err(invalid)?;
            (config, Some(lines))
        }
        None => {
            args.volume.check_count(args.volumes.len())?;
            let volumes = (args.volumes.iter()).map(|it| args.volume.to_volume(it)?.into_spec());
            let volumes = volumes.collect::<Outcome<_>>()?;
            (
                Config {
                    volumes,
                    ..Config::default()
                },
                None,
            )
        }
    };
    let listen = [
        &args.listen,
        &file.settings.listen,
        &vec![DEFAULT_LISTENER.parse()?],
    ]
    .into_iter()
    .find(|urls| !urls.is_empty())
    .cloned();
    let settings = Settings {
        listen: listen.unwrap_or_default(),
        threads: args.threads.or(file.settings.threads),
        cpus: (args.cpus.clone()).map_or(file.settings.cpus.clone(), |list| list.0),
        buffer_memory: args.buffer_memory.or(file.settings.buffer_memory),
        tos: args.tos.or(file.settings.tos),
        wait_for_address: args.wait_for_address || args.config.is_some(),
        wait_for_images: args.wait_for_images || file.settings.wait_for_images,
        pool: (args
            .pool
            .as_ref()
            .map(|pool| values::absolute(pool))
            .transpose()?)
        .or(file.settings.pool.clone()),
        ceph: CephAccess {
            conf: args.ceph_conf.clone().or(file.settings.ceph.conf.clone()),
            user: args.ceph_user.clone().or(file.settings.ceph.user.clone()),
        },
        state_directory: state_directory(),
    };
    let has_volumes = args.config.is_some() || args.pool.is_some() || !args.volumes.is_empty();
    if !has_volumes && args.volume == VolumeOptions::default() {
        // There is no volume yet whose policy `check` could use.
        Manager::check_private(&settings).map_err(|error| explain(&error, Syntax::Options))?;
    }
    Manager::check(&settings, &file.volumes).map_err(|error| {
        let failure = explain(&error, syntax(args));
        match &args.config {
            Some(path) => failure.prefixed(path.display()),
            None => failure,
        }
    })?;
    let config = Config {
        settings,
        metrics: args.metrics.or(file.metrics),
        volumes: file.volumes,
    };
    check_images(&config).map_err(|(index, error)| {
        let failure = explain(&error, syntax(args));
        match lines {
            Some(lines) => invalid(lines.error_at(index, failure)),
            None => failure,
        }
    })?;
    Ok(config)
}

/// How the user has described the volumes.
pub fn syntax(args: &ServeArgs) -> Syntax {
    (args.config.as_ref()).map_or(Syntax::Options, |_| Syntax::Config)
}

/// Root and the packaged service use the same directory, so that a failed sync is found however the
/// target is started.
fn state_directory() -> PathBuf {
    let requested = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let home = env::home_dir().filter(|_| !geteuid().is_root());
    let base = requested.filter(|path| path.is_absolute());
    let base = base.or(home.map(|home| home.join(".local/state")));
    base.unwrap_or("/var/lib".into()).join("farblock")
}
