//! `farblock attach`. Linux 6.1 has no ublk.

mod since_6_12 {
    mod device;
    mod file_systems;
    mod takeover;
}

use std::fs;

use farblock_tests::{Device, Process, Sandbox, Target, Transport, noise};

const BLOCK: u64 = 4096;

/// A target with a volume of this size, and a device of it with these options.
#[track_caller]
fn serve_and_attach(transport: Transport, size: &str, options: &str) -> (Sandbox, Target, Device) {
    let sandbox = Sandbox::new().off_the_cable();
    let target = sandbox.serve(transport, &format!("disk.img --size {size}"));
    let device = sandbox.attach(&target.url(), options);
    (sandbox, target, device)
}

/// Starts to write `noise(seed)` to the first block, past the page cache and without a flush.
fn start_write(sandbox: &Sandbox, device: &Device, seed: u64) -> Process {
    fs::write(sandbox.path(format!("data{seed}")), noise(seed, BLOCK)).unwrap();
    let path = device.path();
    sandbox.spawn(&format!(
        "dd if=data{seed} of={path} bs={BLOCK} oflag=direct conv=nocreat"
    ))
}

#[track_caller]
fn assert_gets_eio(process: &mut Process) {
    let outcome = process.wait();
    assert!(outcome.stderr.contains("Input/output error"), "{outcome:?}");
}
