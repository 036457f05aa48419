//! What flows along an edge.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{FrameFormat, Heard, Making, Notice, Snapshot, ToolCall};

/// The credit that a chunk costs on top of its content, so that a window also bounds the number of chunks.
pub const CHUNK_OVERHEAD: u64 = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk<T = RawTensor> {
    /// The chunks before this one on its edge.
    pub seq: u64,
    /// The tokens, frames, samples or bytes before this one. It does not depend on how they were chunked.
    pub offset: u64,
    pub making: Making,
    pub payload: Payload<T>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Payload<T = RawTensor> {
    /// A token of the reply, with the text that it settles.
    Token { id: u32, text: String, marks: Vec<Mark> },
    /// What the next model starts from, such as embeddings. It goes to workers alone, and moves no offset.
    Conditioning { name: String, tensor: T },
    /// Between two replicas that share a step: its latents, or their velocity. It moves no offset.
    Branch { step: u32, tensor: T },
    /// Codes or latents, a row per frame. `pause_ms` of silence come first; `closes` marks the end of a phrase.
    Frames { frames: T, pause_ms: u32, closes: bool },
    /// Mono f32 audio.
    Samples { samples: T, rate: u32 },
    /// The next frames of a clip.
    Video { frames: T, format: FrameFormat },
    /// For the journal. It goes to the gateway alone, and moves no offset.
    Snapshot(Snapshot<T>),
    /// It goes to the gateway alone, and moves no offset.
    Notice(Notice),
    /// Part of an encoded file.
    Bytes(T),
    /// The last chunk of every stream that did not fail. It needs no credit.
    End(Ending),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Recipient {
    Gateway,
    NextStage,
    OwnStage,
}

/// What a token settles besides text. It follows that text, and is never spoken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Mark {
    Call(ToolCall),
    /// The text of a call that is not made, since it was cut or no call is allowed.
    Discarded(String),
    Heard(Heard),
}

impl Mark {
    fn cost(&self) -> u64 {
        match self {
            Self::Call(call) => call.bytes(),
            Self::Discarded(text) => text.len() as u64,
            Self::Heard(_) => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub finish: Finish,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    #[default]
    Stop,
    Length,
}

/// A tensor whose size is known before its values reach the host.
pub trait Measured {
    fn rows(&self) -> u64;
    fn bytes(&self) -> u64;
}

impl<T> Payload<T> {
    pub fn tensor(&self) -> Option<&T> {
        match self {
            Self::Frames { frames: tensor, .. }
            | Self::Samples { samples: tensor, .. }
            | Self::Bytes(tensor)
            | Self::Video { frames: tensor, .. }
            | Self::Snapshot(Snapshot { state: tensor, .. })
            | Self::Branch { tensor, .. }
            | Self::Conditioning { tensor, .. } => Some(tensor),
            Self::Token { .. } | Self::Notice(_) | Self::End(_) => None,
        }
    }

    pub fn try_map<U, E>(self, convert: impl FnOnce(T) -> Result<U, E>) -> Result<Payload<U>, E> {
        Ok(match self {
            Self::Token { id, text, marks } => Payload::Token { id, text, marks },
            Self::Conditioning { name, tensor } => Payload::Conditioning { name, tensor: convert(tensor)? },
            Self::Branch { step, tensor } => Payload::Branch { step, tensor: convert(tensor)? },
            Self::Frames { frames, pause_ms, closes } => Payload::Frames { frames: convert(frames)?, pause_ms, closes },
            Self::Samples { samples, rate } => Payload::Samples { samples: convert(samples)?, rate },
            Self::Video { frames, format } => Payload::Video { frames: convert(frames)?, format },
            Self::Snapshot(Snapshot { step_index, state }) => {
                Payload::Snapshot(Snapshot { step_index, state: convert(state)? })
            }
            Self::Notice(notice) => Payload::Notice(notice),
            Self::Bytes(bytes) => Payload::Bytes(convert(bytes)?),
            Self::End(ending) => Payload::End(ending),
        })
    }

    pub(crate) fn is_for(&self, recipient: Recipient) -> bool {
        match self {
            Self::Conditioning { .. } => recipient == Recipient::NextStage,
            Self::Branch { .. } => recipient == Recipient::OwnStage,
            Self::Snapshot(_) | Self::Notice(_) => recipient == Recipient::Gateway,
            _ => true,
        }
    }

    pub fn is_end(&self) -> bool {
        matches!(self, Self::End(_))
    }
}

impl<T: Measured> Payload<T> {
    /// The credit that this payload takes.
    pub fn cost(&self) -> u64 {
        match self {
            Self::End(_) => 0,
            Self::Token { text, marks, .. } => {
                CHUNK_OVERHEAD + text.len() as u64 + marks.iter().map(Mark::cost).sum::<u64>()
            }
            _ => CHUNK_OVERHEAD + self.tensor().map_or(0, T::bytes),
        }
    }

    /// How far this payload moves its stream's offset.
    pub fn units(&self) -> u64 {
        match self {
            Self::Token { .. } => 1,
            Self::Conditioning { .. } | Self::Branch { .. } | Self::Snapshot(_) => 0,
            _ => self.tensor().map_or(0, T::rows),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Dtype {
    U8,
    I64,
    Bf16,
    F32,
}

/// A contiguous little-endian tensor. Its data travels beside the header, in raw frames.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawTensor {
    pub dtype: Dtype,
    pub shape: Vec<u32>,
    #[serde(skip)]
    pub data: Bytes,
}

impl From<Bytes> for RawTensor {
    fn from(data: Bytes) -> Self {
        Self { dtype: Dtype::U8, shape: vec![data.len() as u32], data }
    }
}

impl Measured for RawTensor {
    fn rows(&self) -> u64 {
        self.shape.first().map_or(1, |&rows| rows.into())
    }

    fn bytes(&self) -> u64 {
        let width = match self.dtype {
            Dtype::U8 => 1,
            Dtype::Bf16 => 2,
            Dtype::F32 => 4,
            Dtype::I64 => 8,
        };
        self.shape.iter().fold(width, |bytes: u64, &size| bytes.saturating_mul(size.into()))
    }
}
