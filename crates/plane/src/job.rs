//! What the gateway asks of one stage.

use serde::{Deserialize, Serialize};

use crate::{Clip, Fault, Media, RawTensor, Snapshot, Speech, Tools, Transcription, Turn};

/// What a talker draws in one step.
pub type Codes = Vec<i64>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub input: Input,
    pub sampling: Sampling,
    pub speech: Option<Speech>,
    pub clip: Option<Clip>,
    pub tools: Tools,
    /// Absent when the words are for a thinker, and not for the client.
    pub transcription: Option<Transcription>,
    /// The tokens that an earlier attempt produced. The stage gives them again, and goes on from there.
    pub journal: Vec<u32>,
    /// The same for a talker. On CUDA the seed alone would not do: rounding depends on the batch, and changes draws.
    pub codes: Vec<Codes>,
    /// The latest that an earlier attempt sent. The stage goes on from its step.
    pub snapshot: Option<Snapshot>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// Chunks from the stage before.
    #[default]
    Upstream,
    Chat(Vec<Turn>),
    Text(String),
    /// A conversation's media, for an encoder. `tracks` has each part's picture and then its sound, where it has them.
    Media {
        parts: Vec<Media>,
        tracks: Vec<RawTensor>,
    },
}

/// A stage's generation options. One that is absent takes the model's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    pub seed: Option<i64>,
    pub temperature: Option<f32>,
    /// Zero or -1 keeps every token.
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub max_tokens: Option<u32>,
    pub ignore_eos: Option<bool>,
    pub stop: Option<Vec<String>>,
    pub stop_token_ids: Option<Vec<u32>>,
}

impl Sampling {
    const MAX_STOPS: usize = 16;
    const MAX_STOP_BYTES: usize = 256;

    /// These options, with `defaults` filling the absent ones.
    pub fn or(self, defaults: &Self) -> Self {
        Self {
            seed: self.seed.or(defaults.seed),
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            max_tokens: self.max_tokens.or(defaults.max_tokens),
            ignore_eos: self.ignore_eos.or(defaults.ignore_eos),
            stop: self.stop.or_else(|| defaults.stop.clone()),
            stop_token_ids: self.stop_token_ids.or_else(|| defaults.stop_token_ids.clone()),
        }
    }

    /// Checks each option's range. `prefix` goes before its name in the error.
    pub fn validate(&self, prefix: &str) -> Result<(), Fault> {
        let refuse = |name: &str, problem: String| Err(Fault::invalid(&format!("{prefix}{name}"), problem));
        let ranges = [
            ("temperature", self.temperature, 0.0..=2.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("repetition_penalty", self.repetition_penalty, 0.1..=10.0),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0),
        ];
        for (name, value, range) in ranges {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return refuse(name, format!("must be between {} and {}, got {value}", range.start(), range.end()));
            }
        }
        if let Some(top_k) = self.top_k.filter(|&top_k| top_k < -1) {
            return refuse("top_k", format!("must be positive, or 0 or -1 for no limit, got {top_k}"));
        }
        if self.max_tokens == Some(0) {
            return refuse("max_tokens", "must be at least 1, got 0".into());
        }
        let stops = self.stop.as_deref().unwrap_or_default();
        if stops.len() > Self::MAX_STOPS || stops.iter().any(|stop| !(1..=Self::MAX_STOP_BYTES).contains(&stop.len())) {
            let limits = format!("takes at most {} strings of 1 to {} bytes", Self::MAX_STOPS, Self::MAX_STOP_BYTES);
            return refuse("stop", limits);
        }
        if self.stop_token_ids.as_ref().is_some_and(|ids| ids.len() > Self::MAX_STOPS) {
            return refuse("stop_token_ids", format!("takes at most {} ids", Self::MAX_STOPS));
        }
        Ok(())
    }

    /// Refuses every option that is set but not among `supported`, so that none is ignored silently.
    pub fn only(&self, stage: &str, supported: &[&str]) -> Result<(), Fault> {
        match self.given().find(|name| !supported.contains(name)) {
            Some(name) => Err(Fault::invalid(name, format_args!("has no effect on this {stage}"))),
            None => Ok(()),
        }
    }

    /// The names of the options that are set, but for the seed, which every stage takes.
    pub fn given(&self) -> impl Iterator<Item = &'static str> {
        let options = [
            ("temperature", self.temperature.is_some()),
            ("top_k", self.top_k.is_some()),
            ("top_p", self.top_p.is_some()),
            ("repetition_penalty", self.repetition_penalty.is_some()),
            ("presence_penalty", self.presence_penalty.is_some()),
            ("frequency_penalty", self.frequency_penalty.is_some()),
            ("max_tokens", self.max_tokens.is_some()),
            ("ignore_eos", self.ignore_eos == Some(true)),
            ("stop", self.stop.is_some()),
            ("stop_token_ids", self.stop_token_ids.as_ref().is_some_and(|ids| !ids.is_empty())),
        ];
        options.into_iter().filter_map(|(name, set)| set.then_some(name))
    }
}
