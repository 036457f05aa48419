//! Mono f32 samples to the bytes of a format.
//!
//! The bytes depend on the samples alone, never on their chunks or the clock, so a resumed request joins by its offset.

mod aac;
mod flac;
mod format;
mod mp3;
mod opus;
#[cfg(test)]
mod tests;

use std::io::Write;

use anyhow::Result;

use crate::wav;
pub use format::{AudioFormat, LEAST_BYTES_PER_SECOND, PCM_RATE};

type Sink = Box<dyn Write + Send>;

trait Codec {
    fn push(&mut self, levels: &[i16]) -> Result<()>;
    fn finish(self: Box<Self>) -> Result<()>;
}

/// Writes to its sink whatever the samples so far settle, and nothing before the first of them.
///
/// Its calls wait for the sink and, for AAC, for ffmpeg, so it belongs on a thread that nothing urgent shares.
pub struct AudioEncoder {
    codec: Box<dyn Codec>,
    /// Readers refuse a compressed file with no frame, so an empty one gets this much silence.
    filler: usize,
}

impl AudioEncoder {
    pub fn new(format: AudioFormat, rate: u32, sink: impl Write + Send + 'static) -> Result<Self> {
        let sink = Box::new(sink);
        let codec: Box<dyn Codec> = match format {
            AudioFormat::Wav => Box::new(Raw { header: wav::header(rate), sink }),
            AudioFormat::Pcm => Box::new(Raw { header: Vec::new(), sink }),
            AudioFormat::Mp3 => Box::new(mp3::Mp3::new(rate, sink)?),
            AudioFormat::Opus => Box::new(opus::Opus::new(rate, sink)?),
            AudioFormat::Flac => Box::new(flac::Flac::new(rate, sink)?),
            AudioFormat::Aac => Box::new(aac::Aac::start(rate, sink)?),
        };
        Ok(Self { codec, filler: if format.is_compressed() { rate as usize / 4 } else { 0 } })
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<()> {
        if samples.is_empty() {
            return Ok(());
        }
        self.filler = 0;
        self.codec.push(&levels(samples))
    }

    pub fn finish(mut self) -> Result<()> {
        self.codec.push(&vec![0; self.filler])?;
        self.codec.finish()
    }
}

struct Raw {
    header: Vec<u8>,
    sink: Sink,
}

impl Codec for Raw {
    fn push(&mut self, levels: &[i16]) -> Result<()> {
        Ok(self.sink.write_all(&[std::mem::take(&mut self.header), little_endian(levels)].concat())?)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

pub(crate) fn levels(samples: &[f32]) -> Vec<i16> {
    // The cast saturates.
    samples.iter().map(|sample| (sample * 32768.0).round_ties_even() as i16).collect()
}

pub(crate) fn little_endian(levels: &[i16]) -> Vec<u8> {
    levels.iter().flat_map(|level| level.to_le_bytes()).collect()
}
