//! What holds for any bytes that are given as a WAV file.

use std::io::Cursor;

use super::pcm16::Pcm16;
use crate::fuzzing::{Target, within_memory};

pub const TARGET: Target = Target { seeds, check };
const RATE: u32 = 16_000;

fn seeds() -> Vec<Vec<u8>> {
    let samples = Vec::from_iter(0..60);
    vec![wav(1, RATE, 60, &samples), wav(2, 48_000, 0, &samples), wav(3, 8000, u32::MAX, &samples)]
}

/// It has a chunk of an odd length before its samples.
fn wav(channels: u32, rate: u32, size: u32, samples: &[u8]) -> Vec<u8> {
    let format = [16, channels << 16 | 1, rate, 2 * channels * rate, 16 << 16 | (2 * channels)].map(u32::to_le_bytes);
    [b"RIFF\0\0\0\0WAVEfmt ", format.as_flattened(), b"LIST\x01\0\0\0a\0data", &size.to_le_bytes(), samples].concat()
}

/// The samples, and the duration that the limit is checked against.
fn read(file: &[u8]) -> Option<(Vec<f32>, f64)> {
    // The constant is for the filter of a rate that has no factor in common with ours.
    within_memory((64 << 20) + 32 * file.len(), || {
        let (mut wav, mut samples, mut ended) = (Pcm16::open(Cursor::new(file), RATE)?, Vec::new(), false);
        while !ended {
            let block;
            (block, ended) = wav.read().unwrap();
            samples.extend(block);
        }
        Some((samples, wav.seconds))
    })
}

fn check(input: &[u8]) {
    if let Some((samples, seconds)) = read(input) {
        assert!((samples.len() as f64 - seconds * f64::from(RATE)).abs() < 1.001 && samples.len() <= input.len());
        assert!(samples.iter().all(|sample| sample.abs() < 4.0));
    }
    let (samples, _) = read(&wav(1, RATE, 0, input)).unwrap();
    let written = samples.iter().flat_map(|sample| ((sample * 32768.0) as i16).to_le_bytes());
    assert_eq!(written.collect::<Vec<_>>(), input.as_chunks::<2>().0.as_flattened());
}

#[test]
fn any_file_is_left_to_ffmpeg_or_read_to_its_stated_length() {
    TARGET.test(2000);
}
