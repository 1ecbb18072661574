//! The log: on standard error, one inert line an event, at a rate that no peer can raise.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer, fmt};

use crate::output::Inert;

/// Each place in the code may log this many lines in a window.
const BURST: u64 = 50;
const WINDOW: Duration = Duration::from_secs(10);

/// How the log is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// For people.
    Text,
    /// One object a line.
    Json,
}

/// Starts the log. It starts no thread until it has suppressed something.
pub fn start(format: LogFormat) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    // fuser logs each operation that a disk lacks, and each error that it also returns.
    let filter = match std::env::var_os(EnvFilter::DEFAULT_ENV) {
        Some(_) => filter.from_env_lossy(),
        None => filter.parse_lossy("info,fuser=off"),
    };
    let lines = fmt::layer()
        .with_writer(|| InertLines)
        .with_ansi(false)
        .log_internal_errors(false);
    let journal_keeps_time = std::env::var_os("JOURNAL_STREAM").is_some();
    let lines = match format {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Text if journal_keeps_time => lines.with_target(false).without_time().boxed(),
        LogFormat::Text => lines.with_target(false).boxed(),
    };
    let layers = tracing_subscriber::registry().with(filter);
    layers.with(RateLimit::default()).with(lines).init();
}

/// Standard error, given one whole event a call.
struct InertLines;

impl Write for InertLines {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = format!("{}\n", Inert(String::from_utf8_lossy(event).trim_end()));
        io::stderr()
            .write_all(line.as_bytes())
            .map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Drops a call site's excess, and says how much that was once its window has closed.
#[derive(Clone, Default)]
struct RateLimit(Arc<Mutex<HashMap<Identifier, Site>>>);

impl RateLimit {
    fn with_site<T>(&self, site: &Metadata<'_>, act: impl FnOnce(&mut Site) -> T) -> T {
        let mut sites = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        act(sites
            .entry(site.callsite())
            .or_insert_with(|| Site::new(Instant::now())))
    }

    fn report_later(&self, site: &'static Metadata<'static>) {
        let limit = self.clone();
        let reporter = thread::Builder::new().name("log".into()).spawn(move || {
            thread::sleep(WINDOW);
            let suppressed = limit.with_site(site, Site::take_suppressed);
            let from = format!("{}:{}", site.target(), site.line().unwrap_or(0));
            tracing::warn!(suppressed, %from, "repeated messages were left out");
        });
        if reporter.is_err() {
            self.with_site(site, |site| site.report_is_due = false);
        }
    }
}

impl<S: Subscriber> Layer<S> for RateLimit {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let site = event.metadata();
        // Whoever switches debugging on wants all of it.
        if *site.level() > Level::INFO {
            return true;
        }
        let verdict = self.with_site(site, |site| site.judge(Instant::now()));
        if verdict == Verdict::DropAndReport {
            self.report_later(site);
        }
        verdict == Verdict::Keep
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Keep,
    Drop,
    DropAndReport,
}

/// One call site's recent past.
struct Site {
    window_opened: Instant,
    kept: u64,
    suppressed: u64,
    report_is_due: bool,
}

impl Site {
    fn new(now: Instant) -> Self {
        Self {
            window_opened: now,
            kept: 0,
            suppressed: 0,
            report_is_due: false,
        }
    }

    fn judge(&mut self, now: Instant) -> Verdict {
        if now.duration_since(self.window_opened) >= WINDOW {
            (self.window_opened, self.kept) = (now, 0);
        }
        if self.kept < BURST {
            self.kept += 1;
            return Verdict::Keep;
        }
        self.suppressed += 1;
        if std::mem::replace(&mut self.report_is_due, true) {
            Verdict::Drop
        } else {
            Verdict::DropAndReport
        }
    }

    fn take_suppressed(&mut self) -> u64 {
        self.report_is_due = false;
        std::mem::take(&mut self.suppressed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_to_a_burst_and_counted() {
        let start = Instant::now();
        let mut site = Site::new(start);
        let verdicts: Vec<_> = (0..1000).map(|_| site.judge(start)).collect();
        let count = |wanted| {
            verdicts
                .iter()
                .filter(|verdict| **verdict == wanted)
                .count() as u64
        };
        assert_eq!(
            [count(Verdict::Keep), count(Verdict::DropAndReport)],
            [BURST, 1]
        );
        assert_eq!(site.take_suppressed(), 1000 - BURST);
        assert_eq!(site.judge(start + WINDOW), Verdict::Keep);
    }
}
