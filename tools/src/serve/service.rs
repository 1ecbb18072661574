//! A running target, with the options and the configuration that it was started with.

use std::path::{self, Path, PathBuf};
use std::process;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use farblock_target::Manager;
use farblock_target::manager::{Change, Origin};

use super::args::ServeArgs;
use super::requests::Handler;
use super::settings::{self, syntax};
use crate::config::Config;
use crate::control::RemoteError;
use crate::failure::{Context, ErrorKind, Failure, Outcome};
use crate::protocol::{Answer, ChangeReport, Envelope, Request, Response, ServiceStatus};
use crate::wording::error::{Syntax, explain};
use crate::wording::response;

pub struct Service {
    manager: Arc<Manager>,
    args: ServeArgs,
    /// The configuration that the target started with.
    initial: Config,
    control: PathBuf,
    started: Instant,
    /// Held from reading the configuration until it is applied, so that an older one never wins.
    reloading: Mutex<()>,
}

impl Service {
    pub fn start(args: ServeArgs, config: Config, control: &Path) -> Outcome<Self> {
        let origin = (args.config.as_ref()).map_or(Origin::Request, |_| Origin::Configuration);
        let manager = Manager::start(config.settings.clone(), &config.volumes, origin);
        Ok(Self {
            manager: manager.map_err(|error| explain(&error, syntax(&args)))?,
            args,
            initial: config,
            control: control.to_owned(),
            started: Instant::now(),
            reloading: Mutex::default(),
        })
    }

    /// Answers a request in the version of the protocol that it came in.
    pub fn answer(&self, envelope: Envelope) -> Result<Answer, RemoteError> {
        let report = match envelope {
            Envelope::V1(request) => match request.upgrade() {
                None => return Ok(Answer::Status(self.status().into())),
                Some(request) => ChangeReport::V1(response::lines(&self.execute(request)?)),
            },
            Envelope::V2 { v2 } => {
                let request = serde_json::from_value(v2)
                    .context("the target is too old for this request; restart it")
                    .map_err(|failure| failure.with_kind(ErrorKind::Unsupported));
                let response = request.and_then(|request| self.execute(request));
                ChangeReport::V2(response.map_err(RemoteError::typed)?)
            }
        };
        Ok(Answer::Change(report))
    }

    pub fn status(&self) -> ServiceStatus {
        ServiceStatus {
            pid: process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_s: self.started.elapsed().as_secs_f64(),
            control: self.control.clone(),
            config: self.config_file(),
            metrics: Some(self.initial.metrics),
            target: self.manager.status(),
        }
    }

    /// Applies the configuration file again, and logs the result.
    pub fn reload(&self) -> Outcome<Response> {
        let outcome = self.try_reload();
        match &outcome {
            Ok(reloaded) => tracing::info!("{}", response::lines(reloaded).join(" ")),
            Err(failure) => tracing::error!("not reloaded, and nothing has changed: {failure}"),
        }
        outcome
    }

    pub fn check_threads(&self) -> Outcome {
        self.manager.lost_thread().map_or(Ok(()), |name| {
            Err(Failure::new(format_args!(
                "the thread {name} was killed, so the target ends; see `dmesg`, and start it again"
            )))
        })
    }

    pub fn abandon(&self) {
        self.manager.abandon();
    }

    pub fn shut_down(&self) -> Outcome {
        (self.manager.shutdown()).map_err(|error| explain(&error, syntax(&self.args)))
    }

    fn execute(&self, request: Request) -> Outcome<Response> {
        if request == Request::Reload {
            return self.reload();
        }
        let handler = Handler {
            manager: &self.manager,
            default_hosts: self.args.volume.hosts.to_hosts()?,
            config: self.config_file(),
        };
        handler.execute(request)
    }

    fn try_reload(&self) -> Outcome<Response> {
        let pool = &self.initial.settings.pool;
        let (mut changes, needs_restart) = match (&self.args.config, pool) {
            (Some(_), _) => self.reload_config()?,
            (None, Some(_)) => Default::default(),
            (None, None) => {
                let message = "the target has no file to reload; start it with --config, or use `farblock volume`";
                return Err(Failure::new(message).with_kind(ErrorKind::Config));
            }
        };
        changes.extend(
            (self.manager.reload_pool()).map_err(|error| explain(&error, Syntax::Options))?,
        );
        Ok(Response::Reloaded {
            config: self.config_file().or(pool.clone()),
            changes,
            needs_restart,
        })
    }

    /// Returns what has changed, and the keys whose new values need a restart.
    fn reload_config(&self) -> Outcome<(Vec<Change>, Vec<String>)> {
        let _reloading = self
            .reloading
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let check_images =
            |config: &Config| self.manager.check_new_images(&config.volumes).map(drop);
        let wanted = settings::load(&self.args, check_images)?;
        let changes = self.manager.reconcile(&wanted.volumes);
        let (old, new) = (&self.initial.settings, &wanted.settings);
        let fixed = [
            ("listen", old.listen != new.listen),
            ("threads", old.threads != new.threads),
            ("cpus", old.cpus != new.cpus),
            ("buffer-memory", old.buffer_memory != new.buffer_memory),
            ("tos", old.tos != new.tos),
            ("pool", old.pool != new.pool),
            ("ceph-conf", old.ceph.conf != new.ceph.conf),
            ("ceph-user", old.ceph.user != new.ceph.user),
            (
                "wait-for-images",
                old.wait_for_images != new.wait_for_images,
            ),
            ("metrics", self.initial.metrics != wanted.metrics),
        ];
        let changed = fixed.into_iter().filter(|(_, has_changed)| *has_changed);
        let changes = changes.map_err(|error| explain(&error, Syntax::Config))?;
        Ok((changes, changed.map(|(key, _)| key.into()).collect()))
    }

    fn config_file(&self) -> Option<PathBuf> {
        path::absolute(self.args.config.as_ref()?).ok()
    }
}
