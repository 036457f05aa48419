//! The three parts as stages of a pipeline.

mod decoder;
mod diffusion;
mod encoder;
mod split;

use anyhow::Result;
use compute::{Checkpoint, Placement};
pub use decoder::DecoderStage;
pub use diffusion::DiffusionStage;
pub use encoder::EncoderStage;
use plane::{Fault, Job};

use super::transformer::Transformer;
use super::{Config, Options, Plan, TextEncoder, Vae};
use crate::{Actor, Footprint};

impl Config {
    fn plan_job(&self, stage: &str, job: &Job) -> Result<Plan, Fault> {
        job.sampling.only(stage, &[])?;
        let clip = job.clip.as_ref().ok_or_else(|| Fault::internal(format_args!("this {stage} makes only clips")))?;
        self.plan(&Options { seed: job.sampling.seed.unwrap_or(0) as u64, ..clip.options.clone() })
    }

    pub(crate) fn footprint(&self, actor: Actor, placement: Placement) -> Result<Footprint> {
        let hollow = Checkpoint::hollow();
        // The workspaces are estimates for the usual clips. A clip's decoding is checked when it is admitted.
        let workspace_mib = match actor {
            Actor::Encoder => TextEncoder::new(&self.text, &hollow.root()).map(|_| 512)?,
            Actor::Diffusion => {
                for (index, config) in self.transformers.iter().enumerate() {
                    Transformer::new(config, &hollow.root().at(index))?;
                }
                3072
            }
            _ => Vae::new(&self.vae, &hollow.root()).map(|_| 512)?,
        };
        let footprint = Footprint::of(&hollow, 0, workspace_mib, placement);
        // Most of Wan is published in f32, which the CPU then keeps.
        let widening = if placement.device.is_cuda() || placement.bf16 { 1 } else { 2 };
        Ok(Footprint { weights: widening * footprint.weights, ..footprint })
    }

    /// Two steps at the smallest size, which reach both transformers and both kinds of latent frame.
    fn warm_up_plan(&self) -> Result<Plan, Fault> {
        let rules = self.size_rules();
        let (side, num_frames) = (Some(rules.side_step), Some(rules.frame_step + 1));
        self.plan(&Options {
            width: side,
            height: side,
            num_frames,
            timesteps: Some(vec![999.0, 1.0]),
            ..Options::default()
        })
    }
}
