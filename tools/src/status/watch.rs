//! `farblock status --watch`: a table of the busiest volumes and hosts, once a second.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use farblock_common::counters::{Counters, Histogram};
use farblock_common::units::{format_duration, format_size};

use super::AllStatus;
use crate::attach::status::DeviceStatus;
use crate::failure::Outcome;
use crate::{output, wording};

const INTERVAL: Duration = Duration::from_secs(1);
/// Moves the cursor home, and erases the screen.
const CLEAR: &str = "\x1b[H\x1b[J";
/// The most rows in a table, unless the terminal's height says otherwise.
const DEFAULT_ROWS: usize = 20;

/// A volume, a host or a mount at one moment.
struct Sample {
    name: String,
    remark: String,
    counters: Counters,
    latency: Histogram,
}

/// The samples of one table, by what identifies each from one moment to the next.
type Samples = BTreeMap<(u32, String, u16), Sample>;

/// Runs until standard output is closed, or `query` fails.
pub fn run(query: impl Fn() -> Outcome<AllStatus>) -> Outcome {
    let (mut before, mut then) = (samples(&query()?), Instant::now());
    thread::sleep(super::SAMPLE_INTERVAL);
    loop {
        let (status, time) = (query()?, Instant::now());
        let now = samples(&status);
        let frame = match output::is_json() {
            true => output::Escaped(serde_json::to_string(&status)?).to_string(),
            false => frame(&now, &before, time - then),
        };
        if !output::try_print(frame)? {
            return Ok(());
        }
        (before, then) = (now, time);
        thread::sleep(INTERVAL);
    }
}

fn samples(status: &AllStatus) -> [Samples; 3] {
    let [mut volumes, mut hosts, mut mounts] = <[Samples; 3]>::default();
    let sample = |name: &dyn ToString, remark: &dyn ToString, counters, latency| Sample {
        name: name.to_string(),
        remark: remark.to_string(),
        counters,
        latency,
    };
    for target in &status.targets {
        for volume in &target.target.volumes {
            let (key, work) = (|id| (target.pid, volume.name.clone(), id), &volume.work);
            let state = wording::volume::state(volume);
            volumes.insert(
                key(0),
                sample(&volume.name, &state, work.counters, work.latency),
            );
            for host in &volume.hosts {
                let work = &host.work;
                hosts.insert(
                    key(host.controller),
                    sample(&host.nqn, &volume.name, work.counters, work.latency),
                );
            }
        }
    }
    for mount in &status.mounts {
        let session = &mount.session;
        let sample = sample(
            &mount.directory,
            &session.state,
            session.counters,
            session.latency,
        );
        mounts.insert((mount.pid, String::new(), 0), sample);
    }
    for device in &status.devices {
        if let DeviceStatus::Served(device) = device {
            let (name, session) = (&device.block_device, &device.session);
            let sample = sample(name, &session.state, session.counters, session.latency);
            mounts.insert((device.pid, String::new(), 0), sample);
        }
    }
    [volumes, hosts, mounts]
}

fn frame(now: &[Samples; 3], before: &[Samples; 3], interval: Duration) -> String {
    let headings = [["VOLUME", "STATE"], ["HOST", "VOLUME"], ["MOUNT", "STATE"]];
    let shown = now.iter().filter(|samples| !samples.is_empty()).count();
    let height = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_row.into());
    // Each table also has a heading, a count of the rest, and an empty line.
    let rows = match height {
        0 => DEFAULT_ROWS,
        _ => usize::saturating_sub(height / shown.max(1), 3).max(1),
    };
    let tables = (headings.into_iter().zip(now).zip(before))
        .filter(|((_, now), _)| !now.is_empty())
        .map(|((heading, now), before)| table(heading, now, before, interval, rows));
    let text = match shown {
        0 => "There is no volume or mount to show.".into(),
        _ => tables.collect::<Vec<_>>().join("\n\n"),
    };
    match io::stdout().is_terminal() {
        true => format!("{CLEAR}{text}"),
        false => format!("{text}\n"),
    }
}

fn table(
    [name, remark]: [&str; 2],
    now: &Samples,
    before: &Samples,
    interval: Duration,
    limit: usize,
) -> String {
    let work = |(key, now): (_, &Sample)| {
        let before = before.get(key).unwrap_or(now);
        (
            now.counters.since(&before.counters),
            now.latency.since(&before.latency),
        )
    };
    let mut busiest: Vec<_> = now.values().zip(now.iter().map(work)).collect();
    busiest.sort_by_key(|(_, (done, _))| {
        Reverse((
            done.reads + done.writes,
            done.bytes_read + done.bytes_written,
        ))
    });
    let rate = |count| output::per_second(count, interval);
    let rows = busiest.iter().take(limit).map(|(sample, (done, latency))| {
        [
            sample.name.clone(),
            rate(done.reads + done.writes).to_string(),
            format_size(rate(done.bytes_read)),
            format_size(rate(done.bytes_written)),
            latency.percentile(99.0).map_or("-".into(), format_duration),
            rate(done.throttled).to_string(),
            sample.remark.clone(),
        ]
    });
    let heading = [
        name,
        "IOPS",
        "READ/S",
        "WRITE/S",
        "P99 UNDER",
        "THROTTLED/S",
        remark,
    ];
    let table = output::headed_table(heading, rows);
    match busiest.len().saturating_sub(limit) {
        0 => table,
        rest => format!("{table}\n({rest} more)"),
    }
}
