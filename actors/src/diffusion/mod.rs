//! The diffusion actor: it runs the steps that the scheduler picks, and reports each one.

pub mod scheduler;

use anyhow::Result;
use metrics::{Counter, counter};
use models::{Denoise, Diffusion, Model, Output};
use plane::{ClipProfile, Ending, Intake, Notice, Payload, Profile, RequestId, Snapshot};

use crate::runtime::{Desk, Outcomes, Runner, guarded};
use scheduler::{Status, StepScheduler};

/// The most steps that a lost replica costs a request.
const SNAPSHOT_EVERY: usize = 5;

pub(crate) struct Stepper<M> {
    model: M,
    scheduler: StepScheduler<plane::Size>,
    steps: Counter,
}

impl<M: Diffusion> Stepper<M> {
    pub fn new(model: M, stage: &str) -> Self {
        let steps = counter!("omnistage_denoise_steps_total", "stage" => stage.to_owned());
        Self { scheduler: StepScheduler::new(model.batch_cost()), model, steps }
    }

    /// A batch that fails is run again one request at a time.
    fn run(&mut self, desk: &mut Desk<M::State>, batch: &[RequestId]) -> Outcomes {
        let mut states = desk.works(batch);
        match guarded(|| self.model.step(&mut states)) {
            Ok(()) => batch.iter().zip(states).map(|(&id, state)| (id, self.commit(id, Ok(state)))).collect(),
            Err(error) if batch.len() == 1 => vec![(batch[0], self.commit(batch[0], Err(error)))],
            Err(_) => batch.chunks(1).flat_map(|alone| self.run(desk, alone)).collect(),
        }
    }

    fn commit(&mut self, id: RequestId, mut stepped: Result<&mut M::State>) -> Result<Vec<Output>> {
        if let Some(outputs) = stepped.as_mut().ok().and_then(|state| state.take_midway()) {
            return Ok(outputs);
        }
        let (state, index) = match stepped {
            Ok(state) => (Some(&*state), Ok(Some(state.course().step_index))),
            Err(error) => (None, Err(error)),
        };
        let (status, state) = match (self.scheduler.update(id, index), state) {
            (Some(Status::Failed(fault)), _) => return Err(fault.into()),
            (Some(status), Some(state)) => (status, state),
            _ => return Ok(Vec::new()),
        };
        self.steps.increment(1);
        let course = state.course();
        let (done, total) = (course.step_index as u32, course.steps as u32);
        let mut outputs = vec![Payload::Notice(Notice::Steps { done, total, skipped: state.skipped_steps() })];
        if status == Status::Completed {
            outputs.push(Payload::Conditioning { name: "latents".into(), tensor: guarded(|| state.latents())? });
            outputs.push(Payload::End(Ending::default()));
        } else if course.step_index.is_multiple_of(SNAPSHOT_EVERY) {
            outputs.insert(0, Payload::Snapshot(Snapshot { step_index: done, state: guarded(|| state.save())? }));
        }
        Ok(outputs)
    }
}

impl<M: Diffusion> Model for Stepper<M> {
    type State = M::State;

    fn profile(&self) -> Profile {
        self.model.profile()
    }

    fn clips(&self) -> Option<ClipProfile> {
        self.model.clips()
    }

    fn intake(&self) -> Intake<M::State> {
        let intake = self.model.intake();
        Box::new(move |job| intake(job).and_then(|state| scheduler::check(&state.course()).map(|()| state)))
    }

    fn warm_up(&mut self) -> Result<()> {
        self.model.warm_up()
    }
}

impl<M: Diffusion> Runner for Stepper<M> {
    type State = M::State;

    fn step(&mut self, desk: &mut Desk<M::State>, ready: &[RequestId]) -> Outcomes {
        self.scheduler.abort(|id| !desk.contains(id));
        let mut outcomes = Outcomes::new();
        for (&id, state) in ready.iter().zip(desk.works(ready)) {
            if self.scheduler.status(id).is_none() {
                outcomes.extend(self.scheduler.admit(id, state.course()).err().map(|fault| (id, Err(fault.into()))));
            }
        }
        let batch = self.scheduler.schedule(ready);
        desk.set_waiting(self.scheduler.waiting() as u32);
        if !batch.is_empty() {
            outcomes.extend(self.run(desk, &batch));
        }
        outcomes
    }
}

#[cfg(test)]
mod tests;
