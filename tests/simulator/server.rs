//! A machine that starts its target again whenever that has ended.

use crate::scenario::Scenario;
use crate::target::Target;
use crate::world::{self, Time, World};

pub struct Server {
    index: usize,
    pub target: Option<Target>,
    /// When a target that is down starts again.
    restart_at: Time,
}

impl Server {
    pub fn new(index: usize) -> Self {
        Self {
            index,
            target: None,
            restart_at: Time::ZERO,
        }
    }

    pub fn due(&self, world: &World) -> Option<Time> {
        (self.target.as_ref()).map_or(Some(self.restart_at), |target| target.due(world))
    }

    /// Runs what is due. Returns true if a connection has arrived, or the ANA state has changed.
    pub fn run(&mut self, scenario: &Scenario) -> bool {
        if let Some(stopped) = self.target.take_if(|target| target.has_stopped()) {
            stopped.kill();
        }
        if self.target.is_none() && world::now() >= self.restart_at {
            self.target = Some(Target::start(scenario, self.index));
        }
        (self.target.as_mut()).is_some_and(|target| target.run(scenario))
    }

    /// True if its target runs, and has no connection.
    pub fn is_idle(&self) -> bool {
        (self.target.as_ref()).is_some_and(|target| target.connections() == 0)
    }

    pub fn stop(&mut self, restart_at: Time) {
        self.target.iter_mut().for_each(Target::stop);
        self.restart_at = restart_at;
    }

    pub fn kill(&mut self, restart_at: Time) {
        if let Some(target) = self.target.take() {
            target.kill();
        }
        self.restart_at = restart_at;
    }
}
