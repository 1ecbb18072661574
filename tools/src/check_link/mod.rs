//! `farblock check-link`: checks and measures each path from this machine to a storage node.
//!
//! An [`agent`] on the storage node serves scratch volumes. Each step of the host runs in an agent too,
//! so that a step which hangs or crashes in a card's driver fails alone.

pub mod agent;
mod agent_client;
mod checks;
mod child;
mod link;
mod machine;
mod pattern;
mod perftest;
mod protocol;
mod report;
mod scratch;
mod speed;
mod verify;

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use farblock_common::units::parse_duration;

use self::agent_client::AgentClient;
use self::link::Link;
use self::report::Report;
use crate::failure::{Context, Failure, Outcome};
use crate::output;

const MAX_RUNTIME: Duration = Duration::from_secs(600);

#[derive(Debug, clap::Args)]
#[command(after_help = "Example:
  farblock check-link root@storage 192.0.2.1")]
pub struct CheckLinkArgs {
    /// The storage node, as ssh knows it. farblock must be installed there.
    #[arg(value_name = "[USER@]HOST")]
    destination: String,

    /// The address of the storage node's RDMA card.
    address: IpAddr,

    /// A new file for the report, which holds no secret and no address.
    #[arg(long, value_name = "FILE", default_value = "farblock-link.json")]
    report: PathBuf,

    /// How long each check and each measurement runs.
    #[arg(long, value_name = "DURATION", default_value = "3", value_parser = runtime)]
    runtime: Duration,

    /// The remote shell, with its options.
    #[arg(long, value_name = "COMMAND", default_value = "ssh")]
    rsh: String,

    /// The command that runs farblock on the storage node, such as `sudo farblock`.
    #[arg(long, value_name = "COMMAND", default_value = "farblock")]
    farblock_path: String,
}

fn runtime(text: &str) -> Result<Duration, String> {
    match parse_duration(text).map_err(|error| error.to_string())? {
        runtime if runtime > MAX_RUNTIME => Err("give at most 10m".into()),
        runtime => Ok(runtime),
    }
}

impl CheckLinkArgs {
    pub fn run(self) -> Outcome {
        let storage = AgentClient::start(self.remote_command()?).context(format_args!(
            "cannot run `{} {}` on {}",
            self.farblock_path,
            agent::COMMAND,
            self.destination
        ))?;
        let mut link = Link::new(storage, self.address, self.runtime);
        let machines = link.describe()?;
        // This fails before the checks if it will fail after them.
        self.create_report()?;
        fs::remove_file(&self.report)?;
        output::print_for_people(machines.table())?;

        let mut findings = checks::run(&mut link);
        let best = findings.best.take().filter(|_| !link.is_lost());
        let speeds = best.map_or(Vec::new(), |path| speed::measure(&mut link, &path));
        if link.is_lost() {
            findings.advice = vec!["The storage node was lost part-way; run this again.".into()];
        } else if speeds.iter().any(speed::Speed::has_failed) {
            findings
                .advice
                .push("The link fails under full load; check it for lost packets.".into());
        }
        let report = Report::new(machines, findings, speeds);
        let (mut file, name) = (self.create_report()?, self.report.display());
        writeln!(file, "{}", report.to_json()?).context(format_args!("cannot write {name}"))?;
        output::report(&report, || {
            format!("\n{report}\n\nThe report is in {name}.")
        })?;
        match report.failures() {
            0 if link.is_lost() => Err(Failure::new("the storage node was lost part-way")),
            0 => Ok(()),
            count => Err(Failure::new(format_args!(
                "{count} of the checks failed; what to do is above"
            ))),
        }
    }

    fn remote_command(&self) -> Outcome<Command> {
        let mut words = self.rsh.split_whitespace();
        let program = words.next().ok_or(Failure::usage("--rsh is empty"))?;
        let mut command = Command::new(program);
        let remote = [&self.destination, &self.farblock_path, agent::COMMAND];
        command.args(words).args(remote);
        Ok(command)
    }

    fn create_report(&self) -> Outcome<File> {
        let name = self.report.display();
        match File::create_new(&self.report) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(Failure::new(
                format_args!("{name} exists; remove it, or name another file with --report"),
            )),
            created => created.context(format_args!("cannot write {name}")),
        }
    }
}
