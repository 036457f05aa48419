//! Single-speaker English Piper voices (VITS). The talker makes latents, and the decoder (HiFi-GAN) makes samples.
//!
//! Every tensor is `[time, channels]`.

mod decoder;
mod durations;
mod encoder;
mod flow;
mod onnx;
#[cfg(test)]
mod onnx_properties;
mod signal;
mod talker;
#[cfg(test)]
mod tests;
mod text;
mod vocoder;
mod voice;

pub use decoder::Decoder;
pub use talker::Talker;
pub(crate) use voice::gather;

/// The width of the encoder, the flow and the latents.
const CHANNELS: i64 = 192;
/// The frames of a stream's first samples: enough to play while the next ones are made.
const FIRST_CHUNK: i64 = 24;
