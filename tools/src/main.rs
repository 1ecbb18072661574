//! The `farblock` command.

mod attach;
mod bench;
mod check_link;
mod cli;
mod config;
mod connection;
mod control;
mod copy;
mod daemon;
mod discover;
mod doctor;
mod failure;
mod key;
mod limits;
mod logging;
mod man;
mod manage;
mod metrics;
mod mount;
mod notify;
mod output;
mod protocol;
mod retry;
mod serve;
mod signals;
mod status;
mod threads;
mod values;
mod wording;

use std::process::ExitCode;

use cli::{Cli, Command};
use failure::Outcome;
use serde_json::json;

fn main() -> ExitCode {
    let outcome = run();
    let code = match (outcome, logging::flush()) {
        (Ok(()), _) => 0,
        (Err(failure), true) => failure.report(),
        // Standard error is blocked.
        (Err(failure), false) => failure.exit_code(),
    };
    farblock_common::ceph::exit_if_loaded(code);
    code.into()
}

fn run() -> Outcome {
    if mount::helper::is_invoked() {
        return mount::helper::run();
    }
    // For a usage error.
    output::set_json(std::env::args_os().any(|arg| arg == "--json"));
    let Some(cli) = cli::parse::<Cli>(std::env::args_os())? else {
        return Ok(());
    };
    output::set_json(cli.json);
    logging::start(cli.log_format);
    match cli.command {
        Command::Serve(args) => serve::run(*args),
        Command::Mount(mount) => mount.run(),
        Command::Unmount(unmount) => unmount.run(),
        Command::Attach(attach) => attach.run(),
        Command::Detach(detach) => detach.run(),
        Command::Discover(discover) => discover.run(),
        Command::Bench(bench) => bench.run(),
        Command::Status(args) => status::run(args),
        Command::Volume(args) => manage::volume::run(args),
        Command::Snapshot(args) => manage::snapshot::run(args),
        Command::Copy(args) => args.run(),
        Command::Reload(selector) => manage::reload(selector),
        Command::Hostnqn => {
            let nqn = farblock_initiator::host_nqn();
            output::report(&json!({"hostnqn": nqn}), || nqn.to_string())
        }
        Command::GenKey(args) => key::run(args),
        Command::Doctor => doctor::run(),
        Command::CheckLink(args) => args.run(),
        Command::CheckLinkAgent => check_link::agent::run(),
        Command::Man { directory } => man::run(&directory),
        Command::Completions { shell } => {
            let script = cli::completions(shell);
            output::report(&json!({"script": script}), || script)
        }
    }
}
