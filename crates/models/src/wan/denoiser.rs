//! From prompt embeddings to latents, one step at a time: guidance, the choice of transformer, and the solver.

use anyhow::{Result, ensure};
use compute::{Noise, Placement, Precision};
use tch::{Kind, Tensor};

use super::skipping::Residuals;
use super::solver::SolverState;
use super::transformer::{Text, Transformer};
use super::{Config, Plan, TEXT_ROWS, load_part};
use crate::Spec;

pub struct Denoiser {
    pub(super) transformers: Vec<Transformer>,
    /// The most tokens in a pass that several prompts share.
    pub(super) batch_tokens: u64,
    text_width: i64,
    placement: Placement,
}

/// One request, between two steps.
pub struct Denoising {
    plan: Plan,
    step: usize,
    solver: SolverState,
    /// Only the `fast` preset keeps them.
    residuals: Option<Residuals>,
    /// On the device, so that a step copies nothing to it.
    timesteps: Tensor,
    /// The prompt's, then the negative prompt's if the request is guided.
    embeddings: Vec<Tensor>,
    /// The embeddings as the transformer `reader` has read them.
    texts: Vec<Text>,
    reader: Option<usize>,
}

impl Denoiser {
    pub fn load(spec: &Spec, config: &Config) -> Result<Self> {
        let parts = config.index.transformers().iter().zip(&config.transformers);
        let transformers =
            parts.map(|(part, config)| load_part(spec, part, &[], |weights| Transformer::new(config, weights)));
        let transformers = transformers.collect::<Result<_>>()?;
        // Past this a pass keeps the device busy, and sharing it would only delay each request.
        let batch_tokens = if spec.placement.device.is_cuda() { 32_768 } else { 2048 };
        Ok(Self { transformers, batch_tokens, text_width: config.text_width(), placement: spec.placement })
    }

    /// Starts from the seed's noise. `embeddings` are the prompt's, then the negative prompt's if the plan is guided.
    pub fn begin(&self, plan: Plan, embeddings: &[Tensor]) -> Result<Denoising> {
        let noise = Noise::new(plan.seed).normal(&plan.latent_shape).to(self.placement.device);
        self.resume(plan, embeddings, 0, &SolverState::start(&noise).0)
    }

    /// Goes on from what [`Denoising::save`] gave after `step` steps, to the same bits.
    pub fn resume(&self, plan: Plan, embeddings: &[Tensor], step: usize, saved: &Tensor) -> Result<Denoising> {
        ensure!(step < plan.steps(), "cannot start at step {step} of {}", plan.steps());
        let parts = if step == 0 { SolverState::PARTS } else { plan.saved_parts() };
        let shape = [&[parts], &plan.latent_shape[..]].concat();
        ensure!(saved.size() == shape && saved.kind() == Kind::Float, "the solver state must be f32 {shape:?}");
        let (prompts, width) = (1 + usize::from(plan.is_guided()), self.text_width);
        let fits = |text: &Tensor| matches!(text.size()[..], [1..=TEXT_ROWS, found] if found == width);
        ensure!(
            embeddings.len() == prompts && embeddings.iter().all(fits),
            "the request needs {prompts} embeddings of 1 to {TEXT_ROWS} rows of {width}"
        );
        let mut saved = saved.to(self.placement.device).split(SolverState::PARTS, 0);
        Ok(Denoising {
            step,
            residuals: saved.get(1).map(Residuals::restore),
            solver: SolverState(saved.remove(0)),
            timesteps: Tensor::from_slice(&plan.schedule.timesteps).to(self.placement.device),
            embeddings: embeddings.iter().map(|text| self.placement.activation(text)).collect(),
            texts: Vec::new(),
            reader: None,
            plan,
        })
    }

    /// Advances requests of one size by a step each. If it fails or panics none has advanced, so the caller can run
    /// them again one at a time.
    pub fn step(&self, batch: &mut [&mut Denoising]) -> Result<()> {
        ensure!(batch.iter().all(|request| request.plan.size == batch[0].plan.size), "a batch must have one size");
        ensure!(batch.iter().all(|request| !request.is_done()), "a request has no step left");
        let predictions = self.predict(batch);
        let advanced: Vec<_> =
            batch.iter().zip(&predictions).map(|(request, branches)| request.next_state(branches)).collect();
        batch.iter_mut().zip(advanced).for_each(|(request, state)| request.commit(state));
        Ok(())
    }

    /// Each request's velocities: one for each of its prompts, or none if it skips the step.
    pub(super) fn predict(&self, batch: &mut [&mut Denoising]) -> Vec<Vec<Tensor>> {
        batch.iter_mut().for_each(|request| self.read(request, request.step));
        let running = batch.iter().enumerate().filter(|(_, request)| !request.skips());
        let mut rows: Vec<_> =
            running.flat_map(|(index, request)| request.texts.iter().map(move |text| (index, text))).collect();
        let mut predictions: Vec<_> = batch.iter().map(|_| Vec::new()).collect();
        while let Some(&(first, _)) = rows.first() {
            let pass_of = |index: usize| batch[index].pass_at(batch[index].step);
            let room = (self.batch_tokens / batch[first].plan.pass_tokens()).max(1) as usize;
            let alike = rows.extract_if(.., |&mut (index, _)| pass_of(index) == pass_of(first));
            let (owners, texts): (Vec<_>, Vec<_>) = alike.take(room).unzip();
            let stack = |part: fn(&Denoising) -> Tensor| {
                Tensor::stack(&owners.iter().map(|&index| part(batch[index])).collect::<Vec<_>>(), 0)
            };
            let (latents, timesteps) =
                (stack(Denoising::current), stack(|request| request.timesteps.get(request.step as i64)));
            let (transformer, precision) = pass_of(first);
            let velocities = self.transformers[transformer].forward(&latents, &timesteps, &texts, precision);
            owners.iter().zip(velocities.unbind(0)).for_each(|(&index, velocity)| predictions[index].push(velocity));
        }
        predictions
    }

    /// The velocity for one of a request's prompts, at any step and latents.
    pub fn predict_branch(&self, request: &mut Denoising, branch: usize, step: usize, latents: &Tensor) -> Tensor {
        self.read(request, step);
        let ((transformer, precision), latents) = (request.pass_at(step), latents.to(self.placement.device));
        let (timestep, text) = (request.timesteps.narrow(0, step as i64, 1), &request.texts[branch]);
        self.transformers[transformer].forward(&latents.unsqueeze(0), &timestep, &[text], precision).get(0)
    }

    fn read(&self, request: &mut Denoising, step: usize) {
        let index = request.plan.transformer_at(step);
        if request.reader != Some(index) {
            request.texts = request.embeddings.iter().map(|text| self.transformers[index].read(text)).collect();
            request.reader = Some(index);
        }
    }
}

impl Denoising {
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// How many steps are done.
    pub fn step_index(&self) -> usize {
        self.step
    }

    /// How many of them the step cache has served.
    pub fn skipped_steps(&self) -> u32 {
        self.residuals.as_ref().map_or(0, |residuals| residuals.skipped)
    }

    pub fn is_done(&self) -> bool {
        self.step == self.plan.steps()
    }

    /// The solver's state and then the step cache's, f32 `[parts, channels, frames, height, width]` on the device.
    /// Later steps do not change it.
    pub fn save(&self) -> Tensor {
        match &self.residuals {
            Some(residuals) => Tensor::cat(&[&self.solver.0, &residuals.save()], 0),
            None => self.solver.0.shallow_clone(),
        }
    }

    /// What the next step starts from.
    pub fn current(&self) -> Tensor {
        self.solver.latents()
    }

    /// The result, f32 `[channels, frames, height, width]` on the device. This waits for the device.
    pub fn latents(&self) -> Result<Tensor> {
        ensure!(self.is_done(), "only {} of {} steps are done", self.step, self.plan.steps());
        let latents = self.current().copy();
        ensure!(bool::try_from(latents.isfinite().all())?, "denoising gave latents that are not finite");
        Ok(latents)
    }

    /// Whether the step cache serves the next step. One transformer's residual never stands for the other's.
    pub fn skips(&self) -> bool {
        self.residuals.as_ref().zip(self.plan.skipping).is_some_and(|(residuals, skipping)| {
            self.plan.transformer_at(residuals.step) == self.plan.transformer_at(self.step)
                && residuals.serve(skipping, self.step, self.plan.steps(), &self.current())
        })
    }

    /// Takes a step, given a velocity for each prompt, or none if it [skips](Self::skips).
    pub fn advance(&mut self, branches: &[Tensor]) {
        self.commit(self.next_state(branches));
    }

    fn pass_at(&self, step: usize) -> (usize, Precision) {
        (self.plan.transformer_at(step), self.plan.precision)
    }

    fn next_state(&self, branches: &[Tensor]) -> (SolverState, Option<Residuals>) {
        let (latents, before) = (self.current(), self.residuals.as_ref());
        let (velocity, residuals) = match (branches, before) {
            ([], Some(before)) => (before.velocity_at(&latents), Some(before.after_a_skip())),
            _ => {
                let velocity = match self.plan.guidance {
                    Some(scales) => branches[1].lerp(&branches[0], scales[self.plan.transformer_at(self.step)]),
                    None => branches[0].shallow_clone(),
                };
                let kept = [&latents, &branches[0], &velocity].map(Tensor::shallow_clone);
                (velocity, self.plan.skipping.map(|_| Residuals::new(before, self.step, kept)))
            }
        };
        (self.plan.schedule.advance(self.step, &self.solver, &velocity), residuals)
    }

    fn commit(&mut self, (solver, residuals): (SolverState, Option<Residuals>)) {
        (self.solver, self.residuals, self.step) = (solver, residuals, self.step + 1);
    }
}
