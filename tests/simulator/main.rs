//! The production target and initiator over a seeded, faulty fabric, disk and clock.
//!
//! `docs/simulator.md` says what it checks, and how to replay a seed.

mod commands;
mod faults;
mod fencing;
mod gateway;
mod host;
mod keys;
mod model;
mod owner_store;
mod run;
mod scenario;
mod server;
mod storage;
mod target;
mod thread;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZero;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::time::Instant;

use tracing_subscriber::fmt::format::Writer;

use crate::run::{Report, has_gateways, run};
use crate::scenario::Sabotage;

const SEEDS: Range<u64> = 0..2000;
/// A run of at least this many seeds must reach all of [`REQUIRED`].
const MIN_SEEDS_FOR_COVERAGE: u64 = 400;
/// How many failures are enough to go on.
const MAX_FAILURES: usize = 20;

/// What the seeds must have done between them, or the simulator is testing less than it says.
const REQUIRED: [&str; 38] = [
    "flushes with a path down",
    "reads",
    "flushes",
    "pdus",
    "reconnects",
    "immediate_completions",
    "bundled_commands",
    "bundled_completions",
    "slot_writes",
    "packed_writes",
    "one_sided_reads",
    "atomics",
    "checksum_errors",
    "shared receives",
    "damaged payloads",
    "failed syncs",
    "full send queues",
    "dry shared receive queues",
    "shortages",
    "takeovers",
    "preemptions",
    "reservation conflicts",
    "rewrites",
    "miscompares",
    "copies",
    "displaced sessions",
    "repeated disk calls",
    "expulsions",
    "broken locks",
    "timed takeovers",
    "lost leases",
    "operations that the blocklist refused",
    "gateways that joined anew",
    "handovers at a stop",
    "locks that followed the hosts",
    "requests by TLS",
    "requests made without the key",
    "refused impostors",
];

#[test]
fn every_seed_keeps_the_promises() {
    let seeds = chosen_seeds().unwrap_or(SEEDS);
    if seeds.end - seeds.start == 1 {
        return replay(seeds.start);
    }
    let only_gateways = std::env::var_os("FARBLOCK_ONLY_GATEWAYS").is_some();
    let chosen = (seeds.clone()).filter(|&seed| !only_gateways || has_gateways(seed));
    let started = Instant::now();
    let (mut seen, mut failures) = (BTreeMap::<_, u64>::new(), Vec::new());
    for (seed, outcome) in sweep(chosen, None, MAX_FAILURES) {
        match outcome {
            Ok(report) => (report.seen.into_iter())
                .for_each(|(what, count)| *seen.entry(what).or_default() += count),
            Err(message) => failures.push(format!("seed {seed}: {message}")),
        }
    }
    assert!(
        failures.is_empty(),
        "{}\nReplay one with: FARBLOCK_SEEDS=N tools/test --simulator every_seed",
        failures.join("\n")
    );
    println!("seeds {seeds:?} took {:.1?}: {seen:#?}", started.elapsed());
    for what in REQUIRED
        .into_iter()
        .filter(|_| !only_gateways && seeds.end - seeds.start >= MIN_SEEDS_FOR_COVERAGE)
    {
        assert!(seen.get(what) > Some(&0), "no seed had any {what}");
    }
}

#[test]
fn a_seed_runs_the_same_way_every_time() {
    assert_eq!(sweep(0..40, None, 40), sweep(0..40, None, 40));
}

#[test]
fn a_missing_fence_is_caught() {
    assert_caught(Sabotage::Fence, "had succeeded");
}

#[test]
fn a_missing_fence_of_another_path_is_caught() {
    assert_caught(Sabotage::PathFence, "had succeeded");
}

#[test]
fn a_missing_second_poll_is_caught() {
    assert_caught(Sabotage::SecondPoll, "a wake-up was lost");
}

#[test]
fn a_missing_flush_is_caught() {
    assert_caught(Sabotage::Flush, "had been reported durable");
}

#[test]
fn a_missing_hold_back_is_caught() {
    assert_caught(Sabotage::HoldBack, "had succeeded");
}

#[test]
fn a_forgotten_owner_is_caught() {
    assert_caught(
        Sabotage::OwnerRecord,
        "after another host had taken the volume",
    );
}

#[test]
fn a_missing_blocklist_is_caught() {
    assert_caught(Sabotage::Blocklist, "had succeeded");
}

#[test]
fn an_owner_record_that_stays_with_its_gateway_is_caught() {
    assert_caught(
        Sabotage::RecordHandover,
        "after another host had taken the volume",
    );
}

fn assert_caught(sabotage: Sabotage, symptom: &str) {
    let outcomes = sweep(SEEDS, Some(sabotage), 3);
    let failures: Vec<_> = outcomes.into_values().filter_map(Result::err).collect();
    assert!(
        failures.iter().any(|message| message.contains(symptom)),
        "no seed said '{symptom}', but: {failures:#?}"
    );
}

/// FARBLOCK_SEEDS is one seed, or a range such as `1000..50000`.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("FARBLOCK_SEEDS").ok()?;
    let number = |text: &str| -> u64 { text.parse().expect("FARBLOCK_SEEDS is N or FIRST..END") };
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs seeds on all processors, until so many have failed.
fn sweep(
    seeds: impl Iterator<Item = u64> + Send,
    sabotage: Option<Sabotage>,
    max_failures: usize,
) -> BTreeMap<u64, Result<Report, String>> {
    let (seeds, outcomes) = (Mutex::new(seeds), Mutex::new(BTreeMap::new()));
    let failures = Mutex::new(0);
    let next =
        || (seeds.lock().unwrap().next()).filter(|_| *failures.lock().unwrap() < max_failures);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let outcome = catch_unwind(|| run(seed, sabotage)).map_err(|panic| {
                        *failures.lock().unwrap() += 1;
                        let text = panic.downcast_ref::<&str>().map(ToString::to_string);
                        text.or(panic.downcast_ref().cloned()).unwrap_or_default()
                    });
                    world::destroy();
                    outcomes.lock().unwrap().insert(seed, outcome);
                }
            });
        }
    });
    outcomes.into_inner().unwrap()
}

/// Runs one seed with a log of its requests, its faults and what both ends say.
fn replay(seed: u64) {
    let clock: fn(&mut Writer<'_>) -> fmt::Result = |out| match world::try_now() {
        Some(now) => write!(out, "{:10.6}", now.as_secs_f64()),
        None => write!(out, "{:10}", ""),
    };
    let log = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_timer(clock)
        .with_ansi(false)
        .with_test_writer();
    let report = tracing::subscriber::with_default(log.finish(), || run(seed, None));
    println!("{report:#?}");
}
