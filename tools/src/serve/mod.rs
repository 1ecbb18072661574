//! `farblock serve`: starts a target, and runs it until a signal ends it.

pub mod args;
mod check;
mod requests;
mod service;
mod settings;
mod watchdog;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;

use farblock_target::Manager;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use self::args::ServeArgs;
use self::service::Service;
use crate::control::{self, ProcessKind};
use crate::failure::{Context, Outcome};
use crate::notify::notify;
use crate::{limits, logging, metrics, output, signals, wording};

pub fn run(args: ServeArgs) -> Outcome {
    if args.check {
        return check::run(&args);
    }
    // From here on signals are queued, so none can leave a half-created image. SIGXFSZ is caught so
    // that a file size limit fails a write and does not kill the process.
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM, SIGXFSZ])?;
    let config = settings::load(&args, |config| {
        // An error in a file gets its line. Starting finds those of the command line.
        if args.config.is_some() {
            Manager::check_images(&config.settings, &config.volumes, None)?;
        }
        Ok(())
    })?;
    limits::raise_descriptor_limit();
    limits::become_io_flusher();
    logging::write_in_background().context("cannot start a thread")?;

    // Whatever else can fail comes before the target, which creates images.
    let started = Arc::new(OnceLock::<Arc<Service>>::new());
    let control = ControlSocket::start(args.control.as_deref(), Arc::clone(&started))?;
    if let Some(address) = config.metrics {
        let started = Arc::clone(&started);
        let status = move || started.wait().status().target;
        metrics::serve(address, config.settings.wait_for_address, status)?;
    }
    let service = Arc::new(Service::start(args, config, control.server.path())?);
    let service = started.get_or_init(|| service);

    watchdog::start(Arc::clone(service), signals.handle()).context("cannot start a thread")?;

    // A closed standard output does not stop the target.
    logging::flush();
    let status = service.status();
    let _ = output::report(&status, || wording::volume::announce_all(&status.target));
    notify("READY=1");
    for signal in &mut signals {
        match signal {
            // A reload that waits for a disk must not keep the target from stopping.
            SIGHUP => {
                let service = Arc::clone(service);
                let reload = move || drop(service.reload());
                if let Err(error) = thread::Builder::new().name("reload".into()).spawn(reload) {
                    tracing::error!("not reloaded: cannot start a thread: {error}");
                }
            }
            SIGXFSZ => {}
            _ => break,
        }
    }
    // A shutdown would wait for the lost thread's connections.
    service.check_threads().inspect_err(|failure| {
        tracing::error!("{failure}");
        logging::flush();
        service.abandon();
        // systemd sees no exit while the thread is stuck, so it must be told. It then kills the process.
        notify("WATCHDOG=trigger");
    })?;
    notify("STOPPING=1");
    // A second Ctrl-C does not wait for a disk that hangs.
    let _ = signals::end_at(SIGINT, &Arc::new(true.into()));
    service.shut_down()
}

/// The control socket, and the link by which a bare `farblock status` finds one that is elsewhere.
struct ControlSocket {
    server: control::Server,
    link: Option<PathBuf>,
}

impl ControlSocket {
    fn start(requested: Option<&Path>, service: Arc<OnceLock<Arc<Service>>>) -> Outcome<Self> {
        // This removes the socket of a killed target that had the same process id.
        control::live_sockets(ProcessKind::Target);
        let default = control::new_target_socket();
        let (socket, link) = match requested {
            Some(requested) => (path::absolute(requested)?, default.ok()),
            None => (default?, None),
        };
        Ok(Self {
            server: control::Server::start(&socket, move |request| service.wait().answer(request))?,
            link: link.filter(|link| symlink(&socket, link).is_ok()),
        })
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            let _ = fs::remove_file(link);
        }
    }
}
