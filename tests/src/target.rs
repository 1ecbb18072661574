//! A running `farblock serve`.

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use serde_json::Value;

use crate::{Counters, Process, Sandbox, Transport, address_of, control, wait_for};

/// A listening target. Dereferences to its [`Process`].
pub struct Target {
    process: Process,
    sandbox: Sandbox,
    arguments: String,
    socket: PathBuf,
}

impl Sandbox {
    /// Runs `farblock serve ARGUMENTS` on a free port. Over RDMA any host is admitted, unless the
    /// arguments say who is.
    #[track_caller]
    pub fn serve(&self, transport: Transport, arguments: &str) -> Target {
        let open = transport == Transport::Rdma && !arguments.contains("--allow-");
        let allow = if open { "--allow-any-host" } else { "" };
        Target::start(self, &format!("{arguments} {} {allow}", transport.listen()))
    }
}

impl Target {
    /// Runs `farblock serve ARGUMENTS`, adding only a control socket, and waits for its listeners.
    #[track_caller]
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        let socket = sandbox.path(sandbox.fresh_name("control"));
        Self::launch(sandbox, arguments.to_owned(), socket)
    }

    #[track_caller]
    fn launch(sandbox: &Sandbox, arguments: String, socket: PathBuf) -> Self {
        let process = sandbox.spawn(&format!(
            "farblock serve {arguments} --control '{}'",
            socket.display()
        ));
        let target = Self {
            process,
            sandbox: sandbox.clone(),
            arguments,
            socket,
        };
        target.url();
        target
    }

    /// Kills the target if it still runs, and starts it again at the same addresses.
    #[track_caller]
    pub fn restart(&mut self) {
        self.restart_with("", "");
    }

    /// Restarts the target with `to` in place of `from` in its arguments.
    #[track_caller]
    pub fn restart_with(&mut self, from: &str, to: &str) {
        let words = self
            .arguments
            .split(' ')
            .map(|word| match word.strip_suffix(":0") {
                Some(host) => format!(
                    "{host}:{}",
                    address_of(&self.url_with(&format!("{host}:"))).port()
                ),
                None => word.to_owned(),
            });
        let arguments = words.collect::<Vec<_>>().join(" ").replace(from, to);
        self.process.end();
        *self = Self::launch(&self.sandbox, arguments, self.socket.clone());
    }

    /// The URL of the first volume.
    #[track_caller]
    pub fn url(&self) -> String {
        self.url_with("")
    }

    /// The URL of a volume or a snapshot, at the first listener.
    #[track_caller]
    pub fn url_of(&self, volume: &str) -> String {
        let url = self.url();
        let listener: Vec<_> = url.split('/').take(3).collect();
        format!("{}/{volume}", listener.join("/"))
    }

    /// The first announced URL that contains `part`, such as `/second` or `rdma://`.
    #[track_caller]
    pub fn url_with(&self, part: &str) -> String {
        self.announced(|word| {
            word.contains("://") && !word.starts_with("rbd:") && word.contains(part)
        })
    }

    /// The NQN of the first volume.
    #[track_caller]
    pub fn nqn(&self) -> String {
        self.announced(|word| word.starts_with("nqn."))
    }

    /// The address of the first listener.
    #[track_caller]
    pub fn address(&self) -> SocketAddr {
        address_of(&self.url())
    }

    #[track_caller]
    fn announced(&self, wanted: impl Fn(&str) -> bool) -> String {
        wait_for("the target to announce a volume", || {
            let (running, output) = (self.is_running(), self.stdout());
            let lines = output.rsplit_once('\n').map_or("", |(whole, _)| whole);
            let word = lines.split_whitespace().find(|word| wanted(word));
            assert!(running || word.is_some(), "the target has ended");
            word.map(str::to_owned)
        })
    }

    /// The `--control` option that selects this target.
    pub fn control(&self) -> String {
        format!("--control '{}'", self.socket.display())
    }

    /// The target's status, as `farblock status --json` prints it.
    #[track_caller]
    pub fn status(&self) -> Value {
        control::status(&self.socket).expect("the target gave no status")
    }

    /// The target's current counters.
    #[track_caller]
    pub fn counters(&self) -> Counters {
        Counters::of(&self.status())
    }
}

impl Deref for Target {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Target {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
