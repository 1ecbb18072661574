//! The `farblock` command.
#![allow(dead_code, unused_imports)]

mod cli;
mod control;
mod failure;
mod logging;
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
    let Some(cli) = cli::parse::<Cli>(std::env::args_os())? else {
        return Ok(());
    };
    logging::start(cli.log_format);
    match cli.command {
        Command::Completions { shell } => output::print(cli::completions(shell)),
    }
}
