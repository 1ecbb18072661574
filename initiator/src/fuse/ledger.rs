//! Which open files have writes that are not yet durable, and which have yet to hear of a loss.
//!
//! The target reports lost writes once, to whichever flush comes first. That may be the `close` of
//! a forked child, whose result nobody reads, so the news is kept for those whom it concerns.

use std::collections::{BTreeMap, BTreeSet};

use super::abi::Handle;
use crate::Error;

/// A point in the order in which writes completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// One open file of one namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    pub namespace: u32,
    pub handle: Handle,
}

/// Who asked for a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Fsync,
    Close,
}

#[derive(Default)]
pub struct Ledger {
    now: Mark,
    /// Only files that have written are here.
    writers: BTreeMap<Opening, Writer>,
    /// Namespaces with a loss that no `fsync` has reported.
    untold: BTreeSet<u32>,
}

#[derive(Default)]
struct Writer {
    /// Its last write, unless that has been flushed.
    unflushed: Option<Mark>,
    lost_writes: bool,
    was_interrupted: bool,
}

impl Ledger {
    /// What a flush that starts now will cover.
    pub fn mark(&self) -> Mark {
        self.now
    }

    pub fn wrote(&mut self, opening: Opening) {
        self.now.0 += 1;
        let writer = self.writers.entry(opening).or_default();
        (writer.unflushed, writer.was_interrupted) = (Some(self.now), false);
    }

    pub fn must_flush_on_close(&self, opening: Opening) -> bool {
        let writer = self.writers.get(&opening);
        writer.is_some_and(|writer| writer.unflushed.is_some() || writer.lost_writes)
    }

    /// Takes in the result of a flush that began at `mark`, and gives what its caller is to hear.
    pub fn flushed(
        &mut self,
        opening: Opening,
        reason: Reason,
        mark: Mark,
        result: Result<(), Error>,
    ) -> Result<(), Error> {
        let lost = result == Err(Error::WritesLost);
        if !lost {
            result?;
        }
        for (other, writer) in &mut self.writers {
            if other.namespace == opening.namespace {
                writer.lost_writes |= lost && writer.unflushed.is_some();
                writer.unflushed.take_if(|last| *last <= mark);
            }
        }
        let writer = self.writers.get_mut(&opening);
        let is_news = match reason {
            Reason::Fsync => {
                let own = writer.is_some_and(|writer| std::mem::take(&mut writer.lost_writes));
                self.untold.remove(&opening.namespace) || own
            }
            Reason::Close => {
                self.untold.extend(lost.then_some(opening.namespace));
                writer.is_some_and(|writer| writer.lost_writes)
            }
        };
        if lost || is_news {
            Err(Error::WritesLost)
        } else {
            Ok(())
        }
    }

    /// Notes that a caller gave up waiting, and so will not want to wait for its `close` either.
    pub fn interrupted(&mut self, opening: Opening) {
        if let Some(writer) = self.writers.get_mut(&opening) {
            writer.was_interrupted = true;
        }
    }

    pub fn was_interrupted(&self, opening: Opening) -> bool {
        let writer = self.writers.get(&opening);
        writer.is_some_and(|writer| writer.was_interrupted)
    }

    pub fn release(&mut self, handle: Handle) {
        self.writers.retain(|opening, _| opening.handle != handle);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOST: Result<(), Error> = Err(Error::WritesLost);

    fn openings<const N: usize>() -> [Opening; N] {
        std::array::from_fn(|index| Opening {
            namespace: 1,
            handle: Handle(index as u64),
        })
    }

    #[test]
    fn only_a_flush_that_began_after_a_write_covers_it() {
        let (mut ledger, [early, late]) = (Ledger::default(), openings());
        ledger.wrote(early);
        let mark = ledger.mark();
        ledger.wrote(late);
        let failure = Err(Error::Disconnected);
        assert_eq!(ledger.flushed(late, Reason::Fsync, mark, failure), failure);
        assert!(ledger.must_flush_on_close(early));
        assert_eq!(ledger.flushed(late, Reason::Fsync, mark, Ok(())), Ok(()));
        assert!(!ledger.must_flush_on_close(early) && ledger.must_flush_on_close(late));
    }

    #[test]
    fn a_close_cannot_swallow_a_loss() {
        let (mut ledger, [first, second, idle]) = (Ledger::default(), openings());
        ledger.wrote(first);
        ledger.wrote(second);
        let mark = ledger.mark();
        assert_eq!(ledger.flushed(first, Reason::Close, mark, LOST), LOST);
        for opening in [idle, first, second] {
            assert_eq!(ledger.flushed(opening, Reason::Fsync, mark, Ok(())), LOST);
            assert_eq!(ledger.flushed(opening, Reason::Fsync, mark, Ok(())), Ok(()));
        }
    }
}
