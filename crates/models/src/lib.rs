//! Model families. Each has a folder with its architecture and prompt format, and an arm in [`Family`].

mod breaks;
pub mod chat;
mod codec_decoder;
mod family;
mod files;
mod floor;
#[cfg(test)]
#[path = "../../../fuzz/src/fuzzing.rs"]
mod fuzzing;
pub mod llama;
mod mel;
mod model;
pub mod piper;
pub mod qwen3_omni;
pub mod rife;
pub mod sentences;
mod stand_in;
pub mod video;
pub mod voxtral;
pub mod wan;
pub mod whisper;
pub mod wire;

pub use family::{Actor, Family, Footprint, Options, Spec};
pub use files::Fetch;
pub use floor::{Ceilings, Floor};
pub use model::{
    Autoregressive, Course, Denoise, Diffusion, Host, Model, Output, Sequence, Streaming, VideoDecoder, Visits,
};
