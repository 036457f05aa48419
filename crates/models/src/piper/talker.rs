//! The talker: text comes in as it is written, and each phrase leaves as chunks of latents.

use anyhow::{Result, bail};
use compute::{Fused, Noise};
use plane::{CHUNK_OVERHEAD, Ending, Fault, Finish, Input, Intake, Job, Need, Payload, Profile, Work};
use tch::{Tensor, kind::FLOAT_CPU};

use super::durations::Durations;
use super::encoder::Encoder;
use super::flow::Flow;
use super::signal::Signal;
use super::text::{Phonemizer, Phrase, Splitter};
use super::vocoder::{CONTEXT, HOP};
use super::voice::{Inference, Voice};
use super::{CHANNELS, FIRST_CHUNK};
use crate::breaks::{Breaks, Piece};
use crate::{Model, Output, Spec, Streaming};

/// The flow reads 32 frames on each side of a chunk, so chunks are long once the listener has something to hear.
const MAX_CHUNK: i64 = 320;
const CHUNK_COST: u64 = CHUNK_OVERHEAD + (MAX_CHUNK * CHANNELS * 4) as u64;

pub struct Talker {
    voice: Voice,
    names: Vec<String>,
    phonemizer: Phonemizer,
    encoder: Encoder,
    durations: Durations,
    flow: Flow,
}

pub struct Speaking {
    breaks: Breaks,
    splitter: Splitter,
    text_ended: bool,
    next: Option<Phrase>,
    current: Option<Current>,
    scales: Inference,
    noise: Noise,
    max_frames: u64,
    /// How many more samples the client has from an earlier attempt.
    past: u64,
    /// The symbols and frames so far.
    ending: Ending,
}

/// A phrase whose durations are known.
struct Current {
    prior: Signal,
    sent: i64,
    pause_ms: u32,
}

impl Talker {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (voice, checkpoint) = Voice::open(spec, &["enc_p.", "dp.", "flow."])?;
        let weights = checkpoint.root();
        let stem = spec.path.file_stem().map(|stem| stem.to_string_lossy().into());
        let talker = Self {
            names: voice.dataset.clone().into_iter().chain(stem).collect(),
            voice,
            phonemizer: Phonemizer::new()?,
            encoder: Encoder::load(&weights.at("enc_p"))?,
            durations: Durations::load(&weights.at("dp"))?,
            flow: Flow::load(&weights.at("flow"))?,
        };
        checkpoint.check_all_used(|_| true)?;
        Ok(talker)
    }

    fn prior(&self, ids: &[i64], scales: Inference, noise: &mut Noise) -> Result<Tensor> {
        let hidden = self.encoder.forward(ids);
        let frames = self.durations.frames(
            &hidden,
            &(noise.normal(&[2, ids.len() as i64]) * scales.noise_w),
            scales.length_scale,
        )?;
        let symbols: Vec<i64> =
            (0..).zip(frames).flat_map(|(symbol, frames)| std::iter::repeat_n(symbol, frames as usize)).collect();
        let noise = noise.normal(&[symbols.len() as i64, CHANNELS]).to(hidden.device());
        let (symbols, moments) =
            (Tensor::from_slice(&symbols).to(hidden.device()), self.encoder.prior.forward(&hidden, Fused::default()));
        let (mean, deviation) =
            (moments.narrow(1, 0, CHANNELS), moments.narrow(1, CHANNELS, CHANNELS).exp() * scales.noise_scale);
        Ok(mean.index_select(0, &symbols).addcmul(&noise, &deviation.index_select(0, &symbols)))
    }

    /// Moves on by a pause and some frames. Returns whether the decoder reads them only for what the client has.
    fn pass(&self, state: &mut Speaking, pause_ms: u32, frames: i64) -> bool {
        let pause = (u64::from(pause_ms) * u64::from(self.voice.audio.sample_rate)).div_ceil(1000);
        state.past = state.past.saturating_sub(pause + (frames * HOP) as u64);
        state.past >= (CONTEXT * HOP) as u64
    }

    /// Chunk sizes depend on the text alone, so a seed gives the same bits under any load.
    fn speak(&self, state: &mut Speaking) -> Result<Vec<Output>> {
        let mut current = match (state.current.take(), &state.next) {
            (Some(current), _) => current,
            (None, None) => return Ok(vec![Payload::End(state.ending)]),
            (None, Some(_)) if state.ending.output_tokens == state.max_frames => {
                return Ok(vec![Payload::End(Ending { finish: Finish::Length, ..state.ending })]);
            }
            (None, Some(Phrase { words, pause_ms })) if words.is_empty() => {
                let (frames, pause_ms) = (Tensor::zeros([0, CHANNELS], FLOAT_CPU), *pause_ms);
                self.pass(state, pause_ms, 0);
                state.next = state.splitter.next_phrase();
                return Ok(vec![Payload::Frames { frames, pause_ms, closes: true }]);
            }
            (None, Some(Phrase { words, pause_ms })) => {
                let ids = self.voice.ids(&self.phonemizer.phonemes(words)?);
                let prior = self.prior(&ids, state.scales, &mut state.noise)?;
                let current = Current { prior: Signal::whole(prior), sent: 0, pause_ms: *pause_ms };
                state.ending.input_tokens += ids.len() as u64;
                state.next = state.splitter.next_phrase();
                current
            }
        };
        let (made, left) = (state.ending.output_tokens, current.prior.length - current.sent);
        let size =
            (FIRST_CHUNK + CONTEXT + 3 * made as i64).min(MAX_CHUNK).min(left).min((state.max_frames - made) as i64);
        let frames = match self.pass(state, current.pause_ms, size) {
            true => Tensor::zeros([size, CHANNELS], FLOAT_CPU),
            false => self.flow.forward(&current.prior, &(current.sent..current.sent + size)),
        };
        current.sent += size;
        state.ending.output_tokens += size as u64;
        let cut = size < left && state.ending.output_tokens == state.max_frames;
        let mut outputs = vec![Payload::Frames {
            frames,
            pause_ms: std::mem::take(&mut current.pause_ms),
            closes: cut || size == left,
        }];
        outputs.extend(cut.then_some(Payload::End(Ending { finish: Finish::Length, ..state.ending })));
        state.current = (size < left).then_some(current);
        Ok(outputs)
    }
}

impl Speaking {
    /// A temperature scales both of the voice's noises.
    fn new(job: Job, voice: Inference) -> Result<Self, Fault> {
        // Piper has no end token, so it always ignores one.
        job.sampling.only("talker", &["temperature", "max_tokens", "ignore_eos"])?;
        let temperature = job.sampling.temperature.unwrap_or(1.0);
        let mut state = Self {
            breaks: Breaks::new(job.speech.and_then(|speech| speech.stretch)),
            splitter: Splitter::default(),
            text_ended: false,
            next: None,
            current: None,
            scales: Inference {
                noise_scale: voice.noise_scale * f64::from(temperature),
                length_scale: voice.length_scale,
                noise_w: voice.noise_w * f64::from(temperature),
            },
            noise: Noise::new(job.sampling.seed.unwrap_or(0) as u64),
            max_frames: job.sampling.max_tokens.unwrap_or(u32::MAX).into(),
            past: 0,
            ending: Ending::default(),
        };
        if let Input::Text(text) = job.input {
            let pieces = state.breaks.read(&text)?;
            state.read(pieces);
            state.feed(Payload::End(Ending::default())).map_err(Fault::internal)?;
            if state.next.is_none() {
                return Err(Fault::invalid("input", "has nothing that this voice can say"));
            }
        }
        Ok(state)
    }

    fn read(&mut self, pieces: Vec<Piece>) {
        for piece in pieces {
            match piece {
                Piece::Text(text) => self.splitter.push(&text),
                Piece::Pause(ms) => self.splitter.pause(ms),
            }
        }
    }
}

impl Work for Speaking {
    fn need(&self) -> Need {
        match self.current.is_some() || self.next.is_some() || self.text_ended {
            true => Need::Credit(CHUNK_COST),
            false => Need::Input,
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let pieces = match &payload {
            Payload::Token { text, .. } => self.breaks.push(text),
            Payload::End(_) => self.breaks.finish(),
            _ => bail!("a Piper talker takes only text"),
        };
        self.read(pieces);
        if payload.is_end() {
            self.splitter.finish();
            self.text_ended = true;
        }
        self.next = self.splitter.next_phrase();
        Ok(())
    }
}

impl Model for Talker {
    type State = Speaking;

    fn profile(&self) -> Profile {
        let frame_rate = f64::from(self.voice.audio.sample_rate) / HOP as f64;
        Profile {
            window: 2 * CHUNK_COST,
            units_per_second: Some(frame_rate),
            voices: self.names.clone(),
            ..Profile::default()
        }
    }

    fn intake(&self) -> Intake<Speaking> {
        let (scales, rate) = (self.voice.inference, self.voice.audio.sample_rate);
        Box::new(move |job| {
            let past = job.speech.as_ref().map_or(0, |speech| speech.samples_past(rate));
            Ok(Speaking { past, ..Speaking::new(job, scales)? })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        let job = Job {
            input: Input::Text("One sentence with 2 numbers warms every part of the talker".into()),
            ..Job::default()
        };
        self.speak(&mut Speaking::new(job, self.voice.inference)?).map(drop)
    }
}

impl Streaming for Talker {
    fn step(&mut self, states: &mut [&mut Speaking]) -> Vec<Result<Vec<Output>>> {
        states.iter_mut().map(|state| self.speak(state)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_break_that_is_split_across_tokens_is_a_pause_between_two_phrases() {
        let scales = Inference { noise_scale: 1.0, length_scale: 1.0, noise_w: 1.0 };
        let (mut state, mut phrases) = (Speaking::new(Job::default(), scales).unwrap(), Vec::new());
        let tokens = ["Go.<", "bre", "ak time='1.", "5s'/", "> Stop <break> now <break time=\"2"];
        let tokens = tokens.map(|text| Payload::Token { id: 0, text: text.into(), marks: Vec::new() });
        for input in tokens.into_iter().chain([Payload::End(Ending::default())]) {
            state.feed(input).unwrap();
            phrases.extend(state.next.take().into_iter().chain(std::iter::from_fn(|| state.splitter.next_phrase())));
        }
        let said: Vec<_> = phrases.iter().map(|phrase| (phrase.pause_ms, phrase.words.as_str())).collect();
        assert_eq!(said, [(0, "Go."), (1500, ""), (200, "Stop now.")]);
    }
}
