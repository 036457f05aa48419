//! The decoder of a causal codec: frames of codes come in, and samples leave in chunks that join into the one-shot waveform.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use compute::{Graphs, History};
use plane::{CHUNK_OVERHEAD, Ending, Intake, Need, Payload, Profile, Work};
use tch::{Device, Kind, Tensor};

use crate::breaks::Silence;
use crate::{Model, Output, Streaming, wire};

/// In frames, the largest first. With few sizes, there are few graphs, and requests often share a batch.
const CHUNKS: [usize; 3] = [16, 4, 1];
const WINDOW_SECONDS: u64 = 6;
/// The streams and the frames of one run. They bound its memory, and how long a first chunk may wait behind it.
const MAX_BATCH: usize = 32;
const MAX_BATCH_FRAMES: usize = 128;

pub trait Codec: 'static {
    /// Takes i64 codes `[batch, frames, codebooks]` to f32 `[batch, samples]`.
    /// `before` is i64 `[batch]`: the frames that each stream had before these.
    fn forward(&self, codes: &Tensor, before: &Tensor, history: &mut History) -> Tensor;
}

pub struct CodecDecoder<C> {
    codec: C,
    format: Arc<Format>,
    /// The history of a stream that is starting.
    silence: Tensor,
    graphs: Graphs,
}

pub struct Format {
    /// The size of each.
    pub codebooks: Vec<i64>,
    pub samples_per_frame: u64,
    pub rate: u32,
    /// The samples at the start of a stream that are no part of it.
    pub lead_in: i64,
    /// Sampling options that are accepted, though a decoder draws nothing.
    pub idle_options: &'static [&'static str],
}

impl Format {
    fn cost(&self, frames: usize) -> u64 {
        CHUNK_OVERHEAD + 4 * self.samples_per_frame * frames as u64
    }
}

pub struct Decoding {
    format: Arc<Format>,
    /// The frames that wait, end to end.
    codes: Vec<i64>,
    decoded: usize,
    past: Option<Tensor>,
    /// Whether the talker has come to a pause, so that frames should not wait for a full chunk.
    flushing: bool,
    silence: Silence,
    ending: Option<Ending>,
}

impl Decoding {
    fn new(format: Arc<Format>) -> Self {
        let silence = Silence::new(format.rate, 0);
        Self { format, codes: Vec::new(), decoded: 0, past: None, flushing: false, silence, ending: None }
    }

    /// A chunk is at most half of what went before, so a talker at 1.5 times real time keeps a player fed.
    /// Input is taken only while there is no chunk, so the sizes do not depend on timing.
    fn next_chunk(&self) -> Option<usize> {
        let held = self.codes.len() / self.format.codebooks.len();
        let most = (self.decoded / 2).max(1).min(if self.flushing { held } else { usize::MAX });
        CHUNKS.into_iter().find(|&size| size <= most).filter(|&size| size <= held)
    }
}

impl Work for Decoding {
    fn need(&self) -> Need {
        match self.silence.cost().or(self.next_chunk().map(|frames| self.format.cost(frames))) {
            Some(cost) => Need::Credit(cost),
            None if self.ending.is_some() => Need::Credit(0),
            None => Need::Input,
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let codebooks = &self.format.codebooks;
        match payload {
            Payload::Frames { frames, pause_ms, closes } => {
                let frames = wire::receive(&frames, Kind::Int64, &[codebooks.len() as i64])?;
                let codes = Vec::<i64>::try_from(frames.flatten(0, 1))?;
                let known = codes.iter().zip(codebooks.iter().cycle()).all(|(code, &size)| (0..size).contains(code));
                ensure!(known, "a code lies outside its codebook");
                self.codes.extend(codes);
                (self.flushing, self.silence) = (closes, Silence::new(self.format.rate, pause_ms));
            }
            Payload::End(ending) => (self.ending, self.flushing) = (Some(ending), true),
            _ => bail!("this decoder takes only codes"),
        }
        Ok(())
    }
}

fn batch_limit(frames: usize) -> usize {
    MAX_BATCH.min(MAX_BATCH_FRAMES / frames)
}

impl<C: Codec> CodecDecoder<C> {
    pub fn new(codec: C, format: Format, device: Device) -> Self {
        // One frame shows the size of a history.
        let (zeros, mut history) = (|shape: &[i64]| Tensor::zeros(shape, (Kind::Int64, device)), History::new(None));
        let _ = codec.forward(&zeros(&[1, 1, format.codebooks.len() as i64]), &zeros(&[1]), &mut history);
        Self {
            codec,
            format: format.into(),
            silence: history.finish().get(0).zeros_like(),
            graphs: Graphs::new(device),
        }
    }

    /// The samples of each state's next `frames`.
    fn decode(&mut self, states: &mut [&mut Decoding], frames: usize) -> Result<Vec<Tensor>> {
        let batch = if self.silence.device().is_cuda() { states.len().next_power_of_two() } else { states.len() };
        let length = frames * self.format.codebooks.len();
        let (mut codes, mut before, mut pasts) = (vec![0; batch * length], vec![0; batch], vec![&self.silence; batch]);
        for (row, state) in states.iter().enumerate() {
            codes[row * length..][..length].copy_from_slice(&state.codes[..length]);
            (before[row], pasts[row]) = (state.decoded as i64, state.past.as_ref().unwrap_or(&self.silence));
        }
        let codes = Tensor::from_slice(&codes).view([batch as i64, frames as i64, -1]);
        let inputs = (codes, (Tensor::from_slice(&before), Tensor::f_stack(&pasts, 0)?));
        let outputs = self.graphs.run(inputs, |(codes, (before, past))| {
            let mut history = History::new(Some(past));
            vec![self.codec.forward(codes, before, &mut history), history.finish()]
        })?;
        // The graph's next run overwrites its outputs. A view of a past would keep its whole batch's.
        let take = |((row, state), samples): ((i64, &mut &mut Decoding), Tensor)| {
            let skipped = self.format.lead_in - state.decoded as i64 * self.format.samples_per_frame as i64;
            state.codes.drain(..length);
            (state.decoded, state.past) = (state.decoded + frames, Some(outputs[1].get(row).copy()));
            samples.slice(0, skipped.max(0), None, 1)
        };
        Ok((0..).zip(states).zip(outputs[0].copy().unbind(0)).map(take).collect())
    }
}

impl<C: Codec> Model for CodecDecoder<C> {
    type State = Decoding;

    fn profile(&self) -> Profile {
        let rate = self.format.rate;
        let window = (4 * u64::from(rate) * WINDOW_SECONDS).max(2 * self.format.cost(CHUNKS[0]));
        Profile { window, units_per_second: Some(rate.into()), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Decoding> {
        let format = self.format.clone();
        Box::new(move |job| job.sampling.only("decoder", format.idle_options).map(|()| Decoding::new(format.clone())))
    }

    fn warm_up(&mut self) -> Result<()> {
        let format = self.format.clone();
        for frames in CHUNKS {
            let largest = if self.silence.device().is_cuda() { batch_limit(frames) } else { 1 };
            for power in (0..=largest.ilog2()).rev() {
                let state =
                    |_| Decoding { codes: vec![0; frames * format.codebooks.len()], ..Decoding::new(format.clone()) };
                let mut states: Vec<_> = (0..1 << power).map(state).collect();
                self.decode(&mut states.iter_mut().collect::<Vec<_>>(), frames)?;
            }
        }
        Ok(())
    }
}

impl<C: Codec> Streaming for CodecDecoder<C> {
    fn batch_limit(&self) -> usize {
        MAX_BATCH
    }

    /// A step is one run: the most urgent chunk, and others of its size.
    fn step(&mut self, states: &mut [&mut Decoding]) -> Vec<Result<Vec<Output>>> {
        let (mut outputs, mut size, mut indices, mut batch) = (Vec::new(), None, Vec::new(), Vec::new());
        for (index, state) in states.iter_mut().enumerate() {
            let end = || Payload::End(state.ending.unwrap_or_default());
            let ending = state.next_chunk().is_none().then(end);
            let instant = state.silence.next_chunk().or(ending);
            if let (None, Some(frames)) = (&instant, state.next_chunk())
                && *size.get_or_insert(frames) == frames
                && batch.len() < batch_limit(frames)
            {
                indices.push(index);
                batch.push(&mut **state);
            }
            outputs.push(Ok(Vec::from_iter(instant)));
        }
        let Some(decoded) = size.map(|frames| self.decode(&mut batch, frames)) else { return outputs };
        for (row, index) in indices.into_iter().enumerate() {
            let chunk =
                |samples: &Tensor| Payload::Samples { samples: samples.shallow_clone(), rate: self.format.rate };
            outputs[index] = match &decoded {
                Ok(rows) => Ok(Vec::from_iter((rows[row].numel() > 0).then(|| chunk(&rows[row])))),
                Err(error) => Err(anyhow!("{error:#}")),
            };
        }
        outputs
    }
}
