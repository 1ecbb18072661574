//! DH-HMAC-CHAP's messages, in both roles.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| farblock_common::fuzzing::authentication(input));
