//! The decoder: latents come in, and samples leave in chunks that join into exactly the one-shot waveform.

use anyhow::{Result, bail};
use compute::Placement;
use plane::{CHUNK_OVERHEAD, Ending, Intake, Need, Payload, Profile, Work};
use tch::{Device, Kind, Tensor};

use super::signal::{OPEN_ENDED, Signal};
use super::vocoder::{CONTEXT, HOP, Vocoder};
use super::voice::Voice;
use super::{CHANNELS, FIRST_CHUNK};
use crate::breaks::Silence;
use crate::{Model, Output, Spec, Streaming, wire};

const MAX_CHUNK: i64 = 96;
const WINDOW_SECONDS: u64 = 6;

pub struct Decoder {
    pub(super) vocoder: Vocoder,
    rate: u32,
    placement: Placement,
}

pub struct Decoding {
    rate: u32,
    /// The latents of the current phrase that are still to be read.
    latents: Option<Signal>,
    /// The frames decoded in the current phrase, and in all.
    decoded: i64,
    total: i64,
    silence: Silence,
    /// How many more samples the client has from an earlier attempt.
    past: u64,
    ending: Option<Ending>,
}

impl Decoding {
    fn new(rate: u32) -> Self {
        Self { rate, latents: None, decoded: 0, total: 0, silence: Silence::new(rate, 0), past: 0, ending: None }
    }

    /// The frames that the next step can decode. Chunks grow as the listener's buffer does.
    fn next_chunk(&self) -> i64 {
        let Some(latents) = &self.latents else { return 0 };
        let settled = if latents.length == OPEN_ENDED { latents.end() - CONTEXT } else { latents.length };
        (settled - self.decoded).clamp(0, (FIRST_CHUNK + self.total).min(MAX_CHUNK))
    }
}

impl Work for Decoding {
    fn need(&self) -> Need {
        match (self.silence.cost(), self.next_chunk()) {
            (Some(cost), _) => Need::Credit(cost),
            (None, 0) if self.ending.is_none() => Need::Input,
            (None, frames) => Need::Credit(CHUNK_OVERHEAD + 4 * (frames * HOP) as u64),
        }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match payload {
            Payload::Frames { frames, pause_ms, closes } => {
                let rows = wire::receive(&frames, Kind::Float, &[CHANNELS])?;
                let mut latents = match self.latents.take() {
                    Some(held) => held.map(|held| Tensor::cat(&[held, &rows], 0)),
                    None => Signal::whole(rows),
                };
                latents.length = if closes { latents.end() } else { OPEN_ENDED };
                self.silence = Silence::new(self.rate, pause_ms);
                self.latents = Some(latents).filter(|latents| latents.length > 0);
            }
            Payload::End(_) if self.latents.is_some() => bail!("the latents ended inside a phrase"),
            Payload::End(ending) => self.ending = Some(ending),
            _ => bail!("a Piper decoder takes only latents"),
        }
        Ok(())
    }
}

impl Decoder {
    pub fn load(spec: &Spec) -> Result<Self> {
        let (voice, checkpoint) = Voice::open(spec, &["dec."])?;
        let vocoder = Vocoder::load(&voice, &checkpoint.root().at("dec"))?;
        checkpoint.check_all_used(|_| true)?;
        Ok(Self { vocoder, rate: voice.audio.sample_rate, placement: checkpoint.root().placement() })
    }

    fn decode(&self, state: &mut Decoding) -> Output {
        if let Some(silence) = state.silence.next_chunk() {
            return silence;
        }
        let frames = state.decoded..state.decoded + state.next_chunk();
        let Some(latents) = state.latents.take() else { return Payload::End(state.ending.unwrap_or_default()) };
        let samples = match (frames.end - frames.start) * HOP {
            count if count as u64 <= state.past => Tensor::zeros([count], (Kind::Float, Device::Cpu)),
            _ => self.vocoder.forward(&latents.map(|rows| self.placement.activation(rows)), &frames),
        };
        state.decoded = 0;
        state.total += frames.end - frames.start;
        if frames.end < latents.length {
            let start = (frames.end - CONTEXT).max(0);
            state.latents = Some(Signal { rows: latents.at(&(start..latents.end())), start, length: latents.length });
            state.decoded = frames.end;
        }
        Payload::Samples { samples, rate: self.rate }
    }
}

impl Model for Decoder {
    type State = Decoding;

    fn profile(&self) -> Profile {
        let largest = CHUNK_OVERHEAD + 4 * (MAX_CHUNK * HOP) as u64;
        let window = (4 * u64::from(self.rate) * WINDOW_SECONDS).max(2 * largest);
        Profile { window, units_per_second: Some(self.rate.into()), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Decoding> {
        let rate = self.rate;
        Box::new(move |job| {
            job.sampling.only("decoder", &[])?;
            Ok(Decoding { past: job.speech.map_or(0, |speech| speech.samples_past(rate)), ..Decoding::new(rate) })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        let latents = Signal::whole(Tensor::f_zeros([MAX_CHUNK, CHANNELS], (Kind::Float, Device::Cpu))?);
        self.decode(&mut Decoding { latents: Some(latents), total: MAX_CHUNK, ..Decoding::new(self.rate) });
        Ok(())
    }
}

impl Streaming for Decoder {
    fn step(&mut self, states: &mut [&mut Decoding]) -> Vec<Result<Vec<Output>>> {
        let step = |state: &mut &mut Decoding| {
            let output = self.decode(state);
            state.past = state.past.saturating_sub(output.tensor().map_or(0, |samples| samples.numel() as u64));
            Ok(vec![output])
        };
        states.iter_mut().map(step).collect()
    }
}
