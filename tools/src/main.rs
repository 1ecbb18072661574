//! The `farblock` command.
#![allow(dead_code, unused_imports)]

mod bench;
mod cli;
mod connection;
mod control;
mod discover;
mod failure;
mod logging;
mod mount;
mod output;

use std::process::ExitCode;

use cli::{Cli, Command};
use failure::Outcome;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}

fn run() -> Outcome {
    if mount::helper::is_invoked() {
        return mount::helper::run();
    }
    let Some(cli) = cli::parse::<Cli>(std::env::args_os())? else {
        return Ok(());
    };
    logging::start(cli.log_format);
    match cli.command {
        Command::Mount(mount) => mount.run(),
        Command::Unmount(unmount) => unmount.run(),
        Command::Discover(discover) => discover.run(),
        Command::Bench(bench) => bench.run(),
        Command::Hostnqn => output::print(farblock_initiator::host_nqn()),
        Command::Completions { shell } => output::print(cli::completions(shell)),
    }
}
