//! A request's options, validated once into a plan.

use std::ops::RangeInclusive;

use compute::Precision;
use plane::{Fault, Preset, Size};

use super::config::PATCH;
use super::skipping::{Residuals, Skipping};
use super::solver::{Schedule, SolverState, TRAINING_STEPS};
use super::{Config, Options};

/// The defaults are those of diffusers.
const DEFAULT_SIZE: Size = Size { width: 832, height: 480, frames: 81 };
const DEFAULT_STEPS: u32 = 50;
const DEFAULT_GUIDANCE: f64 = 5.0;
const MAX_STEPS: usize = 1000;

const DEFAULT_CACHE_THRESHOLD: f64 = 0.05;

#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) size: Size,
    pub(super) latent_shape: [i64; 4],
    pub(super) schedule: Schedule,
    /// The scale for each transformer, if the request is guided.
    pub(super) guidance: Option<[f64; 2]>,
    /// The second transformer runs below this timestep.
    boundary: f64,
    pub(super) seed: u64,
    pub(super) precision: Precision,
    pub(super) skipping: Option<Skipping>,
}

impl Plan {
    pub fn size(&self) -> Size {
        self.size
    }

    pub fn steps(&self) -> usize {
        self.schedule.timesteps.len()
    }

    /// Whether the negative prompt is needed.
    pub fn is_guided(&self) -> bool {
        self.guidance.is_some()
    }

    /// The rows that one prompt sends through the transformer.
    pub(super) fn pass_tokens(&self) -> u64 {
        (self.latent_shape[1..].iter().product::<i64>() / (PATCH * PATCH)) as u64
    }

    pub fn step_tokens(&self) -> u64 {
        self.pass_tokens() * if self.is_guided() { 2 } else { 1 }
    }

    /// How many times the size of the latents a snapshot is.
    pub(super) fn saved_parts(&self) -> i64 {
        SolverState::PARTS + self.skipping.map_or(0, |_| Residuals::PARTS)
    }

    pub(super) fn transformer_at(&self, step: usize) -> usize {
        usize::from(f64::from(self.schedule.timesteps[step]) < self.boundary)
    }
}

fn within(param: &str, value: Option<f64>, range: RangeInclusive<f64>) -> Result<Option<f64>, Fault> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => {
            Err(Fault::invalid(param, format!("must be from {} to {}, got {value}", range.start(), range.end())))
        }
        None => Ok(value),
    }
}

impl Config {
    pub fn default_size(&self) -> Size {
        self.size_rules().nearest(DEFAULT_SIZE)
    }

    pub fn plan(&self, options: &Options) -> Result<Plan, Fault> {
        let (size, _) = self.size_rules().fit(options.size_or(self.default_size()))?;
        let first = within("guidance_scale", options.guidance_scale, 0.0..=100.0)?.unwrap_or(DEFAULT_GUIDANCE);
        let second = within("guidance_scale_2", options.guidance_scale_2, 0.0..=100.0)?;
        let ratio = within("boundary_ratio", options.boundary_ratio, 0.0..=1.0)?;
        for (param, value) in [("guidance_scale_2", second), ("boundary_ratio", ratio)] {
            if value.is_some() && self.transformers.len() == 1 {
                return Err(Fault::invalid(param, "needs a model with two transformers, and this has one"));
            }
        }
        if first <= 1.0 && second.is_some_and(|second| second > 1.0) {
            return Err(Fault::invalid("guidance_scale_2", "has no effect unless `guidance_scale` is above 1"));
        }
        let is_fast = options.preset == Preset::Fast;
        let threshold = within("cache_threshold", options.cache_threshold, 0.0..=1000.0)?;
        for (param, given) in
            [("cache_threshold", threshold.is_some()), ("max_skipped_steps", options.max_skipped_steps.is_some())]
        {
            if given && !is_fast {
                return Err(Fault::invalid(param, "has no effect unless `preset` is fast"));
            }
        }
        let skipping = Skipping {
            threshold: threshold.unwrap_or(DEFAULT_CACHE_THRESHOLD),
            most_steps: options.max_skipped_steps.unwrap_or(u32::MAX),
        };
        Ok(Plan {
            size,
            latent_shape: self.latent_shape(size),
            schedule: self.schedule(options)?,
            guidance: (first > 1.0).then_some([first, second.unwrap_or(first)]),
            boundary: TRAINING_STEPS * ratio.or(self.index.boundary_ratio).unwrap_or(0.0),
            seed: options.seed,
            precision: if is_fast { Precision::Fp8 } else { Precision::Full },
            skipping: is_fast.then_some(skipping),
        })
    }

    fn schedule(&self, options: &Options) -> Result<Schedule, Fault> {
        let shift = within("flow_shift", options.flow_shift, 0.01..=100.0)?;
        if shift.is_some() && options.timesteps.is_some() {
            return Err(Fault::invalid("flow_shift", "has no effect on `timesteps`, which are not shifted"));
        }
        let shift = shift.unwrap_or(self.flow_shift);
        let (param, listed, top, shift) = match (&options.timesteps, &options.sigmas) {
            (Some(timesteps), _) => ("timesteps", Some(timesteps), TRAINING_STEPS, 1.0),
            (None, Some(sigmas)) => ("sigmas", Some(sigmas), 1.0, shift),
            (None, None) => ("num_inference_steps", None, 1.0, shift),
        };
        let steps = listed.map_or(options.num_inference_steps.unwrap_or(DEFAULT_STEPS) as usize, Vec::len);
        if !(1..=MAX_STEPS).contains(&steps) {
            return Err(Fault::invalid(param, format!("must give 1 to {MAX_STEPS} steps, got {steps}")));
        }
        let stride = (1.0 / TRAINING_STEPS - 1.0) / steps as f64;
        let sigmas = (0..steps).map(|step| listed.map_or(1.0 + step as f64 * stride, |listed| listed[step] / top));
        Schedule::new(sigmas, shift)
            .ok_or_else(|| Fault::invalid(param, format!("must fall at every step, from at most {top} to above 0")))
    }
}
