//! Decodes what clients send. The bytes decide the format, and limits are checked before any value is decoded.
//!
//! An error continues a sentence that starts with the file's name.

mod damage;
mod ffmpeg;
mod pcm16;
#[cfg(test)]
mod pcm16_properties;
mod sound;
mod still;
mod video;

use anyhow::{Result, ensure};
pub use sound::{Recording, sound};
pub use still::image;
pub use video::{FrameRate, MAX_FRAMES, video};

const MAX_PIXELS: u64 = 50_000_000;
const MAX_SECONDS: f64 = 1200.0;

/// RGB, `[count, height, width, 3]`.
pub struct Frames {
    pub count: u32,
    pub height: u32,
    pub width: u32,
    pub pixels: Vec<u8>,
}

fn check_area(width: u64, height: u64) -> Result<()> {
    ensure!(width.saturating_mul(height) <= MAX_PIXELS, "is {width}x{height}, over the limit of {MAX_PIXELS} pixels");
    Ok(())
}

fn check_duration(seconds: f64, limit: f64) -> Result<()> {
    ensure!(seconds <= limit, "lasts over the limit of {limit} s");
    Ok(())
}
