//! Products with weights: a convolution over rows of channels, and its one-tap case, the linear layer.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::history::Unfolding;
use crate::{Gate, RmsNorm, Weights, cpu, cuda};

/// Work that a convolution does on its way, which spares a pass over memory for each.
#[derive(Clone, Copy, Default)]
pub struct Fused<'a> {
    /// The slope of a leaky ReLU on the input.
    pub leak: Option<f32>,
    /// Rows of zeros before and after the input.
    pub pad: (i64, i64),
    /// Tensors to add to the output.
    pub plus: &'a [&'a Tensor],
}

/// Takes `[rows, inputs]` to `[rows + padding - reach, outputs]`.
pub struct Conv {
    form: Form,
    taps: i64,
    dilation: i64,
}

enum Form {
    /// The matrix is `[outputs, taps * inputs]`.
    Aten {
        matrix: Tensor,
        bias: Option<Tensor>,
    },
    Cpu(cpu::Packed),
}

impl Conv {
    /// `weight` is `[outputs, inputs, taps]`, as torch stores it.
    pub fn new(weight: &Tensor, bias: Option<Tensor>, dilation: i64) -> Self {
        let mut conv = Self::plain(weight, bias, dilation);
        if let Form::Aten { matrix, bias } = &conv.form
            && matrix.device() == Device::Cpu
        {
            conv.form = Form::Cpu(cpu::Packed::new(matrix, bias.as_ref(), conv.taps as usize, dilation as usize));
        }
        conv
    }

    fn plain(weight: &Tensor, bias: Option<Tensor>, dilation: i64) -> Self {
        let matrix = weight.transpose(1, 2).flatten(1, 2);
        Self { form: Form::Aten { matrix, bias }, taps: weight.size()[2], dilation }
    }

    /// A transposed convolution, whose weight is `[inputs, outputs, taps]` with taps a multiple of the stride.
    /// Each row of its output holds `stride` rows side by side: those that the last row it read is the first to reach.
    pub fn transposed(weight: &Tensor, bias: Option<Tensor>, stride: i64) -> Self {
        // A hollow tensor cannot `flip`.
        let reversed: Vec<_> = weight.split(stride, 2).into_iter().rev().collect();
        let weight = Tensor::stack(&reversed, 2).permute([3, 1, 0, 2]).flatten(0, 1);
        Self::new(&weight, bias.map(|bias| bias.repeat(stride)), 1)
    }

    /// Takes `[batch, rows, inputs]` to `[batch, rows - reach, outputs]`.
    pub fn forward_batch(&self, x: &Tensor) -> Tensor {
        let [output, _] = self.forward_unfolding(&Unfolding { x, past: None, snake: None, starts: None });
        output
    }

    /// The output, and the next past.
    pub(crate) fn forward_unfolding(&self, unfolding: &Unfolding) -> [Tensor; 2] {
        match (&self.form, cuda::unfold(unfolding, self.taps, self.dilation)) {
            (Form::Aten { matrix, bias }, Some([windows, next])) => {
                let (rows, bias) = (windows.flatten(0, 1), bias.as_ref());
                let output = cuda::product(&rows, None, (matrix, bias), false, None);
                [output.unwrap_or_else(|| rows.linear(matrix, bias)).unflatten(0, [windows.size()[0], -1]), next]
            }
            _ => self.forward_joined(unfolding),
        }
    }

    /// The requests stand end to end, and the outputs that straddle two of them are dropped.
    pub(crate) fn forward_joined(&self, unfolding: &Unfolding) -> [Tensor; 2] {
        let [x, next] = unfolding.plain();
        let joined = self.forward(&x.flatten(0, 1).contiguous(), Fused { pad: (0, self.reach()), ..Fused::default() });
        [joined.unflatten(0, [x.size()[0], -1]).narrow(1, 0, x.size()[1] - self.reach()), next]
    }

    /// How many more rows go in than come out.
    pub fn reach(&self) -> i64 {
        (self.taps - 1) * self.dilation
    }

    pub fn forward(&self, x: &Tensor, fused: Fused) -> Tensor {
        let (matrix, bias) = match &self.form {
            Form::Cpu(packed) => return packed.convolve(x, fused),
            Form::Aten { matrix, bias } => (matrix, bias),
        };
        let mut x = fused.leak.map_or_else(|| x.shallow_clone(), |slope| x.maximum(&(x * f64::from(slope))));
        if fused.pad != (0, 0) {
            x = x.constant_pad_nd([0, 0, fused.pad.0, fused.pad.1]);
        }
        if self.taps > 1 {
            // One product on unfolded rows: cuDNN would plan anew for every length.
            x = x.unfold(0, self.reach() + 1, 1).slice(2, 0, None, self.dilation).transpose(1, 2).flatten(1, 2);
        }
        fused.plus.iter().fold(x.linear(matrix, bias.as_ref()), |sum, &term| sum + term)
    }
}

pub struct Linear(Conv);

impl Linear {
    /// `weight` is `[outputs, inputs]`.
    pub fn new(weight: &Tensor, bias: Option<Tensor>) -> Self {
        Self(Conv::new(&weight.unsqueeze(2), bias, 1))
    }

    /// Loads layers that share an input, each a name and its outputs, as one whose outputs stand side by side.
    pub fn load(weights: &Weights, parts: &[(&str, i64)], inputs: i64, biased: bool) -> Result<Self> {
        let stack = |load: &dyn Fn(Weights, i64) -> Result<Tensor>| -> Result<Tensor> {
            let tensors = parts.iter().map(|&(name, outputs)| load(weights.at(name), outputs));
            let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
            Ok(if tensors.len() == 1 { tensors.remove(0) } else { Tensor::f_cat(&tensors, 0)? })
        };
        let weight = stack(&|layer, outputs| layer.matrix("weight", &[outputs, inputs]))?;
        let bias = biased.then(|| stack(&|layer, outputs| layer.get("bias", &[outputs]))).transpose()?;
        Ok(Self::new(&weight, bias))
    }

    /// `[outputs, inputs]` and the bias, unless they are packed for the CPU.
    pub(crate) fn matrix(&self) -> Option<(&Tensor, Option<&Tensor>)> {
        let Form::Aten { matrix, bias } = &self.0.form else { return None };
        Some((matrix, bias.as_ref()))
    }

    pub fn forward(&self, x: &Tensor) -> Tensor {
        self.fused(x, None, false, None)
    }

    pub fn forward_plus(&self, x: &Tensor, residual: &Tensor) -> Tensor {
        self.fused(x, None, false, Some(residual))
    }

    pub fn forward_normed(&self, x: &Tensor, norm: &RmsNorm) -> Tensor {
        self.fused(x, Some(norm), false, None)
    }

    /// A norm, the product, then either SwiGLU or a residual. With few rows on CUDA, that is one kernel.
    pub(crate) fn fused(&self, x: &Tensor, norm: Option<&RmsNorm>, gated: bool, residual: Option<&Tensor>) -> Tensor {
        let kernel = self.matrix().and_then(|matrix| cuda::product(x, norm, matrix, gated, residual));
        kernel.unwrap_or_else(|| self.unfused(x, norm, gated, residual))
    }

    pub(crate) fn unfused(&self, x: &Tensor, norm: Option<&RmsNorm>, gated: bool, residual: Option<&Tensor>) -> Tensor {
        let normed = norm.map(|norm| norm.forward(x));
        let output =
            self.0.forward(normed.as_ref().unwrap_or(x), Fused { plus: residual.as_slice(), ..Fused::default() });
        if gated { Gate::Swiglu.forward(&output) } else { output }
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::testing::{assert_close, for_each_cpu_form, noise};

    #[test]
    fn the_aten_form_is_a_convolution() {
        let (weight, bias, x) = (noise(&[5, 4, 3]), noise(&[5]), noise(&[20, 4]));
        let expected = x.tr().conv1d(&weight, Some(&bias), 1, 2, 2, 1).tr();
        let actual = Conv::plain(&weight, Some(bias), 2).forward(&x, Fused { pad: (2, 2), ..Fused::default() });
        assert_close(&actual, &expected, 1e-5);
    }

    #[test]
    fn the_cpu_kernel_matches_the_aten_form() {
        let shapes = [(1, 1, 1, 1), (33, 7, 1, 1), (64, 48, 1, 1), (200, 130, 3, 1), (32, 32, 7, 12), (1, 32, 7, 1)];
        for_each_cpu_form(|| {
            for ((outputs, inputs, taps, dilation), kind) in
                shapes.into_iter().flat_map(|shape| [Kind::Float, Kind::BFloat16, Kind::Half].map(|kind| (shape, kind)))
            {
                let (weight, bias) = (
                    (noise(&[outputs, inputs, taps]) / ((inputs * taps) as f64).sqrt()).to_kind(kind),
                    noise(&[outputs]),
                );
                let kernel = Conv::new(&weight, Some(bias.copy()), dilation);
                let plain = Conv::plain(&weight.to_kind(Kind::Float), Some(bias), dilation);
                for rows in [1, 2, 3, 4, 5, 8, 13, 500] {
                    let x = noise(&[rows + kernel.reach(), inputs + 3]).narrow(1, 2, inputs);
                    assert_close(&kernel.forward(&x, Fused::default()), &plain.forward(&x, Fused::default()), 1e-5);
                    let terms = [noise(&[rows, outputs]), noise(&[rows, 2 * outputs]).narrow(1, 1, outputs)];
                    let pad = (kernel.reach() / 2, kernel.reach() / 2);
                    let (x, fused) = (x.narrow(0, 0, rows), Fused { leak: Some(0.1), pad, plus: &terms.each_ref() });
                    assert_close(&kernel.forward(&x, fused), &plain.forward(&x, fused), 1e-5);
                }
            }
        });
    }

    #[test]
    fn weights_of_any_magnitude_come_back_whole_from_their_dozen_bits() {
        for_each_cpu_form(|| {
            let weight = noise(&[83, 256]) / 4;
            for (index, unusual) in [0.0, 1e-7, -2e-5, 2.0, -300.0, 1e20].into_iter().enumerate() {
                let _ = weight.get(16 * index as i64 + 2).get(37 * index as i64 + 7).fill_(unusual);
            }
            let (weight, identity) = (weight.to_kind(Kind::BFloat16), Tensor::eye(256, (Kind::Float, Device::Cpu)));
            let read = Linear::new(&weight, None).forward(&identity);
            assert!(read.allclose(&weight.to_kind(Kind::Float).tr(), 1e-7, 1e-11, false));
        });
    }

    #[test]
    fn on_the_cpu_a_row_gets_the_same_bits_in_any_batch() {
        for_each_cpu_form(|| {
            let (weight, x) = (noise(&[96, 64]), noise(&[70, 64]));
            // The first has too many outliers to be kept in dozens.
            for layer in [1.0, 0.3].map(|scale| Linear::new(&(&weight * scale).to_kind(Kind::BFloat16), None)) {
                let whole = layer.forward(&x);
                for rows in 1..14 {
                    assert!(layer.forward(&x.narrow(0, 9, rows)).equal(&whole.narrow(0, 9, rows)));
                }
            }
        });
    }
}
