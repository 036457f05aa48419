//! A reply as it grows: its tokens become text, until something ends it.

use anyhow::{Result, anyhow};
use compute::Sampler;
use plane::{Ending, Finish, Payload, Sampling};
use tokenizers::{DecodeOptions, DecodeStream, Tokenizer};

use super::stop::Stops;
use super::{ChatFormat, strategy};
use crate::Output;

pub struct Reply {
    pub sampler: Sampler,
    tokenizer: Tokenizer,
    decoder: DecodeStream,
    stops: Stops,
    stop_tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    tokens: Vec<u32>,
    decoded_bytes: usize,
}

impl Reply {
    pub(super) fn new(format: &ChatFormat, prompt: &[u32], sampling: Sampling, max_tokens: usize) -> Self {
        let own_stops = if sampling.ignore_eos == Some(true) { &[][..] } else { &format.stop_tokens };
        Self {
            sampler: Sampler::new(strategy(&sampling), sampling.seed.unwrap_or(0) as u64, prompt),
            tokenizer: format.tokenizer.clone(),
            decoder: format.tokenizer.decode_stream(Vec::new(), DecodeOptions::default()),
            stops: Stops::new(sampling.stop.unwrap_or_default()),
            stop_tokens: [own_stops, &sampling.stop_token_ids.unwrap_or_default()].concat(),
            prompt_tokens: prompt.len(),
            max_tokens,
            tokens: Vec::new(),
            decoded_bytes: 0,
        }
    }

    /// Returns the token's chunk and, if the reply ends with it, the end.
    pub fn push(&mut self, id: u32) -> Result<Vec<Output>> {
        self.sampler.record(id);
        self.tokens.push(id);
        let is_stop_token = self.stop_tokens.contains(&id);
        let is_last = is_stop_token || self.tokens.len() >= self.max_tokens;
        let text = if is_last {
            // The stream holds back a character that may be incomplete, and has no flush.
            let shown = &self.tokens[..self.tokens.len() - usize::from(is_stop_token)];
            let whole = self.tokenizer.decode(shown, &DecodeOptions::default()).map_err(|error| anyhow!(error))?;
            whole.get(self.decoded_bytes..).unwrap_or_default().to_owned()
        } else {
            self.decoder.step(&[id]).map_err(|error| anyhow!(error))?.unwrap_or_default()
        };
        self.decoded_bytes += text.len();
        let (text, stopped) = self.stops.push(&text, is_last);
        let mut outputs = vec![Payload::Token { id, text, marks: Vec::new() }];
        if is_last || stopped {
            let finish = if stopped || is_stop_token { Finish::Stop } else { Finish::Length };
            outputs.push(Payload::End(Ending {
                finish,
                input_tokens: self.prompt_tokens as u64,
                output_tokens: self.tokens.len() as u64,
            }));
        }
        Ok(outputs)
    }
}
