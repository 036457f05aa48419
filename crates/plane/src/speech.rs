//! How a reply is to be spoken.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speech {
    pub voice: Option<String>,
    /// The speed that the materializer gives the audio. A listener uses it up so many times as fast.
    pub stretch: Option<f32>,
    pub format: String,
    pub sample_rate: Option<u32>,
}
