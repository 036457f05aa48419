//! Wan text-to-video: 2.1, 2.2 TI2V-5B and 2.2 T2V-A14B, in the layout of diffusers.
//!
//! [`Config::plan`] validates a request. [`Prompter`] and [`TextEncoder`] turn its prompts into embeddings,
//! [`Denoiser`] turns those into latents a step at a time, and [`Vae`] turns latents into frames as a stream.
//! `stages` puts each behind the traits that the actors run.

mod config;
mod denoiser;
mod plan;
mod prompt;
mod size;
mod skipping;
mod solver;
mod stages;
mod transformer;
mod umt5;
mod vae;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use compute::Weights;

pub use config::Config;
pub use denoiser::{Denoiser, Denoising};
pub use plan::Plan;
pub use plane::{ClipOptions as Options, Size};
pub use prompt::{Prompt, Prompter};
pub use stages::{DecoderStage, DiffusionStage, EncoderStage};
pub use umt5::TextEncoder;
pub use vae::{Decoding, Vae};

use crate::files::gather_weights;
use crate::{Fetch, Spec};

/// The file that marks a folder as a diffusers pipeline.
pub const INDEX: &str = "model_index.json";
/// The rows of text that the transformer attends to: a prompt's tokens, then padding.
pub const TEXT_ROWS: i64 = 512;

const TOKENIZER: &str = "tokenizer/tokenizer.json";
const SCHEDULER: &str = "scheduler/scheduler_config.json";

/// Fetches what the three stages load, and returns the model's local folder.
pub fn gather(source: &dyn Fetch, folder: &Path, random_weights: bool) -> Result<PathBuf> {
    let index = source.require(&folder.join(INDEX))?;
    let parts = [&["text_encoder", "vae"], config::Index::read(&index)?.transformers()].concat();
    source.require(&folder.join(SCHEDULER))?;
    for part in &parts {
        source.require(&folder.join(part).join("config.json"))?;
    }
    let local = index.parent().context("a file has a folder")?;
    // An unsupported model is refused before its weights are downloaded.
    Config::read(local)?;
    if !random_weights {
        source.require(&folder.join(TOKENIZER))?;
        parts.iter().try_for_each(|part| gather_weights(source, &folder.join(part), stem(part)))?;
    }
    Ok(local.into())
}

fn stem(part: &str) -> &'static str {
    if part == "text_encoder" { "model" } else { "diffusion_pytorch_model" }
}

/// Builds one part from its folder, which may also hold tensors whose names start as in `spare`.
fn load_part<T>(spec: &Spec, part: &str, spare: &[&str], build: impl FnOnce(&Weights) -> Result<T>) -> Result<T> {
    let checkpoint = spec.checkpoint(&spec.path.join(part), stem(part))?;
    let built = build(&checkpoint.root())?;
    checkpoint.check_all_used(|name| !spare.iter().any(|start| name.starts_with(start)))?;
    Ok(built)
}

#[cfg(test)]
mod reference_tests;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
