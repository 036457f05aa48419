//! What a stage that listens is asked for, and what it says of the words that it heard.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transcription {
    pub language: Option<String>,
    pub prompt: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Heard {
    /// The text so far is all that one of the job's sounds holds. Each sound has one, even a silent one.
    EndOfSound,
}
