//! Chooses the work requests that complete a command.

use farblock_common::counters::Stats;
use farblock_common::platform::rdma::{Message, SendOp, Sge};
use farblock_common::send_queue::SendQueue;
use farblock_common::wire::bundle::CompletionBundle;
use farblock_common::wire::extensions::{Extensions, Immediate};
use farblock_common::wire::{Cqe, RemoteAddr, Sqe};
use zerocopy::IntoBytes;

use super::keyed;

pub(super) struct Responder {
    pub(super) extensions: Extensions,
    sends_with_invalidate: bool,
    /// The successes without data since the last flush.
    bundle: Option<CompletionBundle>,
}

impl Responder {
    pub(super) fn new(sends_with_invalidate: bool) -> Self {
        Self {
            extensions: Extensions::empty(),
            sends_with_invalidate,
            bundle: None,
        }
    }

    /// Queues a command's data and its completion, or keeps the completion until [`Self::flush`].
    pub(super) fn respond<T>(
        &mut self,
        command: &Sqe,
        completion: Cqe,
        from: Option<Sge>,
        sends: &mut SendQueue<T>,
        stats: &Stats,
    ) {
        let (to, invalidate) = keyed(command);
        let is_plain =
            completion.status().is_success() && completion.result() == 0 && !command.is_fabrics();
        // An immediate completion may overtake the bundle, whose SQHD must not then go back.
        if let Some(bundle) = &mut self.bundle {
            bundle.set_sq_head(completion.sq_head());
        }
        if is_plain && from.is_none() && self.extensions.contains(Extensions::COMPLETION_BUNDLES) {
            return self.add_to_bundle(completion, sends, stats);
        } else if is_plain && self.extensions.contains(Extensions::IMMEDIATE) {
            return sends.push(immediate(completion, from, to, stats), None);
        }
        // The host learns of a fused pair's outcomes in order.
        self.flush(sends, stats);
        if from.is_some() {
            let immediate = None;
            sends.push(
                SendOp::Write {
                    from,
                    to,
                    immediate,
                },
                None,
            );
        }
        let head = Message::new(completion.as_bytes());
        // A plain SEND is always allowed. Linux then posts a request of its own.
        let send = if invalidate && self.sends_with_invalidate {
            SendOp::SendAndInvalidate { head, key: to.key }
        } else {
            SendOp::Send { head, body: None }
        };
        sends.push(send, None);
    }

    fn add_to_bundle<T>(&mut self, completion: Cqe, sends: &mut SendQueue<T>, stats: &Stats) {
        let Some(bundle) = &mut self.bundle else {
            return self.bundle = Some(CompletionBundle::new(completion));
        };
        bundle.push(completion.id());
        stats.bundled_completions.increment();
        if bundle.is_full() {
            self.flush(sends, stats);
        }
    }

    /// Queues the completions that have been kept.
    pub(super) fn flush<T>(&mut self, sends: &mut SendQueue<T>, stats: &Stats) {
        let Some(bundle) = self.bundle.take() else {
            return;
        };
        let work = if bundle.further().len() == 0 && self.extensions.contains(Extensions::IMMEDIATE)
        {
            immediate(bundle.first(), None, RemoteAddr::NOWHERE, stats)
        } else {
            let head = Message::new(bundle.as_bytes());
            SendOp::Send { head, body: None }
        };
        sends.push(work, None);
    }
}

fn immediate(completion: Cqe, from: Option<Sge>, to: RemoteAddr, stats: &Stats) -> SendOp {
    stats.immediate_completions.increment();
    let (command, sq_head) = (completion.id(), completion.sq_head());
    let immediate = Some(Immediate { command, sq_head }.encode());
    SendOp::Write {
        from,
        to,
        immediate,
    }
}
