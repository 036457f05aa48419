//! The decoder: frames come in, and samples leave in chunks that join into the one-shot waveform.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use compute::{Graphs, History};
use plane::{CHUNK_OVERHEAD, Ending, Intake, Need, Payload, Profile, Work};
use tch::{Kind, Tensor};

use super::codec::Codec;
use super::config::Codebooks;
use super::{CODEC, WARM_BATCH};
use crate::breaks::Silence;
use crate::{Model, Output, Spec, Streaming, wire};

/// In frames, the largest first. With few sizes, there are few graphs, and requests often share a batch.
const CHUNKS: [usize; 3] = [16, 4, 1];
const WINDOW_SECONDS: u64 = 6;

pub struct Decoder {
    codec: Codec,
    format: Format,
    /// The history of a stream that is starting.
    silence: Tensor,
    graphs: Graphs,
}

#[derive(Clone, Copy)]
struct Format {
    codebooks: Codebooks,
    samples_per_frame: u64,
    rate: u32,
}

impl Format {
    fn cost(self, frames: usize) -> u64 {
        CHUNK_OVERHEAD + 4 * self.samples_per_frame * frames as u64
    }
}

pub struct Decoding {
    format: Format,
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
    fn new(format: Format) -> Self {
        let silence = Silence::new(format.rate, 0);
        Self { format, codes: Vec::new(), decoded: 0, past: None, flushing: false, silence, ending: None }
    }

    /// A chunk is at most half of what went before, so a talker at 1.5 times real time keeps a player fed.
    /// Input is taken only while there is no chunk, so the sizes do not depend on timing.
    fn next_chunk(&self) -> Option<usize> {
        let held = self.codes.len() / self.format.codebooks.count();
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
        let codebooks = self.format.codebooks;
        match payload {
            Payload::Frames { frames, pause_ms, closes } => {
                let frames = wire::receive(&frames, Kind::Int64, &[codebooks.count() as i64])?;
                let codes = Vec::<i64>::try_from(frames.flatten(0, 1))?;
                let known = codes.chunks(codebooks.count()).all(|frame| codebooks.holds(frame));
                ensure!(known, "a code lies outside its codebook");
                self.codes.extend(codes);
                (self.flushing, self.silence) = (closes, Silence::new(self.format.rate, pause_ms));
            }
            Payload::End(ending) => (self.ending, self.flushing) = (Some(ending), true),
            _ => bail!("a Voxtral decoder takes only codes"),
        }
        Ok(())
    }
}

impl Decoder {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (config, checkpoint) = super::open(spec)?;
        let codec = Codec::load(&config, &checkpoint.root().at(CODEC))?;
        checkpoint.check_all_used(|name| name.starts_with(CODEC))?;
        let (codebooks, device) = (config.codebooks, spec.placement.device);
        let samples_per_frame = config.codec.samples_per_frame() as u64;
        // One frame shows the size of a history.
        let (zeros, mut history) = (|shape: &[i64]| Tensor::zeros(shape, (Kind::Int64, device)), History::new(None));
        let _ = codec.forward(&zeros(&[1, 1, codebooks.count() as i64]), &zeros(&[1]), &mut history);
        Ok(Self {
            codec,
            format: Format { codebooks, samples_per_frame, rate: config.codec.sampling_rate },
            silence: history.finish().get(0).zeros_like(),
            graphs: Graphs::new(device),
        })
    }

    fn bucket(&self, requests: usize) -> usize {
        if self.silence.device().is_cuda() { requests.next_power_of_two() } else { requests }
    }

    /// The samples of each state's next `frames`.
    fn decode(&mut self, states: &mut [&mut Decoding], frames: usize) -> Result<Vec<Tensor>> {
        let (batch, length) = (self.bucket(states.len()), frames * self.format.codebooks.count());
        let (mut codes, mut before, mut pasts) = (vec![0; batch * length], vec![0; batch], vec![&self.silence; batch]);
        for (row, state) in states.iter().enumerate() {
            codes[row * length..][..length].copy_from_slice(&state.codes[..length]);
            (before[row], pasts[row]) = (state.decoded as i64, state.past.as_ref().unwrap_or(&self.silence));
        }
        let codes = Tensor::from_slice(&codes).view([batch as i64, frames as i64, -1]);
        let inputs = (codes, (Tensor::from_slice(&before), Tensor::stack(&pasts, 0)));
        let outputs = self.graphs.run(inputs, |(codes, (before, past))| {
            let mut history = History::new(Some(past));
            vec![self.codec.forward(codes, before, &mut history), history.finish()]
        })?;
        // The graph's next run overwrites its outputs.
        let [samples, pasts] = [0, 1].map(|output| outputs[output].copy().unbind(0));
        for (state, past) in states.iter_mut().zip(pasts) {
            state.codes.drain(..length);
            (state.decoded, state.past) = (state.decoded + frames, Some(past));
        }
        Ok(samples)
    }
}

impl Model for Decoder {
    type State = Decoding;

    fn profile(&self) -> Profile {
        let rate = self.format.rate;
        let window = (4 * u64::from(rate) * WINDOW_SECONDS).max(2 * self.format.cost(CHUNKS[0]));
        Profile { window, units_per_second: Some(rate.into()), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Decoding> {
        let format = self.format;
        Box::new(move |job| job.sampling.only("decoder", &[]).map(|()| Decoding::new(format)))
    }

    fn warm_up(&mut self) -> Result<()> {
        let (format, largest) = (self.format, if self.silence.device().is_cuda() { WARM_BATCH } else { 1 });
        for frames in CHUNKS {
            for power in 0..=largest.ilog2() {
                let state = |_| Decoding { codes: vec![0; frames * format.codebooks.count()], ..Decoding::new(format) };
                let mut states: Vec<_> = (0..1 << power).map(state).collect();
                self.decode(&mut states.iter_mut().collect::<Vec<_>>(), frames)?;
            }
        }
        Ok(())
    }
}

impl Streaming for Decoder {
    fn batch_limit(&self) -> usize {
        WARM_BATCH
    }

    /// Requests whose chunks have the same size run as one batch.
    fn step(&mut self, states: &mut [&mut Decoding]) -> Vec<Result<Vec<Output>>> {
        let (mut outputs, mut batches) = (Vec::new(), BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
        for (index, state) in states.iter_mut().enumerate() {
            let silence = state.silence.next_chunk();
            let frames = state.next_chunk().filter(|_| silence.is_none());
            outputs.push(Ok(vec![silence.unwrap_or(Payload::End(state.ending.unwrap_or_default()))]));
            if let Some(frames) = frames {
                batches.entry(frames).or_default().extend([(index, &mut **state)]);
            }
        }
        for (frames, (indices, mut batch)) in batches {
            let decoded = self.decode(&mut batch, frames);
            for (row, index) in indices.into_iter().enumerate() {
                outputs[index] = match &decoded {
                    Ok(rows) => {
                        Ok(vec![Payload::Samples { samples: rows[row].shallow_clone(), rate: self.format.rate }])
                    }
                    Err(error) => Err(anyhow!("{error:#}")),
                };
            }
        }
        outputs
    }
}
