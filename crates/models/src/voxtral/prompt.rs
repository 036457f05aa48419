//! The voices, and the prompts that speak a text within the context.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use compute::{Noise, read_torch_file};
use plane::Fault;
use tch::{Kind, Tensor};

use super::config::Config;
use super::tekken::Tekken;
use super::{TOKENIZER, voice_file};
use crate::{Spec, sentences};

const DEFAULT_VOICE: &str = "cheerful_female";
/// The published voices have 67 to 218 rows.
const MADE_UP_VOICE_ROWS: i64 = 150;
/// The longest context that the model's other servers give it. Its config allows far more.
const MAX_CONTEXT: usize = 8192;
/// The markers in a prompt.
const MARKERS: usize = 5;
/// The cap on a part's audio is about three times what English takes, and leaves time for digits, a token each.
const CAP_SECONDS: f64 = 4.0;
const CAP_SECONDS_PER_TOKEN: f64 = 0.8;

pub struct Prompter {
    tekken: Tekken,
    /// Each voice's rows have token ids of their own, past the vocabulary, in place of the `[AUDIO]` placeholder.
    /// So any chunk of a prompt finds its rows, and the prefix cache tells two voices apart.
    voices: Vec<(String, Range<i64>)>,
    context: usize,
    pub frame_rate: f64,
}

/// Text that is spoken in one sequence, or a pause, which has no prompt.
#[derive(Default)]
pub struct Part {
    pub prompt: Vec<i64>,
    pub max_frames: usize,
    pub pause_ms: u32,
}

impl Prompter {
    /// Also gives the rows of all the voices, in the order of their ids.
    pub fn load(config: &Config, spec: &Spec) -> Result<(Self, Tensor)> {
        let tekken = match spec.random_weights {
            true => Tekken::made_up(config.vocab_size),
            false => Tekken::read(&spec.path.join(TOKENIZER), config.vocab_size)?,
        };
        let (mut voices, mut rows, mut next_id) = (Vec::new(), Vec::new(), config.vocab_size);
        for (seed, name) in (0..).zip(&config.voices) {
            let voice = match spec.random_weights {
                true => Noise::new(seed).normal(&[MADE_UP_VOICE_ROWS, config.backbone.dim]),
                false => read_voice(&spec.path, name, &tekken, config.backbone.dim)?,
            };
            let ids = next_id..next_id + voice.size()[0];
            next_id = ids.end;
            voices.push((name.clone(), ids));
            rows.push(voice);
        }
        voices.sort_by_key(|(name, _)| name != DEFAULT_VOICE);
        let context = spec.cache_tokens.min(config.max_seq_len).min(MAX_CONTEXT);
        let prompter = Self { tekken, voices, context, frame_rate: config.codec.frame_rate() };
        // One character, which cannot be cut, makes four tokens at most.
        let least =
            rows.iter().fold(0, |most, voice| voice.size()[0].max(most)) as usize + MARKERS + 4 + prompter.cap(4);
        ensure!(context >= least, "`cache_tokens` and `max_seq_len` must be at least {least}, got {context}");
        Ok((prompter, Tensor::f_cat(&rows, 0)?))
    }

    /// The default comes first.
    pub fn voice_names(&self) -> Vec<String> {
        self.voices.iter().map(|(name, _)| name.clone()).collect()
    }

    pub fn voice(&self, name: Option<&str>) -> Result<Range<i64>, Fault> {
        let voice = self.voices.iter().find(|(own, _)| name.is_none_or(|name| name == own));
        let unknown = || Fault::invalid("voice", format_args!("must be one of {}", self.voice_names().join(", ")));
        voice.map(|(_, ids)| ids.clone()).ok_or_else(unknown)
    }

    fn cap(&self, tokens: usize) -> usize {
        ((CAP_SECONDS + CAP_SECONDS_PER_TOKEN * tokens as f64) * self.frame_rate).round() as usize
    }

    /// A text that fits the context with its audio is one part, exactly as written. Any other is halved until it fits.
    /// A request's `max_frames` takes the place of the cap.
    pub fn parts(&self, text: &str, voice: &Range<i64>, max_frames: Option<usize>) -> Result<Vec<Part>> {
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        let tokens = self.tekken.encode(text)?;
        let cap = self.cap(tokens.len());
        let [start, audio, next, repeat] = self.tekken.markers;
        let prompt = [vec![start, audio], voice.clone().collect(), vec![next], tokens, vec![repeat, audio]].concat();
        let (room, wanted) = (self.context.saturating_sub(prompt.len()), max_frames.unwrap_or(cap));
        if wanted.min(cap) <= room {
            return Ok(vec![Part { prompt, max_frames: wanted.min(room), pause_ms: 0 }]);
        }
        let (first, second) = sentences::halve(text).context("one character does not fit the context")?;
        let mut parts = self.parts(first.trim(), voice, max_frames)?;
        parts.extend(self.parts(second.trim(), voice, max_frames)?);
        Ok(parts)
    }
}

fn read_voice(folder: &Path, name: &str, tekken: &Tekken, dim: i64) -> Result<Tensor> {
    let path = folder.join(voice_file(name));
    let length = tekken.voice_lengths.get(name);
    let shape = [*length.with_context(|| format!("`audio.voice_num_audio_tokens` in {TOKENIZER} lacks {name}"))?, dim];
    let voice = read_torch_file(&path)?.remove("").filter(|voice| voice.size() == shape);
    let voice = voice.with_context(|| format!("{} must hold one tensor of shape {shape:?}", path.display()))?;
    Ok(voice.f_to_kind(Kind::Float)?)
}
