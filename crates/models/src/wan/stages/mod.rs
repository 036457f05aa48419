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
        let count = |build: &dyn Fn(&Checkpoint) -> Result<()>| {
            let hollow = Checkpoint::hollow();
            build(&hollow).map(|()| hollow.asked().values().map(|shape| shape.iter().product::<i64>()).sum::<i64>())
        };
        // The workspaces are estimates for the usual clips. A clip's decoding is checked when it is admitted.
        let (values, workspace_mib) = match actor {
            Actor::Encoder => (count(&|hollow| TextEncoder::new(&self.text, &hollow.root()).map(drop))?, 512),
            Actor::Diffusion => {
                let each = self.transformers.iter();
                let each = each.map(|config| count(&|hollow| Transformer::new(config, &hollow.root()).map(drop)));
                (each.sum::<Result<_>>()?, 3072)
            }
            _ => (count(&|hollow| Vae::new(&self.vae, &hollow.root()).map(drop))?, 512),
        };
        let weights = values as u64 * if placement.bf16 { 2 } else { 4 };
        Ok(Footprint { weights, workspace: workspace_mib << 20, per_cache_token: 0, most_cache_tokens: 0 })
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
