//! A voice's two files: `NAME.onnx`, and its settings in `NAME.onnx.json`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use compute::{Checkpoint, Conv, LayerNorm, Placement, Weights};
use serde::Deserialize;

use super::{CHANNELS, onnx};
use crate::files::read_json;
use crate::{Fetch, Spec};

pub const SYMBOLS: i64 = 256;

pub fn gather(source: &dyn Fetch, file: &Path, random_weights: bool) -> Result<PathBuf> {
    let settings = source.require(&file.with_added_extension("json"))?;
    if random_weights { Ok(settings.with_extension("")) } else { source.require(file) }
}

#[derive(Deserialize)]
pub struct Voice {
    pub audio: Audio,
    pub inference: Inference,
    pub dataset: Option<String>,
    espeak: Espeak,
    num_speakers: u32,
    phoneme_id_map: HashMap<String, Vec<i64>>,
}

#[derive(Deserialize)]
pub struct Audio {
    pub sample_rate: u32,
    pub quality: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Inference {
    pub noise_scale: f64,
    pub length_scale: f64,
    pub noise_w: f64,
}

#[derive(Deserialize)]
struct Espeak {
    voice: String,
}

impl Voice {
    /// The settings, and the weights under `prefixes`. Piper computes in f32 on every device.
    pub fn open(spec: &Spec, prefixes: &[&str]) -> Result<(Self, Checkpoint)> {
        let path = spec.path.with_added_extension("json");
        let voice: Self = read_json(&path)?;
        voice.check().with_context(|| format!("cannot use {}", path.display()))?;
        let placement = Placement { bf16: false, ..spec.placement };
        if spec.random_weights {
            return Ok((voice, Checkpoint::random(placement)));
        }
        let read = || onnx::decode(std::fs::read(&spec.path)?.into(), prefixes);
        let tensors = read().with_context(|| format!("cannot read {}", spec.path.display()))?;
        Ok((voice, Checkpoint::from_tensors(spec.path.display(), tensors, placement)))
    }

    fn check(&self) -> Result<()> {
        let Inference { noise_scale, length_scale, noise_w } = self.inference;
        ensure!(
            self.num_speakers <= 1,
            "`num_speakers` is {}; only single-speaker voices are supported",
            self.num_speakers
        );
        ensure!(
            self.espeak.voice.starts_with("en"),
            "`espeak.voice` is {:?}; only English is supported",
            self.espeak.voice
        );
        ensure!(
            (8000..=48_000).contains(&self.audio.sample_rate),
            "`audio.sample_rate` must be between 8000 and 48000"
        );
        ensure!(
            length_scale > 0.0 && noise_scale >= 0.0 && noise_w >= 0.0,
            "the scales in `inference` must be positive"
        );
        ensure!(
            ["^", "_", "$"].iter().all(|&mark| self.phoneme_id_map.contains_key(mark)),
            "`phoneme_id_map` needs ^, _ and $"
        );
        ensure!(
            self.phoneme_id_map.values().flatten().all(|id| (0..SYMBOLS).contains(id)),
            "`phoneme_id_map` has an id past {SYMBOLS}"
        );
        Ok(())
    }

    /// A start mark, each known symbol, and an end mark, with a blank between neighbours.
    pub fn ids(&self, phonemes: &str) -> Vec<i64> {
        let ids = |symbol: char| self.phoneme_id_map.get(symbol.encode_utf8(&mut [0; 4]) as &str);
        let symbols: Vec<_> = format!("^{phonemes}$").chars().filter_map(ids).cloned().collect();
        symbols.join(&self.phoneme_id_map["_"][..])
    }
}

pub fn norm(weights: &Weights) -> Result<LayerNorm> {
    LayerNorm::load(weights, CHANNELS, 1e-5)
}

/// A convolution with a bias. Its shape is `[outputs, inputs, taps]`.
pub fn conv(weights: &Weights, shape: [i64; 3], dilation: i64) -> Result<Conv> {
    Ok(Conv::new(&weights.get("weight", &shape)?, Some(weights.get("bias", &shape[..1])?), dilation))
}
