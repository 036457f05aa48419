//! Whisper's tokens: text, the end, the start, languages, tasks and other controls, and then timestamps.

use std::ops::Range;

use anyhow::{Result, ensure};
use plane::{CHUNK_OVERHEAD, Fault};
use serde::Deserialize;
use tch::Tensor;
use tokenizers::Tokenizer;

use super::languages::{find_language, languages};
use super::network::Config;
use super::{SECOND, WINDOW};
use crate::Spec;
use crate::chat::{made_up_tokenizer, token_ids};
use crate::files::{read_optional_json, read_tokenizer};

/// The samples from one timestamp to the next.
const TICK: usize = SECOND / 50;
/// Above the longest token.
const MAX_TOKEN_BYTES: u64 = 256;

#[derive(Default, Deserialize)]
#[serde(default)]
struct GenerationConfig {
    suppress_tokens: Option<Vec<i64>>,
    begin_suppress_tokens: Option<Vec<i64>>,
}

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    pub context: usize,
    pub end: u32,
    pub start: u32,
    /// It is empty if the model knows only English.
    pub languages: Range<u32>,
    pub no_speech: u32,
    timestamps: Range<u32>,
    /// What is never drawn, and what is never drawn first.
    suppressed: [Vec<i64>; 2],
}

impl Vocabulary {
    pub fn load(config: &Config, spec: &Spec) -> Result<Self> {
        let (end, start, size) = (config.eos_token_id, config.decoder_start_token_id, config.vocab_size);
        let timestamps = size.saturating_sub((WINDOW / TICK) as u32 + 1)..size;
        let (first_task, context) = (timestamps.start.saturating_sub(6), config.max_target_positions as usize);
        ensure!(end < start && start < first_task && context >= 16, "config.json does not have Whisper's token layout");
        ensure!(spec.cache_tokens >= context, "`cache_tokens` must be at least {context}");
        let tokenizer = match spec.random_weights {
            true => made_up_tokenizer(size as usize, &[])?,
            false => read_tokenizer(&spec.path.join("tokenizer.json"))?,
        };
        let generation: GenerationConfig = read_optional_json(&spec.path.join("generation_config.json"))?;
        Ok(Self {
            tokenizer,
            context,
            end,
            start,
            // The `.en` models have GPT-2's vocabulary, whose end is one token earlier.
            languages: start + 1..if end == 50_256 { start + 1 } else { first_task },
            no_speech: timestamps.start - 2,
            timestamps,
            suppressed: [generation.suppress_tokens, generation.begin_suppress_tokens].map(Option::unwrap_or_default),
        })
    }

    /// The most credit that a window's tokens take.
    pub fn window_cost(&self) -> u64 {
        self.context as u64 * (CHUNK_OVERHEAD + MAX_TOKEN_BYTES)
    }

    pub fn contains(&self, token: u32) -> bool {
        token < self.timestamps.end
    }

    /// The sample that a timestamp stands for.
    pub fn time(&self, token: u32) -> Option<usize> {
        Some(token.checked_sub(self.timestamps.start)? as usize * TICK)
    }

    /// A model that knows only English has no token for it, and the start stands in.
    pub fn language(&self, given: &str) -> Result<u32, Fault> {
        match find_language(given) {
            Some(0) if self.languages.is_empty() => Ok(self.start),
            Some(index) if index < self.languages.len() => Ok(self.languages.start + index as u32),
            _ if self.languages.is_empty() => {
                Err(Fault::invalid("language", format_args!("must be en, as this model knows no other; got {given:?}")))
            }
            _ => Err(Fault::invalid(
                "language",
                format_args!("must be the ISO 639-1 code of a language that Whisper knows, such as en; got {given:?}"),
            )),
        }
    }

    pub fn language_code(&self, token: u32) -> &'static str {
        languages().nth(token.saturating_sub(self.languages.start) as usize).map_or("en", |(code, _)| code)
    }

    /// What goes before the start. As in the reference, it is the prompt's end, up to half of the context.
    pub fn prompt(&self, text: &str) -> Result<Vec<u32>, Fault> {
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        // A prompt that spells a control token stays text.
        let text = format!(" {}", text.trim().replace("<|", "< |"));
        let ids = token_ids(&self.tokenizer, &text)?;
        Ok([&[self.no_speech - 1], &ids[ids.len().saturating_sub(self.context / 2 - 1)..]].concat())
    }

    /// What goes between the start and the words.
    pub fn task(&self, language: u32, translate: bool, timed: bool) -> impl Iterator<Item = u32> + use<> {
        let task = (!self.languages.is_empty()).then_some([language, self.languages.end + u32::from(!translate)]);
        task.into_iter().flatten().chain((!timed).then_some(self.timestamps.start - 1))
    }

    /// Rules out the tokens that may not follow `words`. Timestamps rise, and stand on both sides of each segment.
    pub fn constrain(&self, logits: &Tensor, words: &[u32], timed: bool) {
        let Range { start: first, end: size } = self.timestamps;
        let part = |tokens: Range<u32>| logits.slice(0, i64::from(tokens.start), i64::from(tokens.end), 1);
        let forbid = |tokens| drop(part(tokens).fill_(f64::NEG_INFINITY));
        for tokens in &self.suppressed[..if words.is_empty() { 2 } else { 1 }] {
            let _ = part(0..size).index_fill_(0, &Tensor::from_slice(tokens), f64::NEG_INFINITY);
        }
        forbid(self.end + 1..if timed { first } else { size });
        if !timed {
            return;
        }
        let latest = words.iter().rfind(|&&token| token >= first);
        match (words, latest) {
            (_, None) => [0..first, first + (SECOND / TICK) as u32 + 1..size].into_iter().for_each(forbid),
            (&[.., text, last], _) if text < first && last >= first => {
                [0..self.end, first..last].into_iter().for_each(forbid)
            }
            (&[.., last], _) if last >= first => forbid(first..size),
            (_, Some(latest)) => forbid(first..latest + 1),
        }
        if part(first..size).logsumexp(0, false).double_value(&[]) > part(0..first).max().double_value(&[]) {
            forbid(0..first);
        }
    }
}
