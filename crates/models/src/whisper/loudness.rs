//! Where a sound has pauses, and whether it has anything to hear. Whisper makes up words for silence.

use std::ops::Range;

use super::{SECOND, WINDOW};

const FRAME: usize = SECOND / 10;
/// A frame's mean square at -70 dB of full scale.
const SILENCE: f32 = 1e-7;
/// Speech rises more than this, 4 dB, over the sound's quieter frames. Hiss and hum do not.
const RISE: f32 = 2.5;

/// The mean square of each `frame` of samples, less what lies under about 200 Hz: rumble and any offset.
fn energies(samples: &[f32], frame: usize) -> Vec<f32> {
    let (mut low, mut lower) = (samples.first().copied().unwrap_or(0.0), 0.0);
    // The constant keeps the filter out of subnormal numbers, which are slow.
    let mut square = |sample: f32| {
        low += 0.07 * (sample + 1e-12 - low);
        lower += 0.07 * (sample + 2e-12 - low - lower);
        (sample - low - lower) * (sample - low - lower)
    };
    samples.chunks(frame).map(|chunk| chunk.iter().map(|&sample| square(sample)).sum::<f32>() / frame as f32).collect()
}

/// The middle of the quietest `span` of samples. Among those that are about as quiet, it is the last.
fn quietest(samples: &[f32], span: usize) -> usize {
    const STEP: usize = SECOND / 100;
    let sums: Vec<f32> = energies(samples, STEP).windows(span / STEP).map(|run| run.iter().sum()).collect();
    let least = sums.iter().copied().fold(f32::INFINITY, f32::min).max(SILENCE);
    sums.iter().rposition(|&sum| sum <= 1.2 * least).map_or(samples.len(), |step| step * STEP + span / 2)
}

/// How many of these samples the first window takes. It ends in a pause, so that no word is cut in two, and
/// leaves at least a second, in which the next can tell background from speech.
pub fn window_length(samples: &[f32]) -> usize {
    let cut = || WINDOW / 2 + quietest(&samples[WINDOW / 2..WINDOW - SECOND], 3 * FRAME);
    if samples.len() <= WINDOW { samples.len() } else { cut() }
}

/// The best place to cut near a time that the model gave.
pub fn pause_near(samples: &[f32], time: usize) -> usize {
    let near = time.saturating_sub(4 * FRAME)..samples.len().min(time + 4 * FRAME);
    near.start + quietest(&samples[near], FRAME)
}

pub struct Loudness {
    frames: Vec<f32>,
    /// A frame above this is more than background.
    threshold: f32,
}

impl Loudness {
    pub fn of(samples: &[f32]) -> Self {
        let frames = energies(samples, FRAME);
        let mut sorted: Vec<_> = frames.iter().copied().filter(|&energy| energy > SILENCE).collect();
        sorted.sort_by(f32::total_cmp);
        // Under a second is too little to tell the background from a word.
        Self { frames, threshold: if sorted.len() < 10 { SILENCE } else { RISE * sorted[sorted.len() / 5] } }
    }

    fn frames_above(&self, threshold: f32, samples: Range<usize>) -> impl DoubleEndedIterator<Item = usize> {
        let frames = samples.start / FRAME..samples.end.div_ceil(FRAME).min(self.frames.len());
        frames.filter(move |&frame| self.frames[frame] > threshold)
    }

    /// These samples without the background at their ends, but for a margin. None if that is all they hold.
    pub fn trim(&self, samples: Range<usize>) -> Option<Range<usize>> {
        let mut audible = self.frames_above(self.threshold, samples.clone());
        let first = audible.next()?;
        let end = audible.next_back().unwrap_or(first) + 1;
        Some(samples.start.max(first.saturating_sub(4) * FRAME)..samples.end.min((end + 4) * FRAME))
    }

    pub fn audible_seconds(&self) -> usize {
        (self.frames_above(self.threshold, 0..WINDOW).count() * FRAME).div_ceil(SECOND)
    }

    /// Whether over half a second after `time` is about as loud as the whole.
    pub fn goes_on_after(&self, time: usize) -> bool {
        let mean = self.frames.iter().sum::<f32>() / self.frames.len() as f32;
        self.frames_above(self.threshold.max(mean / 4.0), time..WINDOW).count() > 5
    }
}
