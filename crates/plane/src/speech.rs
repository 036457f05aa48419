//! How a reply is to be spoken.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speech {
    pub voice: Option<String>,
    /// The speed that the materializer gives the audio. A listener uses it up so many times as fast.
    pub stretch: Option<f32>,
    pub format: String,
    pub sample_rate: Option<u32>,
    /// The bytes of the file that the client has from an earlier attempt.
    pub delivered: u64,
}

impl Speech {
    /// Whether its frames vary in size.
    pub(crate) fn is_brittle(&self) -> bool {
        ["flac", "opus", "aac"].contains(&self.format.as_str())
    }

    /// How many of a model's first samples, at its `rate`, bear on no byte that is still to be delivered. It may give
    /// silence for them, so that a long reply resumes quickly. A codec or a stretch remembers all its past.
    pub fn samples_past(&self, rate: u32) -> u64 {
        let file_rate = match self.format.as_str() {
            _ if self.stretch.is_some() => return 0,
            "wav" => self.sample_rate.unwrap_or(rate),
            "pcm" | "pcm16" => self.sample_rate.unwrap_or(24_000),
            _ => return 0,
        };
        // One second covers the header and the resampler's reach.
        (self.delivered / (2 * u64::from(file_rate)).max(1)).saturating_sub(1).saturating_mul(rate.into())
    }
}
