//! The one life cycle of a request, on every transport and backend.
//!
//! ```text
//! accept → gate → get a buffer → fetch → execute → start → backend → complete
//!          AtGate  NeedBuffer    Fetching          Paused   AtBackend
//!                                                  Locked   NeedScratch
//! ```
//!
//! Each step calls the next, until the request has to wait in one of the [`RequestState`]s.

use std::task::Poll;
use std::{io, mem};

use farblock_common::memory::Span;
use farblock_common::platform::Token;
use farblock_common::slab::Key;
use farblock_common::wire::{
    AdminCommand, Cqe, Direction, FabricsCommand, QueueId, Sqe, Status, extents,
};
use tracing::{trace, warn};

use super::buffer_quota::BufferUse;
use super::command::{Command, Failure, INVALID_FIELD, Io, Outcome};
use super::compound::Step;
use super::connection::Connection;
use super::context::Context;
use super::fused::{self, Orphan};
use super::gate::Verdict;
use super::request::{DataBuffer, Request, RequestState};
use super::state::{Authentication, Phase};
use super::{admin, connect, ordering, reservations, validate};
use crate::auth::{AuthCommand, AuthJob, AuthResult};
use crate::backend::{BlockCompletion, IoContext};
use crate::namespace::NamespaceChannel;
use crate::token;
use crate::transport::{Data, Response};

const CONNECTED: &str = "validation lets only Connect through until the queue is connected";
const HAS_NAMESPACE: &str = "validation lets no block operation through on a discovery controller";

/// Borrows what the requests of one queue need, for one call from the event loop.
pub(super) struct Lifecycle<'a> {
    pub(super) cx: &'a mut Context,
    pub(super) queue: Key,
    pub(super) connection: &'a mut Connection,
    pub(super) namespace: &'a mut Option<NamespaceChannel>,
}

impl Lifecycle<'_> {
    pub(super) fn accept(&mut self, sqe: &Sqe, data: Result<Data, Status>) {
        let connection = &mut *self.connection;
        connection.stats().commands.increment();
        let (state, namespace) = (connection.state.as_ref(), self.namespace.as_ref());
        let validated = data.and_then(|data| {
            let max_transfer = self.cx.resources.max_transfer;
            let command = validate::validate(state, namespace, sqe, &data, max_transfer)?;
            Ok(Request::new(*sqe, command, data, self.cx.now()))
        });
        let accepted = validated.map(|request| connection.requests.insert(request));
        let orphan =
            (connection.pairing).arrive(&mut connection.requests, sqe.fuse(), accepted.ok());
        self.complete_orphan(orphan);
        let connection = &mut *self.connection;
        match accepted {
            Ok(key) => {
                let is_first = connection.requests.first(RequestState::AtGate).is_none();
                match self.check_gate(key, is_first) {
                    Verdict::Pass => self.need_buffer(key),
                    Verdict::Fail(status) => self.complete(key, Err(status.into())),
                    _ => self
                        .connection
                        .requests
                        .set_state(key, RequestState::AtGate),
                }
            }
            Err(status) => {
                trace!(parent: &connection.span, cid = sqe.id().0, ?sqe, "invalid command received");
                connection.transport.skip();
                self.respond(sqe, Err(status.into()), None);
            }
        }
    }

    /// Continues the requests that wait for the end of a pause, for a buffer or for the gate. Returns
    /// true if any could.
    pub(super) fn resume_waiting(&mut self) -> bool {
        let mut progressed = false;
        while !self.is_paused()
            && let Some(key) = self.connection.requests.dequeue(RequestState::Paused)
        {
            self.start(key);
            progressed = true;
        }
        progressed |= self.start_chunks();
        while let Some(key) = self.connection.requests.first(RequestState::NeedBuffer)
            && self.get_buffer(key, true)
        {
            self.connection.requests.dequeue(RequestState::NeedBuffer);
            self.fetch(key);
            progressed = true;
        }
        while let Some(key) = self.connection.requests.first(RequestState::AtGate)
            && let verdict @ (Verdict::Pass | Verdict::Fail(_)) = self.check_gate(key, true)
        {
            self.connection.requests.dequeue(RequestState::AtGate);
            let is_throttled = self
                .namespace
                .as_ref()
                .is_some_and(NamespaceChannel::is_throttled);
            self.connection.stats().throttled.add(is_throttled.into());
            match verdict {
                Verdict::Fail(status) => self.complete(key, Err(status.into())),
                _ => self.need_buffer(key),
            }
            progressed = true;
        }
        progressed
    }

    /// Starts the next chunk of each Compare and Copy, for as long as scratch buffers and rate limits allow.
    fn start_chunks(&mut self) -> bool {
        let (mut any, now) = (false, self.cx.now());
        while let Some(key) = self.connection.requests.first(RequestState::NeedScratch)
            && let request = &mut self.connection.requests[key]
            && let Some(compound) = &mut request.compound
            && let Some(scratch) =
                (self.connection.buffer_quota).take_scratch(compound.wanted(), now)
        {
            let namespace = self.namespace.as_mut().expect(HAS_NAMESPACE);
            if compound.is_copy()
                && request.abort.is_none()
                && let Some(start) = namespace.throttle_chunk(scratch.len() as u64, now)
            {
                self.cx.poll_at(start);
                break;
            }
            compound.lend(scratch);
            self.connection.requests.dequeue(RequestState::NeedScratch);
            self.start(key);
            any = true;
        }
        any
    }

    /// Continues the requests that no longer have to wait for a lock.
    pub(super) fn resume_locked(&mut self) {
        for _ in 0..self.connection.requests.waiting(RequestState::Locked).len() {
            let key = self.connection.requests.dequeue(RequestState::Locked);
            self.start(key.expect("a waiting request"));
        }
    }

    fn is_paused(&self) -> bool {
        self.namespace
            .as_ref()
            .is_some_and(NamespaceChannel::is_paused)
    }

    /// Only a request that `is_first` at the gate can pass it.
    fn check_gate(&mut self, key: Key, is_first: bool) -> Verdict {
        let Command::Io { io, .. } = &self.connection.requests[key].command else {
            return if is_first {
                Verdict::Pass
            } else {
                Verdict::Hold
            };
        };
        let gate = self.connection.state.as_ref().expect(CONNECTED).gate;
        gate.check(
            self.cx,
            io,
            self.namespace.as_mut().expect(HAS_NAMESPACE),
            is_first,
        )
    }

    fn need_buffer(&mut self, key: Key) {
        let requests = &self.connection.requests;
        let is_first = requests.first(RequestState::NeedBuffer).is_none();
        if self.get_buffer(key, is_first || requests[key].blocks_stream()) {
            return self.fetch(key);
        }
        self.connection.stats().buffer_stalls.increment();
        (self.connection.requests).set_state(key, RequestState::NeedBuffer);
    }

    /// Finds the memory for a request's data. Returns false if the request must wait.
    fn get_buffer(&mut self, key: Key, may_use_pool: bool) -> bool {
        let has_checksums = self.connection.has_checksums();
        let connection = &mut *self.connection;
        let request = &mut connection.requests[key];
        let len = match &request.data {
            Data::None => return true,
            Data::Received(span) | Data::Slot(span) | Data::Packed(span) => {
                request.buffer = DataBuffer::Staged(span.clone());
                return true;
            }
            &(Data::Inline(len) | Data::Remote(len)) => len,
        };
        let (transport, resources) = (&mut *connection.transport, &self.cx.resources);
        let caps = transport.caps();
        let usage = match (&request.data, request.sqe.direction()) {
            (Data::Inline(_), _) => BufferUse::Inline,
            (_, Direction::ToController) if caps.fetch_exposes => BufferUse::Exposed,
            (_, Direction::ToController)
                if self
                    .namespace
                    .as_ref()
                    .is_some_and(NamespaceChannel::is_crawling) =>
            {
                BufferUse::Throttled
            }
            _ => BufferUse::Normal,
        };
        if caps.reaches_mapping
            && usage != BufferUse::Exposed
            && !has_checksums
            && let Some(namespace) = self.namespace
            && let Some(pages) = ordering::start_in_place(namespace, request, caps.max_whole_block)
        {
            request.buffer = DataBuffer::Mapped(pages);
        } else if may_use_pool
            && let Some(buffer) = (connection.buffer_quota).take(resources, transport, len, usage)
        {
            (request.buffer, request.quota) = (DataBuffer::Staged(buffer), len);
        }
        request.buffer.span().is_some()
    }

    fn fetch(&mut self, key: Key) {
        let connection = &mut *self.connection;
        let request = &connection.requests[key];
        let is_at_host = matches!(request.data, Data::Inline(_) | Data::Remote(_));
        match request.buffer.span() {
            Some(into) if is_at_host && request.sqe.direction() == Direction::ToController => {
                let block = match (&request.buffer, &self.namespace) {
                    (DataBuffer::Mapped(_), Some(namespace)) => namespace.block_size() as usize,
                    _ => 1,
                };
                (connection.transport).fetch(key, &request.sqe, into.clone(), block);
                connection.requests.set_state(key, RequestState::Fetching);
            }
            _ => self.fetched(key, true),
        }
    }

    /// Executes a request whose data has arrived, unless a digest or checksum shows damage.
    pub(super) fn fetched(&mut self, key: Key, mut intact: bool) {
        let request = &self.connection.requests[key];
        if self.connection.has_checksums()
            && matches!(&request.command, Command::Io { io, .. } if io.has_checksum())
            && request.sqe.direction() == Direction::ToController
            && let DataBuffer::Staged(data) = &request.buffer
        {
            intact &= data.crc32() == request.sqe.checksum();
        }
        if !intact {
            warn!("{}: data arrived damaged", self.connection.handle.peer);
            self.connection.stats().checksum_errors.increment();
            return self.complete(key, Err(Status::TRANSIENT_TRANSPORT_ERROR.into()));
        }
        let outcome = self.execute(key);
        self.proceed(key, outcome);
    }

    fn execute(&mut self, key: Key) -> Result<Outcome, Failure> {
        use FabricsCommand::{AuthenticationReceive, AuthenticationSend, Connect};
        let (cx, connection) = (&mut *self.cx, &mut *self.connection);
        let request = &connection.requests[key];
        Ok(match request.command {
            Command::Io {
                io: ref io @ (Io::Reservation(_) | Io::ReservationReport),
                ..
            } => {
                reservations::execute(cx, connection.state.as_ref().expect(CONNECTED), io, request)?
            }
            Command::Io { .. } => {
                let namespace = self.namespace.as_ref().expect(HAS_NAMESPACE);
                super::io::execute(namespace, &mut connection.requests[key])?
            }
            Command::Admin(command) => {
                let _entered = connection.span.enter();
                let waiting = connection
                    .requests
                    .waiting(RequestState::AwaitingEvent)
                    .iter();
                let aers = waiting.filter(|&&other| is_aer(&connection.requests[other]));
                let state = connection.state.as_ref().expect(CONNECTED);
                admin::execute(
                    cx,
                    state,
                    &connection.transport.caps(),
                    command,
                    aers.count(),
                )?
            }
            Command::Fabrics(Connect(command)) => {
                let data = request.bytes();
                let outcome = connect::execute(cx, connection, command, &data)?;
                *self.namespace = connection.open_namespace(cx, self.queue);
                outcome
            }
            Command::Fabrics(AuthenticationSend { .. } | AuthenticationReceive { .. }) => {
                Outcome::Authenticate
            }
            Command::Fabrics(command) => {
                let _entered = connection.span.enter();
                let state = connection.state.as_mut().expect(CONNECTED);
                let outcome =
                    admin::properties::execute(cx, state, &connection.transport.caps(), command)?;
                // A controller reset drops the outstanding commands without a completion.
                while state.phase == Phase::Disabled
                    && let Some(dropped) = connection.requests.dequeue(RequestState::AwaitingEvent)
                {
                    (connection.buffer_quota).release(connection.requests.remove(dropped).quota);
                }
                outcome
            }
        })
    }

    fn proceed(&mut self, key: Key, outcome: Result<Outcome, Failure>) {
        let requests = &mut self.connection.requests;
        match outcome {
            Ok(Outcome::Backend) => self.start(key),
            Ok(Outcome::Fuse) => self.fuse(key),
            Ok(Outcome::Result(result)) => self.complete(key, Ok(result)),
            Ok(Outcome::Data(bytes)) => {
                requests[key].buffer.fill_with(&bytes);
                self.complete(key, Ok(0));
            }
            Ok(Outcome::Device) => requests.set_state(key, RequestState::AtDevice),
            Ok(Outcome::Authenticate) => requests.set_state(key, RequestState::Authenticating),
            Ok(Outcome::OpenSnapshot) => requests.set_state(key, RequestState::OpeningSnapshot),
            Ok(Outcome::Wait) => match self.poll_event(key) {
                Some(result) => self.complete(key, result.map_err(Failure::from)),
                None => (self.connection.requests).set_state(key, RequestState::AwaitingEvent),
            },
            Err(failure) => self.complete(key, Err(failure)),
        }
    }

    /// Starts a Compare and Write once both of its commands have their data.
    fn fuse(&mut self, key: Key) {
        let connection = &mut *self.connection;
        // Its partner may need this buffer.
        let request = &mut connection.requests[key];
        let data = request.bytes();
        (request.data, request.buffer) = (Data::None, DataBuffer::None);
        connection
            .buffer_quota
            .release(mem::take(&mut request.quota));
        match fused::fetched(&mut connection.requests, key, data) {
            Ok(Some(write)) => self.start(write),
            Ok(None) => {}
            Err(status) => self.complete(key, Err(status.into())),
        }
    }

    /// Starts or resumes a request's block operations, unless a lock or a pause holds it up.
    fn start(&mut self, key: Key) {
        let namespace = self.namespace.as_mut().expect(HAS_NAMESPACE);
        let requests = &mut self.connection.requests;
        match ordering::may_start(namespace, key, &mut requests[key], self.cx.now()) {
            Ok(true) if namespace.is_paused() => requests.set_state(key, RequestState::Paused),
            Ok(true) => self.submit_next(key),
            Ok(false) => requests.set_state(key, RequestState::Locked),
            Err(status) => self.complete(key, Err(status.into())),
        }
    }

    /// Submits a request's next block operation, or completes the request if it has none left.
    fn submit_next(&mut self, key: Key) {
        let namespace = self.namespace.as_mut().expect(HAS_NAMESPACE);
        let requests = &mut self.connection.requests;
        let operation = match super::io::next_step(&mut requests[key], namespace) {
            Step::Submit(operation) => operation,
            Step::NeedScratch => return requests.set_state(key, RequestState::NeedScratch),
            // A read that has lost its storage meanwhile may have returned anything.
            step @ (Step::Done | Step::Miscompare) => {
                return match (namespace.check(), step) {
                    (Ok(()), Step::Done) => self.complete(key, Ok(0)),
                    (Ok(()), _) => {
                        self.complete(key, Err(Status::COMPARE_FAILURE.permanent().into()))
                    }
                    (Err(error), _) => self.backend_failed(key, &error),
                };
            }
        };
        requests.set_state(key, RequestState::AtBackend);
        let mut io_cx = io_context(self.cx, self.queue, self.connection);
        namespace.submit(&mut io_cx, key, operation);
    }

    /// Continues the requests whose block operations have completed. Returns true if there were any.
    pub(super) fn take_backend_completions(&mut self) -> bool {
        let mut any = false;
        while let Some(BlockCompletion {
            tag,
            result,
            extents,
        }) = (self.namespace.as_mut()).and_then(NamespaceChannel::next_completion)
        {
            if let Some(map) = extents {
                self.connection.requests[tag]
                    .buffer
                    .fill_with(&extents::encode(&map));
            }
            match result {
                Ok(()) => self.submit_next(tag),
                Err(error) if super::io::falls_back(&mut self.connection.requests[tag], &error) => {
                    self.submit_next(tag);
                }
                Err(error) => self.backend_failed(tag, &error),
            }
            any = true;
        }
        any
    }

    fn backend_failed(&mut self, key: Key, error: &io::Error) {
        let name = &self.namespace.as_ref().expect(HAS_NAMESPACE).namespace.name;
        let command = &self.connection.requests[key].command;
        match command {
            Command::Io { io, .. } => warn!("{name}: {io} failed: {error}"),
            _ => warn!("{name}: the flush of a controller's shutdown failed: {error}"),
        }
        self.complete(key, Err(super::command::status_of(error).into()));
    }

    /// Continues the Advertise and Withdraw commands, in order.
    pub(super) fn change_windows(&mut self) {
        while let Some(key) = self.connection.requests.first(RequestState::AtDevice) {
            let Connection {
                transport,
                requests,
                ..
            } = &mut *self.connection;
            let (resources, command) = (&mut self.cx.resources, &requests[key].command);
            let Poll::Ready(outcome) =
                super::io::change_window(resources, &mut **transport, command)
            else {
                return;
            };
            requests.dequeue(RequestState::AtDevice);
            self.proceed(key, outcome.map_err(Failure::from));
        }
    }

    /// Sends the first waiting authentication command to the control thread, unless one is there.
    pub(super) fn start_authentication(&mut self) {
        while let Some(key) = self.connection.requests.first(RequestState::Authenticating) {
            let connection = &mut *self.connection;
            let authentication = &mut connection.state.as_mut().expect(CONNECTED).authentication;
            match mem::replace(authentication, Authentication::Running) {
                Authentication::Running => return,
                Authentication::Idle(state) => self.cx.auth_jobs.push(AuthJob {
                    thread: self.cx.thread,
                    queue: self.queue,
                    connection: connection.handle.clone(),
                    state,
                    command: auth_command(&connection.requests[key]),
                }),
                Authentication::None => {
                    *authentication = Authentication::None;
                    connection.requests.dequeue(RequestState::Authenticating);
                    self.complete(key, Err(INVALID_FIELD.into()));
                }
            }
        }
    }

    pub(super) fn authentication_done(&mut self, result: AuthResult) {
        let key = self
            .connection
            .requests
            .dequeue(RequestState::Authenticating);
        connect::authentication_stepped(self.cx, self.connection, result.state);
        let outcome = (result.response).map(|data| data.map_or(Outcome::SUCCESS, Outcome::Data));
        self.proceed(
            key.expect("the command that was sent"),
            outcome.map_err(Failure::from),
        );
    }

    /// Executes the Connect commands again that have waited for a snapshot.
    pub(super) fn repeat_connects(&mut self) {
        const WAITING: RequestState = RequestState::OpeningSnapshot;
        for _ in 0..self.connection.requests.waiting(WAITING).len() {
            let key = self.connection.requests.dequeue(WAITING);
            self.fetched(key.expect("a waiting request"), true);
        }
    }

    /// Completes the requests that no longer have to wait for an event.
    pub(super) fn poll_events(&mut self) {
        const WAITING: RequestState = RequestState::AwaitingEvent;
        for _ in 0..self.connection.requests.waiting(WAITING).len() {
            let key = self.connection.requests.dequeue(WAITING);
            let key = key.expect("a waiting request");
            match self.poll_event(key) {
                Some(result) => self.complete(key, result.map_err(Failure::from)),
                None => self.connection.requests.requeue(key),
            }
        }
    }

    /// The result of a request that waits for an event, if it has one now.
    fn poll_event(&self, key: Key) -> Option<Result<u64, Status>> {
        let Connection {
            handle,
            span,
            state,
            requests,
            ..
        } = &*self.connection;
        let (state, _entered) = (state.as_ref().expect(CONNECTED), span.enter());
        match &requests[key].command {
            &Command::Admin(command) => admin::poll(self.cx, handle, state, command),
            Command::Io { io, .. } => {
                reservations::poll(self.cx, handle, state, matches!(io, Io::Reservation(_)))
            }
            Command::Fabrics(_) => unreachable!("no Fabrics command waits for an event"),
        }
    }

    fn complete_orphan(&mut self, orphan: Option<Orphan>) {
        if let Some((key, status)) = orphan {
            self.complete(key, status.ok().map(|()| 0).map_err(Failure::from));
        }
    }

    /// Counts a request, releases its buffer quota and responds.
    fn complete(&mut self, key: Key, mut result: Result<u64, Failure>) {
        let request = self.connection.requests.remove(key);
        if request.fused.is_some() {
            let namespace = self.namespace.as_mut().expect(HAS_NAMESPACE);
            namespace.barriers.unlock(key);
            let status = result.map_or_else(|failure| failure.status, |_| Status::SUCCESS);
            let (status, orphan) = fused::end(&mut self.connection.requests, &request, status);
            self.complete_orphan(orphan);
            result = status.ok().map(|()| 0).map_err(Failure::from);
        }
        let connection = &mut *self.connection;
        connection.buffer_quota.release(request.quota);
        if request.blocks_stream() {
            connection.transport.skip();
        }
        if let (Command::Io { io, .. }, Ok(result)) = (&request.command, &mut result) {
            let latency = self.cx.resources.ring.now() - request.arrived;
            super::io::count(&connection.handle, io, &request.data, latency);
            if connection.has_checksums()
                && io.has_checksum()
                && request.sqe.direction() == Direction::ToHost
                && let Some(data) = request.buffer.span()
            {
                *result = data.crc32().into();
            }
        }
        let returns_data = result.is_ok() && request.sqe.direction() == Direction::ToHost;
        let data = request.buffer.into_span().filter(|_| returns_data);
        self.respond(&request.sqe, result, data);
    }

    fn respond(&mut self, command: &Sqe, result: Result<u64, Failure>, data: Option<Span>) {
        let connection = &mut *self.connection;
        let (status, value) = match result {
            Ok(value) => (Status::SUCCESS, value),
            Err(failure) => (failure.status, failure.result.into()),
        };
        let (queue, head) = match &mut connection.state {
            Some(state) => (state.id, state.advance_head()),
            None => (QueueId::ADMIN, 0),
        };
        let mut completion = Cqe::new(command.id(), queue, head, status, value);
        let stats = &connection.handle.stats;
        if let (Err(_), Some(state)) = (result, &connection.state) {
            state.record_error(command, &mut completion, stats);
        }
        trace!(parent: &connection.span, cid = command.id().0, %status, "command completed");
        let response = Response {
            command,
            completion,
            data,
        };
        connection.transport.respond(response, stats);
    }
}

/// What a queue's backend channel may use. Its ring operations complete to that queue.
pub(super) fn io_context<'a>(
    cx: &'a mut Context,
    queue: Key,
    connection: &'a Connection,
) -> IoContext<'a> {
    IoContext {
        ring: &mut *cx.resources.ring,
        token: Token {
            kind: token::BACKEND,
            owner: queue,
            detail: 0,
        },
        stats: connection.stats(),
    }
}

fn is_aer(request: &Request) -> bool {
    matches!(
        request.command,
        Command::Admin(AdminCommand::AsyncEventRequest)
    )
}

fn auth_command(request: &Request) -> AuthCommand {
    match request.command {
        Command::Fabrics(FabricsCommand::AuthenticationReceive { length }) => {
            AuthCommand::Receive(length)
        }
        _ => AuthCommand::Send(request.bytes()),
    }
}
