//! Checks the capsules of a queue that has negotiated bundles.

use zerocopy::IntoBytes;

use super::take;
use crate::memory::{PAGE, Region};
use crate::wire::bundle::{CapsuleRest, CompletionBundle};
use crate::wire::{Cqe, Sgl, Sqe};

thread_local! {
    static RECEIVE_BUFFER: Region = Region::anonymous(PAGE).expect("a page");
}

/// Takes `input` as a command capsule, and as a response capsule.
pub fn bundles(input: &[u8]) {
    commands(input);
    completions(input);
}

/// A capsule is taken whole or not at all.
fn completions(input: &[u8]) {
    let sizes = Cqe::SIZE..=CompletionBundle::MAX_SIZE;
    let decoded = CompletionBundle::decode(input);
    assert_eq!(
        decoded.is_some(),
        sizes.contains(&input.len()) && input.len().is_multiple_of(2)
    );
    if let Some(decoded) = decoded {
        let mut again = CompletionBundle::new(decoded.first());
        decoded.further().for_each(|id| again.push(id));
        assert_eq!(again.as_bytes(), input);
    }
}

/// Every byte after the first command must be exactly one of: data of that command, part of a whole
/// further command, or the reason to refuse the capsule.
fn commands(mut input: &[u8]) {
    let first: Sqe = take(&mut input);
    let rest = &input[..input.len().min(PAGE)];
    let received = RECEIVE_BUFFER.with(|buffer| buffer.span(0..rest.len()));
    received.write(0, rest);
    let has_data = matches!(first.sgl(), Ok(Sgl::InCapsule { .. }));
    match CapsuleRest::decode(&first, received) {
        Ok(CapsuleRest::Data(data)) => assert!(has_data && data.to_vec() == rest),
        Ok(CapsuleRest::Commands(bundle)) => {
            let commands: Vec<_> = bundle.collect();
            assert!(!has_data && commands.as_bytes() == rest);
            (commands.iter()).for_each(|command| super::capsules(command.as_bytes()));
        }
        Err(_) => assert!(!has_data && !rest.len().is_multiple_of(Sqe::SIZE)),
    }
}
