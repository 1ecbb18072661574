//! Connects a volume with a channel on each of several threads, for a front end to serve.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crate::block::{BlockChannel, Channel, Reactor, Volume};
use crate::{ConnectError, ConnectErrorKind, Monitor, Options, Session, Url, system};

/// A thread's share of the buffers is at least this, so that requests of 1 MiB overlap in time.
const MIN_BUFFERS: usize = 4 << 20;
/// The same with FUSE over io_uring, where all of one caller's requests go to one thread.
const MIN_URING_BUFFERS: usize = 8 << 20;

/// A session on the calling thread, and further threads with a channel each.
#[derive(Debug)]
pub struct ThreadedSession {
    pub(crate) first: Session,
    pub(crate) others: Vec<IoThread>,
}

impl ThreadedSession {
    /// Connects `threads` threads, the caller's included. They share the I/O queues and the buffers
    /// of `options`, as far as each gets its minimum.
    pub fn connect(url: &Url, options: &Options, threads: u16) -> Result<Self, ConnectError> {
        let mut options = options.clone();
        options.io_queues = (options.io_queues / threads).max(1);
        let min = if options.mappable_buffers {
            MIN_URING_BUFFERS
        } else {
            MIN_BUFFERS
        };
        let share = (options.buffer_memory / usize::from(threads)).max(min);
        options.buffer_memory = options.buffer_memory.min(share);
        system::retry_while_unreachable(&options, || {
            let id = options.session_id.unwrap_or_else(system::random_session_id);
            let volume = Volume::new(url, &options, id, threads)?;
            let first = Session::start(Reactor::new()?, &volume)?;
            let others = (1..threads).map(|index| IoThread::start(index, &volume));
            let others = others.collect::<Result<_, _>>()?;
            Ok(Self {
                first: first.wait_until_connected(&volume, &options)?,
                others,
            })
        })
    }

    pub(crate) fn threads(&self) -> u16 {
        u16::try_from(1 + self.others.len()).expect("given as a u16")
    }

    /// See [`Session::monitor`].
    pub fn monitor(&self) -> Monitor {
        self.first.monitor()
    }
}

impl From<Session> for ThreadedSession {
    fn from(first: Session) -> Self {
        let others = Vec::new();
        Self { first, others }
    }
}

/// What a thread does with its channel, once that is connected.
type Task = Box<dyn FnOnce(Reactor, Channel) + Send>;

/// A thread that keeps its channel connected until it is given a task. Dropping it before that ends it.
#[derive(Debug)]
pub(crate) struct IoThread {
    pub waker: Waker,
    tasks: Option<Sender<Task>>,
    thread: Option<JoinHandle<()>>,
}

impl IoThread {
    /// Returns once the thread has opened its channel.
    fn start(index: u16, volume: &Arc<Volume>) -> Result<Self, ConnectError> {
        let (volume, (tasks, received)) = (Arc::clone(volume), mpsc::channel());
        let (report, opened) = mpsc::channel();
        let run = move || {
            let parts = Reactor::new().and_then(|it| Ok((Channel::open(&volume, &it)?, it)));
            let waker = parts.as_ref().map(|(_, reactor)| reactor.waker());
            let _ = report.send(waker.map_err(ConnectError::clone));
            if let Ok((channel, reactor)) = parts {
                await_task(channel, reactor, &received);
            }
        };
        let thread = thread::Builder::new()
            .name(format!("farblock-io{index}"))
            .spawn(run);
        let thread = thread.map_err(|error| {
            ConnectErrorKind::Local.because(format_args!("cannot start a thread: {error}"))
        })?;
        Ok(Self {
            waker: opened.recv().expect("the thread reports first")?,
            tasks: Some(tasks),
            thread: Some(thread),
        })
    }

    pub fn run<T: Send + 'static>(
        mut self,
        task: impl FnOnce(Reactor, Channel) -> T + Send + 'static,
    ) -> RunningTask<T> {
        let (report, result) = mpsc::channel();
        let task: Task = Box::new(move |reactor, channel| _ = report.send(task(reactor, channel)));
        self.tasks.take().map(|tasks| tasks.send(task));
        self.waker.wake_by_ref();
        RunningTask {
            thread: self,
            result,
        }
    }
}

impl Drop for IoThread {
    fn drop(&mut self) {
        self.tasks = None;
        self.waker.wake_by_ref();
        if let Some(Err(panic)) = self.thread.take().map(JoinHandle::join) {
            std::panic::resume_unwind(panic);
        }
    }
}

/// A thread that has been given its task.
pub(crate) struct RunningTask<T> {
    thread: IoThread,
    result: Receiver<T>,
}

impl<T> RunningTask<T> {
    /// Waits for the thread to end, and returns the task's result.
    pub fn join(self) -> T {
        drop(self.thread);
        self.result.recv().expect("the thread has run its task")
    }
}

/// Parameters are dropped in reverse order, and a reactor must go before its channel.
fn await_task(mut channel: Channel, mut reactor: Reactor, tasks: &Receiver<Task>) {
    loop {
        match tasks.try_recv() {
            Ok(task) => return task(reactor, channel),
            Err(TryRecvError::Empty) => channel.wait(&mut reactor, None),
            Err(TryRecvError::Disconnected) => return,
        }
    }
}
