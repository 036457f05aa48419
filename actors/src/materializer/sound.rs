//! Speech: samples come in, and the bytes of a file leave.

use anyhow::{Result, bail};
use media::{AudioEncoder, AudioFormat, PCM_RATE, Shaper};
use models::wire;
use plane::{Fault, Payload, RawTensor, Speech};
use tch::Kind;

use super::workshop::{Inputs, Outputs, Wake, Workshop};
use super::{COMPRESSED_PIECE_BYTES, PIECE_BYTES};

/// A request's samples, at its speed and its rate.
pub struct Track {
    speech: Speech,
    format: AudioFormat,
    /// Made with the first samples, which bring the model's rate.
    shaper: Option<Shaper>,
}

impl Track {
    pub fn new(speech: Speech, format: AudioFormat) -> Self {
        Self { speech, format, shaper: None }
    }

    pub fn push(&mut self, samples: &RawTensor, rate: u32) -> Result<(Vec<f32>, u32)> {
        let wanted = self.speech.sample_rate.unwrap_or(self.format.default_rate(rate));
        let shaper = match &mut self.shaper {
            Some(shaper) => shaper,
            empty => empty.insert(Shaper::new(rate, wanted, self.speech.stretch.unwrap_or(1.0))?),
        };
        Ok((shaper.push(Vec::try_from(wire::receive(samples, Kind::Float, &[])?)?)?, shaper.rate))
    }

    pub fn finish(&mut self) -> Result<(Vec<f32>, u32)> {
        let rate = self.shaper.as_ref().map_or(PCM_RATE, |shaper| shaper.rate);
        Ok((self.shaper.take().map(Shaper::finish).transpose()?.unwrap_or_default(), rate))
    }
}

pub fn start(wake: &Wake, speech: Speech) -> Result<Workshop, Fault> {
    let format: AudioFormat = speech.format.parse().map_err(|problem| Fault::invalid("format", problem))?;
    let piece_bytes = if format.is_compressed() { COMPRESSED_PIECE_BYTES } else { PIECE_BYTES };
    Workshop::start(wake, piece_bytes, move |inputs, outputs| record(Track::new(speech, format), inputs, &outputs))
}

fn record(mut track: Track, mut inputs: Inputs, outputs: &Outputs) -> Result<()> {
    let format = track.format;
    let start = |rate| AudioEncoder::new(format, rate, outputs.clone());
    let mut encoder = track.speech.sample_rate.map(start).transpose()?;
    loop {
        let ((samples, rate), ending) = match inputs.next()? {
            Payload::Samples { samples, rate } => (track.push(&samples, rate)?, None),
            Payload::End(ending) => (track.finish()?, Some(ending)),
            _ => bail!("the materializer takes only samples"),
        };
        let mut started = encoder.map_or_else(|| start(rate), Ok)?;
        started.push(&samples)?;
        if let Some(ending) = ending {
            started.finish()?;
            return outputs.send(Payload::End(ending));
        }
        encoder = Some(started);
    }
}
