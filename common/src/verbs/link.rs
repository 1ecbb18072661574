//! One connection's life: established, lost, closed and drained.

use std::time::{Duration, Instant};

use super::chain::Chain;
use super::cm::{Id, News};
use super::completions::{Completion, WorkId};
use super::queue_pair::QueuePair;
use crate::port::rdma::{Event, Happening, Loss, Receive, Result, Terms};
use crate::slab::Key;

/// How long a drain may take. Destroying the queue pair stops the device just as surely, but may
/// lose a shared receive that it had taken.
const DRAIN_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The owner has been told, and has yet to close it.
    Lost,
    /// Closed, and waiting for the queue pair to leave the shared receive queue alone.
    Leaving(Instant),
    /// Closed, and waiting for the marker.
    Flushing(Instant),
    Drained,
}

pub(super) struct Link {
    // Before `id`, so that the peer is shut out before it is told that the connection has ended.
    pub(super) queue_pair: QueuePair,
    pub(super) id: Id,
    pub(super) owner: Key,
    dialled: bool,
    state: State,
    takes_shared_receives: bool,
}

impl Link {
    pub(super) fn new(queue_pair: QueuePair, id: Id, owner: Key, dialled: bool) -> Self {
        Self {
            takes_shared_receives: queue_pair.shares_receives(),
            queue_pair,
            id,
            owner,
            dialled,
            state: State::Open,
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        !matches!(self.state, State::Open | State::Lost)
    }

    /// Whether it can be destroyed: it has drained, or has had its time.
    pub(super) fn is_done(&self, now: Instant) -> bool {
        match self.state {
            State::Open | State::Lost => false,
            State::Leaving(deadline) | State::Flushing(deadline) => now >= deadline,
            State::Drained => true,
        }
    }

    pub(super) fn establish(&self, terms: &Terms) -> Result<()> {
        let (number, shared) = (self.queue_pair.number(), self.queue_pair.shares_receives());
        if self.dialled {
            return self.id.connect(terms, number, shared);
        }
        self.queue_pair.make_ready(&self.id, Some(terms))?;
        self.id.accept(terms, number, shared)
    }

    fn tell(&self, happening: Happening, events: &mut Vec<Event>) {
        events.push(Event::Link(self.owner, happening));
    }

    pub(super) fn lose(&mut self, loss: impl FnOnce() -> Loss, events: &mut Vec<Event>) {
        if self.state == State::Open {
            self.state = State::Lost;
            self.tell(Happening::Lost(loss()), events);
        }
    }

    /// Acts on an event of the connection manager.
    pub(super) fn hear(&mut self, news: News, events: &mut Vec<Event>) {
        match news {
            _ if self.state != State::Open => {}
            News::Accepted(private_data) => {
                let ready = self.queue_pair.make_ready(&self.id, None);
                match ready.and_then(|()| self.id.confirm()) {
                    Ok(()) => self.tell(Happening::Established(private_data), events),
                    Err(error) => self.lose(|| Loss::Failed(error), events),
                }
            }
            News::Established(private_data) => {
                self.tell(Happening::Established(private_data), events)
            }
            News::Lost(loss) => self.lose(|| loss, events),
            _ => {}
        }
    }

    /// Acts on a completion, with its receive if that was a shared one. Says whether it ended the
    /// drain.
    pub(super) fn complete(
        &mut self,
        completion: Completion,
        shared: Option<Receive>,
        events: &mut Vec<Event>,
    ) -> bool {
        if completion.work == WorkId::Marker {
            self.state = State::Drained;
            return true;
        }
        // After a failure, the claims on our own queues' memory are kept until the end.
        if !completion.succeeded() || self.is_closed() {
            self.lose(|| Loss::Failed(completion.error()), events);
            events.extend(shared.map(Event::Returned));
        } else if let WorkId::Send(count) = completion.work {
            self.queue_pair.retire(count);
            self.tell(Happening::Retired(count), events);
        } else if let Some(receive) = shared.or_else(|| self.queue_pair.take_receive()) {
            let Completion { len, immediate, .. } = completion;
            self.tell(
                Happening::Received {
                    receive,
                    len,
                    immediate,
                },
                events,
            );
        }
        false
    }

    pub(super) fn close(&mut self, chain: &mut Chain) {
        self.state = match self.queue_pair.halt() {
            Ok(()) => State::Leaving(Instant::now() + DRAIN_LIMIT),
            // Nothing will be flushed, so there is nothing to wait for.
            Err(_) => State::Drained,
        };
        self.id.disconnect();
        self.flush(chain);
    }

    /// Notes `LAST_WQE_REACHED`, which can come before the link is closed.
    pub(super) fn left_shared_queue(&mut self, chain: &mut Chain) {
        self.takes_shared_receives = false;
        self.flush(chain);
    }

    /// Posts the marker, once its completion is sure to be the queue pair's last that matters.
    fn flush(&mut self, chain: &mut Chain) {
        if let State::Leaving(deadline) = self.state
            && !self.takes_shared_receives
        {
            self.state = match self.queue_pair.post_marker(chain) {
                Ok(()) => State::Flushing(deadline),
                Err(_) => State::Drained,
            };
        }
    }
}
