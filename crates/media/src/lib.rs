//! Audio encoders that stream: bytes leave as samples come, and do not depend on how the samples were chunked.
//! Decoders for the media that clients send.

pub mod decode;
mod encoder;
mod mp4;
pub mod npy;
mod resampler;
mod still;
pub mod wav;

pub use encoder::{AudioEncoder, AudioFormat, MP3_BYTES_PER_SECOND, PCM_RATE};
pub use mp4::Mp4Encoder;
pub use resampler::Resampler;
pub use still::ImageFormat;
