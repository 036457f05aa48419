//! Speech: samples come in, and the bytes of a file leave.

use anyhow::{Result, bail};
use media::{AudioEncoder, AudioFormat, PCM_RATE};
use models::{Output, wire};
use plane::{Ending, Fault, Need, Payload, Work};
use tch::{Kind, Tensor};

use super::{PIECE_BYTES, WINDOW};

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
    pub fn new(format: &str) -> Result<Self, Fault> {
        let format = format.parse().map_err(|problem| Fault::invalid("format", problem))?;
        Ok(Self { format, encoder: None, bytes: Vec::new(), ending: None })
    }

    pub fn next_piece(&mut self) -> Vec<Output> {
        let size = self.bytes.len().min(PIECE_BYTES);
        let piece = (size > 0).then(|| Payload::Bytes(Tensor::from_slice(self.bytes.drain(..size).as_slice())));
        piece.into_iter().chain(self.ending.filter(|_| self.bytes.is_empty()).map(Payload::End)).collect()
    }
}
