//! One request in the talker: its text, spoken part by part, and the frames of the current part.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, bail, ensure};
use compute::{Noise, Sampler};
use plane::{CHUNK_OVERHEAD, Ending, Fault, Finish, Input, Job, Need, Payload, Work};
use tch::Tensor;

use super::config::Codebooks;
use super::network::END_AUDIO;
use super::prompt::{Part, Prompter};
use crate::breaks::{Breaks, Piece};
use crate::chat::strategy;
use crate::sentences::take_sentence;
use crate::{Output, Sequence};

/// Keyed at random, so that no client can craft frames that the prefix cache takes for another's.
static FRAME_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

pub struct Speaking {
    prompter: Arc<Prompter>,
    codebooks: Codebooks,
    voice: Range<i64>,
    breaks: Breaks,
    /// Text that is in no part yet. None once the text has ended.
    pending: Option<String>,
    has_paused: bool,
    /// The first is being spoken.
    parts: VecDeque<Part>,
    frames: Vec<Vec<i64>>,
    keys: Vec<u64>,
    turn: u64,
    max_frames: Option<usize>,
    pub ignore_eos: bool,
    pub sampler: Sampler,
    generator: Noise,
    /// For the next frame. It is drawn ahead, so that a step that runs again gives the same frame.
    pub noise: Tensor,
    ending: Ending,
}

/// The credit for a step: a frame, and the empty chunk that closes a part.
pub fn step_cost(codebooks: Codebooks) -> u64 {
    2 * CHUNK_OVERHEAD + 8 * codebooks.count() as u64
}

impl Speaking {
    pub fn new(job: Job, prompter: Arc<Prompter>, codebooks: Codebooks) -> Result<Self, Fault> {
        let (sampling, speech) = (job.sampling, job.speech.unwrap_or_default());
        sampling.only("talker", &["temperature", "top_k", "top_p", "max_tokens", "ignore_eos"])?;
        let seed = sampling.seed.unwrap_or(0) as u64;
        let mut generator = Noise::new(seed);
        let mut state = Self {
            voice: prompter.voice(speech.voice.as_deref())?,
            prompter,
            codebooks,
            breaks: Breaks::new(speech.stretch),
            has_paused: false,
            pending: (job.input == Input::Upstream).then(String::new),
            parts: VecDeque::new(),
            frames: Vec::new(),
            keys: Vec::new(),
            turn: 0,
            max_frames: sampling.max_tokens.map(|limit| limit as usize),
            ignore_eos: sampling.ignore_eos == Some(true),
            sampler: Sampler::new(strategy(&sampling), seed, &[]),
            noise: generator.normal(&[codebooks.acoustic_count]),
            generator,
            ending: Ending::default(),
        };
        if let Input::Text(text) = &job.input {
            let pieces = state.breaks.read(text)?;
            let has_tags = pieces.len() > 1;
            for piece in pieces {
                match piece {
                    Piece::Text(text) => state.queue(if has_tags { text.trim() } else { &text }),
                    Piece::Pause(ms) => state.pause(ms),
                }
                .map_err(Fault::internal)?;
            }
        }
        state.begin_part();
        Ok(state)
    }

    fn queue(&mut self, text: &str) -> Result<()> {
        // The model would make something up for the full stop after a tag.
        if !self.has_paused || text.contains(char::is_alphanumeric) {
            self.parts.extend(self.prompter.parts(text, &self.voice, self.max_frames)?);
        }
        Ok(())
    }

    fn pause(&mut self, pause_ms: u32) -> Result<()> {
        let before = self.pending.as_mut().map(std::mem::take).unwrap_or_default();
        self.queue(before.trim())?;
        self.has_paused = true;
        self.parts.push_back(Part { pause_ms, ..Part::default() });
        Ok(())
    }

    /// Only a step can end a request or give a pause, so then the sequence is one token, whose draw is dropped.
    fn prompt(&self) -> &[i64] {
        self.parts.front().filter(|part| !part.prompt.is_empty()).map_or(&[0], |part| &part.prompt)
    }

    fn begin_part(&mut self) {
        self.turn += 1;
        self.frames.clear();
        self.keys = self.prompt().iter().map(|&token| token as u64).collect();
        self.ending.input_tokens += self.parts.front().map_or(0, |part| part.prompt.len() as u64);
    }

    /// The token or the frame at a position of the sequence.
    pub fn input(&self, position: usize) -> &[i64] {
        let prompt = self.prompt();
        prompt.get(position..=position).unwrap_or_else(|| &self.frames[position - prompt.len()])
    }

    /// Takes a step's semantic token and acoustic codes. A part that reaches its cap is cut, and the next one follows.
    pub fn commit(&mut self, mut frame: Vec<i64>) -> Result<Vec<Output>> {
        let Some(&Part { max_frames: cap, pause_ms, .. }) = self.parts.front() else {
            return Ok(vec![Payload::End(self.ending)]);
        };
        let (token, width) = (frame[0], frame.len() as i64);
        let chunk = |codes: &[i64]| Payload::Frames {
            frames: Tensor::from_slice(codes).view([codes.len() as i64 / width, width]),
            pause_ms,
            closes: codes.is_empty(),
        };
        self.sampler.record(token as u32);
        self.noise = self.generator.normal(&[self.codebooks.acoustic_count]);
        let mut outputs = Vec::new();
        if token != END_AUDIO && cap > 0 {
            frame[0] -= 1;
            let known = frame.iter().zip(self.codebooks.sizes()).all(|(code, size)| (0..size).contains(code));
            ensure!(known, "the model's outputs are not finite");
            outputs.push(chunk(&frame));
            self.keys.push(FRAME_HASHER.hash_one(&frame));
            self.frames.push(frame);
            self.ending.output_tokens += 1;
            if self.frames.len() < cap && !self.is_spent() {
                return Ok(outputs);
            }
            self.ending.finish = Finish::Length;
        }
        self.parts.pop_front();
        if self.is_spent() || (self.parts.is_empty() && self.pending.is_none()) {
            outputs.extend((pause_ms > 0).then(|| chunk(&[])));
            outputs.push(Payload::End(self.ending));
        } else {
            outputs.push(chunk(&[]));
            self.begin_part();
        }
        Ok(outputs)
    }

    fn is_spent(&self) -> bool {
        self.max_frames == Some(self.ending.output_tokens as usize)
    }
}

impl Work for Speaking {
    fn need(&self) -> Need {
        match self.parts.is_empty() && self.pending.is_some() {
            true => Need::Input,
            false => Need::Credit(step_cost(self.codebooks)),
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let pieces = match &payload {
            Payload::Token { text, .. } => self.breaks.push(text),
            Payload::End(_) => self.breaks.finish(),
            _ => bail!("a Voxtral talker takes only text"),
        };
        for piece in pieces {
            match piece {
                Piece::Text(text) => self.pending.get_or_insert_default().push_str(&text),
                Piece::Pause(ms) => self.pause(ms)?,
            }
            while let Some(sentence) = self.pending.as_mut().and_then(take_sentence) {
                self.queue(sentence.trim())?;
            }
        }
        if let Some(rest) = self.pending.take_if(|_| payload.is_end()) {
            self.queue(rest.trim())?;
        }
        self.begin_part();
        Ok(())
    }
}

impl Sequence for Speaking {
    fn keys(&self) -> &[u64] {
        &self.keys
    }

    fn turn(&self) -> u64 {
        self.turn
    }
}
