//! `farblock bench`: measures a volume through the library, with fio's option names.

use std::num::NonZero;
use std::time::Duration;

use farblock_common::units::{parse_duration, parse_size};
use farblock_initiator::Url;
use farblock_initiator::bench::{self, BenchError, Load, Report};

use crate::connection::{Connection, connect_failure};
use crate::failure::{Failure, Outcome};
use crate::output;

const MAX_BLOCK: u64 = 64 << 20;

#[derive(Debug, clap::Args)]
pub struct Bench {
    /// The volume: rdma://HOST[:PORT][/VOLUME] or tcp://HOST[:PORT][/VOLUME].
    url: Url,

    /// What to do.
    #[arg(long, value_name = "PATTERN", default_value = "randread")]
    rw: Pattern,

    /// The share of reads in randrw.
    #[arg(long, value_name = "PERCENT", default_value = "50")]
    #[arg(value_parser = clap::value_parser!(u8).range(..=100))]
    rwmixread: u8,

    /// The size of each I/O.
    #[arg(long, value_name = "SIZE", default_value = "4k", value_parser = block_size)]
    bs: NonZero<usize>,

    /// How many I/Os each job keeps in flight.
    #[arg(long, value_name = "N", default_value = "32", value_parser = count::<65536>)]
    iodepth: NonZero<usize>,

    /// How many threads to run, each with a connection of its own.
    #[arg(long, value_name = "N", default_value = "1", value_parser = count::<256>)]
    numjobs: NonZero<usize>,

    /// For how long.
    #[arg(long, value_name = "DURATION", default_value = "5", value_parser = parse_duration)]
    runtime: Duration,

    /// Allow a pattern that writes, and so overwrites the volume with random bytes.
    #[arg(long)]
    destroy_data: bool,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Pattern {
    Read,
    Write,
    Randread,
    Randwrite,
    Randrw,
}

fn block_size(text: &str) -> Result<NonZero<usize>, String> {
    let size = parse_size(text).map_err(|error| error.to_string())?;
    let size = usize::try_from(size).ok().filter(|_| size <= MAX_BLOCK);
    size.and_then(NonZero::new)
        .ok_or_else(|| "give a size from 1 to 64M".into())
}

fn count<const MAX: usize>(text: &str) -> Result<NonZero<usize>, String> {
    let count = text
        .parse()
        .ok()
        .filter(|count: &NonZero<_>| count.get() <= MAX);
    count.ok_or_else(|| format!("give a number from 1 to {MAX}"))
}

impl Bench {
    pub fn run(self) -> Outcome {
        let (random, read_percent) = match self.rw {
            Pattern::Read => (false, 100),
            Pattern::Write => (false, 0),
            Pattern::Randread => (true, 100),
            Pattern::Randwrite => (true, 0),
            Pattern::Randrw => (true, self.rwmixread),
        };
        if read_percent < 100 && !self.destroy_data {
            return Err(Failure::usage(
                "this would overwrite the volume; add --destroy-data if its contents may be lost",
            ));
        }
        let load = Load {
            random,
            read_percent,
            block: self.bs,
            depth: self.iodepth,
            jobs: self.numjobs,
            runtime: self.runtime,
        };
        match bench::run(&self.url, &self.connection.options()?, &load) {
            Ok(report) => output::report(&report, || render(&report)),
            Err(BenchError::Connect(error)) => Err(connect_failure(&error)),
            Err(error) => Err(error.into()),
        }
    }
}

fn render(report: &Report) -> String {
    let Report {
        iops,
        mib_per_s,
        ios,
        seconds,
        latency_us: us,
        ..
    } = report;
    let latency = format!(
        "mean {:.1}, p50 {:.1}, p90 {:.1}, p99 {:.1}, p99.9 {:.1}, max {:.1}",
        us.mean, us.p50, us.p90, us.p99, us.p999, us.max
    );
    let rows = [
        ("IOPS", format!("{iops:.0} ({ios} in {seconds:.2} s)")),
        ("MiB/s", format!("{mib_per_s:.1}")),
        ("latency, µs", latency),
        ("extensions", output::list(report.extensions.names())),
    ];
    let counted = report.counters.fields().filter(|(_, _, count)| *count > 0);
    let counted = counted.map(|(name, _, count)| (name, count.to_string()));
    output::table(
        rows.into_iter()
            .chain(counted)
            .map(|(name, value)| [name.into(), value]),
    )
}
