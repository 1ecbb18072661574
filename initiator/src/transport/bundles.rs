//! The bundles extension: packs commands without in-capsule data into shared SENDs.

use farblock_common::counters::Stats;
use farblock_common::platform::rdma::{Message, SendOp, Sge};
use farblock_common::send_queue::SendQueue;
use farblock_common::wire::Sqe;
use zerocopy::IntoBytes;

/// Larger bundles gain little, and delay the target's start on the first command.
const MAX_COMMANDS: usize = 16;
/// The first command is sent like a single one. The others are sent from one of this many buffers.
const BUFFERS: usize = 32;
const BUFFER_SIZE: usize = (MAX_COMMANDS - 1) * Sqe::SIZE;

pub(super) struct Bundler {
    pending: Vec<Sqe>,
    /// The buffers, which are used round-robin.
    memory: Sge,
    next: usize,
    /// By buffer, the number of the SEND that last used it.
    last_sends: [u64; BUFFERS],
}

impl Bundler {
    /// The size of the registered memory that a bundler needs.
    pub const MEMORY: usize = BUFFERS * BUFFER_SIZE;

    pub fn new(memory: Sge) -> Self {
        Self {
            pending: Vec::with_capacity(MAX_COMMANDS),
            memory,
            next: 0,
            last_sends: [0; BUFFERS],
        }
    }

    pub fn push<T>(&mut self, command: Sqe, sends: &mut SendQueue<T>, stats: &Stats) {
        self.pending.push(command);
        // Until its SEND has completed, the device may read a buffer. One command alone needs none.
        if self.pending.len() == MAX_COMMANDS || sends.retired() < self.last_sends[self.next] {
            self.flush(sends, stats);
        }
    }

    /// Queues one SEND with the pending commands.
    pub fn flush<T>(&mut self, sends: &mut SendQueue<T>, stats: &Stats) {
        let Some((first, rest)) = self.pending.split_first() else {
            return;
        };
        let body = (!rest.is_empty()).then(|| {
            let (mut buffer, start) = (self.memory.clone(), self.next * BUFFER_SIZE);
            buffer.span.narrow(start..start + size_of_val(rest));
            buffer.span.write(0, rest.as_bytes());
            self.last_sends[self.next] = sends.pushed() + 1;
            self.next = (self.next + 1) % BUFFERS;
            buffer
        });
        let head = Message::new(first.as_bytes());
        sends.push(SendOp::Send { head, body }, None);
        stats.bundled_commands.add(rest.len());
        self.pending.clear();
    }
}

#[cfg(test)]
mod tests {
    use farblock_common::memory::Region;
    use farblock_common::platform::rdma::{LocalKey, QpId};

    use super::*;

    #[test]
    fn a_buffer_is_not_reused_until_its_send_has_completed() {
        let span = Region::anonymous(Bundler::MEMORY)
            .unwrap()
            .span(0..Bundler::MEMORY);
        let key = LocalKey(0);
        let (mut bundler, stats) = (Bundler::new(Sge { span, key }), Stats::default());
        let mut sends = SendQueue::<()>::new(QpId(0.into()), 1);
        let mut sends_for_two_commands = |completed| {
            sends.retire(completed);
            let before = sends.pushed();
            (0..2).for_each(|_| bundler.push(Sqe::default(), &mut sends, &stats));
            bundler.flush(&mut sends, &stats);
            sends.pushed() - before
        };
        assert_eq!([0; BUFFERS].map(&mut sends_for_two_commands), [1; BUFFERS]);
        assert_eq!([0, 1, 1].map(sends_for_two_commands), [2, 1, 2]);
    }
}
