//! Commands, completions and the connection manager's private data.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farblock_common::fuzzing::capsules(input));
