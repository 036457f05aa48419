//! A conversation, as a thinker gets it. Its media are described here, and their values go to the encoder alone.

use serde::{Deserialize, Serialize};

use crate::ToolCall;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    pub role: String,
    pub content: Content,
    pub name: Option<String>,
    /// An assistant's calls, each with its id.
    pub calls: Vec<(String, ToolCall)>,
    /// The id of the call that a tool answers.
    pub answers: Option<String>,
}

/// Chat templates tell a string from a list that holds one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Text(String),
    Media(Media),
}

/// A sound, an image, or a video with or without its sound.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Media {
    /// Its place in the request, as errors give it.
    pub param: String,
    /// Of its decoded values.
    pub digest: u64,
    pub picture: Option<Picture>,
    /// The length of its sound, whose track is mono f32 at [`Self::SAMPLE_RATE`].
    pub samples: Option<u32>,
}

/// Its track is u8 `[frames, height, width, 3]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Picture {
    pub frames: u32,
    pub height: u32,
    pub width: u32,
    /// An image has none.
    pub frames_per_second: Option<f64>,
    /// The bounds of a frame's area in the model. One that is absent takes the model's default.
    pub min_pixels: Option<u32>,
    pub max_pixels: Option<u32>,
}

impl Media {
    pub const SAMPLE_RATE: u32 = 16_000;
}

impl Turn {
    pub fn uses_tools(&self) -> bool {
        !self.calls.is_empty() || self.answers.is_some()
    }

    pub fn media(&self) -> impl Iterator<Item = &Media> {
        let parts = if let Content::Parts(parts) = &self.content { &parts[..] } else { &[] };
        parts.iter().filter_map(|part| if let Part::Media(media) = part { Some(media) } else { None })
    }
}

impl Default for Content {
    fn default() -> Self {
        "".into()
    }
}

impl From<&str> for Content {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}
