//! The library's example program, against a real target.

use std::fs;

use farblock_common::wire::extensions::checksum;
use farblock_tests::Transport::Tcp;
use farblock_tests::{MIB, Sandbox, binary, noise};

#[test]
fn the_checksum_example_reads_the_whole_volume() {
    let sandbox = Sandbox::new();
    // More than the example's buffers hold, and no whole number of its chunks.
    let image = noise(1, 20 * MIB + 512);
    fs::write(sandbox.path("disk.img"), &image).unwrap();
    let target = sandbox.serve(Tcp, "disk.img --read-only");
    let example = binary().with_file_name("examples/checksum");
    let printed = sandbox.sh(&format!("{} {}", example.display(), target.url()));
    assert_eq!(printed, format!("{:08x}\n", checksum(&image)));
}
