//! Going into the background.
//!
//! Rings and RDMA devices do not survive a fork, so the command starts itself again before it opens
//! any. The new process has the user's terminal until the volume is usable, and so reports its own
//! failure. Its standard output is a pipe, which the first passes on up to a NUL. That says that it may
//! return.

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};

use crate::failure::{Context, Failure, Outcome};

const DAEMON_VARIABLE: &str = "FARBLOCK_DAEMON";
const READY: u8 = 0;

/// Whether [`spawn`] started this process.
pub fn is_this_process() -> bool {
    env::var_os(DAEMON_VARIABLE).is_some()
}

/// Runs our own command line in the background, and waits for [`detach`]. Exits if it does.
pub fn spawn() -> Outcome {
    let mut args = env::args_os();
    let started = env::current_exe().and_then(|program| {
        Command::new(program)
            .arg0(args.next().unwrap_or_default())
            .args(args)
            .env(DAEMON_VARIABLE, "1")
            .stdout(Stdio::piped())
            .spawn()
    });
    let mut daemon = started.context("cannot start the background process; try -f")?;
    let mut printed = Vec::new();
    if let Some(pipe) = daemon.stdout.take() {
        BufReader::new(pipe).read_until(READY, &mut printed)?;
    }
    let is_ready = printed.pop_if(|last| *last == READY).is_some();
    // The volume stays in use, even if nobody reads this.
    let _ = io::stdout().write_all(&printed);
    if is_ready {
        return Ok(());
    }
    let status = daemon.wait()?;
    match status.code() {
        Some(code) => process::exit(code),
        None => Err(Failure::new(format_args!(
            "the background process ended early, with {status}"
        ))),
    }
}

/// Leaves the terminal and the working directory, and lets [`spawn`] return.
pub fn detach() -> Outcome {
    let daemonize = || -> io::Result<()> {
        rustix::process::setsid()?;
        env::set_current_dir("/")?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stderr(system_log().or_else(|_| null.try_clone().map(OwnedFd::from))?)?;
        io::stdout().write_all(&[READY])?;
        io::stdout().flush()?;
        Ok(rustix::stdio::dup2_stdout(&null)?)
    };
    daemonize().context("cannot go into the background; try -f")
}

/// Each line of our log is one write, which this socket makes one message.
fn system_log() -> io::Result<OwnedFd> {
    let socket = UnixDatagram::unbound()?;
    socket.connect("/dev/log")?;
    // A stuck logger must not stall I/O.
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}
