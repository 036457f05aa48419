//! The step cache of the `fast` preset. A skipped step takes the model's residual, its velocity less its input, from
//! the last step that ran.
//!
//! The last two steps that ran show how fast the velocity changes as the latents move. A step is skipped while the
//! change that this predicts is a small share of the velocity.

use tch::{Kind, Tensor};

/// The first steps lay out the picture, so one in this many always runs at the start.
const LEADING_SHARE: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Skipping {
    /// The predicted change, as a share of the velocity, from which a step runs.
    pub threshold: f64,
    pub most_steps: u32,
}

/// What the last step that ran has left.
pub struct Residuals {
    latents: Tensor,
    /// The prompt's own, without guidance.
    prompted: Tensor,
    velocity: Tensor,
    /// The share of `prompted` that changes for each unit that the latents move. Infinite until it is known.
    rate: f32,
    pub step: usize,
    pub skipped: u32,
}

fn mean_size(x: &Tensor) -> f64 {
    x.abs().mean(Kind::Float).double_value(&[])
}

impl Residuals {
    /// In a snapshot: the three tensors, and one that begins with the three numbers.
    pub const PARTS: i64 = 4;

    /// After `step` ran. This waits for the device.
    pub fn new(before: Option<&Self>, step: usize, [latents, prompted, velocity]: [Tensor; 3]) -> Self {
        let rate = before.map_or(f64::INFINITY, |before| {
            mean_size(&(&prompted - &before.prompted)) / mean_size(&prompted) / mean_size(&(&latents - &before.latents))
        });
        let skipped = before.map_or(0, |before| before.skipped);
        Self { latents: latents.copy(), prompted, velocity, rate: rate as f32, step, skipped }
    }

    /// Whether step `step` of `steps`, at these latents, is skipped. This waits for the device.
    pub fn serve(
        &self,
        Skipping { threshold, most_steps }: Skipping,
        step: usize,
        steps: usize,
        latents: &Tensor,
    ) -> bool {
        (steps.div_ceil(LEADING_SHARE)..steps - 1).contains(&step)
            && self.skipped < most_steps
            && f64::from(self.rate) * mean_size(&(latents - &self.latents)) < threshold
    }

    pub fn velocity_at(&self, latents: &Tensor) -> Tensor {
        latents - &self.latents + &self.velocity
    }

    pub fn after_a_skip(&self) -> Self {
        let [latents, prompted, velocity] = [&self.latents, &self.prompted, &self.velocity].map(Tensor::shallow_clone);
        Self { latents, prompted, velocity, skipped: self.skipped + 1, ..*self }
    }

    pub fn save(&self) -> Tensor {
        let numbers = Tensor::from_slice(&[self.rate, self.step as f32, self.skipped as f32]).to(self.latents.device());
        let numbers = numbers.constant_pad_nd([0, self.latents.numel() as i64 - 3]).view_as(&self.latents);
        Tensor::stack(&[&self.latents, &self.prompted, &self.velocity, &numbers], 0)
    }

    pub fn restore(saved: &Tensor) -> Self {
        let [latents, prompted, velocity, numbers] = [0, 1, 2, 3].map(|part| saved.get(part));
        let [rate, step, skipped] = [0, 1, 2].map(|index| numbers.flatten(0, -1).double_value(&[index]));
        Self { latents, prompted, velocity, rate: rate as f32, step: step as usize, skipped: skipped as u32 }
    }
}
