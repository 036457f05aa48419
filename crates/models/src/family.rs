//! The families, and the actors that each has a model for.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use compute::{Checkpoint, Placement};
use serde::{Deserialize, Serialize};

use crate::files::{Fetch, read_json};
use crate::qwen3_omni;
use crate::rife::{self, Rife};
use crate::stand_in::StandIn;
use crate::{Floor, Host, llama, piper, voxtral, wan, whisper};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Actor {
    Encoder,
    Thinker,
    Talker,
    Diffusion,
    Decoder,
    Materializer,
}

impl Actor {
    /// Whether `next` takes what this actor gives.
    pub fn feeds(self, next: Self) -> bool {
        matches!(
            (self, next),
            (Self::Encoder, Self::Thinker | Self::Diffusion)
                | (Self::Thinker, Self::Talker | Self::Encoder)
                | (Self::Talker | Self::Diffusion, Self::Decoder)
                | (Self::Decoder, Self::Materializer)
        )
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What to load, and where.
#[derive(Clone, Debug)]
pub struct Spec {
    /// As [`Family::gather`] returned it.
    pub path: PathBuf,
    pub placement: Placement,
    pub random_weights: bool,
    pub cache_tokens: usize,
}

impl Spec {
    /// The weights in `{stem}.safetensors` or its shards, or else random ones.
    pub(crate) fn checkpoint(&self, folder: &Path, stem: &str) -> Result<Checkpoint> {
        if self.random_weights {
            Ok(Checkpoint::random(self.placement))
        } else {
            Checkpoint::open(folder, stem, self.placement)
        }
    }
}

/// A stage's `options` table. Its keys are its family's own.
pub type Options = serde_json::Map<String, serde_json::Value>;

/// The bytes of device memory that a stage takes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub weights: u64,
    /// Activations and graphs, on CUDA.
    pub workspace: u64,
    pub per_cache_token: u64,
    /// The cache that it gets by default if there is room.
    pub most_cache_tokens: u64,
}

impl Footprint {
    /// Of the tensors that a hollow checkpoint was asked for, and the values in a token's cache.
    pub(crate) fn of(hollow: &Checkpoint, cache_values: i64, workspace_mib: u64, placement: Placement) -> Self {
        let values: i64 = hollow.asked().values().map(|shape| shape.iter().product::<i64>()).sum();
        let width = placement.kind().elt_size_in_bytes() as u64;
        Self {
            // The CPU keeps matrices as they are stored, which is in two bytes at least.
            weights: values as u64 * if placement.device.is_cuda() { width } else { 2 },
            workspace: workspace_mib << 20,
            per_cache_token: cache_values as u64 * width,
            most_cache_tokens: 1 << 16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Qwen3Omni,
    Piper,
    Voxtral,
    Wan,
    Rife,
    Whisper,
    StandIn,
}

impl Family {
    /// Tells the family of the model at `entry`, a folder or file within the source, and fetches what it loads.
    pub fn gather(source: &dyn Fetch, entry: &Path, random_weights: bool) -> Result<(Self, PathBuf)> {
        if entry.extension().is_some_and(|extension| extension == "onnx") {
            return Ok((Self::Piper, piper::gather(source, entry, random_weights)?));
        }
        #[derive(Deserialize)]
        struct Config {
            model_type: String,
        }
        let folder_of = |file: PathBuf| file.parent().map(PathBuf::from).context("a file has a folder");
        if source.find(&entry.join(wan::INDEX))?.is_some() {
            return Ok((Self::Wan, wan::gather(source, entry, random_weights)?));
        }
        if let Some(weights) = source.find(&entry.join(rife::WEIGHTS))? {
            return Ok((Self::Rife, folder_of(weights)?));
        }
        // Some Mistral folders have both files, and transformers' config then names the architecture.
        if source.find(&entry.join("config.json"))?.is_none()
            && let Some(params) = source.find(&entry.join("params.json"))?
        {
            return voxtral::gather(source, entry, random_weights)
                .and_then(|()| Ok((Self::Voxtral, folder_of(params)?)));
        }
        let config = source.require(&entry.join("config.json"))?;
        let family = match read_json::<Config>(&config)?.model_type.as_str() {
            "llama" | "qwen2" | "qwen3" => llama::gather(source, entry, random_weights).map(|()| Self::Llama)?,
            "qwen3_omni_moe" => qwen3_omni::gather(source, entry, random_weights).map(|()| Self::Qwen3Omni)?,
            "whisper" => whisper::gather(source, entry, random_weights).map(|()| Self::Whisper)?,
            "stand_in" => Self::StandIn,
            other => bail!(
                "{} has the `model_type` {other:?}; llama, qwen2, qwen3, qwen3_omni_moe and whisper are supported",
                config.display()
            ),
        };
        Ok((family, folder_of(config)?))
    }

    /// The built-in pipeline that serves a model of this family.
    pub fn pipeline(self) -> &'static str {
        match self {
            Self::Llama | Self::Whisper => include_str!("../../../configs/voice.toml"),
            Self::Qwen3Omni => include_str!("../../../configs/qwen3-omni.toml"),
            Self::Piper | Self::StandIn => include_str!("../../../configs/speech.toml"),
            Self::Voxtral => voxtral::PIPELINE,
            Self::Wan | Self::Rife => include_str!("../../../configs/wan.toml"),
        }
    }

    pub fn actors(self) -> &'static [Actor] {
        match self {
            Self::Llama => &[Actor::Thinker],
            Self::Qwen3Omni => &[Actor::Encoder, Actor::Thinker, Actor::Talker, Actor::Decoder],
            Self::Piper | Self::Voxtral | Self::StandIn => &[Actor::Talker, Actor::Decoder],
            Self::Wan => &[Actor::Encoder, Actor::Diffusion, Actor::Decoder],
            Self::Rife => &[Actor::Materializer],
            Self::Whisper => &[Actor::Encoder],
        }
    }

    /// None for a stage that is small enough to need no plan.
    pub fn footprint(self, actor: Actor, path: &Path, placement: Placement) -> Result<Option<Footprint>> {
        match self {
            Self::Qwen3Omni => qwen3_omni::footprint(actor, path, placement).map(Some),
            Self::Wan => wan::Config::read(path)?.footprint(actor, placement).map(Some),
            _ if !placement.device.is_cuda() => Ok(None),
            Self::Llama => llama::footprint(path, placement).map(Some),
            Self::Voxtral => voxtral::footprint(actor, path, placement).map(Some),
            Self::Whisper => whisper::footprint(path, placement).map(Some),
            // Their weights are small beside their activations.
            Self::Piper | Self::Rife => Ok(Some(Footprint::of(&Checkpoint::hollow(), 0, 1024, placement))),
            Self::StandIn => Ok(None),
        }
    }

    /// For the speech models that have a table on a GPU.
    pub fn floor(self, path: &Path) -> Result<Option<Floor>> {
        match self {
            Self::Qwen3Omni => qwen3_omni::floor(path).map(Some),
            Self::Voxtral => voxtral::floor(path).map(Some),
            _ => Ok(None),
        }
    }

    /// A materializer's model.
    pub fn load_interpolator(self, spec: &Spec) -> Result<Rife> {
        match self {
            Self::Rife => Rife::open(spec),
            _ => bail!("{} is a {self:?} model, which cannot be a materializer", spec.path.display()),
        }
    }

    pub fn load(self, actor: Actor, spec: &Spec, options: &Options, host: impl Host) -> Result<()> {
        match (self, actor) {
            (Self::Qwen3Omni, Actor::Talker) => return host.autoregressive(qwen3_omni::Talker::load(spec, options)?),
            (Self::Wan, Actor::Diffusion) => return host.diffusion(wan::DiffusionStage::load(spec, options)?),
            (Self::StandIn, Actor::Talker | Actor::Decoder) => return host.streaming(StandIn::new(actor, options)?),
            // Its options are its host's.
            (Self::Wan, Actor::Decoder) => return host.video_decoder(wan::DecoderStage::load(spec)?),
            _ => {}
        }
        if let Some(key) = options.keys().next() {
            bail!("`options.{key}` is unknown: this {actor} takes no options");
        }
        match (self, actor) {
            (Self::Llama, Actor::Thinker) => host.autoregressive(llama::Llama::load(spec)?),
            (Self::Qwen3Omni, Actor::Encoder) => host.streaming(qwen3_omni::Encoder::load(spec)?),
            (Self::Qwen3Omni, Actor::Thinker) => host.autoregressive(qwen3_omni::Thinker::load(spec)?),
            (Self::Qwen3Omni, Actor::Decoder) => host.streaming(qwen3_omni::load_decoder(spec)?),
            (Self::Piper, Actor::Talker) => host.streaming(piper::Talker::load(spec)?),
            (Self::Piper, Actor::Decoder) => host.streaming(piper::Decoder::load(spec)?),
            (Self::Whisper, Actor::Encoder) => host.autoregressive(whisper::Whisper::load(spec)?),
            (Self::Wan, Actor::Encoder) => host.streaming(wan::EncoderStage::load(spec)?),
            (Self::Voxtral, Actor::Talker | Actor::Decoder) => voxtral::load(actor, spec, host),
            _ => bail!("{} is a {self:?} model, which cannot be a {actor}", spec.path.display()),
        }
    }
}
