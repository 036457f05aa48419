//! Gives a model's samples the speed and the rate that a request asks for.

use anyhow::{Result, ensure};

use crate::Resampler;
use crate::stretch::Stretcher;

pub struct Shaper {
    stretcher: Option<Stretcher>,
    resampler: Option<Resampler>,
    /// Of its output.
    pub rate: u32,
}

impl Shaper {
    pub const SPEEDS: std::ops::RangeInclusive<f32> = 0.25..=4.0;

    pub fn new(from: u32, to: u32, speed: f32) -> Result<Self> {
        ensure!([from, to].iter().all(|rate| (8000..=48_000).contains(rate)), "sample rates go from 8000 to 48000");
        ensure!(Self::SPEEDS.contains(&speed), "the speed is outside {:?}", Self::SPEEDS);
        let resampler = (from != to).then(|| Resampler::new(from, to)).transpose()?;
        Ok(Self { stretcher: (speed != 1.0).then(|| Stretcher::new(from, speed)), resampler, rate: to })
    }

    pub fn push(&mut self, mut samples: Vec<f32>) -> Result<Vec<f32>> {
        ensure!(samples.iter().all(|sample| sample.is_finite()), "the samples are not finite");
        if let Some(stretcher) = &mut self.stretcher {
            samples = stretcher.push(&samples);
        }
        self.resampler.as_mut().map(|resampler| resampler.push(&samples)).unwrap_or(Ok(samples))
    }

    pub fn finish(mut self) -> Result<Vec<f32>> {
        let stretched = self.stretcher.take().map(Stretcher::finish).unwrap_or_default();
        let mut tail = self.push(stretched)?;
        tail.extend(self.resampler.as_mut().map(Resampler::finish).transpose()?.unwrap_or_default());
        Ok(tail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A steady voice: a pitch and two overtones.
    fn vowel(rate: u32, count: usize, pitch: f64) -> Vec<f32> {
        let wave =
            |turns: f64| (1..=3).map(|n| (turns * f64::from(n) * std::f64::consts::TAU).sin() / 4.0).sum::<f64>();
        (0..count).map(|at| wave(at as f64 * pitch / f64::from(rate)) as f32).collect()
    }

    fn shape(samples: &[f32], to: u32, speed: f32, chunk: usize) -> Vec<f32> {
        let mut shaper = Shaper::new(22_050, to, speed).unwrap();
        let mut output: Vec<_> = samples.chunks(chunk).flat_map(|chunk| shaper.push(chunk.into()).unwrap()).collect();
        output.extend(shaper.finish().unwrap());
        output
    }

    #[test]
    fn another_rate_gives_the_same_sound_to_its_last_sample() {
        let output = shape(&vowel(22_050, 22_050, 150.0), 24_000, 1.0, 1000);
        assert_eq!(output.len(), 24_000);
        assert!(output.iter().zip(vowel(24_000, 24_000, 150.0)).all(|(actual, wanted)| (actual - wanted).abs() < 0.02));
    }

    #[test]
    fn another_speed_keeps_the_waveform_of_a_steady_voice() {
        for (speed, pitch) in [0.25, 0.9, 1.01, 1.7, 4.0].into_iter().flat_map(|speed| [(speed, 70.0), (speed, 245.0)])
        {
            let input = vowel(22_050, 44_100, pitch);
            let (output, period) = (shape(&input, 22_050, speed, 999), (22_050.0 / pitch) as usize);
            assert_eq!(output.len(), (44_100.0 / speed).round() as usize);
            let body = &output[..output.len() * 97 / 100];
            let error = body.iter().zip(input[..period].iter().cycle()).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(error < 1e-3, "{error} at speed {speed} and {pitch} Hz");
        }
    }

    #[test]
    fn every_moment_moves_to_its_time_over_the_speed() {
        let input = [vec![0.0; 22_050], vowel(22_050, 11_025, 130.0), vec![0.0; 3000], vowel(22_050, 2000, 130.0)];
        for speed in [0.25, 0.6, 1.5, 4.0] {
            let output = shape(&input.concat(), 22_050, speed, 4096);
            let is_loud = |sample: &f32| sample.abs() > 0.1;
            let edges = [output.iter().position(is_loud), output.iter().rposition(is_loud)];
            for (edge, wanted) in edges.into_iter().zip([22_050.0, 38_075.0]) {
                assert!((edge.unwrap() as f32 * speed - wanted).abs() < 800.0, "{edge:?} at speed {speed}");
            }
        }
    }

    #[test]
    fn the_output_does_not_depend_on_chunking() {
        let glide: Vec<_> = (0..12_000).map(|at| ((at * at) as f32 * 1e-5).sin()).collect();
        for (speed, length) in [0.25, 0.8, 1.0, 1.3, 4.0].into_iter().flat_map(|s| [0, 1, 300, 12_000].map(|n| (s, n)))
        {
            let whole = shape(&glide[..length], 16_000, speed, usize::MAX);
            assert!([1, 256, 7001].iter().all(|&chunk| shape(&glide[..length], 16_000, speed, chunk) == whole));
        }
    }
}
