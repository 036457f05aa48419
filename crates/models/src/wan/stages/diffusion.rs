//! The diffusion stage: a request gathers its embeddings, and then takes the steps that it is given.

use anyhow::{Context, Result, bail, ensure};
use plane::{
    CHUNK_OVERHEAD, ClipProfile, Fault, Intake, MAX_TENSOR_BYTES, Need, Payload, Profile, RawTensor, Snapshot, Work,
};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use crate::wan::config::PATCH;
use crate::wan::solver::SolverState;
use crate::wan::{Config, Denoiser, Denoising, Plan};
use crate::{Course, Denoise, Diffusion, Model, Options, Spec, wire};

/// Twice what A14B needs at 1280x720x81.
const MAX_STEP_TOKENS: u64 = 320_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Limits {
    max_step_tokens: Option<u64>,
    batch_tokens: Option<u64>,
}

pub struct DiffusionStage {
    config: Config,
    denoiser: Denoiser,
    max_step_tokens: u64,
    batch_tokens: u64,
}

pub struct Request {
    plan: Plan,
    snapshot: Option<Snapshot>,
    embeddings: Vec<RawTensor>,
    need: Need,
    /// From its first step on, so a request that waits takes no device memory.
    denoising: Option<Denoising>,
}

fn state_bytes(latent_values: u64) -> u64 {
    latent_values.saturating_mul(4 * SolverState::PARTS as u64)
}

/// A notice, and a snapshot or else the latents, which are smaller.
fn step_credit(latent_values: u64) -> u64 {
    state_bytes(latent_values) + 2 * CHUNK_OVERHEAD
}

impl Work for Request {
    fn need(&self) -> Need {
        self.need
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match payload {
            Payload::Conditioning { tensor, .. } if self.embeddings.len() < 2 => self.embeddings.push(tensor),
            Payload::End(_) => {
                self.need = Need::Credit(step_credit(self.plan.latent_shape.iter().product::<i64>() as u64))
            }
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
}

impl Config {
    /// The latent values that make so many tokens.
    fn latent_values(&self, tokens: u64) -> u64 {
        tokens.saturating_mul((PATCH * PATCH * self.vae.z_dim) as u64)
    }
}

impl DiffusionStage {
    pub fn load(spec: &Spec, options: &Options) -> Result<Self> {
        let (config, limits) = (Config::read(&spec.path)?, Limits::deserialize(options).context("`options` is wrong")?);
        let max_step_tokens = limits.max_step_tokens.unwrap_or(MAX_STEP_TOKENS);
        let most = MAX_TENSOR_BYTES / state_bytes(config.latent_values(1));
        ensure!((1..=most).contains(&max_step_tokens), "`options.max_step_tokens` must be from 1 to {most}");
        // Past this a step keeps the device busy, and sharing it would only delay each request.
        let batch_tokens = limits.batch_tokens.unwrap_or(if spec.placement.device.is_cuda() { 32_768 } else { 2048 });
        Ok(Self { denoiser: Denoiser::load(spec, &config)?, config, max_step_tokens, batch_tokens })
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
        Profile { window: 2 * step_credit(self.config.latent_values(self.max_step_tokens)), ..Profile::default() }
    }

    fn clips(&self) -> Option<ClipProfile> {
        Some(ClipProfile { rules: self.config.size_rules(), size: self.config.default_size(), fps: self.config.fps() })
    }

    fn intake(&self) -> Intake<Request> {
        let (config, limit) = (self.config.clone(), self.max_step_tokens);
        Box::new(move |job| {
            let plan = config.plan_job("diffusion stage", &job)?;
            if plan.step_tokens() > limit {
                let problem = format!(
                    "and `num_frames` give {} tokens a step, over this server's `max_step_tokens` of {limit}",
                    plan.step_tokens()
                );
                return Err(Fault::invalid("size", problem));
            }
            Ok(Request { plan, snapshot: job.snapshot, embeddings: Vec::new(), need: Need::Input, denoising: None })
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
        self.batch_tokens
    }

    fn step(&mut self, states: &mut [&mut Request]) -> Result<()> {
        states.iter_mut().filter(|request| request.denoising.is_none()).try_for_each(|request| self.begin(request))?;
        self.denoiser.step(&mut states.iter_mut().filter_map(|request| request.denoising.as_mut()).collect::<Vec<_>>())
    }
}
