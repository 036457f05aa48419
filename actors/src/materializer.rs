//! The materializer: samples come in, and the bytes of a file leave.

use anyhow::{Result, bail};
use media::{AudioEncoder, AudioFormat, MP3_BYTES_PER_SECOND, PCM_RATE};
use models::{Model, Output, Streaming, wire};
use plane::{Ending, Fault, Intake, Need, Payload, Profile, Work};
use tch::{Kind, Tensor};

/// Ten seconds of the most compact format.
const WINDOW: u64 = 10 * MP3_BYTES_PER_SECOND;

pub struct Materializer;

pub struct Recording {
    format: AudioFormat,
    /// Made with the first samples, which bring the rate.
    encoder: Option<AudioEncoder>,
    /// Encoded, and yet to be sent.
    bytes: Vec<u8>,
    ending: Option<Ending>,
}

impl Work for Recording {
    fn need(&self) -> Need {
        if self.bytes.is_empty() && self.ending.is_none() { Need::Input } else { Need::Credit(WINDOW / 2) }
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        let mut encoder = |rate| self.encoder.take().map_or_else(|| AudioEncoder::new(self.format, rate), Ok);
        match payload {
            Payload::Samples { samples, rate } => {
                let mut encoder = encoder(rate)?;
                self.bytes = encoder.push(&Vec::try_from(wire::receive(&samples, Kind::Float, &[])?)?)?;
                self.encoder = Some(encoder);
            }
            Payload::End(ending) => (self.bytes, self.ending) = (encoder(PCM_RATE)?.finish()?, Some(ending)),
            _ => bail!("the materializer takes only samples"),
        }
        Ok(())
    }
}

impl Recording {
    fn next_piece(&mut self) -> Vec<Output> {
        let size = self.bytes.len().min((WINDOW / 2 - plane::CHUNK_OVERHEAD) as usize);
        let piece = (size > 0).then(|| Payload::Bytes(Tensor::from_slice(self.bytes.drain(..size).as_slice())));
        piece.into_iter().chain(self.ending.filter(|_| self.bytes.is_empty()).map(Payload::End)).collect()
    }
}

impl Model for Materializer {
    type State = Recording;

    fn profile(&self) -> Profile {
        Profile { window: WINDOW, ..Profile::default() }
    }

    fn intake(&self) -> Intake<Recording> {
        Box::new(|job| {
            job.sampling.only("materializer", &[])?;
            let format =
                job.speech.unwrap_or_default().format.parse().map_err(|problem| Fault::invalid("format", problem))?;
            Ok(Recording { format, encoder: None, bytes: Vec::new(), ending: None })
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        [AudioFormat::Pcm, AudioFormat::Mp3]
            .into_iter()
            .try_for_each(|format| AudioEncoder::new(format, 22_050)?.push(&[0.0; 2048]).map(drop))
    }
}

impl Streaming for Materializer {
    fn step(&mut self, states: &mut [&mut Recording]) -> Vec<Result<Vec<Output>>> {
        states.iter_mut().map(|state| Ok(state.next_piece())).collect()
    }
}
