//! For the simulator: a session over another ring and network, driven without blocking.
//!
//! This module is internal, and promises no stable interface.

use std::num::NonZero;

use farblock_common::platform::{Network, Ring};
use uuid::Uuid;

use crate::block::{BlockChannel, Reactor, Volume};
use crate::{ConnectError, Error, Options, Session, Url};

/// A session that connects as it is polled. The URL's host should be a literal address, and the
/// seed should differ from that of the host's other sessions.
pub fn start(
    ring: Box<dyn Ring>,
    network: Box<dyn Network>,
    url: &Url,
    options: &Options,
    seed: u64,
) -> Result<Session, ConnectError> {
    let (session_id, instance) = (Uuid::from_u64_pair(seed, !seed), NonZero::<u64>::MIN | seed);
    let volume = Volume::with_instance(url, options, session_id, instance, 1)?;
    Session::start(Reactor::with_platform(ring, network), &volume)
}

/// Why the first connection failed. The session then closes.
pub fn connect_error(session: &mut Session) -> Option<ConnectError> {
    session.channel().volume().connect_error()
}

/// Starts what [`Session::close`] does. Poll the session until its state is closed.
pub fn begin_close(session: &mut Session) {
    session.channel().begin_close();
}

/// What [`Session::close`] would have returned.
pub fn close_result(session: &mut Session) -> Result<(), Error> {
    session.channel().close_result()
}

/// Makes reconnecting neither fence the lost controller nor wait for its KATO, which loses data.
pub fn skip_fence(session: &mut Session) {
    session.channel().volume().lock().skip_fence = true;
}

/// Makes the writes of a lost path go to another without a fence, which loses data.
pub fn skip_path_fence(session: &mut Session) {
    session.channel().volume().lock().skip_path_fence = true;
}
