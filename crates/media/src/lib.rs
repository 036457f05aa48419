//! Audio encoders that stream: bytes leave as samples come, and do not depend on how the samples were chunked.
//! Decoders for the media that clients send.

pub mod decode;
mod encoder;
mod resampler;
pub mod wav;

pub use encoder::{AudioEncoder, AudioFormat, MP3_BYTES_PER_SECOND, PCM_RATE};
