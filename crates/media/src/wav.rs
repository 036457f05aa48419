//! The header of a mono 16-bit WAV file.

use crate::audio::{levels, little_endian};

pub const HEADER_BYTES: usize = 44;

/// For a stream, whose sizes are not known: both are 0xFFFFFFFF.
pub(crate) fn header(rate: u32) -> Vec<u8> {
    let [unknown, format_bytes, samples_a_second, bytes_a_second] =
        [u32::MAX, 16, rate, 2 * rate].map(u32::to_le_bytes);
    let [integer_pcm, channels, frame_bytes, bits] = [1, 1, 2, 16].map(u16::to_le_bytes);
    let format = [&integer_pcm[..], &channels, &samples_a_second, &bytes_a_second, &frame_bytes, &bits].concat();
    [&b"RIFF"[..], &unknown, b"WAVEfmt ", &format_bytes, &format, b"data", &unknown].concat()
}

/// Writes the true sizes into a whole file.
pub(crate) fn seal(file: &mut [u8]) {
    for end in [8, HEADER_BYTES] {
        if let Some(size) = file.len().checked_sub(end).and_then(|size| u32::try_from(size).ok()) {
            file[end - 4..end].copy_from_slice(&size.to_le_bytes());
        }
    }
}

/// A whole file.
pub fn encode(samples: &[f32], rate: u32) -> Vec<u8> {
    let mut file = [header(rate), little_endian(&levels(samples))].concat();
    seal(&mut file);
    file
}

/// The sample rate of a file that this module began.
pub fn rate(file: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*file.get(24..)?.first_chunk()?))
}
