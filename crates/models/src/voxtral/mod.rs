//! Voxtral TTS. The talker makes a frame of codes at each step and reads it back, and the decoder makes samples.
//!
//! A frame is a semantic code and then the acoustic codes, each counted from zero within its codebook.

mod codec;
mod config;
mod decoder;
mod flow;
mod layer;
mod network;
mod prompt;
mod speaking;
mod talker;
mod tekken;
#[cfg(test)]
mod tests;
mod text;

use std::path::Path;

use anyhow::Result;
use compute::{Checkpoint, Noise, Placement};

use crate::files::gather_weights;
use crate::{Actor, Fetch, Footprint, Host, Spec};
use config::Config;
pub use text::take_sentence;

pub(crate) const PIPELINE: &str = include_str!("../../../../configs/voxtral.toml");

const PARAMS: &str = "params.json";
const TOKENIZER: &str = "tekken.json";
const WEIGHTS: &str = "consolidated";
/// The prefix of the decoder's tensors. The rest are the talker's.
const CODEC: &str = "audio_tokenizer";
/// The largest batch whose graphs are captured before the first request.
const WARM_BATCH: usize = 32;

fn voice_file(name: &str) -> String {
    format!("voice_embedding/{name}.pt")
}

pub(crate) fn gather(source: &dyn Fetch, folder: &Path, random_weights: bool) -> Result<()> {
    let config = Config::read(&source.require(&folder.join(PARAMS))?)?;
    if random_weights {
        return Ok(());
    }
    for name in config.voices.iter().map(|name| voice_file(name)).chain([TOKENIZER.into()]) {
        source.require(&folder.join(name))?;
    }
    gather_weights(source, folder, WEIGHTS)
}

pub(crate) fn load(actor: Actor, spec: &Spec, host: impl Host) -> Result<()> {
    match actor {
        Actor::Talker => host.autoregressive(talker::Talker::load(spec)?),
        _ => host.streaming(decoder::Decoder::load(spec)?),
    }
}

pub(crate) fn footprint(actor: Actor, folder: &Path, placement: Placement) -> Result<Footprint> {
    let (config, hollow) = (Config::read(&folder.join(PARAMS))?, Checkpoint::hollow());
    let cache_values = match actor {
        Actor::Talker => {
            let voices = Noise::new(0).normal(&[1, config.backbone.dim]);
            network::Network::load(&config, &hollow.root(), &voices)?.transformer.cache_values()
        }
        _ => codec::Codec::load(&config, &hollow.root().at(CODEC)).map(|_| 0)?,
    };
    Ok(Footprint::of(&hollow, cache_values, 1024, placement))
}

fn open(spec: &Spec) -> Result<(Config, Checkpoint)> {
    let config = Config::read(&spec.path.join(PARAMS))?;
    Ok((config, spec.checkpoint(&spec.path, WEIGHTS)?))
}
