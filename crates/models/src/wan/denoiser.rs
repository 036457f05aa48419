//! From prompt embeddings to latents, one step at a time: guidance, the choice of transformer, and the solver.

use anyhow::{Result, ensure};
use compute::{Noise, Placement};
use tch::{Kind, Tensor};

use super::solver::SolverState;
use super::transformer::{Text, Transformer};
use super::{Config, Plan, TEXT_ROWS, load_part};
use crate::Spec;

pub struct Denoiser {
    pub(super) transformers: Vec<Transformer>,
    text_width: i64,
    placement: Placement,
}

/// One request, between two steps.
pub struct Denoising {
    plan: Plan,
    step: usize,
    solver: SolverState,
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
        Ok(Self { transformers, text_width: config.text_width(), placement: spec.placement })
    }

    /// Starts from the seed's noise. `embeddings` are the prompt's, then the negative prompt's if the plan is guided.
    pub fn begin(&self, plan: Plan, embeddings: &[Tensor]) -> Result<Denoising> {
        let noise = Noise::new(plan.seed).normal(&plan.latent_shape).to(self.placement.device);
        self.resume(plan, embeddings, 0, &SolverState::start(&noise).0)
    }

    /// Goes on from what [`Denoising::save`] gave after `step` steps, to the same bits.
    pub fn resume(&self, plan: Plan, embeddings: &[Tensor], step: usize, saved: &Tensor) -> Result<Denoising> {
        ensure!(step < plan.steps(), "cannot start at step {step} of {}", plan.steps());
        let shape = [&[SolverState::PARTS], &plan.latent_shape[..]].concat();
        ensure!(saved.size() == shape && saved.kind() == Kind::Float, "the solver state must be f32 {shape:?}");
        let (prompts, width) = (1 + usize::from(plan.is_guided()), self.text_width);
        let fits = |text: &Tensor| matches!(text.size()[..], [1..=TEXT_ROWS, found] if found == width);
        ensure!(
            embeddings.len() == prompts && embeddings.iter().all(fits),
            "the request needs {prompts} embeddings of 1 to {TEXT_ROWS} rows of {width}"
        );
        Ok(Denoising {
            step,
            solver: SolverState(saved.to(self.placement.device)),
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
            batch.iter().zip(&predictions).map(|(request, branches)| request.advance(branches)).collect();
        for (request, solver) in batch.iter_mut().zip(advanced) {
            (request.solver, request.step) = (solver, request.step + 1);
        }
        Ok(())
    }

    /// Each request's velocities, with a row for each of its prompts.
    pub(super) fn predict(&self, batch: &mut [&mut Denoising]) -> Vec<Tensor> {
        let mut predictions: Vec<_> = batch.iter().map(|_| Tensor::new()).collect();
        for (index, transformer) in self.transformers.iter().enumerate() {
            let (mut latents, mut timesteps, mut texts, mut slots) = (vec![], vec![], vec![], vec![]);
            for (request, slot) in batch.iter_mut().zip(&mut predictions) {
                if request.plan.transformer_at(request.step) != index {
                    continue;
                }
                if request.reader != Some(index) {
                    request.texts = request.embeddings.iter().map(|text| transformer.read(text)).collect();
                    request.reader = Some(index);
                }
                slots.push((slot, texts.len() as i64, request.texts.len() as i64));
                for text in &request.texts {
                    latents.push(request.solver.latents());
                    timesteps.push(request.timesteps.get(request.step as i64));
                    texts.push(text);
                }
            }
            if !texts.is_empty() {
                let velocities =
                    transformer.forward(&Tensor::stack(&latents, 0), &Tensor::stack(&timesteps, 0), &texts);
                slots.into_iter().for_each(|(slot, start, count)| *slot = velocities.narrow(0, start, count));
            }
        }
        predictions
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

    pub fn is_done(&self) -> bool {
        self.step == self.plan.steps()
    }

    /// The solver's state, f32 `[4, channels, frames, height, width]` on the device. Later steps do not change it.
    pub fn save(&self) -> Tensor {
        self.solver.0.shallow_clone()
    }

    /// The result, f32 `[channels, frames, height, width]` on the device. This waits for the device.
    pub fn latents(&self) -> Result<Tensor> {
        ensure!(self.is_done(), "only {} of {} steps are done", self.step, self.plan.steps());
        let latents = self.solver.latents().copy();
        ensure!(bool::try_from(latents.isfinite().all())?, "denoising gave latents that are not finite");
        Ok(latents)
    }

    fn advance(&self, branches: &Tensor) -> SolverState {
        let velocity = match self.plan.guidance {
            Some(scales) => branches.get(1).lerp(&branches.get(0), scales[self.plan.transformer_at(self.step)]),
            None => branches.get(0),
        };
        self.plan.schedule.advance(self.step, &self.solver, &velocity)
    }
}
