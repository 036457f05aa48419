//! Draws tokens from logits. A draw depends on its request's seed and position alone, never on the batch.

use std::collections::BTreeMap;
use std::ops::Range;

use rand::prelude::*;
use tch::{Device, Kind, Tensor};

use crate::{Inputs, cpu, cuda};

/// The generator for the `index`-th use of a request's seed.
fn seeded_rng(seed: u64, index: u64) -> StdRng {
    StdRng::from_seed(bytemuck::cast([seed, index, 0, 0]))
}

/// Applied in this order: the penalties, temperature, top-k, top-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    pub top_p: f32,
    /// For tokens of the prompt and the reply.
    pub repetition_penalty: f32,
    /// These two are for tokens of the reply.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
}

impl Strategy {
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
    };

    fn settings(&self, seed: u64, index: u64, seen: Range<usize>) -> Settings {
        [
            // A logit divided by less would overflow, and the draw is greedy by then.
            if self.temperature < 1e-5 { 0.0 } else { self.temperature },
            self.top_k as f32,
            self.top_p,
            self.repetition_penalty,
            self.presence_penalty,
            self.frequency_penalty,
            seeded_rng(seed, index).random(),
            seen.start as f32,
            seen.end as f32,
        ]
    }

    fn penalizes(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// One request's sampling state.
pub struct Sampler {
    strategy: Strategy,
    seed: u64,
    drawn: u64,
    /// The tokens to penalize, with how often the reply has each.
    seen: BTreeMap<u32, u32>,
}

impl Sampler {
    pub fn new(strategy: Strategy, seed: u64, prompt: &[u32]) -> Self {
        let seen = prompt.iter().filter(|_| strategy.repetition_penalty != 1.0).map(|&token| (token, 0)).collect();
        Self { strategy, seed, drawn: 0, seen }
    }

    pub fn record(&mut self, token: u32) {
        self.drawn += 1;
        if self.strategy.penalizes() {
            *self.seen.entry(token).or_default() += 1;
        }
    }
}

/// The columns of [`Draws::settings`]. `sampling.cu` has the same order.
pub(crate) type Settings = [f32; 9];

/// The next draw of each row of a batch, as tensors.
pub struct Draws {
    /// f32, a row each: temperature, top-k, top-p, the three penalties, a uniform number, and its range in `seen`.
    pub(crate) settings: Tensor,
    /// i32 pairs of a token and its count.
    pub(crate) seen: Tensor,
}

impl Draws {
    /// Rows past the samplers are greedy padding.
    pub fn new<'a>(samplers: impl IntoIterator<Item = &'a Sampler>, rows: usize) -> Self {
        let idle = Sampler::new(Strategy::GREEDY, 0, &[]);
        let (mut samplers, mut settings, mut seen) = (samplers.into_iter(), Vec::new(), vec![0, 0]);
        for _ in 0..rows {
            let Sampler { strategy, seed, drawn, seen: tokens } = samplers.next().unwrap_or(&idle);
            let start = seen.len() / 2;
            seen.extend(tokens.iter().flat_map(|(&token, &count)| [token as i32, count as i32]));
            settings.extend(strategy.settings(*seed, *drawn, start..seen.len() / 2));
        }
        Self { settings: Tensor::from_slice(&settings).view([rows as i64, 9]), seen: Tensor::from_slice(&seen) }
    }

    /// Draws that have no past to penalize: each is a strategy, a seed, and which use of that seed it is.
    pub fn fresh(draws: impl IntoIterator<Item = (Strategy, u64, u64)>) -> Self {
        let rows: Vec<_> =
            draws.into_iter().flat_map(|(strategy, seed, index)| strategy.settings(seed, index, 0..0)).collect();
        Self { settings: Tensor::from_slice(&rows).view([rows.len() as i64 / 9, 9]), seen: Tensor::from_slice(&[0, 0]) }
    }

    /// The `index`-th run of `rows` draws.
    pub fn part(&self, index: i64, rows: i64) -> Self {
        Self { settings: self.settings.narrow(0, index * rows, rows), seen: self.seen.shallow_clone() }
    }

    /// Takes `[rows, vocabulary]` to i64 `[rows]`. A row whose logits hold a NaN, or no finite peak, gives -1.
    ///
    /// It may overwrite the logits. The token is the first at which the kept tokens' running probability passes the uniform number.
    pub fn sample(&self, logits: &Tensor) -> Tensor {
        assert_eq!(logits.size()[0], self.settings.size()[0], "each row of logits needs a draw");
        let logits = logits.to_kind(Kind::Float).contiguous();
        if logits.device() == Device::Cpu { cpu::sample(&logits, self) } else { cuda::sample(&logits, self) }
    }
}

impl Inputs for Draws {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        vec![&mut self.settings, &mut self.seen]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{cuda_placements, for_each_cpu_form, noise};

    /// The ATen form: each token's probability.
    fn probabilities(logits: &Tensor, sampler: &Sampler) -> Tensor {
        let (logits, strategy) = (logits.to_kind(Kind::Double), sampler.strategy);
        for (&token, &count) in &sampler.seen {
            let (logit, penalty) = (logits.double_value(&[token.into()]), f64::from(strategy.repetition_penalty));
            let counted = strategy.frequency_penalty * count as f32 + strategy.presence_penalty * count.min(1) as f32;
            let _ = logits
                .get(token.into())
                .fill_(if logit > 0.0 { logit / penalty } else { logit * penalty } - f64::from(counted));
        }
        let (sorted, order) = (logits / f64::from(strategy.temperature.max(1e-9))).sort(0, true);
        let kept = if strategy.top_k == 0 { sorted.size()[0] } else { sorted.size()[0].min(strategy.top_k.into()) };
        let shares = sorted.narrow(0, 0, kept).softmax(0, Kind::Double);
        let shares = &shares * (shares.cumsum(0, Kind::Double) - &shares).lt(f64::from(strategy.top_p).max(1e-30));
        sorted.zeros_like().scatter(0, &order.narrow(0, 0, kept), &(&shares / shares.sum(Kind::Double)))
    }

    fn check_kernel(device: Device) {
        let mut random = StdRng::seed_from_u64(1);
        for vocabulary in [5, 1000, 50_003] {
            let sampler = |seed| {
                let mut pick = |options: &[f32]| *options.choose(&mut random).unwrap();
                let strategy = Strategy {
                    temperature: pick(&[0.0, 0.3, 1.0, 2.0]),
                    top_k: pick(&[0.0, 0.0, 1.0, 40.0]) as u32,
                    top_p: pick(&[1.0, 1.0, 0.9, 0.3, 0.0]),
                    repetition_penalty: pick(&[1.0, 1.8]),
                    presence_penalty: pick(&[0.0, -2.0]),
                    frequency_penalty: pick(&[0.0, 1.5]),
                };
                let mut sampler = Sampler::new(strategy, seed, &[0, 1]);
                [1, 2, 2, 4].into_iter().for_each(|token| sampler.record(token));
                sampler
            };
            let samplers: Vec<_> = (0..100).map(sampler).collect();
            let logits = noise(&[100, vocabulary]) * 3;
            let _ = logits.narrow(1, 0, 5).g_add_scalar_(8);
            let mut draws = Draws::new(&samplers, 100);
            draws.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(device));
            let tokens = Vec::<i64>::try_from(draws.sample(&logits.copy().to(device))).unwrap();
            for (row, (sampler, token)) in samplers.iter().zip(tokens).enumerate() {
                let shares = probabilities(&logits.get(row as i64), sampler);
                let (share, reached) =
                    (shares.double_value(&[token]), shares.cumsum(0, Kind::Double).double_value(&[token]));
                let uniform = draws.settings.double_value(&[row as i64, 6]);
                assert!(
                    share > 0.0 && (reached - share - 1e-4..reached + 1e-4).contains(&uniform),
                    "{:?}",
                    sampler.strategy
                );
            }
        }
        let broken =
            Tensor::from_slice2(&[[1.0, f32::NAN, 0.0], [0.0, 2.0, 2.0], [f32::INFINITY, 0.0, 0.0]]).to(device);
        let mut draws = Draws::new([], 3);
        draws.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(device));
        assert_eq!(Vec::<i64>::try_from(draws.sample(&broken)).unwrap(), [-1, 1, -1]);
    }

    #[test]
    fn the_cpu_kernel_matches_the_aten_form() {
        for_each_cpu_form(|| check_kernel(Device::Cpu));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_cuda_kernel_matches_the_aten_form() {
        check_kernel(cuda_placements()[0].device);
    }

    #[test]
    fn a_draw_depends_on_its_seed_and_position_alone() {
        let sampler = |seed| Sampler::new(Strategy { temperature: 1.0, ..Strategy::GREEDY }, seed, &[]);
        let mut later = sampler(1);
        later.record(0);
        let draw = |samplers: &[&Sampler]| {
            let logits = Tensor::zeros([samplers.len() as i64, 50_000], (Kind::Float, Device::Cpu));
            Vec::<i64>::try_from(Draws::new(samplers.iter().copied(), samplers.len()).sample(&logits)).unwrap()
        };
        let (alone, among) = (draw(&[&sampler(1)])[0], draw(&[&sampler(2), &sampler(1), &later]));
        assert!(among[1] == alone && among[0] != alone && among[2] != alone);
    }
}
