//! How a reply is to be spoken.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speech {
    pub voice: Option<String>,
    /// The speed that the materializer gives the audio. A listener uses it up so many times as fast.
    pub stretch: Option<f32>,
    pub format: String,
    pub framing: Framing,
    /// Absent if the file takes it from the model.
    pub sample_rate: Option<u32>,
    /// The bytes of the file that the client has from an earlier attempt.
    pub delivered: u64,
}

/// What a file's format means for making it again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Framing {
    /// 16-bit samples, after at most a short header.
    Samples,
    /// Frames of one size.
    #[default]
    Even,
    Uneven,
}

impl Speech {
    /// How many of a model's first samples, at its `rate`, bear on no byte that is still to be delivered. It may give
    /// silence for them, so that a long reply resumes quickly. A codec or a stretch remembers all its past.
    pub fn samples_past(&self, rate: u32) -> u64 {
        if self.framing != Framing::Samples || self.stretch.is_some() {
            return 0;
        }
        let file_rate = self.sample_rate.unwrap_or(rate);
        // One second covers the header and the resampler's reach.
        (self.delivered / (2 * u64::from(file_rate)).max(1)).saturating_sub(1).saturating_mul(rate.into())
    }
}
