//! The diffusion stage: a request gathers its embeddings, and then takes the steps that it is given.

use anyhow::{Context, Result, bail, ensure};
use plane::{
    CHUNK_OVERHEAD, ClipProfile, Fault, Intake, MAX_TENSOR_BYTES, Need, Payload, Profile, RawTensor, Role, Snapshot,
    Work,
};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use super::split::Split;
use crate::wan::config::PATCH;
use crate::wan::solver::SolverState;
use crate::wan::{Config, Denoiser, Denoising, Plan};
use crate::{Course, Denoise, Diffusion, Model, Options, Output, Spec, wire};

/// Twice what A14B needs at 1280x720x81.
const MAX_STEP_TOKENS: u64 = 320_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    max_step_tokens: Option<u64>,
    batch_tokens: Option<u64>,
    #[serde(default)]
    split_guidance: bool,
}

pub struct DiffusionStage {
    config: Config,
    denoiser: Denoiser,
    max_step_tokens: u64,
    split_guidance: bool,
}

pub struct Request {
    plan: Plan,
    snapshot: Option<Snapshot>,
    embeddings: Vec<RawTensor>,
    has_texts: bool,
    /// From its first step on, so a request that waits takes no device memory.
    denoising: Option<Denoising>,
    split: Option<(Role, Split)>,
    midway: Option<Vec<Output>>,
}

fn state_bytes(latent_values: u64, parts: i64) -> u64 {
    latent_values.saturating_mul(4 * parts as u64)
}

/// A notice, and a snapshot or else the latents, which are smaller.
fn step_credit(latent_values: u64, parts: i64) -> u64 {
    state_bytes(latent_values, parts) + 2 * CHUNK_OVERHEAD
}

impl Work for Request {
    fn need(&self) -> Need {
        if !self.has_texts || self.split.as_ref().is_some_and(|(role, split)| split.awaits(*role)) {
            return Need::Input;
        }
        Need::Credit(step_credit(self.plan.latent_shape.iter().product::<i64>() as u64, self.plan.saved_parts()))
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match (payload, &mut self.split) {
            (Payload::Conditioning { tensor, .. }, _) if self.embeddings.len() < 2 => self.embeddings.push(tensor),
            (Payload::Branch { step, tensor }, Some((_, split))) => split.receive(step, tensor)?,
            (Payload::End(_), _) => self.has_texts = true,
            _ => bail!("diffusion takes only the embeddings of two prompts"),
        }
        Ok(())
    }
}

impl Denoise for Request {
    fn course(&self) -> Course {
        let first = self.snapshot.as_ref().map_or(0, |snapshot| snapshot.step_index as usize);
        Course {
            shape: self.plan.size(),
            steps: self.plan.steps(),
            step_cost: self.plan.step_tokens(),
            step_index: self.denoising.as_ref().map_or(first, Denoising::step_index),
            has_solver_state: self.snapshot.is_some() || self.denoising.is_some(),
        }
    }

    fn save(&self) -> Result<Tensor> {
        self.denoising.as_ref().map(Denoising::save).context("denoising has not begun")
    }

    fn latents(&self) -> Result<Tensor> {
        self.denoising.as_ref().context("denoising has not begun")?.latents()
    }

    fn skipped_steps(&self) -> u32 {
        self.denoising.as_ref().map_or(0, Denoising::skipped_steps)
    }

    fn take_midway(&mut self) -> Option<Vec<Output>> {
        self.midway.take()
    }
}

impl Config {
    /// The latent values that make so many tokens.
    fn latent_values(&self, tokens: u64) -> u64 {
        tokens.saturating_mul((PATCH * PATCH * self.vae.z_dim) as u64)
    }
}

impl DiffusionStage {
    pub fn load(spec: &Spec, options: &Options) -> Result<Self> {
        let (config, settings) =
            (Config::read(&spec.path)?, Settings::deserialize(options).context("`options` is wrong")?);
        let max_step_tokens = settings.max_step_tokens.unwrap_or(MAX_STEP_TOKENS);
        let most = MAX_TENSOR_BYTES / state_bytes(config.latent_values(1), SolverState::PARTS);
        ensure!((1..=most).contains(&max_step_tokens), "`options.max_step_tokens` must be from 1 to {most}");
        compute::verify_video_kernels(spec.placement)?;
        let mut denoiser = Denoiser::load(spec, &config)?;
        denoiser.batch_tokens = settings.batch_tokens.unwrap_or(denoiser.batch_tokens);
        Ok(Self { denoiser, config, max_step_tokens, split_guidance: settings.split_guidance })
    }

    fn begin(&self, request: &mut Request) -> Result<()> {
        let receive = |raw| wire::receive_activations(raw, &[self.config.text_width()]);
        let (plan, texts) = (request.plan.clone(), request.embeddings.iter().map(receive).collect::<Result<Vec<_>>>()?);
        request.denoising = Some(match &request.snapshot {
            Some(Snapshot { step_index, state }) => {
                let state = wire::receive(state, Kind::Float, &plan.latent_shape)?;
                self.denoiser.resume(plan, &texts, *step_index as usize, &state)?
            }
            None => self.denoiser.begin(plan, &texts)?,
        });
        (request.embeddings, request.snapshot) = Default::default();
        Ok(())
    }
}

impl Model for DiffusionStage {
    type State = Request;

    fn profile(&self) -> Profile {
        let window = 2 * step_credit(self.config.latent_values(self.max_step_tokens), SolverState::PARTS);
        Profile { window, ..Profile::default() }
    }

    fn clips(&self) -> Option<ClipProfile> {
        // Branches that would share a pass stay together, so that a split changes no rounding.
        let splits_above = self.split_guidance.then_some(self.denoiser.batch_tokens / 2);
        Some(ClipProfile {
            rules: self.config.size_rules(),
            size: self.config.default_size(),
            fps: self.config.fps(),
            splits_above,
        })
    }

    fn intake(&self) -> Intake<Request> {
        let (config, limit) = (self.config.clone(), self.max_step_tokens);
        Box::new(move |job| {
            let plan = config.plan_job("diffusion stage", &job)?;
            // The step cache doubles a snapshot, as guidance doubles a step.
            let tokens = plan.step_tokens().max(plan.pass_tokens() * (plan.saved_parts() / SolverState::PARTS) as u64);
            if tokens > limit {
                let problem = format!(
                    "and `num_frames` give {tokens} tokens a step, over this server's `max_step_tokens` of {limit}"
                );
                return Err(Fault::invalid("size", problem));
            }
            let split = job.clip.and_then(|clip| clip.role).map(|role| (role, Split::default()));
            let (embeddings, has_texts, denoising, midway) = Default::default();
            Ok(Request { plan, snapshot: job.snapshot, embeddings, has_texts, denoising, split, midway })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        let texts = [(); 2].map(|()| Tensor::zeros([1, self.config.text_width()], (Kind::Float, Device::Cpu)));
        let mut denoising = self.denoiser.begin(self.config.warm_up_plan()?, &texts)?;
        while !denoising.is_done() {
            self.denoiser.step(&mut [&mut denoising])?;
        }
        Ok(())
    }
}

impl Diffusion for DiffusionStage {
    fn batch_cost(&self) -> u64 {
        self.denoiser.batch_tokens
    }

    fn step(&mut self, states: &mut [&mut Request]) -> Result<()> {
        states.iter_mut().filter(|request| request.denoising.is_none()).try_for_each(|request| self.begin(request))?;
        // A split request is too large to share a step.
        if let [Request { split: Some((role, split)), denoising: Some(denoising), midway, .. }] = states {
            *midway = split.turn(*role, &self.denoiser, denoising)?;
            return Ok(());
        }
        ensure!(states.iter().all(|request| request.split.is_none()), "a split request steps alone");
        self.denoiser.step(&mut states.iter_mut().filter_map(|request| request.denoising.as_mut()).collect::<Vec<_>>())
    }
}
