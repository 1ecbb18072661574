//! `farblock mount`, and the process that it leaves running.

mod daemon;
pub mod helper;
mod settings;
pub mod status;
pub mod unmount;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use farblock_initiator::fuse::{self, Control, MountError};
use farblock_initiator::{ConnectError, Monitor, Session, Url, Uuid};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::settings::{Settings, Unknown};
use self::status::MountStatus;
use crate::connection::refusal;
use crate::control::{self, Server};
use crate::failure::{Context, Failure, Outcome};

/// How long the process of a mount that has just been unmounted gets to leave.
const HANDOVER: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Mount {
    /// The volume: rdma://HOST[:PORT][/VOLUME] or tcp://HOST[:PORT][/VOLUME].
    #[arg(value_parser = Source::parse)]
    url: Source,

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
    settings: Settings,
}

/// A URL, with its spelling: `mount -a` compares that with the mount table's.
#[derive(Clone, Debug)]
struct Source {
    url: Url,
    text: String,
}

impl Source {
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
enum Query {
    Status,
    Unmount { force: bool },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Answer {
    Status(Box<MountStatus>),
    /// With what went wrong in spite of which it was forced.
    Unmounted(Option<String>),
}

impl Mount {
    pub fn run(mut self) -> Outcome {
        self.settings.apply(&self.options, Unknown::Refuse)?;
        self.start(|error| Err(refusal(&error)))
    }

    fn start(&self, refused: impl FnOnce(ConnectError) -> Outcome) -> Outcome {
        if !self.foreground && !daemon::is_this_process() {
            return daemon::spawn();
        }
        let mut options = self.settings.for_session()?;
        let directory = control::mount_point(&self.directory)
            .context(format_args!("cannot mount on {}", self.directory.display()))?;
        options.session_id = session_id(&directory);
        wait_for_predecessor(&directory)?;
        fuse::check_mount_point(&directory)?;
        Session::connect(&self.url.url, &options)
            .map_or_else(refused, |session| self.serve(session, directory))
    }

    fn serve(&self, session: Session, directory: PathBuf) -> Outcome {
        let socket = control::new_mount_socket(&directory)?;
        let signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).context("cannot catch signals")?;
        let monitor = session.monitor();
        let mount = fuse::Mount::new(session, &directory, &self.settings.for_fuse(&self.url.text))?;
        let running = Arc::new(Running {
            directory,
            monitor,
            control: mount.control(),
            since: Instant::now(),
            ending: OnceLock::new(),
        });
        let (answering, obeying) = (Arc::clone(&running), mount.control());
        let _server = Server::start(&socket, move |query| answering.answer(&query))?;
        let signals = thread::Builder::new()
            .name("signals".into())
            .spawn(move || obey(signals, &obeying));
        signals.context("cannot start a thread")?;

        if !self.foreground {
            daemon::detach()?;
        }
        tracing::info!(url = %self.url.url, directory = %running.directory.display(), "mounted");
        match running.ending.get_or_init(|| mount.run()) {
            Ok(()) => Ok(()),
            Err(error) => Err(Failure::new(error)),
        }
    }
}

/// The same for each mount on one directory, so that it fences the writes of one that was killed.
fn session_id(directory: &Path) -> Option<Uuid> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let mounts = fs::read_link("/proc/self/ns/mnt").ok()?;
    let place = format!(
        "{boot} {mounts:?} {:?} {directory:?}",
        rustix::process::geteuid()
    );
    Some(Uuid::new_v5(&Uuid::NAMESPACE_URL, place.as_bytes()))
}

/// Plain `umount` returns before the mount's process has left.
fn wait_for_predecessor(directory: &Path) -> Outcome {
    let start = Instant::now();
    while control::find_mount(directory).is_ok() {
        if start.elapsed() > HANDOVER {
            return Err(MountError::Occupied(directory.into()).into());
        }
        thread::sleep(HANDOVER / 100);
    }
    Ok(())
}

/// The first signal ends the mount in order, and a second by force. A hang-up changes nothing.
fn obey(mut signals: Signals, control: &Control) {
    let mut orders = signals.forever().filter(|signal| *signal != SIGHUP);
    orders.next();
    tracing::info!("finishing and flushing; another signal ends the mount by force");
    control.finish();
    orders.next();
    control.abort();
}

/// A mount, as its control socket sees it.
struct Running {
    directory: PathBuf,
    monitor: Monitor,
    control: Control,
    since: Instant,
    ending: OnceLock<Result<(), MountError>>,
}

impl Running {
    fn answer(&self, query: &Query) -> Outcome<Answer> {
        match query {
            Query::Status => Ok(Answer::Status(Box::new(MountStatus {
                directory: self.directory.to_string_lossy().into_owned(),
                pid: std::process::id(),
                uptime_s: self.since.elapsed().as_secs_f64(),
                session: self.monitor.status(),
            }))),
            Query::Unmount { force: true } => {
                self.control.abort();
                let trouble = self.ending.wait().as_ref().err();
                Ok(Answer::Unmounted(trouble.map(MountError::to_string)))
            }
            Query::Unmount { force: false } => {
                self.control.unmount()?;
                self.ending.wait().as_ref().map_err(Failure::new)?;
                Ok(Answer::Unmounted(None))
            }
        }
    }
}
