//! Qwen3-Omni: text, sound and pictures in; text and speech out.
//!
//! The encoder sends the thinker a tensor for each track. The thinker sends the talker a [`briefing`] and then its
//! tokens. The talker sends the decoder a row of codes for each frame.

mod audio;
mod backbone;
mod briefing;
mod code2wav;
mod config;
mod encoder;
mod predictor;
mod prompt;
mod script;
mod talker;
mod thinker;
mod tower;
mod tracks;
mod vision;

use std::path::Path;

use anyhow::{Result, bail};
use compute::{Checkpoint, Placement, Weights};
pub use encoder::Encoder;
pub use talker::Talker;
pub use thinker::Thinker;

use crate::codec_decoder::{CodecDecoder, Format};
use crate::files::gather_weights;
use crate::floor::Pass;
use crate::{Actor, Fetch, Floor, Footprint, Spec};
use config::Config;

pub(crate) fn gather(source: &dyn Fetch, folder: &Path, random_weights: bool) -> Result<()> {
    // Optional files come first, so a cache that has the rest is whole.
    for name in ["generation_config.json", "chat_template.json", "chat_template.jinja"] {
        source.find(&folder.join(name))?;
    }
    for name in ["preprocessor_config.json", "tokenizer_config.json", "merges.txt", "vocab.json"] {
        let name = folder.join(name);
        if random_weights { source.find(&name).map(drop) } else { source.require(&name).map(drop) }?;
    }
    if random_weights { Ok(()) } else { gather_weights(source, folder, "model") }
}

/// The stage that answers for a tensor. Any name has one, so no extra tensor goes unnoticed.
fn owner(name: &str) -> Actor {
    match name.split('.').collect::<Vec<_>>()[..] {
        ["thinker", "audio_tower" | "visual", ..] => Actor::Encoder,
        ["talker", ..] => Actor::Talker,
        ["code2wav", ..] => Actor::Decoder,
        _ => Actor::Thinker,
    }
}

fn load_network<N>(spec: &Spec, actor: Actor, load: fn(&Config, &Weights) -> Result<N>) -> Result<(Config, N)> {
    let config = Config::read(&spec.path)?;
    let checkpoint = spec.checkpoint(&spec.path, "model")?;
    let network = load(&config, &checkpoint.root())?;
    checkpoint.check_all_used(|name| owner(name) == actor)?;
    Ok((config, network))
}

pub(crate) fn load_decoder(spec: &Spec) -> Result<CodecDecoder<code2wav::Code2Wav>> {
    let (Config { code2wav_config: config, .. }, codec) = load_network(spec, Actor::Decoder, code2wav::Code2Wav::load)?;
    let format = Format {
        codebooks: vec![config.stack.vocab_size; config.num_quantizers as usize],
        samples_per_frame: config.samples_per_frame() as u64,
        rate: config::Code2WavConfig::SAMPLE_RATE,
        lead_in: codec.lead_in(),
        // The peers' clients must fill in these fields for every stage.
        idle_options: &["temperature", "top_k", "top_p", "repetition_penalty", "max_tokens"],
    };
    Ok(CodecDecoder::new(codec, format, spec.placement.device))
}

/// A checkpoint that has been asked for each tensor of a stage.
fn hollow(config: &Config, actor: Actor) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::hollow();
    match actor {
        Actor::Encoder => drop(encoder::Towers::load(config, &checkpoint.root())?),
        Actor::Thinker => drop(thinker::Network::load(config, &checkpoint.root())?),
        Actor::Talker => drop(talker::Network::load(config, &checkpoint.root())?),
        Actor::Decoder => drop(code2wav::Code2Wav::load(config, &checkpoint.root())?),
        _ => bail!("a Qwen3-Omni model cannot be a {actor}"),
    }
    Ok(checkpoint)
}

pub(crate) fn footprint(actor: Actor, folder: &Path, placement: Placement) -> Result<Footprint> {
    let config = Config::read(folder)?;
    let (thinker, talker) = (&config.thinker_config.text_config, &config.talker_config.text_config);
    // The workspaces are estimates for the published sizes.
    let (workspace_mib, per_token) = match actor {
        Actor::Thinker => (1536, thinker.cache_values() + thinker.hidden_size),
        Actor::Talker => (1536, talker.cache_values()),
        Actor::Decoder => (3072, 0),
        _ => (2048, 0),
    };
    let footprint = Footprint::of(&hollow(&config, actor)?, per_token, workspace_mib, placement);
    Ok(Footprint { most_cache_tokens: 1 << 20, ..footprint })
}

pub(crate) fn floor(folder: &Path) -> Result<Floor> {
    let config = Config::read(folder)?;
    let (thinker, talker) = (hollow(&config, Actor::Thinker)?.asked(), hollow(&config, Actor::Talker)?.asked());
    let pass = |stack: &config::Stack, dense| Pass {
        share: stack.expert_share(),
        cache: stack.cache_values() as f64,
        ..dense
    };
    let predictor = Pass::of(&talker, &["talker.code_predictor.model.layers", "talker.code_predictor.lm_head.0."]);
    Ok(Floor {
        thinker: Some(pass(
            &config.thinker_config.text_config,
            Pass::of(&thinker, &["thinker.model.layers", "thinker.lm_head"]),
        )),
        talker: pass(&config.talker_config.text_config, Pass::of(&talker, &["talker.model.layers"])),
        finisher: (predictor, 1.0, (config.talker_config.num_code_groups - 1) as f64),
    })
}

#[cfg(test)]
mod tests;
