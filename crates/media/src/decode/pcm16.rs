//! A 16-bit WAV file, mixed down and resampled.

use std::io::{Read, Seek, SeekFrom, Take};

use anyhow::{Context, Result};

use crate::resampler::Resampler;

const BLOCK_BYTES: usize = 64 << 10;

pub struct Pcm16<R> {
    data: Take<R>,
    channels: usize,
    pub seconds: f64,
    resampler: Option<Resampler>,
}

impl<R: Read + Seek> Pcm16<R> {
    pub fn open(mut reader: R, to_rate: u32) -> Option<Self> {
        let mut head = Vec::new();
        reader.by_ref().take(BLOCK_BYTES as u64).read_to_end(&mut head).ok()?;
        let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let (mut rest, mut format) = (head.strip_prefix(b"RIFF")?.get(4..)?.strip_prefix(b"WAVE")?, None);
        while !rest.starts_with(b"data") {
            format = format.or(rest.strip_prefix(b"fmt "));
            rest = rest.get(8 + (word(rest, 4)? as usize).next_multiple_of(2)..)?;
        }
        let (kind, rate, layout) = (word(format?, 4)?, word(format?, 8)?, word(format?, 16)?);
        let (channels, size) = (kind as usize >> 16, u64::from(word(rest, 4)?));
        if kind & 0xffff != 1
            || !(1..=64).contains(&channels)
            || layout >> 16 != 16
            || !(8000..=192_000).contains(&rate)
        {
            return None;
        }
        let end = reader.seek(SeekFrom::End(0)).ok()?;
        let present = end - reader.seek(SeekFrom::Start((head.len() - rest.len() + 8) as u64)).ok()?;
        // A recorder that streams leaves the size at zero, or at its largest.
        let size = if size == 0 { present } else { size.min(present) };
        Some(Self {
            data: reader.take(size),
            channels,
            seconds: (size / (2 * channels as u64)) as f64 / f64::from(rate),
            resampler: (rate != to_rate).then(|| Resampler::new(rate, to_rate)).transpose().ok()?,
        })
    }

    /// The next samples, and whether they are the last.
    pub fn read(&mut self) -> Result<(Vec<f32>, bool)> {
        let mut bytes = vec![0; self.data.limit().min((BLOCK_BYTES * self.channels) as u64) as usize];
        self.data.read_exact(&mut bytes).context("cannot be read back")?;
        let sum =
            |instant: &[[u8; 2]]| instant.iter().map(|&sample| f32::from(i16::from_le_bytes(sample))).sum::<f32>();
        let instants = bytes.as_chunks().0.chunks_exact(self.channels);
        let mut samples: Vec<_> = instants.map(|instant| sum(instant) / (32768 * self.channels) as f32).collect();
        let ended = self.data.limit() == 0;
        if let Some(resampler) = &mut self.resampler {
            samples = resampler.push(&samples)?;
            samples.extend(if ended { resampler.finish()? } else { Vec::new() });
        }
        Ok((samples, ended))
    }
}
