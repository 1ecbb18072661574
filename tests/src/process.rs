//! A child process that is killed when its test ends, and its output.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

use crate::{Sandbox, timeout, wait_until};

/// A running command, which is killed on drop.
pub struct Process {
    script: String,
    child: Child,
    log: PathBuf,
    _sandbox: Sandbox,
}

impl Process {
    /// Output goes to files beside `log`: a pipe would fill up, or be held open by a daemon.
    pub(crate) fn start(sandbox: &Sandbox, mut command: Command, script: &str, log: &Path) -> Self {
        let child = command
            .stdin(Stdio::null())
            .stdout(File::create(log.with_extension("out")).unwrap())
            .stderr(File::create(log.with_extension("err")).unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start `{script}`: {error}"));
        Self {
            script: script.to_owned(),
            child,
            log: log.to_owned(),
            _sandbox: sandbox.clone(),
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        self.read("out")
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.read("err")
    }

    fn read(&self, stream: &str) -> String {
        let bytes = fs::read(self.log.with_extension(stream)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// Waits until the standard error contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        let what = format!("`{}` to log {text:?}", self.script);
        wait_until(&what, || self.stderr().contains(text));
    }

    /// Whether the process has not exited yet.
    pub fn is_running(&self) -> bool {
        // Once the child is reaped its PID can be reused, by a process with another parent.
        let parent = self.status_field("PPid");
        parent == Some(std::process::id().to_string())
            && self.status_field("State").is_some_and(|state| state != "Z")
    }

    /// The first word of a line of `/proc/PID/status`, such as `VmRSS` or `VmPin` (in KiB).
    pub fn status_field(&self, name: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let prefix = format!("{name}:");
        let line = status.lines().find_map(|line| line.strip_prefix(&prefix))?;
        line.split_whitespace().next().map(str::to_owned)
    }

    /// This file of `/proc/PID/task/TID` for each thread, but those that end meanwhile.
    pub fn thread_files(&self, name: &str) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        let read = |thread: fs::DirEntry| fs::read_to_string(thread.path().join(name));
        threads.flatten().flat_map(read).collect()
    }

    /// The number of open file descriptors.
    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id()))
            .unwrap()
            .count()
    }

    /// Sends a signal to the process, which must be running.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        assert!(self.is_running(), "`{}` has already ended", self.script);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Sends SIGSTOP, and waits until the process has stopped.
    #[track_caller]
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        wait_until("a process to stop", || {
            self.status_field("State").unwrap() == "T"
        });
    }

    /// Sends SIGCONT, after [`freeze`](Self::freeze).
    #[track_caller]
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Sends SIGKILL, and waits for the exit.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// Sends SIGTERM, and asserts that the process exits with 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        self.wait().succeeded();
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub fn wait(&mut self) -> CommandOutput {
        match self.wait_at_most(timeout()) {
            Some(outcome) => outcome,
            None => panic!("timed out waiting for `{}`", self.script),
        }
    }

    pub(crate) fn wait_at_most(&mut self, limit: Duration) -> Option<CommandOutput> {
        if self.child.try_wait().unwrap().is_none() {
            let exit = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty()).unwrap();
            let limit = Timespec::try_from(limit).unwrap();
            let wait = || poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&limit));
            if retry_on_intr(wait).unwrap() == 0 {
                return None;
            }
        }
        // A tracer learns of the exit before the parent does, so this may still wait.
        let status = self.child.wait().unwrap();
        Some(CommandOutput {
            script: self.script.clone(),
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        })
    }

    /// Kills the process if it still runs. The wait is short, since it may be in uninterruptible I/O.
    pub(crate) fn end(&mut self) {
        self.child.kill().ok();
        self.wait_at_most(Duration::from_secs(5));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.end();
        let log = self.stderr();
        if thread::panicking() {
            eprintln!(
                "---- {}\n{}{}",
                self.script,
                tail(&self.stdout()),
                tail(&log)
            );
        } else {
            assert!(!log.contains("panicked at"), "`{}`:\n{log}", self.script);
        }
    }
}

fn tail(text: &str) -> &str {
    const LINES: usize = 40;
    let start = text.rmatch_indices('\n').nth(LINES);
    &text[start.map_or(0, |(newline, _)| newline + 1)..]
}

/// The exit status and the output of a command.
#[derive(Debug)]
pub struct CommandOutput {
    script: String,
    /// The exit status, or `None` after a fatal signal.
    pub code: Option<i32>,
    /// The standard output.
    pub stdout: String,
    /// The standard error.
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts success, and returns what the command printed.
    #[track_caller]
    pub fn succeeded(self) -> String {
        self.check(self.code == Some(0), "should have succeeded");
        self.stdout
    }

    /// Asserts exit status 1 or 2, and one line of error that has each of `words`, in either case.
    /// A word may list alternatives, as in `"locked|in use"`.
    #[track_caller]
    pub fn refused(&self, words: &[&str]) {
        self.check(matches!(self.code, Some(1 | 2)), "should have been refused");
        self.check(
            self.stderr.lines().count() == 1,
            "should give one line of error",
        );
        let line = self.stderr.to_lowercase();
        for word in words {
            let said = word
                .to_lowercase()
                .split('|')
                .any(|word| line.contains(word));
            self.check(said, &format!("should mention {word:?}"));
        }
    }

    /// Asserts that a command with `--json` was refused with this kind of error.
    #[track_caller]
    pub fn failed_with(&self, kind: &str) {
        let printed: serde_json::Value = serde_json::from_str(&self.stdout).unwrap_or_default();
        let error = &printed["error"];
        self.check(error["kind"] == kind, &format!("should fail with {kind}"));
        self.refused(&[error["message"].as_str().unwrap()]);
    }

    #[track_caller]
    fn check(&self, holds: bool, expectation: &str) {
        let Self {
            script,
            code,
            stdout,
            stderr,
        } = self;
        assert!(
            holds,
            "`{script}` {expectation}, but exited with {code:?}:\n{}{}",
            tail(stdout),
            tail(stderr)
        );
    }
}
