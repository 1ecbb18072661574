//! The order of the checks, and what is left out of the later ones when one fails.

use farblock_initiator::{Counters, Transport};
use serde::Serialize;

use super::link::Link;
use super::protocol::{Path, Volume};
use super::report::redact;
use crate::connection::Extension;
use crate::output::{self, Escaped};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    /// The data was right, but a card or a limit made the extension fall back by itself.
    NotUsed,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    name: String,
    pub verdict: Verdict,
    path: Path,
    cause: Option<String>,
    target_warnings: Vec<String>,
    counters: Option<Counters>,
}

#[derive(Default)]
pub struct Findings {
    pub checks: Vec<Check>,
    /// What a user must change, for each failure that has a way round.
    pub advice: Vec<String>,
    /// The fastest path that works.
    pub best: Option<Path>,
}

/// Runs every check, and prints each one's result as it comes.
pub fn run(link: &mut Link) -> Findings {
    let mut checker = Checker {
        link,
        findings: Findings::default(),
    };
    let _ = output::print_for_people("");
    let (tcp, rdma) = (checker.tcp(), checker.rdma());
    match (&tcp, &rdma) {
        (Some(_), None) => {
            checker.advise("Use tcp:// URLs, and run `farblock doctor` on both machines.")
        }
        (None, Some(_)) => checker.advise("Use rdma:// URLs. A firewall may block TCP."),
        (None, None) => {
            checker.advise("Check the address, and run `farblock doctor` on both machines.")
        }
        (Some(_), Some(_)) => {}
    }
    checker.findings.best = rdma.or(tcp);
    checker.findings
}

struct Checker<'a> {
    link: &'a mut Link,
    findings: Findings,
}

impl Checker<'_> {
    fn tcp(&mut self) -> Option<Path> {
        let path = Path {
            extensions: Some(Vec::new()),
            ..standard(Transport::Tcp)
        };
        self.both_backends("tcp", &path).then(|| {
            self.checksums("tcp", &path);
            path
        })
    }

    fn rdma(&mut self) -> Option<Path> {
        let mut path = standard(Transport::Rdma);
        if !self.both_backends("rdma, standard", &path) {
            path.relaxed_ordering = false;
            if !self.both_backends("rdma, standard, strict ordering", &path) {
                return None;
            }
            self.advise("Set FARBLOCK_RELAXED_ORDERING=0 for the target and for the mounts.");
        }
        let with = |extensions: &[Extension]| Path {
            extensions: Some(extensions.to_vec()),
            ..path.clone()
        };
        let mut working = Extension::all_but(&[]);
        working.retain(|&extension| self.extension(extension, with(&[extension])));
        let packing = [Extension::Bundles, Extension::WriteSlots];
        if packing.iter().all(|it| working.contains(it)) && !self.packed_writes(with(&packing)) {
            working.retain(|&it| it != Extension::WriteSlots);
        }
        let name = "rdma, all working extensions";
        let one_sided = Path {
            volume: Volume::OneSided,
            ..with(&working)
        };
        if !self.both_backends(name, &with(&working))
            || !self.check(format!("{name}, one-sided"), one_sided, |_| true)
        {
            self.advise("Mount with --no-extensions.");
            return Some(path);
        }
        let failed: Vec<_> = Extension::all_but(&working)
            .iter()
            .map(Extension::to_string)
            .collect();
        if !failed.is_empty() {
            self.advise(&format!(
                "Mount with --disable-extensions {}.",
                failed.join(":")
            ));
        }
        self.checksums("rdma", &with(&working));
        Some(with(&working))
    }

    fn both_backends(&mut self, name: &str, path: &Path) -> bool {
        let backends = [("uring", Volume::Uring), ("mmap", Volume::Mmap)];
        backends.into_iter().all(|(backend, volume)| {
            let path = Path {
                volume,
                ..path.clone()
            };
            self.check(format!("{name}, {backend}"), path, |_| true)
        })
    }

    fn checksums(&mut self, transport: &str, path: &Path) {
        let path = Path {
            checksums: true,
            ..path.clone()
        };
        if !self.check(format!("{transport}, checksums"), path, |_| true) {
            self.advise(&format!("Do not use --checksums with {transport}:// URLs."));
        }
    }

    fn extension(&mut self, extension: Extension, mut path: Path) -> bool {
        let (volume, count): (_, fn(&Counters) -> u64) = match extension {
            Extension::Immediate => (Volume::Uring, |it| it.immediate_completions),
            Extension::Bundles => (Volume::Uring, |it| it.bundled_commands),
            Extension::WriteSlots => (Volume::Uring, |it| it.slot_writes),
            Extension::OneSidedReads => (Volume::OneSided, |it| it.one_sided_reads),
            Extension::Atomics => (Volume::OneSided, |it| it.atomics),
        };
        path.volume = volume;
        self.check(format!("rdma, {extension}"), path, |it| count(it) > 0)
    }

    /// Only these gather several buffers into one WRITE. On `uring`, the first large write gets the slots.
    fn packed_writes(&mut self, mut path: Path) -> bool {
        path.volume = Volume::Uring;
        self.check("rdma, packed writes".into(), path, |it| {
            it.packed_writes > 0
        })
    }

    /// Returns false if the check fails.
    fn check(&mut self, name: String, path: Path, was_used: impl Fn(&Counters) -> bool) -> bool {
        if self.link.is_lost()
            && self
                .findings
                .checks
                .iter()
                .any(|it| it.verdict == Verdict::Failed)
        {
            return false;
        }
        let (result, warnings) = self.link.verify(&path);
        let counters = result.as_ref().ok().map(|verified| verified.counters);
        let (verdict, label) = match &counters {
            Some(counters) if was_used(counters) => (Verdict::Passed, "ok"),
            Some(_) => (Verdict::NotUsed, "not used"),
            None => (Verdict::Failed, "FAILED"),
        };
        let cause = result.err().map(|failure| failure.to_string());
        let suffix = cause
            .as_ref()
            .map_or(String::new(), |cause| format!(": {cause}"));
        // The report is written also if the terminal is gone.
        let _ = output::print_for_people(Escaped(format_args!("{label:10}{name}{suffix}")));
        self.findings.checks.push(Check {
            name,
            verdict,
            path,
            cause: cause.as_deref().map(redact),
            target_warnings: warnings,
            counters,
        });
        verdict != Verdict::Failed
    }

    fn advise(&mut self, advice: &str) {
        self.findings.advice.push(advice.into());
    }
}

fn standard(transport: Transport) -> Path {
    Path {
        transport,
        volume: Volume::Mmap,
        extensions: None,
        checksums: false,
        relaxed_ordering: true,
    }
}
