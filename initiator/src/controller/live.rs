//! A controller whose I/O queues are connected: keeps an AER outstanding, surveys the volume again
//! after each event, and fences other paths.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use farblock_common::wire::{AdminCommand, AnaState, AsyncEvent};

use super::backoff::Backoff;
use super::fencer::Fencer;
use super::survey::Surveyor;
use crate::admin::EnabledController;
use crate::fabrics::{AwaitedCommand, Result, Task};
use crate::volume::{Association, Survey, Volume};

pub(super) struct LiveController {
    pub controller: Rc<EnabledController>,
    pub association: Arc<Association>,
    volume: Arc<Volume>,
    events: Events,
    survey: Option<Task<Result<Survey>>>,
    /// When to survey the volume without an event.
    survey_due: Option<Instant>,
    backoff: Backoff,
    fencer: Fencer,
}

#[derive(Clone, Copy)]
enum Events {
    Disabled,
    Awaiting(AwaitedCommand),
    /// The event waits for the next survey.
    Received(AsyncEvent),
    /// A survey reads the event's log page, and the next AER follows it.
    Masked,
}

impl LiveController {
    pub fn new(
        volume: &Arc<Volume>,
        controller: EnabledController,
        association: Arc<Association>,
        sends_notices: bool,
    ) -> Self {
        let mut live = Self {
            controller: Rc::new(controller),
            backoff: Backoff::new(volume.session_id(), association.id.path),
            association,
            volume: Arc::clone(volume),
            events: Events::Disabled,
            survey: None,
            survey_due: None,
            fencer: Fencer::default(),
        };
        if sends_notices {
            live.submit_aer();
        }
        live
    }

    /// Submits an Asynchronous Event Request (NVMe Base 2.0, section 5.2).
    fn submit_aer(&mut self) {
        self.events = match self.controller.client().check() {
            Ok(()) => Events::Awaiting(self.controller.submit(AdminCommand::AsyncEventRequest)),
            Err(_) => Events::Disabled,
        };
    }

    /// True if a namespace waits for an ANA state that no notice may announce. The Change state is
    /// polled, where Linux resets the controller after ANATT.
    pub fn must_poll(&self, survey: &Survey) -> bool {
        let has_notices =
            self.controller.has_ana_notices() && !matches!(self.events, Events::Disabled);
        let mut states = survey.namespaces.iter().filter_map(|info| info.ana_state);
        states.any(|state| state == AnaState::Change || !(state.is_usable() || has_notices))
    }

    /// Acts on a change of the volume's state.
    pub fn notify(&mut self, now: Instant) {
        self.fencer.notify(now);
        if (self.volume.lock().path(self.association.id.path)).take_survey_request() {
            self.survey_due = Some(now);
        }
    }

    /// Surveys again: at once the first time, and then after growing delays.
    pub fn survey_again(&mut self, now: Instant) {
        let due = now + self.backoff.next_delay();
        self.survey_due = self.survey_due.into_iter().chain([due]).min();
    }

    /// Records that a survey has left nothing to wait for.
    pub fn survey_succeeded(&mut self) {
        self.backoff.reset();
    }

    pub fn deadline(&self) -> Option<Instant> {
        let survey = self.survey_due.filter(|_| self.survey.is_none());
        survey.into_iter().chain(self.fencer.deadline()).min()
    }

    /// Returns a survey when it ends, or the error with which the controller was lost.
    pub fn poll(&mut self, now: Instant) -> Result<Option<Survey>> {
        let client = self.controller.client();
        client.check()?;
        self.fencer
            .poll(&self.volume, &self.association, &self.controller)?;
        if let Events::Awaiting(aer) = self.events
            && let Some(response) = client.take_response(aer)
        {
            self.events = match response.status.ok() {
                Ok(()) => Events::Received(AsyncEvent::decode(response.dw0())),
                // Another AER would fail in the same way.
                Err(_) => Events::Disabled,
            };
            self.survey_due = Some(now);
        }
        if self.survey.is_none() && self.survey_due.take_if(|due| *due <= now).is_some() {
            self.start_survey();
        }
        let survey = self.survey.as_mut().and_then(Task::poll).transpose()?;
        if survey.is_some() {
            self.survey = None;
            if let Events::Masked = self.events {
                self.submit_aer();
            }
        }
        Ok(survey)
    }

    fn start_survey(&mut self) {
        let mut event = None;
        if let Events::Received(received) = self.events {
            (event, self.events) = (Some(received), Events::Masked);
        }
        let (volume, controller) = (Arc::clone(&self.volume), Rc::clone(&self.controller));
        let (id, extensions) = (self.association.id, self.association.controller.extensions);
        self.survey = Some(Task::new(async move {
            let surveyor = Surveyor {
                volume: &volume,
                id,
                controller: &controller,
                extensions,
            };
            surveyor.resurvey(event).await
        }));
    }
}
