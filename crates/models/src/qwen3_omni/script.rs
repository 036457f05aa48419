//! One request's state in the talker: the text that has come, the rows made of it, and when the next step may run.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use compute::{Sampler, Strategy};
use plane::{CHUNK_OVERHEAD, Ending, Fault, Finish, Input, Job, Need, Payload, RawTensor, Sampling, Work};
use serde::Deserialize;
use tch::{Kind, Tensor};

use super::backbone::{MediaRows, Position, Rows};
use super::briefing::{CLOSING, HIDDEN, MAY_WITHHOLD, POSITIONS, ROWS};
use super::config::Config;
use super::prompt::{Positions, key_of};
use crate::{Options, Output, Sequence, chat, wire};

const DEFAULT_VOICE: &str = "ethan";
/// A talker that never ends is cut at so many frames, and so many more for each token. Speech takes about four.
const FRAME_CAP: (usize, usize) = (50, 12);
const PREDICTOR: Strategy = Strategy { temperature: 1.0, top_k: 50, top_p: 0.8, ..Strategy::GREEDY };
/// In a row, a code group that adds nothing.
const NO_CODE: i64 = -1;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PartialStart {
    partial_start: bool,
    partial_start_min_chunks: i64,
}

impl Default for PartialStart {
    fn default() -> Self {
        Self { partial_start: true, partial_start_min_chunks: 1 }
    }
}

/// What all the requests of a talker share.
pub struct Policy {
    pub config: Config,
    context: usize,
    /// The tokens to wait for, unless the text ends first.
    start_at: usize,
}

impl Policy {
    pub fn new(config: Config, cache_tokens: usize, options: &Options) -> Result<Self> {
        let PartialStart { partial_start, partial_start_min_chunks: least } =
            serde_path_to_error::deserialize(options).context("its `options` are wrong")?;
        ensure!(least >= 1, "`options.partial_start_min_chunks` must be at least 1, got {least}");
        let context = cache_tokens.min(config.talker_config.text_config.max_position_embeddings);
        Ok(Self { config, context, start_at: if partial_start { least as usize } else { usize::MAX } })
    }

    pub fn groups(&self) -> usize {
        self.config.talker_config.num_code_groups as usize
    }

    pub fn frame_cost(&self) -> u64 {
        CHUNK_OVERHEAD + 8 * self.groups() as u64
    }
}

pub struct Script {
    policy: Arc<Policy>,
    speaker: i64,
    pub sampler: Sampler,
    predictor: (Strategy, u64),
    pub ignore_eos: bool,
    /// First codes that end the speech, as the model's own end does.
    stop_codes: Vec<u32>,
    max_frames: Option<usize>,
    /// For each row, a text token and a code of each group.
    ids: Vec<i64>,
    keys: Vec<u64>,
    positions: Positions,
    media: Option<MediaRows>,
    /// The usable tokens so far.
    text: Vec<u32>,
    /// Tokens that may turn out to be part of a call, if the reply may have any.
    unsure: Option<Vec<u32>>,
    /// The next token is the last.
    closing: bool,
    text_ended: bool,
    frames: usize,
    /// The codes of the next row, while it waits for its text. Before the first frame, they are the opening's last.
    feedback: Option<Vec<i64>>,
}

impl Script {
    pub fn new(policy: Arc<Policy>, job: Job) -> Result<Self, Fault> {
        if job.input != Input::Upstream {
            return Err(Fault::invalid(
                "input",
                "cannot be spoken: this model speaks only its own replies, in chat completions",
            ));
        }
        let (speech, talker, generation) =
            (job.speech.unwrap_or_default(), &policy.config.talker_config, &policy.config.generation);
        if job.sampling.stop.is_some() {
            return Err(Fault::invalid("stop", "has no effect on this talker"));
        }
        let speaker = match &speech.voice {
            Some(voice) => talker.speaker_id.get(voice),
            None => talker.speaker_id.get(DEFAULT_VOICE).or(talker.speaker_id.values().next()),
        };
        let sampling = job.sampling.or(&Sampling {
            temperature: Some(generation.talker_temperature),
            top_k: Some(generation.talker_top_k),
            top_p: Some(generation.talker_top_p),
            repetition_penalty: Some(generation.talker_repetition_penalty),
            ..Sampling::default()
        });
        let (strategy, seed) = (chat::strategy(&sampling), sampling.seed.unwrap_or(0) as u64);
        Ok(Self {
            speaker: *speaker.ok_or_else(|| Fault::invalid("audio.voice", "is none of this model's speakers"))?,
            sampler: Sampler::new(strategy, seed, &[]),
            predictor: (if strategy.temperature == 0.0 { Strategy::GREEDY } else { PREDICTOR }, !seed),
            ignore_eos: sampling.ignore_eos == Some(true),
            stop_codes: sampling.stop_token_ids.unwrap_or_default(),
            max_frames: sampling.max_tokens.map(|frames| frames as usize),
            ids: Vec::new(),
            keys: Vec::new(),
            positions: Positions::default(),
            media: None,
            text: Vec::new(),
            unsure: None,
            closing: false,
            text_ended: false,
            frames: 0,
            feedback: Some(vec![talker.codec_bos_id]),
            policy,
        })
    }

    /// The predictor's draw for a group of the next frame.
    pub fn draw(&self, group: usize) -> (Strategy, u64, u64) {
        (self.predictor.0, self.predictor.1, (self.frames * self.policy.groups() + group) as u64)
    }

    fn push_row(&mut self, token: u32, codes: &[i64], key: u64) {
        self.keys.push(key);
        self.ids.extend([token.into()].iter().chain(codes));
        self.ids.resize(self.keys.len() * (1 + self.policy.groups()), NO_CODE);
    }

    /// Makes the next row if its text is there. The text is never padded before it has ended.
    fn advance(&mut self) {
        let config = &self.policy.config;
        let token = match self.text.get(self.frames) {
            _ if !self.text_ended && self.text.len() < self.policy.start_at => return,
            Some(&token) => token,
            None if !self.text_ended => return,
            None if self.frames == self.text.len() => config.tts_eos_token_id,
            None => config.tts_pad_token_id,
        };
        if let Some(codes) = self.feedback.take() {
            self.push_row(token, &codes, key_of((token, &codes)));
        }
    }

    /// Takes the prompt's rows, and adds all but the last of the opening.
    fn open(&mut self, rows: &RawTensor) -> Result<()> {
        let (policy, mut media_rows) = (self.policy.clone(), Vec::new());
        let config = &policy.config;
        let rows = Vec::<i64>::try_from(wire::receive(rows, Kind::Int64, &[2])?.view(-1))?;
        for &[token, key] in rows.as_chunks().0 {
            media_rows.extend((token < 0).then_some(self.keys.len()));
            self.push_row(self.known(token.max(0))?, &[], key as u64);
        }
        self.media = (!media_rows.is_empty()).then(|| MediaRows { rows: media_rows, values: Tensor::new() });
        let tokens = [config.tts_pad_token_id; 4].into_iter().chain([config.tts_bos_token_id]);
        for (token, code) in tokens.zip(config.talker_config.opening_codes(self.speaker)) {
            self.push_row(token, &[code], key_of((token, code)));
        }
        if self.keys.len() >= policy.context {
            let problem = format!("takes {} tokens of the talker's context of {}", self.keys.len() + 1, policy.context);
            bail!(Fault::invalid("messages", problem));
        }
        Ok(())
    }

    fn known(&self, token: i64) -> Result<u32> {
        ensure!(token < self.policy.config.thinker_config.text_config.vocab_size, "the thinker is not this model's");
        Ok(token as u32)
    }

    /// Takes a step's codes, and gives the frame and perhaps the end.
    pub fn commit(&mut self, codes: Vec<i64>) -> Result<Vec<Output>> {
        ensure!(codes.iter().all(|&code| code >= 0), "the model's logits are not finite");
        let ends = self
            .stop_codes
            .iter()
            .map(|&code| code.into())
            .chain([self.policy.config.talker_config.codec_eos_token_id])
            .any(|end| end == codes[0]);
        if self.text.is_empty() || ends {
            return Ok(vec![self.end(Finish::Stop)]);
        }
        self.sampler.record(codes[0] as u32);
        self.frames += 1;
        let frame = Payload::Frames { frames: Tensor::from_slice(&codes).unsqueeze(0), pause_ms: 0, closes: false };
        // Frames never outrun the text until it has ended, so the cap does not depend on when the text came.
        let cap = self.max_frames.unwrap_or(FRAME_CAP.0 + FRAME_CAP.1 * self.text.len());
        if self.frames >= cap || self.keys.len() >= self.policy.context {
            return Ok(vec![frame, self.end(Finish::Length)]);
        }
        self.feedback = Some(codes);
        self.advance();
        Ok(vec![frame])
    }

    fn end(&self, finish: Finish) -> Output {
        Payload::End(Ending { finish, input_tokens: self.text.len() as u64, output_tokens: self.frames as u64 })
    }
}

impl Work for Script {
    fn need(&self) -> Need {
        if self.feedback.is_some() { Need::Input } else { Need::Credit(self.policy.frame_cost()) }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match (payload, &mut self.media) {
            (Payload::Conditioning { name, tensor }, _) if name == ROWS => self.open(&tensor)?,
            _ if self.keys.is_empty() => bail!("this talker speaks only for its own model's thinker"),
            (Payload::Conditioning { name, tensor }, _) if name == POSITIONS => {
                let values = Vec::<f32>::try_from(wire::receive(&tensor, Kind::Float, &[3])?.view(-1))?;
                self.positions = Positions::new(values.as_chunks().0.into());
            }
            (Payload::Conditioning { name, tensor }, Some(media)) if name == HIDDEN => {
                let width = self.policy.config.thinker_config.text_config.hidden_size;
                media.values = wire::receive_activations(&tensor, &[width])?;
            }
            (Payload::Conditioning { name, .. }, _) if name == MAY_WITHHOLD => self.unsure = Some(Vec::new()),
            (Payload::Conditioning { name, .. }, _) if name == CLOSING => self.closing = true,
            (Payload::Token { id, text, marks }, _) => {
                let id = Some(self.known(id.into())?).filter(|_| !self.closing);
                match &mut self.unsure {
                    None => self.text.extend(id),
                    Some(unsure) if !marks.is_empty() => unsure.clear(),
                    Some(unsure) if text.is_empty() => unsure.extend(id),
                    Some(unsure) => self.text.extend(unsure.drain(..).chain(id)),
                }
                self.text_ended = self.closing;
            }
            _ => bail!("the thinker's stream has a chunk out of place"),
        }
        self.advance();
        Ok(())
    }
}

impl Sequence for Script {
    fn keys(&self) -> &[u64] {
        &self.keys
    }
}

impl Rows for Script {
    fn ids(&self, row: usize, ids: &mut Vec<i64>) {
        let width = 1 + self.policy.groups();
        ids.extend(&self.ids[row * width..][..width]);
    }

    fn position(&self, row: usize) -> Position {
        self.positions.at(row)
    }

    fn media(&self) -> Option<&MediaRows> {
        self.media.as_ref()
    }
}
