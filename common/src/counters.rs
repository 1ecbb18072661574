//! I/O counters and latency histograms, each written by one thread and readable by any.

use std::ops::AddAssign;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A counter with a single writer, so that an update is a plain load and store.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds one.
    pub fn increment(&self) {
        self.add(1);
    }

    /// Adds `n`.
    pub fn add(&self, n: usize) {
        self.0.store(self.get().wrapping_add(n as u64), Relaxed);
    }

    /// The count.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

macro_rules! counters {
    ($(#[doc = $help:literal] $name:ident,)*) => {
        /// The live counters of one queue or session.
        #[derive(Debug, Default)]
        pub struct Stats {
            $(#[doc = $help] pub $name: Counter,)*
            /// How long I/O took.
            pub latency: LatencyStats,
        }

        /// Counts of the work done so far.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct Counters {
            $(#[doc = $help] pub $name: u64,)*
        }

        impl Stats {
            /// The counts now.
            pub fn counters(&self) -> Counters {
                Counters { $($name: self.$name.get(),)* }
            }
        }

        impl Counters {
            /// Each counter's name, description and value.
            pub fn fields(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> + use<> {
                [$((stringify!($name), $help.trim_ascii(), self.$name),)*].into_iter()
            }

            /// What was counted after `earlier`.
            #[must_use]
            pub fn since(&self, earlier: &Self) -> Self {
                Self { $($name: self.$name.saturating_sub(earlier.$name),)* }
            }
        }

        impl AddAssign for Counters {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    /// NVMe commands. A target counts keep-alives too, and an initiator only I/O.
    commands,
    /// Reads that succeeded.
    reads,
    /// Writes that succeeded.
    writes,
    /// Flushes that succeeded.
    flushes,
    /// Bytes read.
    bytes_read,
    /// Bytes written.
    bytes_written,
    /// Payload bytes that farblock itself copied.
    bytes_copied,
    /// I/O that failed.
    errors,
    /// Payloads that arrived damaged.
    checksum_errors,
    /// Connections made again after a loss.
    reconnects,
    /// Work requests posted to RDMA send queues.
    work_requests,
    /// Chains of work requests posted.
    doorbells,
    /// Work requests that asked for a completion.
    signaled,
    /// Commands completed by immediate data.
    immediate_completions,
    /// Commands that travelled in another's SEND.
    bundled_commands,
    /// Completions that travelled in another's SEND.
    bundled_completions,
    /// RDMA READs posted.
    rdma_reads,
    /// Writes that had an advertised slot to themselves.
    slot_writes,
    /// Small writes that shared a slot.
    packed_writes,
    /// Reads that bypassed the target's processor.
    one_sided_reads,
    /// Remote atomics.
    atomics,
    /// NVMe/TCP PDUs sent and received.
    pdus,
    /// Socket sends and receives.
    socket_calls,
    /// Requests that waited for a buffer.
    buffer_stalls,
    /// Commands that waited for a volume's rate limit.
    throttled,
    /// Times that a send queue was full.
    send_stalls,
    /// Times that a thread went to sleep.
    sleeps,
}

const BUCKETS: usize = 24;

/// Live latencies, in buckets that double from 1 µs.
#[derive(Debug, Default)]
pub struct LatencyStats {
    buckets: [Counter; BUCKETS],
    total_ns: Counter,
}

impl LatencyStats {
    /// Counts one I/O.
    pub fn record(&self, latency: Duration) {
        let ns = usize::try_from(latency.as_nanos()).unwrap_or(usize::MAX);
        let bucket = ns.div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.buckets[bucket.min(BUCKETS - 1)].increment();
        self.total_ns.add(ns);
    }

    /// The histogram now.
    pub fn histogram(&self) -> Histogram {
        Histogram {
            buckets: self.buckets.each_ref().map(Counter::get),
            total_ns: self.total_ns.get(),
        }
    }
}

/// Latencies so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    buckets: [u64; BUCKETS],
    total_ns: u64,
}

impl Histogram {
    /// Each bucket's upper bound and count. The last bucket has no bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> + use<> {
        let bound = |index: usize| (index < BUCKETS - 1).then(|| Duration::from_micros(1 << index));
        (0..BUCKETS).map(bound).zip(self.buckets)
    }

    /// How many I/Os were counted.
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Their latencies, added up.
    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.total_ns)
    }

    /// What was counted after `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            buckets: std::array::from_fn(|at| self.buckets[at].saturating_sub(earlier.buckets[at])),
            total_ns: self.total_ns.wrapping_sub(earlier.total_ns),
        }
    }

    /// The upper bound of the bucket that holds this percentile, if it has one.
    pub fn percentile(&self, percent: f64) -> Option<Duration> {
        let rank = (self.count() as f64 * percent / 100.0).max(1.0);
        let mut seen = 0;
        let (bound, _) = self.buckets().find(|(_, count)| {
            seen += count;
            seen as f64 >= rank
        })?;
        bound
    }
}

impl AddAssign for Histogram {
    fn add_assign(&mut self, other: Self) {
        for (mine, theirs) in self.buckets.iter_mut().zip(other.buckets) {
            *mine += theirs;
        }
        self.total_ns = self.total_ns.wrapping_add(other.total_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_bucket_bounds() {
        let stats = LatencyStats::default();
        assert_eq!(stats.histogram().percentile(50.0), None);
        for micros in [0, 8, 9, 1000] {
            stats.record(Duration::from_micros(micros));
        }
        let bound = |percent: u8| {
            stats
                .histogram()
                .percentile(percent.into())
                .unwrap()
                .as_micros()
        };
        assert_eq!([25, 50, 75, 99].map(bound), [1, 8, 16, 1024]);
    }
}
