//! Sound in any container, mixed down and resampled. It is read a piece at a time, so its length costs no memory.

use std::fs::File;

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

use super::ffmpeg::{Conversion, Upload};
use super::pcm16::Pcm16;
use super::{MAX_SECONDS, check_duration, damage};

const BLOCK_BYTES: usize = 64 << 10;
/// Asking a header for its length takes a process of its own, which a sound shorter than this is spared.
const PROBE_SECONDS: f64 = 60.0;

/// Mono, at `rate`.
pub fn sound(bytes: &[u8], rate: u32) -> Result<Vec<f32>> {
    soundtrack(Upload::save(bytes)?, rate)
}

pub(super) fn soundtrack(file: NamedTempFile, rate: u32) -> Result<Vec<f32>> {
    let mut samples = Vec::new();
    Recording::open(file, rate, MAX_SECONDS)?.fill(&mut samples, usize::MAX).map(|()| samples)
}

pub struct Recording {
    /// It is gone once it has ended.
    source: Option<Source>,
    upload: Upload,
    rate: u32,
    seconds: f64,
}

enum Source {
    /// Starting ffmpeg takes longer than a model takes to answer, so what most clients send is read here.
    Wav(Box<Pcm16<File>>),
    Ffmpeg(Conversion),
}

impl Recording {
    pub fn open(file: NamedTempFile, rate: u32, max_seconds: f64) -> Result<Self> {
        ensure!(file.as_file().metadata()?.len() > 0, "is empty");
        let (wav, upload) = (Pcm16::open(file.reopen()?, rate), Upload { file, max_seconds });
        let source = match wav {
            Some(wav) => check_duration(wav.seconds, max_seconds).map(|()| Source::Wav(wav.into()))?,
            None => {
                // Left to itself, a mix of floats is louder than the mean of its channels.
                let mix =
                    ["-map", "0:a:0", "-ac", "1", "-rematrix_maxval", "1", "-f", "f32le", "-ar", &rate.to_string()];
                Source::Ffmpeg(upload.convert(&mix)?)
            }
        };
        Ok(Self { source: Some(source), upload, rate, seconds: 0.0 })
    }

    /// Adds samples until there are at least `wanted`, or the recording has ended.
    pub fn fill(&mut self, samples: &mut Vec<f32>, wanted: usize) -> Result<()> {
        while let Some(source) = self.source.as_mut().filter(|_| samples.len() < wanted) {
            let (block, ended) = match source {
                Source::Wav(wav) => wav.read()?,
                Source::Ffmpeg(conversion) => {
                    let bytes = conversion.read(BLOCK_BYTES as u64).or_else(|error| {
                        ensure!(self.upload.probe()?.stream("audio").is_some(), "has no sound");
                        Err(error)
                    })?;
                    if (self.seconds..self.seconds + (BLOCK_BYTES / 4) as f64 / f64::from(self.rate))
                        .contains(&PROBE_SECONDS)
                    {
                        self.upload.probe()?;
                    }
                    let block: Vec<_> = bytes.as_chunks().0.iter().map(|&sample| f32::from_le_bytes(sample)).collect();
                    ensure!(block.iter().all(|sample| sample.abs() < 1e6), "has samples that are far out of range");
                    (block, bytes.len() < BLOCK_BYTES)
                }
            };
            self.seconds += block.len() as f64 / f64::from(self.rate);
            // Sums of fractions, and a codec's padding, may come out a little over.
            check_duration(self.seconds - 0.1, self.upload.max_seconds)?;
            ensure!(!ended || self.seconds > 0.0, "is empty: it has no samples");
            samples.extend(block);
            if let Some(Source::Ffmpeg(mut conversion)) = self.source.take_if(|_| ended)
                && !conversion.program.complaints().is_empty()
            {
                damage::check(&self.upload, self.seconds)?;
            }
        }
        Ok(())
    }
}
