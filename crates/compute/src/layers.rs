//! Norms and gated activations.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::{Layout, Linear, Weights, cpu, cuda};

pub struct RmsNorm {
    pub(crate) weight: Tensor,
    pub(crate) epsilon: f64,
}

impl RmsNorm {
    pub fn load(weights: &Weights, width: i64, epsilon: f64) -> Result<Self> {
        Ok(Self { weight: weights.get("weight", &[width])?, epsilon })
    }

    /// `x` is `[rows, width]`.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        match x.device() {
            Device::Cpu => cpu::rms_norm(x, self),
            _ => cuda::rms_norm(x, self).unwrap_or_else(|| self.plain(x)),
        }
    }

    pub(crate) fn plain(&self, x: &Tensor) -> Tensor {
        x.rms_norm(self.weight.size(), Some(&self.weight), self.epsilon)
    }
}

pub struct LayerNorm {
    pub(crate) weight: Tensor,
    pub(crate) bias: Tensor,
    pub(crate) epsilon: f64,
}

impl LayerNorm {
    pub fn load(weights: &Weights, width: i64, epsilon: f64) -> Result<Self> {
        Ok(Self { weight: weights.get("weight", &[width])?, bias: weights.get("bias", &[width])?, epsilon })
    }

    /// Norms each run of `width` values in `x`, and gives them as rows.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let rows = x.reshape([-1, self.weight.size()[0]]).contiguous();
        if x.device() == Device::Cpu { cpu::layer_norm(&rows, self) } else { self.plain(&rows) }
    }

    fn plain(&self, x: &Tensor) -> Tensor {
        x.layer_norm(self.weight.size(), Some(&self.weight), Some(&self.bias), self.epsilon, false)
    }
}

/// The exact form. `x` is `[rows, width]`.
pub fn gelu(x: &Tensor) -> Tensor {
    if x.device() == Device::Cpu { cpu::gelu(x) } else { x.gelu("none") }
}

/// Joins the halves `a` and `b` of each row.
#[derive(Clone, Copy)]
pub enum Gate {
    /// `silu(a) * b`
    Swiglu,
    /// `tanh(a) * sigmoid(b)`
    WaveNet,
}

impl Gate {
    pub fn forward(self, x: &Tensor) -> Tensor {
        match (x.device(), self) {
            (Device::Cpu, _) => cpu::gate(x, self),
            (_, Self::Swiglu) => cuda::swiglu(x).unwrap_or_else(|| self.plain(x)),
            _ => self.plain(x),
        }
    }

    pub(crate) fn plain(self, x: &Tensor) -> Tensor {
        let halves = x.chunk(2, -1);
        match self {
            Self::Swiglu => halves[0].silu() * &halves[1],
            Self::WaveNet => halves[0].tanh() * halves[1].sigmoid(),
        }
    }
}

/// `x + gain * sin(frequency * x)^2`, with a frequency and a gain for each channel.
pub struct Snake {
    pub frequency: Tensor,
    pub gain: Tensor,
}

impl Snake {
    /// Channels come last.
    pub fn forward(&self, x: &Tensor) -> Tensor {
        let rows = x.flatten(0, -2);
        cuda::snake(&rows, self).map_or_else(|| self.plain(x), |output| output.view_as(x))
    }

    pub(crate) fn plain(&self, x: &Tensor) -> Tensor {
        x.addcmul(&(x * &self.frequency).sin_().square_(), &self.gain)
    }
}

pub struct GatedMlp {
    pub gate_up: Linear,
    pub down: Linear,
}

/// The second half of a transformer's layer.
pub trait FeedForward {
    /// `x`, plus the output for its normed rows.
    fn add_to(&self, x: &Tensor, norm: &RmsNorm, layout: &Layout) -> Tensor;
}

impl FeedForward for GatedMlp {
    fn add_to(&self, x: &Tensor, norm: &RmsNorm, _: &Layout) -> Tensor {
        self.forward_residual(x, norm)
    }
}

impl GatedMlp {
    /// Under the names that transformers gives it.
    pub fn load(weights: &Weights, width: i64, inner: i64, biased: bool) -> Result<Self> {
        Ok(Self {
            gate_up: Linear::load(weights, &[("gate_proj", inner), ("up_proj", inner)], width, biased)?,
            down: Linear::load(weights, &[("down_proj", width)], inner, biased)?,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.down.forward(&self.gate_up.fused(x, None, true, None))
    }

    pub(crate) fn forward_residual(&self, x: &Tensor, norm: &RmsNorm) -> Tensor {
        self.down.forward_plus(&self.gate_up.fused(x, Some(norm), true, None), x)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, for_each_cpu_form, noise};

    #[test]
    fn the_cpu_kernels_match_the_aten_forms() {
        for_each_cpu_form(|| {
            for (rows, width, scale) in [(1, 2, 1.0), (3, 50, 1e-3), (300, 576, 1.0), (2, 64, 200.0)] {
                let (x, norm) = (noise(&[rows, width]) * scale, RmsNorm { weight: noise(&[width]), epsilon: 1e-5 });
                assert_close(&norm.forward(&x), &norm.plain(&x), 1e-6);
                let norm = LayerNorm { weight: noise(&[width]), bias: noise(&[width]), epsilon: 1e-5 };
                assert_close(&norm.forward(&x), &norm.plain(&x), 1e-6);
                assert_close(&gelu(&x), &x.gelu("none"), 1e-6);
                assert_close(&Gate::Swiglu.forward(&x), &Gate::Swiglu.plain(&x), 1e-6);
                assert!((Gate::WaveNet.forward(&x) - Gate::WaveNet.plain(&x)).abs().max().double_value(&[]) < 5e-7);
            }
        });
    }
}
