//! `farblock copy`: copies between volumes, files and block devices.
//!
//! Each end runs on threads of its own, and [`pipeline`] passes the buffers between them.

mod endpoint;
mod local;
mod pipeline;
mod remote;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use clap::builder::{OsStringValueParser, TypedValueParser};
use farblock_common::units::{format_duration, format_size};
use farblock_initiator::{Options, Url, UrlError};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use self::endpoint::{Endpoint, Reports};
use self::local::Local;
use self::remote::Remote;
use crate::connection::Connection;
use crate::failure::{Context, ErrorKind, Failure, Outcome};
use crate::{output, signals};

const PROGRESS: &str = "{percent:>3}% [{wide_bar}] {bytes} of {total_bytes}, {eta} left";

#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  farblock copy tcp://192.0.2.1/db@monday backup.img
  farblock copy backup.img tcp://192.0.2.1/db --destroy-data")]
pub struct CopyArgs {
    /// The URL of a volume or a snapshot, a file, or a block device.
    #[arg(value_parser = Location::parser())]
    source: Location,
    /// The URL of a volume, a file, or a block device. What a larger volume or device has past the
    /// copy is zeroed.
    #[arg(value_parser = Location::parser())]
    destination: Location,
    /// Overwrite a volume, a device, or a file that is not empty.
    #[arg(long)]
    destroy_data: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Debug)]
enum Location {
    Url(Url),
    Path(PathBuf),
}

#[derive(Serialize)]
struct Report {
    /// The bytes in the source.
    size: u64,
    /// Those of them that were read. The rest were holes.
    copied: u64,
    seconds: f64,
}

impl Location {
    fn parser() -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(|word: OsString| match word.to_str() {
            // A mistyped URL must not become the name of a file.
            Some(text)
                if text.contains("://")
                    || text.starts_with("tcp:")
                    || text.starts_with("rdma:") =>
            {
                text.parse()
                    .map(Self::Url)
                    .map_err(|error: UrlError| error.to_string())
            }
            Some("-") => Err("a pipe cannot be copied to or from; name a file".into()),
            _ => Ok(Self::Path(word.into())),
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

impl CopyArgs {
    pub fn run(self) -> Outcome {
        self.check_overwrite()?;
        let (options, (reports, received)) = (self.connection.options()?, mpsc::channel());
        if let (Location::Url(_), Location::Url(_), [_, ..]) =
            (&self.source, &self.destination, &options.paths[..])
        {
            return Err(Failure::usage(
                "--path cannot tell the source from the destination; leave it out",
            ));
        }
        let source = self.open_source(&options, &reports)?;
        let interrupted = catch_signals().context("cannot catch signals")?;
        let destination = self.open_destination(&*source, &options, &reports)?;
        let (size, begun) = (source.size(), Instant::now());
        if destination.size() < size {
            let message = format!(
                "{} has {} bytes, and the copy needs {size}; grow it first",
                self.destination,
                destination.size()
            );
            return Err(Failure::new(message).with_kind(ErrorKind::NoSpace));
        }
        let style = ProgressStyle::with_template(PROGRESS)?.progress_chars("=> ");
        let bar = ProgressBar::new(destination.size())
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        let copied = pipeline::run(&*source, &*destination, &received, &bar, &interrupted)?;
        source.finish()?;
        destination.finish()?;
        drop(bar);
        let elapsed = Duration::from_millis(begun.elapsed().as_millis().try_into()?);
        let report = Report {
            size,
            copied,
            seconds: elapsed.as_secs_f64(),
        };
        output::report(&report, || {
            let (size, copied, time) = (
                format_size(size),
                format_size(copied),
                format_duration(elapsed),
            );
            format!("Copied {size}, of which {copied} were data, in {time}.")
        })
    }

    /// Refuses before anything is connected or opened.
    fn check_overwrite(&self) -> Outcome {
        let holds_data = match &self.destination {
            Location::Url(_) => true,
            Location::Path(path) => local::holds_data(path),
        };
        if holds_data && !self.destroy_data {
            let message = format!(
                "this would overwrite {}; add --destroy-data if its contents may be lost",
                self.destination
            );
            return Err(Failure::usage(message).with_kind(ErrorKind::WouldOverwrite));
        }
        Ok(())
    }

    fn open_source(&self, options: &Options, reports: &Reports) -> Outcome<Box<dyn Endpoint>> {
        Ok(match &self.source {
            Location::Url(url) => Box::new(Remote::source(url, options, reports)?),
            Location::Path(path) => Box::new(Local::source(path, reports)?),
        })
    }

    fn open_destination(
        &self,
        source: &dyn Endpoint,
        options: &Options,
        reports: &Reports,
    ) -> Outcome<Box<dyn Endpoint>> {
        Ok(match &self.destination {
            Location::Url(url) => Box::new(Remote::destination(url, source, options, reports)?),
            Location::Path(path) => Box::new(Local::destination(path, source, reports)?),
        })
    }
}

/// The first signal sets the flag, so that an unfinished file is removed. A second ends the process.
fn catch_signals() -> std::io::Result<Arc<AtomicBool>> {
    let interrupted = Arc::default();
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signals::end_at(signal, &interrupted)?;
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }
    // A file size limit then fails a write.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    Ok(interrupted)
}
