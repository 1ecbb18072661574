//! An admin queue and its Keep Alive timer.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::keep_alive::KeepAlive;
use crate::fabrics::{CommandClient, ConnectParams, Result, poll_until};
use crate::memory;
use crate::reactor::Reactor;
use crate::transport::QueueIndex;

/// Connects to one controller at a time. Clones share the queue.
#[derive(Clone)]
pub(crate) struct AdminQueue {
    pub client: CommandClient,
    keep_alive: Rc<RefCell<Option<KeepAlive>>>,
}

impl AdminQueue {
    pub fn new(params: Arc<ConnectParams>, now: Instant) -> Result<Self> {
        // The statistics are discarded: Keep Alives would distort the published cost of I/O.
        let (pools, stats) = (memory::admin_pools()?, Arc::default());
        Ok(Self {
            client: CommandClient::new(params, pools, stats, now),
            keep_alive: Rc::default(),
        })
    }

    /// Starts sending Keep Alives, until the queue fails or is closed.
    pub(super) fn start_keep_alive(&self, queue: QueueIndex) {
        let (kato, now) = (self.client.params().options.keep_alive, self.client.now());
        self.keep_alive
            .replace(Some(KeepAlive::new(queue, kato, now)));
    }

    pub(super) fn stop_keep_alive(&self) {
        self.keep_alive.take();
    }

    /// Handles completions and the Keep Alive timer. `last_io_response` gives the time of the last
    /// completion on any of the controller's I/O queues.
    pub fn finish_io(
        &self,
        reactor: &mut Reactor,
        last_io_response: impl FnOnce() -> Option<Instant>,
    ) {
        let no_jobs = |_, _, _| unreachable!("jobs use I/O queues");
        let responded = self.client.finish_io(reactor, no_jobs);
        let mut keep_alive = self.keep_alive.borrow_mut();
        keep_alive.take_if(|_| self.client.queues().error().is_some());
        if let Some(keep_alive) = &mut *keep_alive {
            keep_alive.poll(&self.client, responded, last_io_response);
        }
    }

    /// The result of a Keep Alive that has completed since the last call.
    pub fn take_keep_alive_result(&self) -> Option<u64> {
        self.keep_alive.borrow_mut().as_mut()?.result.take()
    }

    pub fn deadline(&self) -> Option<Instant> {
        let keep_alive = self.keep_alive.borrow().as_ref().map(KeepAlive::deadline);
        keep_alive.into_iter().chain(self.client.deadline()).min()
    }

    /// Closes the connection, if there is one, and waits until the queue can connect again.
    pub async fn disconnect(&self) {
        self.stop_keep_alive();
        self.client.close();
        poll_until(|| self.client.try_reset().then_some(())).await;
    }
}
