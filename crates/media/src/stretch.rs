//! Changes the speed of a stream and keeps its pitch, by overlapping similar stretches of the waveform (WSOLA).
//!
//! Each hop of output fades from where the last one was reading to the place, near the one that the speed calls for,
//! where the waveform is most alike. Hops are counted in samples, so chunks cannot matter.

use std::ops::RangeInclusive;

const HOP_SECONDS: f64 = 0.012;
/// Both ways together, it covers a period of a 60 Hz voice.
const REACH_SECONDS: f64 = 0.0085;
const LANES: usize = 16;

pub struct Stretcher {
    speed: f64,
    hop: usize,
    reach: usize,
    /// The input from the position `start` on.
    held: Vec<f32>,
    start: usize,
    /// Where the last hop would go on reading.
    follow: usize,
    given: usize,
}

impl Stretcher {
    pub fn new(rate: u32, speed: f32) -> Self {
        let [hop, reach] = [HOP_SECONDS, REACH_SECONDS].map(|seconds| (seconds * f64::from(rate)) as usize);
        let hop = hop.next_multiple_of(LANES);
        Self { speed: speed.into(), hop, reach, held: Vec::new(), start: 0, follow: 0, given: 0 }
    }

    pub fn push(&mut self, samples: &[f32]) -> Vec<f32> {
        self.held.extend(samples);
        let mut output = Vec::new();
        while self.needed() <= self.start + self.held.len() {
            self.step(&mut output);
        }
        let keep = self.follow.min(*self.near().start());
        self.held.drain(..keep - self.start);
        self.start = keep;
        output
    }

    /// The rest, which brings the output to the input's length over the speed.
    pub fn finish(mut self) -> Vec<f32> {
        let owed = (((self.start + self.held.len()) as f64 / self.speed).round() as usize).saturating_sub(self.given);
        let mut tail = Vec::new();
        while tail.len() < owed {
            tail.extend(self.push(&vec![0.0; self.hop]));
        }
        tail.truncate(owed);
        tail
    }

    /// The position in the input that belongs to one in the output.
    fn due(&self, output: usize) -> usize {
        (output as f64 * self.speed).ceil() as usize
    }

    /// The places at which the next hop may read.
    fn near(&self) -> RangeInclusive<usize> {
        let first = self.due(self.given).saturating_sub(self.reach);
        first..=first + 2 * self.reach
    }

    /// How much input the next hop reads, or stands for.
    fn needed(&self) -> usize {
        (self.follow.max(*self.near().end()) + 2 * self.hop).max(self.due(self.given + self.hop))
    }

    fn step(&mut self, output: &mut Vec<f32>) {
        let at = |position: usize| &self.held[position - self.start..][..2 * self.hop];
        let (near, from) = (self.near(), at(self.follow));
        let likeness = |position| {
            let other = at(position);
            (position, dot(from, other) / (dot(other, other) + 1e-9).sqrt())
        };
        let best = match near.contains(&self.follow) {
            true => self.follow,
            false => {
                near.map(likeness).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(self.follow, |(position, _)| position)
            }
        };
        let fade = |(index, (old, new)): (usize, (&f32, &f32))| old + (new - old) * index as f32 / self.hop as f32;
        output.extend(from.iter().zip(at(best)).take(self.hop).enumerate().map(fade));
        (self.follow, self.given) = (best + self.hop, self.given + self.hop);
    }
}

/// Separate sums let the compiler use vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (a, b) in a.as_chunks::<LANES>().0.iter().zip(b.as_chunks::<LANES>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.iter().sum()
}
