//! Frames of a video at an even rate, and its sound.

use anyhow::{Context, Result, ensure};

use super::ffmpeg::Upload;
use super::sound::soundtrack;
use super::{Frames, MAX_SECONDS, check_area, check_duration, damage};

pub const MAX_FRAMES: u32 = 256;
/// Frames are scaled down to fit both.
const FRAME_PIXELS: f64 = (1 << 20) as f64;
const VIDEO_PIXELS: f64 = (1 << 26) as f64;

/// The rate is lowered if it would give more than `max_frames`.
#[derive(Clone, Copy)]
pub struct FrameRate {
    pub per_second: f64,
    pub max_frames: u32,
}

/// The frames and their rate, and the sound at `sound_rate` if that is given and the video has any.
pub fn video(bytes: &[u8], rate: FrameRate, sound_rate: Option<u32>) -> Result<(Frames, f64, Option<Vec<f32>>)> {
    let upload = Upload { file: Upload::save(bytes)?, max_seconds: MAX_SECONDS };
    let header = upload.probe()?;
    let stream = header.stream("video").context("has no video")?;
    check_area(stream["width"].as_u64().unwrap_or(0), stream["height"].as_u64().unwrap_or(0))?;
    let per_second = rate.per_second.min(f64::from(rate.max_frames) / header.seconds);
    let expected = (header.seconds * per_second).ceil().max(1.0);
    let scale = format!("min(1,sqrt({}/(iw*ih)))", FRAME_PIXELS.min(VIDEO_PIXELS / expected));
    let filter = format!("fps={per_second}:eof_action=pass,scale='max(1,iw*{scale})':'max(1,ih*{scale})'");
    // One frame is for rounding, and one shows that there are too many.
    let limit = (expected + 2.0).to_string();
    let output =
        ["-map", "0:v:0", "-vf", &filter, "-frames:v", &limit, "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe"];
    let mut conversion = upload.convert(&output)?;
    let mut frames = split_frames(&conversion.read(u64::MAX)?).context("has no frames")?;
    if !conversion.program.complaints().is_empty() {
        // The last frame may fall short of the next one's time.
        let decoded = f64::from(frames.count + 1) / per_second;
        damage::tolerate(header.promise(stream) - decoded, decoded, "frames")?;
    }
    ensure!(
        f64::from(frames.count) <= expected + 1.0,
        "has over {expected} frames at {per_second} a second, and its header does not say so"
    );
    check_duration(f64::from(frames.count - 1) / per_second, MAX_SECONDS)?;
    frames.count = frames.count.min(rate.max_frames);
    frames.pixels.truncate((frames.count * frames.height * frames.width * 3) as usize);
    let sound_rate = sound_rate.filter(|_| header.stream("audio").is_some());
    Ok((frames, per_second, sound_rate.map(|rate| soundtrack(upload.file, rate)).transpose()?))
}

/// PPM images of one size, end to end. Unlike raw frames they say how the video was turned and scaled.
fn split_frames(images: &[u8]) -> Option<Frames> {
    let mut words = images.splitn(5, u8::is_ascii_whitespace).skip(1);
    let mut number = || str::from_utf8(words.next()?).ok()?.parse::<u32>().ok();
    let (width, height, _largest) = (number()?, number()?, number()?);
    let header = images.len() - words.next()?.len();
    let pixels: Vec<_> =
        images.chunks_exact(header + (width * height * 3) as usize).map(|image| &image[header..]).collect();
    (!pixels.is_empty()).then(|| Frames { count: pixels.len() as u32, height, width, pixels: pixels.concat() })
}
