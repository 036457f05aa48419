//! The decoder: it gathers each request's frames into chunks, and runs chunks of one size together.

use anyhow::{Result, anyhow, bail, ensure};
use compute::{Graphs, History};
use plane::{CHUNK_OVERHEAD, Ending, Intake, Need, Payload, Profile, Work};
use tch::{Kind, Tensor};

use super::code2wav::Code2Wav;
use super::config::Code2WavConfig;
use crate::{Actor, Model, Output, Spec, Streaming, wire};

const CHUNK_FRAMES: [usize; 4] = [1, 2, 4, 8];
/// The streams and the frames of one run. Each shape has a graph, which keeps its activations.
const MAX_BATCH: usize = 16;
const MAX_BATCH_FRAMES: usize = 64;

#[derive(Clone, Copy)]
struct Sizes {
    groups: usize,
    codebook: i64,
    samples_per_frame: i64,
}

impl Sizes {
    fn chunk_cost(&self) -> u64 {
        CHUNK_OVERHEAD + 4 * CHUNK_FRAMES[CHUNK_FRAMES.len() - 1] as u64 * self.samples_per_frame as u64
    }
}

pub struct Decoder {
    network: Code2Wav,
    sizes: Sizes,
    /// The past of a stream that is starting.
    silence: Tensor,
    graphs: Graphs,
}

pub struct Decoding {
    sizes: Sizes,
    /// Those of the frames that are yet to be decoded.
    codes: Vec<i64>,
    decoded: usize,
    past: Option<Tensor>,
    ending: Option<Ending>,
}

impl Decoding {
    fn new(sizes: Sizes) -> Self {
        Self { sizes, codes: Vec::new(), decoded: 0, past: None, ending: None }
    }

    /// At most half of what went before, so a talker that is 1.5 times as fast as speech keeps ahead of the player.
    /// It never depends on what has come, so the samples do not depend on timing.
    fn chunk_frames(&self) -> usize {
        CHUNK_FRAMES.into_iter().rfind(|frames| 2 * frames <= self.decoded).unwrap_or(1)
    }
}

impl Work for Decoding {
    fn need(&self) -> Need {
        match self.ending.is_some() || self.codes.len() >= self.chunk_frames() * self.sizes.groups {
            true => Need::Credit(self.sizes.chunk_cost()),
            false => Need::Input,
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match payload {
            Payload::Frames { frames, .. } => {
                let codes =
                    Vec::<i64>::try_from(wire::receive(&frames, Kind::Int64, &[self.sizes.groups as i64])?.view(-1))?;
                ensure!(
                    codes.iter().all(|code| (0..self.sizes.codebook).contains(code)),
                    "a code is outside the codebook"
                );
                self.codes.extend(codes);
            }
            Payload::End(ending) => self.ending = Some(ending),
            _ => bail!("this decoder takes only codes"),
        }
        Ok(())
    }
}

fn batch_limit(frames: usize) -> usize {
    MAX_BATCH.min(MAX_BATCH_FRAMES / frames)
}

impl Decoder {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (config, network) = super::load_network(spec, Actor::Decoder, Code2Wav::load)?;
        let (config, device) = (config.code2wav_config, spec.placement.device);
        let (codes, mut history) =
            (Tensor::zeros([1, 1, config.num_quantizers], (Kind::Int64, device)), History::new(None));
        let _ = network.forward(&codes, &Tensor::zeros([1], (Kind::Int64, device)), &mut history);
        let sizes = Sizes {
            groups: config.num_quantizers as usize,
            codebook: config.stack.vocab_size,
            samples_per_frame: config.samples_per_frame(),
        };
        Ok(Self { network, sizes, silence: history.finish().get(0).zeros_like(), graphs: Graphs::new(device) })
    }

    /// A last chunk that is short is padded, which changes no earlier sample.
    fn decode(&mut self, streams: &mut [&mut Decoding], frames: usize) -> Result<Vec<Vec<Output>>> {
        let Sizes { groups, samples_per_frame, .. } = self.sizes;
        let batch = if self.silence.device().is_cuda() { streams.len().next_power_of_two() } else { streams.len() };
        let (mut codes, mut before, mut pasts) =
            (vec![0; batch * frames * groups], vec![0; batch], vec![&self.silence; batch]);
        for (row, stream) in streams.iter().enumerate() {
            codes[row * frames * groups..][..frames * groups]
                .iter_mut()
                .zip(&stream.codes)
                .for_each(|(to, from)| *to = *from);
            (before[row], pasts[row]) = (stream.decoded as i64, stream.past.as_ref().unwrap_or(&self.silence));
        }
        let codes = Tensor::from_slice(&codes).view([batch as i64, frames as i64, -1]);
        let inputs = ((codes, Tensor::from_slice(&before)), Tensor::f_stack(&pasts, 0)?);
        let outputs = self.graphs.run(inputs, |((codes, before), past)| {
            let mut history = History::new(Some(past));
            vec![self.network.forward(codes, before, &mut history), history.finish()]
        })?;
        let take = |(row, stream): (i64, &mut &mut Decoding)| {
            let used = frames.min(stream.codes.len() / groups);
            let (first, end) = (
                (self.network.lead_in() - before[row as usize] * samples_per_frame).max(0),
                used as i64 * samples_per_frame,
            );
            stream.codes.drain(..used * groups);
            (stream.decoded, stream.past) = (stream.decoded + used, Some(outputs[1].get(row).copy()));
            let samples = (first < end).then(|| outputs[0].get(row).slice(0, first, end, 1).copy());
            let samples = samples.map(|samples| Payload::Samples { samples, rate: Code2WavConfig::SAMPLE_RATE });
            samples.into_iter().chain(stream.ending.filter(|_| stream.codes.is_empty()).map(Payload::End)).collect()
        };
        Ok((0..).zip(streams).map(take).collect())
    }
}

impl Model for Decoder {
    type State = Decoding;

    fn profile(&self) -> Profile {
        let units_per_second = Some(Code2WavConfig::SAMPLE_RATE.into());
        Profile { window: 4 * self.sizes.chunk_cost(), units_per_second, ..Profile::default() }
    }

    fn intake(&self) -> Intake<Decoding> {
        let sizes = self.sizes;
        // The peers' clients must fill in these fields for every stage, though code2wav draws nothing.
        Box::new(move |job| {
            job.sampling
                .only("decoder", &["temperature", "top_k", "top_p", "repetition_penalty", "max_tokens"])
                .map(|()| Decoding::new(sizes))
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        for frames in CHUNK_FRAMES {
            let largest = if self.silence.device().is_cuda() { batch_limit(frames) } else { 1 };
            for power in 0..=largest.ilog2() {
                let mut streams: Vec<_> = (0..1 << power).map(|_| Decoding::new(self.sizes)).collect();
                self.decode(&mut streams.iter_mut().collect::<Vec<_>>(), frames)?;
            }
        }
        Ok(())
    }
}

impl Streaming for Decoder {
    fn batch_limit(&self) -> usize {
        2 * MAX_BATCH
    }

    fn step(&mut self, states: &mut [&mut Decoding]) -> Vec<Result<Vec<Output>>> {
        let mut results: Vec<_> =
            states.iter().map(|state| Ok(Vec::from_iter(state.ending.map(Payload::End)))).collect();
        let sizes: Vec<_> =
            states.iter().map(|state| (!state.codes.is_empty()).then(|| state.chunk_frames())).collect();
        for frames in CHUNK_FRAMES {
            let alike = states.iter_mut().zip(&mut results).zip(&sizes).filter(|(_, size)| **size == Some(frames));
            let (mut streams, mut results): (Vec<_>, Vec<_>) =
                alike.map(|((state, result), _)| (&mut **state, result)).unzip();
            for (streams, results) in
                streams.chunks_mut(batch_limit(frames)).zip(results.chunks_mut(batch_limit(frames)))
            {
                match self.decode(streams, frames) {
                    Ok(outputs) => results.iter_mut().zip(outputs).for_each(|(result, outputs)| **result = Ok(outputs)),
                    Err(error) => results.iter_mut().for_each(|result| **result = Err(anyhow!("{error:#}"))),
                }
            }
        }
        results
    }
}
