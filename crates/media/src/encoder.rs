//! Mono f32 samples to the bytes of a format.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use mp3lame_encoder::{Bitrate, FlushGap, MonoPcm, Quality, max_required_buffer_size};

use crate::resampler::Resampler;
use crate::wav;

/// What clients assume of headerless audio.
pub const PCM_RATE: u32 = 24_000;
pub const MP3_BYTES_PER_SECOND: u64 = MP3_BITRATE as u64 * 1000 / 8;
const MP3_BITRATE: Bitrate = Bitrate::Kbps96;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AudioFormat {
    Wav,
    Pcm,
    Mp3,
}

impl FromStr for AudioFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "wav" => Ok(Self::Wav),
            "pcm" | "pcm16" => Ok(Self::Pcm),
            "mp3" => Ok(Self::Mp3),
            _ => Err(format!("must be wav, pcm, pcm16 or mp3, got {name:?}")),
        }
    }
}

impl AudioFormat {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Wav => "audio/wav",
            Self::Pcm => "audio/pcm",
            Self::Mp3 => "audio/mpeg",
        }
    }

    /// Fills in what a streamed header could not know.
    pub fn seal(self, file: &mut [u8]) {
        if self == Self::Wav {
            wav::seal(file);
        }
    }
}

pub struct AudioEncoder {
    header: Vec<u8>,
    resampler: Option<Resampler>,
    mp3: Option<mp3lame_encoder::Encoder>,
}

impl AudioEncoder {
    pub fn new(format: AudioFormat, rate: u32) -> Result<Self> {
        ensure!((8000..=48_000).contains(&rate), "a sample rate of {rate} is outside 8000 to 48000");
        Ok(Self {
            header: if format == AudioFormat::Wav { wav::header(rate) } else { Vec::new() },
            resampler: (format == AudioFormat::Pcm && rate != PCM_RATE)
                .then(|| Resampler::new(rate, PCM_RATE))
                .transpose()?,
            mp3: (format == AudioFormat::Mp3).then(|| mp3_encoder(rate)).transpose()?,
        })
    }

    pub fn push(&mut self, samples: &[f32]) -> Result<Vec<u8>> {
        ensure!(samples.iter().all(|sample| sample.is_finite()), "the samples are not finite");
        let resampled = self.resampler.as_mut().map(|resampler| resampler.push(samples)).transpose()?;
        self.encode(resampled.as_deref().unwrap_or(samples))
    }

    pub fn finish(mut self) -> Result<Vec<u8>> {
        let tail = self.resampler.as_mut().map(Resampler::finish).transpose()?;
        let mut bytes = self.encode(&tail.unwrap_or_default())?;
        if let Some(mp3) = &mut self.mp3 {
            bytes.reserve(max_required_buffer_size(0));
            mp3.flush_to_vec::<FlushGap>(&mut bytes).map_err(|error| anyhow!("MP3: {error}"))?;
        }
        Ok(bytes)
    }

    fn encode(&mut self, samples: &[f32]) -> Result<Vec<u8>> {
        // The cast saturates.
        let levels = samples.iter().map(|sample| (sample * 32768.0).round_ties_even() as i16);
        let mut bytes = std::mem::take(&mut self.header);
        match &mut self.mp3 {
            Some(mp3) => {
                bytes.reserve(max_required_buffer_size(samples.len()));
                mp3.encode_to_vec(MonoPcm(&levels.collect::<Vec<_>>()), &mut bytes)
                    .map_err(|error| anyhow!("MP3: {error}"))?;
            }
            None => bytes.extend(levels.flat_map(i16::to_le_bytes)),
        }
        Ok(bytes)
    }
}

fn mp3_encoder(rate: u32) -> Result<mp3lame_encoder::Encoder> {
    let builder = mp3lame_encoder::Builder::new().ok_or_else(|| anyhow!("MP3: out of memory"))?;
    // The tag's frame could only be filled in at the end.
    let build = || {
        builder
            .with_num_channels(1)?
            .with_sample_rate(rate)?
            .with_brate(MP3_BITRATE)?
            .with_quality(Quality::Ok)?
            .with_to_write_vbr_tag(false)?
            .build()
    };
    build().map_err(|error| anyhow!("MP3: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tone(rate: u32, count: usize) -> Vec<f32> {
        (0..count).map(|at| 0.5 * (at as f64 * 440.0 * std::f64::consts::TAU / f64::from(rate)).sin() as f32).collect()
    }

    fn encode(format: AudioFormat, samples: &[f32], chunk: usize) -> Vec<u8> {
        let mut encoder = AudioEncoder::new(format, 22_050).unwrap();
        let mut bytes: Vec<u8> = samples.chunks(chunk).flat_map(|chunk| encoder.push(chunk).unwrap()).collect();
        bytes.extend(encoder.finish().unwrap());
        bytes
    }

    #[test]
    fn bytes_do_not_depend_on_chunking() {
        for format in [AudioFormat::Wav, AudioFormat::Pcm, AudioFormat::Mp3] {
            let whole = encode(format, &tone(22_050, 30_000), 30_000);
            assert!(
                [1, 256, 7001].iter().all(|&chunk| encode(format, &tone(22_050, 30_000), chunk) == whole),
                "{format:?}"
            );
        }
    }

    #[test]
    fn pcm_is_the_same_tone_at_24_khz_to_its_last_sample() {
        let bytes = encode(AudioFormat::Pcm, &tone(22_050, 22_050), 1000);
        let samples: Vec<f32> =
            bytes.as_chunks().0.iter().map(|&pair| f32::from(i16::from_le_bytes(pair)) / 32768.0).collect();
        assert_eq!(samples.len(), 24_000);
        assert!(samples.iter().zip(tone(24_000, 24_000)).all(|(actual, expected)| (actual - expected).abs() < 0.02));
    }

    #[test]
    fn mp3_covers_every_sample() {
        let seconds = encode(AudioFormat::Mp3, &tone(22_050, 44_100), 1000).len() as f64 / MP3_BYTES_PER_SECOND as f64;
        assert!((2.05..2.15).contains(&seconds), "{seconds}");
    }

    #[test]
    fn a_streamed_wav_has_open_sizes_and_a_sealed_one_true_sizes() {
        let mut file = encode(AudioFormat::Wav, &[0.5, -2.0, 2.0], 2);
        assert_eq!((&file[4..8], &file[40..44], wav::rate(&file)), (&[255; 4][..], &[255; 4][..], Some(22_050)));
        AudioFormat::Wav.seal(&mut file);
        assert_eq!((&file[4..8], &file[40..]), (&[42, 0, 0, 0][..], &[6, 0, 0, 0, 0, 64, 0, 128, 255, 127][..]));
    }
}
