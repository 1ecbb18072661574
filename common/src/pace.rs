//! When a thread polls and when it sleeps.

use std::time::{Duration, Instant};

use crate::port::Ring;

/// The longest that a thread polls for work before it sleeps, unless FARBLOCK_POLL_US says otherwise.
const DEFAULT_PATIENCE: Duration = Duration::from_micros(100);

/// A yield that takes this long gave the core to a thread that uses whole time slices. A sleeper is
/// woken ahead of such threads, and one that yields queues behind them.
const LOST_SLICE: Duration = Duration::from_millis(1);
/// So polling then stops for a while, which grows by this factor each time that it happens again
/// at once. A passing thread thus costs little polling, and a lasting one few slices.
const ABSTINENCE_GROWTH: u32 = 4;
const LONGEST_ABSTINENCE: Duration = Duration::from_secs(1);
/// How soon after an abstinence is at once.
const PROBATION: Duration = Duration::from_millis(10);

/// One thread's event loop.
pub trait Engine {
    /// Does what can be done without waiting, and says whether there was anything.
    fn turn(&mut self) -> bool;

    /// Asks each completion queue to end the coming sleep at its next completion.
    fn arm(&mut self);

    /// When a turn is due even if nothing happens.
    fn deadline(&self) -> Instant;

    /// The ring that the thread sleeps in.
    fn ring(&mut self) -> &mut dyn Ring;
}

/// What a thread does after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// There was work: step again.
    Busy,
    /// There was none, but some is likely soon: let others run, then step again.
    Poll,
    /// Sleep in the ring until then.
    Sleep(Instant),
}

/// Polls for as long as polling has lately paid off, and otherwise sleeps.
#[derive(Debug)]
pub struct Pacer {
    most: Duration,
    patience: Duration,
    idle_since: Option<Instant>,
    crowded_until: Option<Instant>,
    abstinence: Duration,
}

impl Pacer {
    /// A pacer that never polls for longer than `most`.
    pub fn new(most: Duration) -> Self {
        Self {
            most,
            patience: most,
            idle_since: None,
            crowded_until: None,
            abstinence: Duration::ZERO,
        }
    }

    /// A pacer whose limit FARBLOCK_POLL_US may set.
    pub fn from_environment() -> Self {
        let micros = std::env::var("FARBLOCK_POLL_US")
            .ok()
            .and_then(|text| text.parse().ok());
        Self::new(micros.map_or(DEFAULT_PATIENCE, Duration::from_micros))
    }

    /// Gives the engine a turn, and says what to do next.
    pub fn step(&mut self, engine: &mut impl Engine) -> Pace {
        if engine.turn() {
            return self.found_work(engine);
        }
        let now = engine.ring().now();
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle < self.patience && self.crowded_until.is_none_or(|until| until <= now) {
            return Pace::Poll;
        }
        engine.arm();
        // A completion that came after the last poll and before arming wakes nobody.
        if engine.turn() {
            return self.found_work(engine);
        }
        Pace::Sleep(engine.deadline())
    }

    /// Takes a step and does as it says, sleeping until `limit` at the latest.
    pub fn run(&mut self, engine: &mut impl Engine, limit: Option<Instant>) -> Pace {
        let pace = self.step(engine);
        match pace {
            Pace::Busy => {}
            Pace::Poll => self.give_way(engine.ring()),
            Pace::Sleep(until) => engine
                .ring()
                .sleep(limit.map_or(until, |limit| limit.min(until))),
        }
        pace
    }

    /// On a small machine, the thread that we wait for may need this very core.
    fn give_way(&mut self, ring: &dyn Ring) {
        let before = ring.now();
        std::thread::yield_now();
        self.yielded(before, ring.now());
    }

    fn yielded(&mut self, before: Instant, after: Instant) {
        if after - before < LOST_SLICE {
            return;
        }
        self.abstinence = match self.crowded_until {
            Some(until) if before < until + PROBATION => self.abstinence * ABSTINENCE_GROWTH,
            _ => LOST_SLICE,
        }
        .min(LONGEST_ABSTINENCE);
        self.crowded_until = Some(after + self.abstinence);
    }

    fn found_work(&mut self, engine: &mut impl Engine) -> Pace {
        if let Some(since) = self.idle_since.take() {
            let worth_polling = engine.ring().now() - since < self.most;
            self.patience = if worth_polling {
                self.most
            } else {
                self.patience / 2
            };
        }
        Pace::Busy
    }
}

/// Work that gives way to a thread's I/O, though not for long.
///
/// Reading the event that woke a thread takes system calls, and its completions need none.
#[derive(Debug, Default)]
pub struct Chore {
    /// The turns that it may yet wait, if it is to be done.
    grace: Option<u8>,
}

impl Chore {
    const GRACE: u8 = 8;

    /// Notes that it is to be done.
    pub fn raise(&mut self) {
        self.grace.get_or_insert(Self::GRACE);
    }

    /// Says, once, that it must be done at the end of this turn.
    pub fn is_due(&mut self, busy: bool) -> bool {
        let Some(grace) = self.grace.take() else {
            return false;
        };
        self.grace = grace.checked_sub(1).filter(|_| busy);
        self.grace.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long a pacer abstains after each of many lost slices, if it polls so long in between.
    fn abstinences(between: Duration) -> [u128; 7] {
        let (mut pacer, mut now) = (Pacer::new(DEFAULT_PATIENCE), Instant::now());
        std::array::from_fn(|_| {
            let after = now + 3 * LOST_SLICE;
            pacer.yielded(now, after);
            let until = pacer.crowded_until.unwrap();
            now = until + between;
            (until - after).as_millis()
        })
    }

    #[test]
    fn a_chore_waits_for_a_lull_but_not_for_ever() {
        let mut chore = Chore::default();
        chore.raise();
        let lull = [true, false, false].map(|busy| chore.is_due(busy));
        assert_eq!(lull, [false, true, false]);
        chore.raise();
        let waited = (0..100).position(|_| chore.is_due(true));
        assert_eq!(waited, Some(Chore::GRACE.into()));
    }

    #[test]
    fn only_a_lasting_crowd_stops_polling_for_long() {
        assert_eq!(abstinences(Duration::ZERO), [1, 4, 16, 64, 256, 1000, 1000]);
        assert_eq!(abstinences(PROBATION), [1; 7]);
    }
}
