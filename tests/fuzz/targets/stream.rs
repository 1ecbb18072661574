//! NVMe/TCP's headers and framing.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farblock_common::fuzzing::stream(input));
