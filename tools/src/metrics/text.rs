//! A target's status in the Prometheus text exposition format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use farblock_common::counters::{Counters, Histogram};
use farblock_target::{HostStatus, Logins, TargetStatus, VolumeFault, VolumeStatus};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::output::Escaped;

/// The counters that are exported for each volume and host. The whole target exports all.
const DETAILED_COUNTERS: [&str; 9] = [
    "throttled",
    "reads",
    "writes",
    "flushes",
    "bytes_read",
    "bytes_written",
    "errors",
    "checksum_errors",
    "reconnects",
];

/// Each fault's gauge, and its help.
const FAULTS: [(VolumeFault, &str, &str); 7] = [
    (
        VolumeFault::Full,
        "volume_full",
        "1 while the image's file system has no space for it.",
    ),
    (
        VolumeFault::Damaged,
        "volume_damaged",
        "1 if the pool's record of the volume cannot be used.",
    ),
    (
        VolumeFault::FailedSync,
        "volume_failed_sync",
        "1 from a failed sync until an operator clears it.",
    ),
    (
        VolumeFault::Truncated,
        "volume_truncated",
        "1 if the image was cut short.",
    ),
    (
        VolumeFault::Deleted,
        "volume_deleted",
        "1 if the image was deleted.",
    ),
    (
        VolumeFault::Replaced,
        "volume_replaced",
        "1 if the image's path names another file.",
    ),
    (
        VolumeFault::Missing,
        "volume_missing",
        "1 while the target waits for the image.",
    ),
];

type Labels<'a> = [(&'static str, &'a str)];

pub fn render(status: &TargetStatus) -> String {
    let mut snapshot = Snapshot::default();
    snapshot.add_target(status);
    snapshot.into_text()
}

/// The metric families of one scrape, by name.
#[derive(Debug, Default)]
struct Snapshot(BTreeMap<String, Family>);

#[derive(Debug)]
struct Family {
    help: &'static str,
    metric_type: MetricType,
    samples: Vec<(Vec<(&'static str, String)>, Sample)>,
}

#[derive(Debug)]
enum Sample {
    Counter(u64),
    Gauge(u64),
    Histogram(Box<Histogram>),
}

impl Snapshot {
    fn add_target(&mut self, status: &TargetStatus) {
        let version = [("version", env!("CARGO_PKG_VERSION"))];
        self.gauge("build_info", "The running version.", &version, 1);
        let help = "Threads that serve I/O.";
        self.gauge("threads", help, &[], status.threads as u64);
        let help = "Open connections, one for each queue.";
        self.gauge("connections", help, &[], status.connections as u64);
        let help = "Buffer memory that holds requests' data.";
        let bytes = status.buffers_in_use as u64;
        self.gauge("buffers_in_use_bytes", help, &[], bytes);
        for listener in &status.listeners {
            let help = "0 while the address or its device is missing.";
            let labels = [("url", &*listener.url.to_string())];
            self.gauge("listener_up", help, &labels, listener.listening.into());
        }
        for (name, help, value) in status.work.counters.fields() {
            self.add(name, help, &[], Sample::Counter(value));
        }
        self.add_logins("logins", &[], status.logins);
        for volume in &status.volumes {
            self.add_volume(volume);
        }
    }

    fn add_volume(&mut self, volume: &VolumeStatus) {
        let labels = [("volume", volume.name.as_str())];
        let uuid = volume.uuid.to_string();
        let names = [labels[0], ("nqn", volume.nqn.as_str()), ("uuid", &uuid)];
        self.gauge("volume_info", "A volume's names.", &names, 1);
        let help = "A volume's size.";
        self.gauge("volume_size_bytes", help, &labels, volume.size);
        self.add_capacity_and_limits(volume, &labels);
        self.add_logins("volume_logins", &labels, volume.logins);
        let help = "Connected controllers. A host has one for each path and mount.";
        let controllers = volume.hosts.len() as u64;
        self.gauge("volume_controllers", help, &labels, controllers);
        for (fault, name, help) in FAULTS {
            self.gauge(
                name,
                help,
                &labels,
                u64::from(volume.trouble == Some(fault)),
            );
        }
        let help = "1 if the volume has any trouble.";
        self.gauge(
            "volume_trouble",
            help,
            &labels,
            volume.trouble.is_some().into(),
        );
        let help = "1 if the volume has left the configuration, and stays for its hosts.";
        self.gauge("volume_lingering", help, &labels, volume.lingering.into());
        let help = "1 if the volume is on Ceph, and this gateway does not own it.";
        self.gauge("volume_standby", help, &labels, volume.is_standby().into());
        self.add_counters("volume", &labels, &volume.work.counters);
        let help = "From a command's arrival to its response.";
        let latency = Sample::Histogram(volume.work.latency.into());
        self.add("volume_latency_seconds", help, &labels, latency);
        for (operation, latency) in volume.work.latency_by_operation.fields() {
            // Most volumes of a large pool never see some operations, and each costs 26 series.
            if latency.count() > 0 {
                let (labels, latency) = ([labels[0], ("operation", operation)], Box::new(*latency));
                self.add(
                    "volume_operation_latency_seconds",
                    help,
                    &labels,
                    Sample::Histogram(latency),
                );
            }
        }
        for host in &volume.hosts {
            self.add_host(&volume.name, host);
        }
    }

    fn add_capacity_and_limits(&mut self, volume: &VolumeStatus, labels: &Labels<'_>) {
        let (iops, bandwidth) = (volume.limits.max_iops, volume.limits.max_bandwidth);
        for (name, help, value) in [
            (
                "volume_allocated_bytes",
                "The storage that a volume takes.",
                Some(volume.allocated),
            ),
            (
                "volume_free_bytes",
                "The space left in its image's file system.",
                volume.free,
            ),
            (
                "volume_max_iops",
                "A volume's limit on commands a second.",
                iops.map(u64::from),
            ),
            (
                "volume_max_bandwidth_bytes",
                "Its limit on bytes a second.",
                bandwidth.map(u64::from),
            ),
        ] {
            value.inspect(|&value| self.gauge(name, help, labels, value));
        }
    }

    fn add_logins(&mut self, prefix: &str, labels: &Labels<'_>, logins: Logins) {
        let help = "Connect and Claim commands that were refused.";
        self.add(
            &format!("{prefix}_refused"),
            help,
            labels,
            Sample::Counter(logins.refused),
        );
        let help = "Authentications that failed.";
        self.add(
            &format!("{prefix}_failed"),
            help,
            labels,
            Sample::Counter(logins.failed),
        );
    }

    fn add_host(&mut self, volume: &str, host: &HostStatus) {
        let controller = host.controller.to_string();
        let labels = [
            ("volume", volume),
            ("host", host.nqn.as_str()),
            ("transport", host.transport.as_str()),
            ("controller", &controller),
        ];
        let help = "A controller's I/O queues.";
        self.gauge("host_io_queues", help, &labels, host.io_queues as u64);
        self.add_counters("host", &labels, &host.work.counters);
    }

    fn add_counters(&mut self, prefix: &str, labels: &Labels<'_>, counters: &Counters) {
        for (name, help, value) in counters.fields() {
            if DETAILED_COUNTERS.contains(&name) {
                let name = format!("{prefix}_{name}");
                self.add(&name, help, labels, Sample::Counter(value));
            }
        }
    }

    fn gauge(&mut self, name: &str, help: &'static str, labels: &Labels<'_>, value: u64) {
        self.add(name, help, labels, Sample::Gauge(value));
    }

    fn add(&mut self, name: &str, help: &'static str, labels: &Labels<'_>, sample: Sample) {
        let family = self.0.entry(name.into()).or_insert_with(|| Family {
            help,
            metric_type: sample.metric_type(),
            samples: Vec::new(),
        });
        // The encoder escapes the format's own syntax, but not a peer's control characters.
        let escape = |&(label, value)| (label, Escaped::<&str>(value).to_string());
        (family.samples).push((labels.iter().map(escape).collect(), sample));
    }

    fn into_text(self) -> String {
        let mut registry = Registry::with_prefix("farblock");
        registry.register_collector(Box::new(self));
        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("writing to a String cannot fail");
        with_decimal_bounds(&text)
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, family) in &self.0 {
            let mut metric =
                encoder.encode_descriptor(name, family.help, None, family.metric_type)?;
            for (labels, sample) in &family.samples {
                sample.encode(metric.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

impl Sample {
    fn metric_type(&self) -> MetricType {
        match self {
            Self::Counter(_) => MetricType::Counter,
            Self::Gauge(_) => MetricType::Gauge,
            Self::Histogram(_) => MetricType::Histogram,
        }
    }

    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        match self {
            Self::Counter(value) => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
            Self::Gauge(value) => encoder.encode_gauge(value),
            Self::Histogram(latency) => {
                let buckets: Vec<_> = (latency.buckets())
                    .map(|(bound, count)| (bound.map_or(f64::INFINITY, seconds), count))
                    .collect();
                let sum = latency.total().as_secs_f64();
                encoder.encode_histogram::<NoLabelSet>(sum, latency.count(), &buckets, None)
            }
        }
    }
}

/// One division gives the shortest decimal form, which `Duration::as_secs_f64` does not.
fn seconds(bound: Duration) -> f64 {
    bound.as_micros() as f64 / 1e6
}

/// Rewrites `le="1e-06"`, which the encoder writes below 100 µs, as `le="0.000001"`.
///
/// Prometheus 2 identifies a series by the text of its labels, so the spelling is part of the
/// interface. No label's value can match, since its quotes are escaped.
fn with_decimal_bounds(text: &str) -> String {
    let mut parts = text.split(",le=\"");
    let mut rewritten = String::from(parts.next().unwrap_or_default());
    for part in parts {
        let (bound, rest) = part.split_at(part.find('"').unwrap_or(0));
        rewritten += ",le=\"";
        match bound.parse::<f64>() {
            Ok(bound) if bound.is_finite() => rewritten += &bound.to_string(),
            _ => rewritten += bound,
        }
        rewritten += rest;
    }
    rewritten
}

#[cfg(test)]
mod tests {
    use farblock_common::counters::LatencyStats;

    use super::*;

    #[test]
    fn label_values_are_escaped() {
        let mut snapshot = Snapshot::default();
        snapshot.gauge("up", "Help.", &[("host", "a\"} 9\n\\,le=\"1e-06\"")], 1);
        assert_eq!(
            snapshot.into_text().lines().last(),
            Some(r#"farblock_up{host="a\"} 9\\u000a\\,le=\"1e-06\""} 1"#)
        );
    }

    #[test]
    fn buckets_are_cumulative_and_have_decimal_bounds() {
        let latency = LatencyStats::default();
        for micros in [1, 50, 2_000_000, 60_000_000] {
            latency.record(Duration::from_micros(micros));
        }
        let mut snapshot = Snapshot::default();
        let sample = Sample::Histogram(latency.histogram().into());
        snapshot.add("latency", "Help.", &[("volume", "a")], sample);
        let text = snapshot.into_text();
        for line in [
            "# TYPE farblock_latency histogram",
            r#"farblock_latency_bucket{volume="a",le="0.000001"} 1"#,
            r#"farblock_latency_bucket{volume="a",le="0.000064"} 2"#,
            r#"farblock_latency_bucket{volume="a",le="2.097152"} 3"#,
            r#"farblock_latency_bucket{volume="a",le="+Inf"} 4"#,
            r#"farblock_latency_count{volume="a"} 4"#,
        ] {
            assert!(text.lines().any(|it| it == line), "{line}:\n{text}");
        }
    }
}
