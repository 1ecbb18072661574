//! RDMA capsules that may hold several commands, or several completions.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farblock_common::fuzzing::bundles(input));
