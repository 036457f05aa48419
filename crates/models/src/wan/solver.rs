//! UniPC of order 2 with the bh2 correction, for flow matching, predicting the clean sample.

use tch::Tensor;

pub const TRAINING_STEPS: f64 = 1000.0;
/// Keeps the first sigma below 1, where the log signal-to-noise ratio is infinite.
const MARGIN: f64 = 1e-6;

#[derive(Clone, Debug)]
pub struct Schedule {
    /// Whole numbers.
    pub timesteps: Vec<f32>,
    /// Each step's noise level, rounded to f32 as in diffusers.
    sigmas: Vec<f64>,
}

impl Schedule {
    /// None unless the sigmas fall at every step, within `(0, 1]`.
    pub fn new(sigmas: impl Iterator<Item = f64>, shift: f64) -> Option<Self> {
        let shifted = |sigma: f64| (0.0..=1.0).contains(&sigma).then(|| shift * sigma / (1.0 + (shift - 1.0) * sigma));
        let mut sigmas: Vec<f64> = sigmas.map(shifted).collect::<Option<_>>()?;
        if 1.0 - sigmas.first()? < MARGIN {
            sigmas[0] -= MARGIN;
        }
        let timesteps = sigmas.iter().map(|sigma| (sigma * TRAINING_STEPS).trunc() as f32).collect();
        let sigmas: Vec<f64> = sigmas.into_iter().map(|sigma| f64::from(sigma as f32)).collect();
        (sigmas.is_sorted_by(|earlier, later| earlier > later) && *sigmas.last()? > 0.0)
            .then_some(Self { timesteps, sigmas })
    }

    fn log_ratio(&self, step: usize) -> f64 {
        (1.0 - self.sigmas[step]).ln() - self.sigmas[step].ln()
    }

    /// Moves `sample` from `step` to the next, given the clean samples predicted at `step` and at the one before.
    /// With the one predicted at the next step too, this is the corrector.
    fn travel(&self, step: usize, sample: &Tensor, [clean, older]: [&Tensor; 2], newer: Option<&Tensor>) -> Tensor {
        let (from, to) = (self.sigmas[step], self.sigmas[step + 1]);
        let h = self.log_ratio(step + 1) - self.log_ratio(step);
        let phi = (-h).exp_m1();
        // The first step has no past, and so is of order 1.
        let back = (step > 0).then(|| (self.log_ratio(step - 1) - self.log_ratio(step)) / h);
        let (on_older, on_newer) = match (back, newer) {
            (None, None) => (0.0, 0.0),
            (None, Some(_)) => (0.0, 0.5),
            (Some(back), None) => (0.5 / back, 0.0),
            (Some(back), Some(_)) => {
                let phi_2 = phi / -h - 1.0;
                let (sum, moment) = (phi_2 / phi, 2.0 * (phi_2 / -h - 0.5) / phi);
                let rho = (sum - moment) / (1.0 - back);
                (rho / back, sum - rho)
            }
        };
        let mut estimate = clean + (older - clean) * on_older;
        if let Some(newer) = newer {
            estimate += (newer - clean) * on_newer;
        }
        sample * (to / from) - estimate * ((1.0 - to) * phi)
    }

    /// The state after `step`, given the velocity that the model predicts for the state's latents.
    pub fn advance(&self, step: usize, state: &SolverState, velocity: &Tensor) -> SolverState {
        let [latents, previous, last, older] = [0, 1, 2, 3].map(|index| state.0.get(index));
        let clean = &latents - velocity * self.sigmas[step];
        let corrected =
            if step == 0 { latents } else { self.travel(step - 1, &previous, [&last, &older], Some(&clean)) };
        let is_last = step + 1 == self.sigmas.len();
        let next = if is_last { clean.shallow_clone() } else { self.travel(step, &corrected, [&clean, &last], None) };
        SolverState(Tensor::stack(&[next, corrected, clean, last], 0))
    }
}

/// f32 `[4, ...]`: the latents, the previous step's corrected sample, and the last two clean samples, newest first.
pub struct SolverState(pub Tensor);

impl SolverState {
    pub const PARTS: i64 = 4;

    /// The parts that the first steps lack have no weight in them, so the noise can stand in.
    pub fn start(noise: &Tensor) -> Self {
        Self(Tensor::stack(&[noise; Self::PARTS as usize], 0))
    }

    pub fn latents(&self) -> Tensor {
        self.0.get(0)
    }
}
