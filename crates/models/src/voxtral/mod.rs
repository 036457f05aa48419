//! Voxtral TTS. The talker makes a frame of codes at each step and reads it back, and the decoder makes samples.
//!
//! A frame is a semantic code and then the acoustic codes, each counted from zero within its codebook.

mod codec;
mod config;
mod flow;
mod layer;
mod network;
mod prompt;
mod speaking;
mod talker;
mod tekken;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;
use compute::{Checkpoint, Noise, Placement};

use crate::codec_decoder::{CodecDecoder, Format};
use crate::files::gather_weights;
use crate::floor::Pass;
use crate::{Actor, Fetch, Floor, Footprint, Host, Spec};
use config::Config;

pub(crate) const PIPELINE: &str = include_str!("../../../../configs/voxtral.toml");

const PARAMS: &str = "params.json";
const TOKENIZER: &str = "tekken.json";
const WEIGHTS: &str = "consolidated";
/// The prefix of the decoder's tensors. The rest are the talker's.
const CODEC: &str = "audio_tokenizer";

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
        _ => host.streaming(load_decoder(spec)?),
    }
}

fn load_decoder(spec: &Spec) -> Result<CodecDecoder<codec::Codec>> {
    let (config, checkpoint) = open(spec)?;
    let codec = codec::Codec::load(&config, &checkpoint.root().at(CODEC))?;
    checkpoint.check_all_used(|name| name.starts_with(CODEC))?;
    let format = Format {
        codebooks: config.codebooks.sizes().collect(),
        samples_per_frame: config.codec.samples_per_frame() as u64,
        rate: config.codec.sampling_rate,
        lead_in: 0,
        idle_options: &[],
    };
    Ok(CodecDecoder::new(codec, format, spec.placement.device))
}

pub(crate) fn footprint(actor: Actor, folder: &Path, placement: Placement) -> Result<Footprint> {
    let (config, hollow) = (Config::read(&folder.join(PARAMS))?, Checkpoint::hollow());
    let cache_values = match actor {
        Actor::Talker => hollow_talker(&config, &hollow)?,
        _ => codec::Codec::load(&config, &hollow.root().at(CODEC)).map(|_| 0)?,
    };
    Ok(Footprint::of(&hollow, cache_values, 1024, placement))
}

pub(crate) fn floor(folder: &Path) -> Result<Floor> {
    let (config, hollow) = (Config::read(&folder.join(PARAMS))?, Checkpoint::hollow());
    let (cache, asked) = (hollow_talker(&config, &hollow)? as f64, hollow.asked());
    let finisher =
        (Pass::of(&asked, &["acoustic_transformer.layers"]), 2.0 * flow::TOKENS as f64, config.flow_steps as f64);
    Ok(Floor { thinker: None, talker: Pass { cache, ..Pass::of(&asked, &["layers"]) }, finisher })
}

/// Asks for the talker's tensors, and gives the values in a token's cache.
fn hollow_talker(config: &Config, hollow: &Checkpoint) -> Result<i64> {
    let voices = Noise::new(0).normal(&[1, config.backbone.dim]);
    Ok(network::Network::load(config, &hollow.root(), &voices)?.transformer.cache_values())
}

fn open(spec: &Spec) -> Result<(Config, Checkpoint)> {
    let config = Config::read(&spec.path.join(PARAMS))?;
    Ok((config, spec.checkpoint(&spec.path, WEIGHTS)?))
}
