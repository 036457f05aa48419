//! The families, and the actors that each has a model for.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use compute::Placement;
use serde::{Deserialize, Serialize};

use crate::files::{Fetch, read_json};
use crate::{Host, llama, piper, voxtral};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Actor {
    Thinker,
    Talker,
    Decoder,
    Materializer,
}

impl Actor {
    /// Whether `next` takes what this actor gives.
    pub fn feeds(self, next: Self) -> bool {
        matches!(
            (self, next),
            (Self::Thinker, Self::Talker) | (Self::Talker, Self::Decoder) | (Self::Decoder, Self::Materializer)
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Piper,
    Voxtral,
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
            other => bail!("{} has the `model_type` {other:?}; llama, qwen2 and qwen3 are supported", config.display()),
        };
        Ok((family, folder_of(config)?))
    }

    /// The built-in pipeline that serves a model of this family.
    pub fn pipeline(self) -> &'static str {
        match self {
            Self::Llama => include_str!("../../../configs/voice.toml"),
            Self::Piper => include_str!("../../../configs/speech.toml"),
            Self::Voxtral => voxtral::PIPELINE,
        }
    }

    pub fn actors(self) -> &'static [Actor] {
        match self {
            Self::Llama => &[Actor::Thinker],
            Self::Piper | Self::Voxtral => &[Actor::Talker, Actor::Decoder],
        }
    }

    pub fn load(self, actor: Actor, spec: &Spec, host: impl Host) -> Result<()> {
        match (self, actor) {
            (Self::Llama, Actor::Thinker) => host.autoregressive(llama::Llama::load(spec)?),
            (Self::Piper, Actor::Talker) => host.streaming(piper::Talker::load(spec)?),
            (Self::Piper, Actor::Decoder) => host.streaming(piper::Decoder::load(spec)?),
            (Self::Voxtral, Actor::Talker | Actor::Decoder) => voxtral::load(actor, spec, host),
            _ => bail!("{} is a {self:?} model, which cannot be a {actor}", spec.path.display()),
        }
    }
}
