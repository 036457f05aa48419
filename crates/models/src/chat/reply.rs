//! A reply as it grows: its tokens become text, until something ends it.

use anyhow::{Result, anyhow};
use compute::Sampler;
use plane::{Ending, Finish, Payload, Sampling};
use tokenizers::{DecodeOptions, DecodeStream, Tokenizer};

use super::calls::Calls;
use super::stop::Stops;
use super::{ChatFormat, strategy};
use crate::Output;

pub struct Reply {
    pub sampler: Sampler,
    tokenizer: Tokenizer,
    decoder: DecodeStream,
    calls: Option<Calls>,
    hidden_tags: Vec<(u32, &'static str)>,
    stops: Stops,
    stop_tokens: Vec<u32>,
    prompt_tokens: usize,
    max_tokens: usize,
    tokens: Vec<u32>,
    decoded_bytes: usize,
}

impl Reply {
    pub(super) fn new(
        format: &ChatFormat,
        prompt: &[u32],
        sampling: Sampling,
        max_tokens: usize,
        calls: Option<Calls>,
    ) -> Self {
        let own_stops = if sampling.ignore_eos == Some(true) { &[][..] } else { &format.stop_tokens };
        Self {
            sampler: Sampler::new(strategy(&sampling), sampling.seed.unwrap_or(0) as u64, prompt),
            tokenizer: format.tokenizer.clone(),
            decoder: format.tokenizer.decode_stream(Vec::new(), DecodeOptions::default()),
            calls,
            hidden_tags: format.hidden_tags.clone(),
            stops: Stops::new(sampling.stop.unwrap_or_default()),
            stop_tokens: [own_stops, &sampling.stop_token_ids.unwrap_or_default()].concat(),
            prompt_tokens: prompt.len(),
            max_tokens,
            tokens: Vec::new(),
            decoded_bytes: 0,
        }
    }

    /// Whether a token may turn out to be part of a tool call or a stop string.
    pub fn may_withhold(&self) -> bool {
        self.calls.is_some() || !self.stops.is_empty()
    }

    /// Returns the token's chunk and, if the reply ends with it, the end.
    pub fn push(&mut self, id: u32) -> Result<Vec<Output>> {
        self.sampler.record(id);
        self.tokens.push(id);
        let is_stop_token = self.stop_tokens.contains(&id);
        let is_last = is_stop_token || self.tokens.len() >= self.max_tokens;
        let mut text = if is_last {
            // The stream holds back a character that may be incomplete, and has no flush.
            let shown = &self.tokens[..self.tokens.len() - usize::from(is_stop_token)];
            let whole = self.tokenizer.decode(shown, &DecodeOptions::default()).map_err(|error| anyhow!(error))?;
            whole.get(self.decoded_bytes..).unwrap_or_default().to_owned()
        } else {
            self.decoder.step(&[id]).map_err(|error| anyhow!(error))?.unwrap_or_default()
        };
        self.decoded_bytes += text.len();
        let mut finish = is_last.then_some(if is_stop_token { Finish::Stop } else { Finish::Length });
        let (mut marks, mut at_call) = (Vec::new(), false);
        if let Some(calls) = &mut self.calls {
            text.extend(self.hidden_tags.iter().filter(|(own, _)| *own == id).map(|(_, tag)| *tag));
            (text, marks) = calls.push(&text, finish)?;
            (finish, at_call) = (calls.is_full().then_some(Finish::Stop).or(finish), calls.is_inside());
        }
        // Stop strings are looked for in the text alone, so none cuts a call.
        let (text, stopped) = self.stops.push(&text, finish.is_some() || at_call);
        let mut outputs = vec![Payload::Token { id, text, marks }];
        if let Some(finish) = stopped.then_some(Finish::Stop).or(finish) {
            outputs.push(Payload::End(Ending {
                finish,
                input_tokens: self.prompt_tokens as u64,
                output_tokens: self.tokens.len() as u64,
            }));
        }
        Ok(outputs)
    }
}
