//! What a stage that listens is asked for, and what it says of the words that it heard.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Transcription {
    pub language: Option<String>,
    pub prompt: Option<String>,
    /// Into English.
    pub translate: bool,
    /// Whether segments get their own times. Those of a sound over 30 s always do.
    pub timestamps: bool,
    /// Whether the text goes on from earlier words, and so keeps the space before its first.
    pub continues: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Heard {
    /// The text so far is all that one of the job's sounds holds. Each sound has one, even a silent one.
    EndOfSound,
    /// The code of the language that the next words are in.
    Language(String),
    /// It holds the text since the last one.
    Segment(Segment),
}

/// Its fields have the names that OpenAI's API gives them. Times are in seconds from the start of the sound.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    /// Where its window starts, in hundredths of a second.
    pub seek: u64,
    pub start: f64,
    pub end: f64,
    pub tokens: Vec<u32>,
    /// These three are of the whole window.
    pub temperature: f32,
    pub avg_logprob: f32,
    pub no_speech_prob: f32,
}
