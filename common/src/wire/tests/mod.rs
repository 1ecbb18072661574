//! Tests of the wire formats. Both ends share this code, so a round trip proves little alone:
//! expected offsets and bytes are spelled out too.

mod commands;
mod data;
mod layouts;
mod pdus;

/// The bytes that are zero except for these runs.
fn bytes<const N: usize>(runs: &[(usize, &[u8])]) -> [u8; N] {
    let mut bytes = [0; N];
    for (at, run) in runs {
        bytes[*at..][..run.len()].copy_from_slice(run);
    }
    bytes
}
