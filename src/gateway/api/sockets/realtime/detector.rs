//! Tells a voice from other sounds, a frame at a time.
//!
//! The network alone takes mains hum, tones and loud steady noise for a voice. So a voice must also stand out from the
//! background, and a turn begins only with one whose level moves.

use std::collections::VecDeque;

/// 16 ms.
pub const FRAME: usize = 256;
/// The background is the quietest of so many frames, which make a second.
const BACKGROUND_FRAMES: usize = 64;
/// A shorter sound is a click or a knock.
const ONSET_FRAMES: usize = 5;
/// The frames in which a level must move.
const SYLLABLE_FRAMES: usize = 16;
/// 4 dB. The frames of a steady noise differ by less.
const CONTRAST: f32 = 2.5;
/// Twice over, and with a zero at 0 Hz, it passes the band around 1.3 kHz in which vowels are loud.
const POLE: f32 = 0.6;

#[derive(Default)]
pub struct Detector {
    network: Box<earshot::Detector>,
    /// The last input, and the last output of each pole.
    filter: [f32; 3],
    /// Each frame's energy, the latest first.
    levels: VecDeque<f32>,
    /// The latest frames in a row that the network took for a voice, and that also stood out.
    pub suspected: usize,
    pub voiced: usize,
}

impl Detector {
    pub fn push(&mut self, frame: &[f32], threshold: f32) {
        let mut level = 0.0;
        for &sample in frame {
            let [input, first, second] = self.filter;
            let first = sample - input + POLE * first;
            self.filter = [sample, first, first + POLE * second];
            level += self.filter[2] * self.filter[2];
        }
        // In digital silence the poles would stay at subnormal values, which are slow.
        self.filter = self.filter.map(|value| if value.abs() < 1e-9 { 0.0 } else { value });
        self.levels.truncate(BACKGROUND_FRAMES - 1);
        self.levels.push_front(level);
        let is_suspected = self.network.predict_f32(frame) >= threshold;
        let stands_out = level > CONTRAST * self.levels.iter().copied().fold(f32::MAX, f32::min);
        self.suspected = if is_suspected { self.suspected + 1 } else { 0 };
        self.voiced = if is_suspected && stands_out { self.voiced + 1 } else { 0 };
    }

    pub fn is_onset(&self) -> bool {
        // The first and the last frame may hold only the edge of a steady sound.
        let inner = || self.levels.range(1..self.voiced.min(SYLLABLE_FRAMES) - 1).copied();
        self.voiced >= ONSET_FRAMES && inner().fold(0.0, f32::max) > CONTRAST * inner().fold(f32::MAX, f32::min)
    }
}
