//! Audio encoders that stream: bytes leave as samples come, and do not depend on how the samples were chunked.
//! Decoders for the media that clients send.

mod audio;
pub mod decode;
mod ffmpeg;
#[cfg(test)]
#[path = "../../../fuzz/src/fuzzing.rs"]
mod fuzzing;
mod mp4;
pub mod npy;
mod resampler;
mod shaper;
mod still;
mod stretch;
pub mod wav;

pub use audio::{AudioEncoder, AudioFormat, LEAST_BYTES_PER_SECOND, PCM_RATE};
pub use mp4::Mp4Encoder;
pub use resampler::Resampler;
pub use shaper::Shaper;
pub use still::ImageFormat;
