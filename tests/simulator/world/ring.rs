//! A thread's ring: it routes operations to the hardware, and holds their completions.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};
use std::time::Instant;

use farblock_common::memory::Region;
use farblock_common::platform::{Completion, Fd, MAX_SEGMENTS, Op, Ring, Token};
use rustix::io::Errno;

use super::disk::{FILE, Job};
use super::{Pinned, World, release, with};

/// The ring and the token that get a completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    ring: Fd,
    token: Token,
}

/// A descriptor that can be readable.
#[derive(Default)]
pub struct Signal {
    raised: bool,
    waiting: Vec<Caller>,
}

#[derive(Default)]
pub struct State {
    /// Pushed, and not yet submitted.
    queued: Vec<super::Action>,
    /// Done, and not yet collected.
    done: Vec<Completion>,
    collected: VecDeque<Completion>,
    woken: Arc<WakeFlag>,
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub struct FakeRing(Fd);

impl FakeRing {
    pub fn new() -> Self {
        with(|world| {
            let name = world.name();
            world.rings.insert(name, State::default());
            Self(name)
        })
    }

    pub fn name(&self) -> Fd {
        self.0
    }

    fn caller(&self, token: Token) -> Caller {
        Caller {
            ring: self.0,
            token,
        }
    }

    fn queue(&self, start: impl FnOnce(&mut World) + 'static) {
        with(|world| world.ring(self.0).queued.push(Box::new(start)));
    }

    fn queue_job(&self, caller: Caller, file: Fd, job: Job) {
        assert_eq!(file, FILE, "disk I/O on something else than the image");
        self.queue(move |world| world.start_job(caller, job));
    }
}

impl Ring for FakeRing {
    fn now(&self) -> Instant {
        with(|world| world.instant())
    }

    fn push(&mut self, token: Token, op: Op<'_>) {
        let caller = self.caller(token);
        let pin = |span| with(|world| Pinned::new(span, &world.disk));
        match op {
            Op::Connect { socket, .. } => self.queue(move |world| world.connect(caller, socket)),
            Op::Receive { socket, into } => {
                assert!(into.len() <= MAX_SEGMENTS, "too many segments");
                let into = into.to_vec();
                self.queue(move |world| world.receive(caller, socket, into));
            }
            Op::Send { socket, from } => {
                assert!(from.len() <= MAX_SEGMENTS, "too many segments");
                let from = from.to_vec();
                self.queue(move |world| world.send(caller, socket, from));
            }
            Op::Read {
                file, offset, into, ..
            } => self.queue_job(caller, file, Job::Read(offset, into)),
            Op::Write {
                file, offset, from, ..
            } => {
                self.queue_job(caller, file, Job::Write(offset, pin(from)));
            }
            Op::Sync { file } => self.queue_job(caller, file, Job::Sync(Vec::new())),
            Op::Fallocate { file, range, .. } => self.queue_job(caller, file, Job::Erase(range)),
            Op::Readable(descriptor) => self.queue(move |world| world.watch(caller, descriptor)),
            Op::FuseRegister(_) | Op::FuseCommitAndFetch { .. } | Op::Ublk { .. } => {
                unreachable!("no front end runs")
            }
        }
    }

    /// The disk ignores it, as a real one may.
    fn cancel(&mut self, token: Token) {
        let caller = self.caller(token);
        self.queue(move |world| {
            let mut cancelled = world.cancel_on_sockets(caller);
            for signal in world.signals.values_mut() {
                cancelled += signal.waiting.extract_if(.., |&mut c| c == caller).count();
            }
            for _ in 0..cancelled {
                world.complete(caller, Err(Errno::CANCELED));
            }
        });
    }

    fn has_queued(&mut self) -> bool {
        with(|world| !world.ring(self.0).queued.is_empty())
    }

    fn submit(&mut self) {
        with(|world| world.call().enter(self.0));
    }

    fn pop(&mut self) -> Option<Completion> {
        with(|world| world.ring(self.0).collected.pop_front())
    }

    fn sleep(&mut self, _: Instant) -> bool {
        panic!("an event loop blocked its thread");
    }

    fn waker(&self) -> Waker {
        with(|world| Arc::clone(&world.ring(self.0).woken).into())
    }

    fn woken(&mut self) -> bool {
        with(|world| world.ring(self.0).woken.0.swap(false, Relaxed))
    }

    fn register(&mut self, _: &Region) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for FakeRing {
    fn drop(&mut self) {
        release(|world| drop(world.rings.remove(&self.0)));
    }
}

impl World {
    /// Starts what is queued and collects what is done, as a thread does on its way to sleep too.
    pub fn enter(&mut self, ring: Fd) {
        for start in std::mem::take(&mut self.ring(ring).queued) {
            start(self);
        }
        let ring = self.ring(ring);
        ring.collected.extend(ring.done.drain(..));
    }

    /// Whether a sleep in this ring is over.
    pub fn has_events(&self, ring: Fd) -> bool {
        let ring = &self.rings[&ring];
        !ring.done.is_empty() || !ring.collected.is_empty() || ring.woken.0.load(Relaxed)
    }

    pub(super) fn complete(&mut self, caller: Caller, result: Result<usize, Errno>) {
        if let Some(ring) = self.rings.get_mut(&caller.ring) {
            ring.done.push(Completion {
                token: caller.token,
                result: result.map_err(Into::into),
            });
        }
    }

    pub(super) fn new_signal(&mut self) -> Fd {
        let name = self.name();
        self.signals.insert(name, Signal::default());
        name
    }

    pub(super) fn is_readable(&self, descriptor: Fd) -> bool {
        self.signals[&descriptor].raised
    }

    pub(super) fn set_readable(&mut self, descriptor: Fd, raised: bool) {
        if let Some(signal) = self.signals.get_mut(&descriptor) {
            signal.raised = raised;
            if raised {
                for caller in std::mem::take(&mut signal.waiting) {
                    self.complete(caller, Ok(1));
                }
            }
        }
    }

    /// A poll that has started outlives its descriptor, and then ends only when it is cancelled.
    pub(super) fn close_signal(&mut self, descriptor: Fd) {
        if let Some(signal) = self.signals.remove(&descriptor)
            && !signal.waiting.is_empty()
        {
            let orphan = self.name();
            self.signals.insert(orphan, signal);
        }
    }

    fn watch(&mut self, caller: Caller, descriptor: Fd) {
        let signal = self.signals.get_mut(&descriptor);
        let signal = signal.expect("a descriptor was closed before its poll was submitted");
        signal.waiting.push(caller);
        let raised = signal.raised;
        self.set_readable(descriptor, raised);
    }

    fn ring(&mut self, name: Fd) -> &mut State {
        self.rings.get_mut(&name).expect("an open ring")
    }
}
