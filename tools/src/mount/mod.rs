//! `farblock mount`, and the process that it leaves running.

pub mod helper;
pub mod identity;
mod settings;
pub mod status;
pub mod unmount;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use farblock_common::shell::Word;
use farblock_initiator::fuse::{self, Control, MountError, ThreadedSession};
use farblock_initiator::{ConnectError, Monitor, Url};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::settings::{MountSettings, UnknownOptions};
use self::status::{MountStatus, ThreadStatus};
use crate::connection::connect_failure;
use crate::control::{self, Server};
use crate::failure::{Context, Failure, Outcome};
use crate::{daemon, limits, logging, output, retry, signals};

/// How long the process of a mount that has just been unmounted gets to leave.
const PREVIOUS_MOUNT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct MountArgs {
    /// The volume: rdma://HOST[:PORT][/VOLUME] or tcp://HOST[:PORT][/VOLUME].
    #[arg(value_parser = MountSource::parse)]
    url: MountSource,

    /// The directory in which the volume appears as a file.
    #[arg(value_name = "DIR")]
    directory: PathBuf,

    /// Stay in the foreground, and log to standard error.
    #[arg(short, long)]
    foreground: bool,

    /// Any long option below as NAME or NAME=VALUE, as in /etc/fstab; and `ro`.
    #[arg(short = 'o', value_name = "OPTION,...", value_delimiter = ',')]
    options: Vec<String>,

    #[command(flatten)]
    settings: MountSettings,
}

/// A URL, with its spelling: `mount -a` compares that with the mount table's.
#[derive(Clone, Debug)]
struct MountSource {
    url: Url,
    text: String,
}

impl MountSource {
    fn parse(text: &str) -> Result<Self, <Url as std::str::FromStr>::Err> {
        Ok(Self {
            url: text.parse()?,
            text: text.to_owned(),
        })
    }
}

/// What a mount's control socket is asked.
#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "lowercase")]
enum MountRequest {
    Status,
    Unmount { force: bool },
}

#[derive(Serialize)]
#[serde(untagged)]
enum MountResponse {
    Status(Box<MountStatus>),
    /// With what went wrong in spite of which it was forced.
    Unmounted(Option<String>),
}

impl MountArgs {
    pub fn run(mut self) -> Outcome {
        self.settings.apply(&self.options, UnknownOptions::Refuse)?;
        self.start(|error| Err(connect_failure(&error)))
    }

    fn start(&self, on_connect_error: impl FnOnce(ConnectError) -> Outcome) -> Outcome {
        if !self.foreground && !daemon::is_this_process() {
            return daemon::spawn();
        }
        let mut options = self.settings.session_options()?;
        let directory = control::mount_point(&self.directory)
            .context(format_args!("cannot mount on {}", self.directory.display()))?;
        let is_connecting = Arc::new(AtomicBool::new(true));
        for signal in [SIGTERM, SIGINT] {
            signals::end_at(signal, &is_connecting).context("cannot catch signals")?;
        }
        wait_for_previous_mount(&directory)?;
        fuse::check_mount_point(&directory)?;
        let (alias, _lock) = identity::of_inode(&directory).unzip();
        (options.session_id, options.session_alias) = (identity::of_path(&directory), alias);
        limits::become_io_flusher();
        limits::avoid_oom_killer();
        let attempt = || self.settings.connect(&self.url.url, &options);
        let session = match retry::connect(self.settings.retry(), attempt) {
            Ok(session) => session,
            Err(error) => return on_connect_error(error),
        };
        let signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).context("cannot catch signals")?;
        is_connecting.store(false, Ordering::SeqCst);
        self.serve(session, directory, signals)
    }

    fn serve(&self, session: ThreadedSession, directory: PathBuf, signals: Signals) -> Outcome {
        let socket = control::new_mount_socket(&directory)?;
        let monitor = session.monitor();
        let connected = monitor.status();
        if connected.other_writer {
            tracing::warn!(
                "another mount or program with the host NQN {} can write this volume too; two file \
                 systems on it would destroy each other, so give each machine its own NQN",
                connected.host_nqn
            );
        }
        let mount = fuse::Mount::with_threads(
            session,
            &directory,
            &self.settings.fuse_options(&self.url.text),
        )?;
        let service = Arc::new(MountService {
            directory,
            monitor,
            control: mount.control(),
            started: Instant::now(),
            result: OnceLock::new(),
        });
        let (handler, mount_control) = (Arc::clone(&service), mount.control());
        let _server = Server::start(&socket, move |request| Ok(handler.handle(&request)?))?;
        let signals = thread::Builder::new()
            .name("signals".into())
            .spawn(move || handle_signals(signals, &mount_control));
        signals.context("cannot start a thread")?;

        // A closed standard output does not stop the mount.
        let _ = output::report_json(&service.status());
        if !self.foreground {
            daemon::detach()?;
        }
        logging::write_in_background().context("cannot start a thread")?;
        tracing::info!(url = %self.url.url, directory = %service.directory.display(), "mounted");
        match service.result.get_or_init(|| mount.run()) {
            Ok(()) => Ok(()),
            Err(error) => Err(Failure::new(error)),
        }
    }
}

/// Plain `umount` returns before the mount's process has left.
fn wait_for_previous_mount(directory: &Path) -> Outcome {
    let start = Instant::now();
    while control::find_mount(directory).is_ok() {
        if start.elapsed() <= PREVIOUS_MOUNT_TIMEOUT {
            thread::sleep(PREVIOUS_MOUNT_TIMEOUT / 100);
        } else if fuse::is_farblock_mount(directory) {
            return Err(MountError::Occupied(directory.into()).into());
        } else {
            return Err(Failure::new(format_args!(
                "an earlier mount of {} still runs, detached or in another mount namespace; close \
                 its files, or end it with `farblock unmount --force {}`",
                directory.display(),
                Word(directory.display())
            )));
        }
    }
    Ok(())
}

/// The first signal ends the mount in order, and a second by force. A hang-up changes nothing.
fn handle_signals(mut signals: Signals, control: &Control) {
    let mut terminations = signals.forever().filter(|signal| *signal != SIGHUP);
    terminations.next();
    tracing::info!("finishing and flushing; another signal ends the mount by force");
    control.finish();
    terminations.next();
    control.abort();
}

/// A mount, as its control socket sees it.
struct MountService {
    directory: PathBuf,
    monitor: Monitor,
    control: Control,
    started: Instant,
    result: OnceLock<Result<(), MountError>>,
}

impl MountService {
    fn status(&self) -> MountStatus {
        MountStatus {
            directory: self.directory.to_string_lossy().into_owned(),
            pid: std::process::id(),
            uptime_s: self.started.elapsed().as_secs_f64(),
            fuse_transport: self.control.transport(),
            session: self.monitor.status(),
            threads: ThreadStatus::all(&self.monitor),
        }
    }

    fn handle(&self, request: &MountRequest) -> Outcome<MountResponse> {
        match request {
            MountRequest::Status => Ok(MountResponse::Status(Box::new(self.status()))),
            MountRequest::Unmount { force: true } => {
                self.control.abort();
                let warning = self.result.wait().as_ref().err();
                Ok(MountResponse::Unmounted(warning.map(MountError::to_string)))
            }
            MountRequest::Unmount { force: false } => {
                self.control.unmount()?;
                self.result.wait().as_ref().map_err(Failure::new)?;
                Ok(MountResponse::Unmounted(None))
            }
        }
    }
}
