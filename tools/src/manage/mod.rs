//! `farblock volume`, `snapshot` and `reload`: change a running target through its control socket.

pub mod snapshot;
pub mod volume;

use std::path::PathBuf;

use farblock_common::shell::Word;

use crate::control::{self, ProcessKind};
use crate::failure::{ErrorKind, Failure, Outcome};
use crate::output::{self, Escaped};
use crate::protocol::{self, ChangeReport, Request};
use crate::wording;

#[derive(Debug, clap::Args)]
pub struct TargetSelector {
    /// The target's control socket, which `farblock status` shows. Needed where several run.
    #[arg(long, global = true, value_name = "SOCKET")]
    control: Option<PathBuf>,
}

pub fn reload(selector: TargetSelector) -> Outcome {
    selector.send(&Request::Reload)
}

/// The control sockets of the user's targets.
pub fn target_sockets() -> Vec<PathBuf> {
    let found = control::live_sockets(ProcessKind::Target).into_iter();
    // A socket that --control placed is found through a link.
    let mut sockets: Vec<_> = found.filter_map(|path| path.canonicalize().ok()).collect();
    sockets.sort();
    sockets.dedup();
    sockets
}

impl TargetSelector {
    fn send(self, request: &Request) -> Outcome {
        let socket = self.control.map_or_else(only_target, Ok)?;
        let (lines, json) = match protocol::send(&socket, request)? {
            ChangeReport::V2(response) => {
                wording::response::warnings(&response)
                    .iter()
                    .for_each(output::note);
                (
                    wording::response::lines(&response),
                    wording::json::response(&response),
                )
            }
            ChangeReport::V1(lines) => (lines, serde_json::json!({})),
        };
        let lines: Vec<_> = lines.iter().map(|line| Escaped(line).to_string()).collect();
        output::report(&json, || lines.join("\n"))
    }
}

fn only_target() -> Outcome<PathBuf> {
    match &target_sockets()[..] {
        [only] => Ok(only.clone()),
        [] => Err(Failure::new(
            "no target of yours runs; start one with `farblock serve`, or use sudo for the service",
        )
        .with_kind(ErrorKind::NotRunning)),
        several => {
            let sockets: Vec<_> = several
                .iter()
                .map(|it| Word(it.display()).to_string())
                .collect();
            Err(Failure::new(format_args!(
                "several targets run; choose one with --control {}",
                sockets.join(" or ")
            ))
            .with_kind(ErrorKind::Usage))
        }
    }
}
