//! The data of Connect, Identify, discovery, Advertise and discards.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farblock_common::fuzzing::data(input));
