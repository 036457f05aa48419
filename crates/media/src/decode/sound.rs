//! Sound in any container, mixed down and resampled.

use anyhow::{Result, ensure};

use super::check_duration;
use super::ffmpeg::Upload;
use crate::resampler::Resampler;

/// Mono, at `rate`.
pub fn sound(bytes: &[u8], rate: u32) -> Result<Vec<f32>> {
    // Starting ffmpeg takes longer than a model takes to answer, so what most clients send is read here.
    match Pcm16::find(bytes) {
        Some(pcm) => pcm.decode(rate),
        None => soundtrack(&Upload::open(bytes)?, rate),
    }
}

pub(super) fn soundtrack(upload: &Upload, rate: u32) -> Result<Vec<f32>> {
    ensure!(upload.stream("audio").is_some(), "has no sound");
    // Left to itself, a mix of floats is louder than the mean of its channels.
    let arguments = ["-map", "0:a:0", "-ac", "1", "-rematrix_maxval", "1", "-ar", &rate.to_string(), "-f", "f32le"];
    let bytes = upload.convert(&arguments)?;
    let samples: Vec<_> = bytes.as_chunks().0.iter().map(|&sample| f32::from_le_bytes(sample)).collect();
    check_duration(samples.len() as f64 / f64::from(rate))?;
    ensure!(samples.iter().all(|sample| sample.abs() < 1e6), "has samples that are far out of range");
    Ok(samples)
}

/// A 16-bit WAV file.
struct Pcm16<'a> {
    channels: usize,
    rate: u32,
    data: &'a [u8],
}

impl<'a> Pcm16<'a> {
    fn find(bytes: &'a [u8]) -> Option<Self> {
        let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let (mut rest, mut format) = (bytes.strip_prefix(b"RIFF")?.get(4..)?.strip_prefix(b"WAVE")?, None);
        while !rest.starts_with(b"data") {
            format = format.or(rest.strip_prefix(b"fmt "));
            rest = rest.get(8 + (word(rest, 4)? as usize).next_multiple_of(2)..)?;
        }
        let (size, data) = (word(rest, 4)? as usize, &rest[8..]);
        // A recorder that streams leaves the size at zero, or at its largest.
        let data = data.get(..size).filter(|_| size > 0).unwrap_or(data);
        let (kind, rate, layout) = (word(format?, 4)?, word(format?, 8)?, word(format?, 16)?);
        let plain = kind & 0xffff == 1 && kind >> 16 > 0 && layout >> 16 == 16 && (8000..=192_000).contains(&rate);
        plain.then_some(Self { channels: kind as usize >> 16, rate, data })
    }

    fn decode(&self, rate: u32) -> Result<Vec<f32>> {
        let instants = self.data.as_chunks().0.chunks_exact(self.channels);
        check_duration(instants.len() as f64 / f64::from(self.rate))?;
        let sum =
            |instant: &[[u8; 2]]| instant.iter().map(|&sample| f32::from(i16::from_le_bytes(sample))).sum::<f32>();
        let samples: Vec<_> = instants.map(|instant| sum(instant) / (32768 * self.channels) as f32).collect();
        if self.rate == rate {
            return Ok(samples);
        }
        let mut resampler = Resampler::new(self.rate, rate)?;
        Ok([resampler.push(&samples)?, resampler.finish()?].concat())
    }
}
