//! The tables of `volume list` and `snapshot list`.

use farblock_common::units::format_size;
use farblock_target::{SnapshotStatus, VolumeStatus};

use super::volume::{limits, state};
use crate::output;

pub fn volumes(volumes: &[VolumeStatus]) -> String {
    let heading = [
        "NAME",
        "SIZE",
        "ALLOCATED",
        "FREE",
        "HOSTS",
        "LIMITS",
        "STATE",
    ];
    let row = |volume: &VolumeStatus| {
        [
            volume.name.clone(),
            format_size(volume.size),
            format_size(volume.allocated),
            volume.free.map_or("-".into(), format_size),
            volume.hosts.len().to_string(),
            limits(volume.limits).unwrap_or("-".into()),
            state(volume).into(),
        ]
    };
    output::headed_table(heading, volumes.iter().map(row))
}

pub fn snapshots(snapshots: &[SnapshotStatus]) -> String {
    let row = |snapshot: &SnapshotStatus| {
        [
            snapshot_name(snapshot),
            format_size(snapshot.size),
            created(snapshot),
        ]
    };
    output::headed_table(["NAME", "SIZE", "CREATED"], snapshots.iter().map(row))
}

pub fn snapshot_name(snapshot: &SnapshotStatus) -> String {
    format!("{}@{}", snapshot.volume, snapshot.name)
}

/// To the second.
pub fn created(snapshot: &SnapshotStatus) -> String {
    let seconds = snapshot.created.split_once('.');
    seconds.map_or(snapshot.created.clone(), |(seconds, _)| {
        format!("{seconds}Z")
    })
}
