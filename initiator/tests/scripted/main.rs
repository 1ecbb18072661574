//! The library against a scripted NVMe/TCP target, which can lack features, stall and misbehave.

mod ana;
mod channels;
mod fake;
mod faults;
mod paths;
mod requests;
mod serve;
mod standard;
mod worker;

use std::time::{Duration, Instant};

use farblock_initiator::{Buffers, Completion, Error, Options, Request, Session};

use crate::fake::Fake;

fn options() -> Options {
    let mut options = Options::default();
    options.io_queues = 2;
    // Long enough that a loaded machine does not cause a Keep Alive timeout.
    options.keep_alive = Duration::from_secs(30);
    options
}

fn connect(fake: &Fake) -> Session {
    Session::connect(&fake.url(), &options()).unwrap()
}

/// Runs the session until the condition holds.
#[track_caller]
fn run_until(session: &mut Session, mut condition: impl FnMut(&mut Session) -> bool) {
    let begun = Instant::now();
    while !condition(session) {
        assert!(begun.elapsed() < Duration::from_secs(60), "{session:?}");
        session.wait(Some(Duration::from_millis(2)));
    }
}

#[track_caller]
fn next(session: &mut Session) -> Completion {
    let mut completion = None;
    run_until(session, |session| {
        completion = session.completion();
        completion.is_some()
    });
    completion.unwrap()
}

#[track_caller]
fn run(session: &mut Session, request: Request) -> Result<u64, Error> {
    session.submit(u64::MAX, request);
    let completion = next(session);
    assert_eq!(completion.tag, u64::MAX);
    completion.result
}

fn write(session: &Session, offset: usize, bytes: &[u8]) -> Request {
    write_from(session.buffers(), offset, bytes)
}

fn write_from(buffers: &Buffers, offset: usize, bytes: &[u8]) -> Request {
    let mut buffer = buffers.take(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    Request::Write {
        offset: offset as u64,
        buffer,
        fua: false,
    }
}

fn read(session: &Session, offset: usize, len: usize) -> Request {
    Request::Read {
        offset: offset as u64,
        buffer: session.buffers().take(len).unwrap(),
    }
}
