//! The formats, and the sample rates that each can hold.

use std::str::FromStr;

use super::flac;
use crate::wav;

/// What clients assume of headerless audio.
pub const PCM_RATE: u32 = 24_000;
/// The rate of the most compact format, which is Opus. FLAC and AAC go below it only in silence.
pub const LEAST_BYTES_PER_SECOND: u32 = 6000;
/// Between these the resampler's blocks are short. They are also all that MP3 has.
const RATES: [u32; 9] = [8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000];
const OPUS_RATES: [u32; 5] = [8000, 12_000, 16_000, 24_000, 48_000];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AudioFormat {
    Mp3,
    Opus,
    Aac,
    Flac,
    Wav,
    Pcm,
}

impl FromStr for AudioFormat {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.to_lowercase().as_str() {
            "mp3" => Ok(Self::Mp3),
            "opus" => Ok(Self::Opus),
            "aac" => Ok(Self::Aac),
            "flac" => Ok(Self::Flac),
            "wav" => Ok(Self::Wav),
            "pcm" | "pcm16" => Ok(Self::Pcm),
            _ => Err(format!("must be mp3, opus, aac, flac, wav, pcm or pcm16, got {name:?}")),
        }
    }
}

impl AudioFormat {
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Mp3 => "audio/mpeg",
            Self::Opus => "audio/opus",
            Self::Aac => "audio/aac",
            Self::Flac => "audio/flac",
            Self::Wav => "audio/wav",
            Self::Pcm => "audio/pcm",
        }
    }

    pub fn is_compressed(self) -> bool {
        !matches!(self, Self::Wav | Self::Pcm)
    }

    /// The sample rates that a request may ask for.
    pub fn rates(self) -> &'static [u32] {
        if self == Self::Opus { &OPUS_RATES } else { &RATES }
    }

    /// The default rate, where it is not the model's. With it, ffmpeg can start while the first samples are made.
    pub fn fixed_rate(self) -> Option<u32> {
        matches!(self, Self::Pcm | Self::Opus | Self::Aac).then_some(PCM_RATE)
    }

    /// Without a fixed rate, that for samples which come at the rate `model`.
    pub fn default_rate(self, model: u32) -> u32 {
        RATES.into_iter().find(|&rate| rate >= model).filter(|_| self == Self::Mp3).unwrap_or(model)
    }

    /// Fills in what a streamed header could not know.
    pub fn seal(self, file: &mut [u8]) {
        match self {
            Self::Wav => wav::seal(file),
            Self::Flac => drop(flac::seal(file)),
            _ => {}
        }
    }
}
