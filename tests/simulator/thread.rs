//! Runs an engine as its thread would, waking it for nothing but what wakes a real one.

use std::time::{Duration, Instant};

use farblock_common::pace::{Engine, Pace, Pacer};
use farblock_common::port::{Descriptor, Ring};

use crate::scenario::Sabotage;
use crate::world::{self, FakeRing, Time, World};

/// The longest that a runnable thread waits for a processor.
const TIME_SLICE: Duration = Duration::from_micros(40);

pub struct Thread {
    ring: Descriptor,
    pacer: Pacer,
    /// When it runs next, unless it is asleep and its ring has news before that.
    due: Time,
    asleep: bool,
    frozen_until: Time,
    sabotage: Option<Sabotage>,
}

/// An engine that finds no work once it is armed, as if the pacer did not look again.
struct Careless<'a, E> {
    engine: &'a mut E,
    armed: bool,
}

impl<E: Engine> Engine for Careless<'_, E> {
    fn turn(&mut self) -> bool {
        !self.armed && self.engine.turn()
    }

    fn arm(&mut self) {
        self.armed = true;
        self.engine.arm();
    }

    fn deadline(&self) -> Instant {
        self.engine.deadline()
    }

    fn ring(&mut self) -> &mut dyn Ring {
        self.engine.ring()
    }
}

impl Thread {
    pub fn new(ring: &FakeRing, sabotage: Option<Sabotage>) -> Self {
        let patience = world::with(|world| TIME_SLICE * world.rng.u32(..3));
        Self {
            ring: ring.name(),
            pacer: Pacer::new(patience),
            due: Time::ZERO,
            asleep: false,
            frozen_until: Time::ZERO,
            sabotage,
        }
    }

    pub fn due(&self, world: &World) -> Time {
        if self.asleep && world.has_news(self.ring) {
            self.frozen_until
        } else {
            self.due.max(self.frozen_until)
        }
    }

    /// Takes a step if one is due, and says whether it was.
    pub fn run(&mut self, engine: &mut impl Engine) -> bool {
        if world::with(|world| self.due(world) > world.now) {
            return false;
        }
        if self.asleep {
            world::with(|world| world.enter(self.ring));
        }
        let pace = if self.sabotage == Some(Sabotage::SecondPoll) {
            let armed = false;
            self.pacer.step(&mut Careless { engine, armed })
        } else {
            self.pacer.step(engine)
        };
        self.asleep = matches!(pace, Pace::Sleep(_));
        self.due = world::with(|world| match pace {
            Pace::Busy => world.now + world.up_to(TIME_SLICE),
            Pace::Poll => world.now + TIME_SLICE,
            Pace::Sleep(until) => {
                world.enter(self.ring);
                world.time_of(until)
            }
        });
        true
    }

    /// Ends its sleep by then.
    pub fn wake_at(&mut self, time: Time) {
        self.due = self.due.min(time);
    }

    /// As SIGSTOP does.
    pub fn freeze_until(&mut self, time: Time) {
        self.frozen_until = self.frozen_until.max(time);
    }
}
