//! `tools/demo` does its job and leaves nothing behind.

use crate::{Sandbox, binary};

/// Runs the demo with `option`, and checks that it says `choice` of its transport.
#[track_caller]
pub fn runs(option: &str, choice: &str) {
    let sandbox = Sandbox::new();
    let sandbox = sandbox
        .with_env("FARBLOCK_BINARY", binary().to_str().unwrap())
        .with_env("TMPDIR", sandbox.path("").to_str().unwrap());
    let tests = env!("CARGO_MANIFEST_DIR");
    let output = sandbox.sh(&format!("'{tests}/../tools/demo' {option}"));
    assert!(
        output.contains(choice) && output.contains("intact"),
        "{output}"
    );
    assert_eq!(sandbox.sh("ls"), "");
}
