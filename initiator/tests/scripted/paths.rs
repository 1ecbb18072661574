//! Several paths: the policies, fencing through a live path, and paths to another volume.

use std::time::{Duration, Instant};

use farblock_common::wire::Status;
use farblock_initiator::{ConnectErrorKind, Options, PathPolicy, Session, State, Uuid};

use crate::fake::{Fake, Injection, Profile, Received};
use crate::{next, options, read, run, run_until, write};

pub fn options_with(second: &Fake) -> Options {
    let mut options = options();
    options.paths = vec![second.url()];
    options
}

#[track_caller]
pub fn run_until_paths_are(session: &mut Session, states: [State; 2]) {
    run_until(session, |it| {
        let paths = it.monitor().status().paths;
        paths.iter().map(|path| path.state).eq(states)
    });
}

/// Two targets that claim to have one volume, and a session that is connected to both.
fn connect_both(profile: Profile, edit: impl FnOnce(&mut Options)) -> ([Fake; 2], Session) {
    let fakes = [(); 2].map(|()| Fake::start(profile));
    let mut options = options_with(&fakes[1]);
    edit(&mut options);
    let mut session = Session::connect(&fakes[0].url(), &options).unwrap();
    run_until_paths_are(&mut session, [State::Connected; 2]);
    (fakes, session)
}

/// Reads so many times, one after the other. Returns how many commands each target got meanwhile.
#[track_caller]
pub fn spread_of(fakes: &[Fake; 2], session: &mut Session, reads: usize) -> [usize; 2] {
    let before = fakes.each_ref().map(|fake| fake.lock().commands);
    for _ in 0..reads {
        let request = read(session, 8192, 4096);
        assert_eq!(run(session, request), Ok(0));
    }
    [0, 1].map(|index| fakes[index].lock().commands - before[index])
}

pub fn take_down(fake: &Fake) {
    let mut target = fake.lock();
    target.refuses_connections = true;
    target.disconnect();
}

/// Submits a write of ones to the first block with tag 1, which this target then holds.
pub fn stall_a_write(fake: &Fake, session: &mut Session) {
    fake.lock().injections.push_back(Injection::Hold);
    session.submit(1, write(session, 0, &[1; 4096]));
    run_until(session, |_| !fake.lock().held.is_empty());
}

#[test]
fn failover_uses_the_first_path_whenever_it_is_up() {
    let (fakes, mut session) = connect_both(Profile::GATEWAY, |it| {
        it.loss_timeout = Some(Duration::ZERO)
    });
    assert_eq!(spread_of(&fakes, &mut session, 4), [4, 0]);
    take_down(&fakes[0]);
    run_until_paths_are(&mut session, [State::Reconnecting, State::Connected]);
    assert_eq!(session.state(), State::Connected);
    assert_eq!(spread_of(&fakes, &mut session, 4), [0, 4]);
    fakes[0].lock().refuses_connections = false;
    run_until_paths_are(&mut session, [State::Connected; 2]);
    assert_eq!(spread_of(&fakes, &mut session, 4), [4, 0]);
}

#[test]
fn round_robin_takes_turns() {
    let (fakes, mut session) = connect_both(Profile::GATEWAY, |it| {
        it.path_policy = PathPolicy::RoundRobin
    });
    assert_eq!(spread_of(&fakes, &mut session, 6), [3, 3]);
}

#[test]
fn queue_depth_avoids_the_path_that_is_slow() {
    let (fakes, mut session) = connect_both(Profile::GATEWAY, |it| {
        it.path_policy = PathPolicy::QueueDepth
    });
    stall_a_write(&fakes[0], &mut session);
    assert_eq!(spread_of(&fakes, &mut session, 6), [0, 6]);
}

#[test]
fn a_request_that_waits_for_room_on_its_path_holds_up_no_other() {
    let (fakes, mut session) = connect_both(Profile::MINIMAL, |it| {
        it.path_policy = PathPolicy::QueueDepth
    });
    fakes[0].lock().injections = vec![Injection::Hold; 2].into();
    session.submit(1, read(&session, 0, 64 << 10));
    run_until(&mut session, |_| fakes[0].lock().held.len() == 2);
    assert_eq!(spread_of(&fakes, &mut session, 2), [0, 2]);
}

#[test]
fn a_failed_command_is_tried_on_another_path() {
    let (fakes, mut session) = connect_both(Profile::MINIMAL, |it| {
        it.loss_timeout = Some(Duration::ZERO)
    });
    fakes[0]
        .lock()
        .injections
        .push_back(Injection::Fail(Status::INTERNAL_PATH_ERROR));
    assert_eq!(spread_of(&fakes, &mut session, 1), [1, 1]);
}

#[test]
fn a_lost_write_and_those_over_it_wait_for_the_fence_and_nothing_else_does() {
    for is_cancelled in [false, true] {
        let (fakes, mut session) = connect_both(Profile::GATEWAY, |_| {});
        let [lost, live] = &fakes;
        let refusals = [Status::ANA_TRANSITION, Status::INTERNAL_PATH_ERROR].map(Injection::Fail);
        live.lock()
            .fence_injections
            .extend(refusals.into_iter().chain([Injection::Hold]));
        stall_a_write(lost, &mut session);
        if is_cancelled {
            session.cancel(1);
            assert_eq!(next(&mut session).tag, 1);
        }
        session.submit(2, write(&session, 0, &[2; 4096]));
        take_down(lost);
        run_until(&mut session, |_| live.lock().held_fence.is_some());
        assert_eq!(live.lock().count(Received::FencePath(0, 1)), 3);
        assert_eq!(spread_of(&fakes, &mut session, 4), [0, 4]);
        assert_eq!(live.lock().commands, 4);

        live.lock().held_fence.take().unwrap().succeed(&[]);
        while session.outstanding() > 0 {
            assert_eq!(next(&mut session).result, Ok(0));
        }
        let target = live.lock();
        assert_eq!(
            (target.commands, target.disk[0]),
            (6 - usize::from(is_cancelled), 2)
        );
    }
}

#[test]
fn without_the_extension_a_lost_write_waits_out_its_controller() {
    const KATO: Duration = Duration::from_secs(2);
    for profile in [Profile::MINIMAL, Profile::FARBLOCK] {
        let (fakes, mut session) = connect_both(profile, |it| it.keep_alive = KATO);
        stall_a_write(&fakes[0], &mut session);
        let cut = Instant::now();
        take_down(&fakes[0]);
        assert_eq!(next(&mut session).result, Ok(0));
        assert!(cut.elapsed() > 2 * KATO);
        assert_eq!(fakes[1].lock().disk[0], 1);
    }
}

#[test]
fn a_session_starts_on_any_one_path_and_fails_with_the_errors_of_all() {
    let fakes = [(); 2].map(|()| Fake::start(Profile::GATEWAY));
    fakes.iter().for_each(take_down);
    let connect = || Session::connect(&fakes[0].url(), &options_with(&fakes[1]));
    let error = connect().unwrap_err().to_string();
    for fake in &fakes {
        assert!(
            error.contains(&format!(":{}", fake.url().port.unwrap())),
            "{error}"
        );
    }
    fakes[1].lock().refuses_connections = false;
    let mut session = connect().unwrap();
    assert_eq!(spread_of(&fakes, &mut session, 1), [0, 1]);
    fakes[0].lock().refuses_connections = false;
    run_until_paths_are(&mut session, [State::Connected; 2]);
    assert_eq!(session.monitor().counters().reconnects, 0);
}

#[test]
fn a_path_to_another_volume_is_refused_and_claims_nothing() {
    let fakes = [(); 2].map(|()| Fake::start(Profile::GATEWAY));
    let [right, wrong] = &fakes;
    wrong.lock().uuid = Uuid::from_u128(2);
    let connect = || Session::connect(&right.url(), &options_with(wrong));
    assert_eq!(connect().unwrap_err().kind(), ConnectErrorKind::WrongVolume);
    assert_eq!([right.lock().claims(), wrong.lock().claims()], [[]; 2]);

    take_down(wrong);
    let mut session = connect().unwrap();
    wrong.lock().refuses_connections = false;
    run_until(&mut session, |it| {
        let error = it.monitor().status().paths.remove(1).last_error;
        error.is_some_and(|error| error.contains("another volume"))
    });
    run_until_paths_are(&mut session, [State::Connected, State::Connecting]);
    assert_eq!(wrong.lock().claims(), []);
}
