//! Products and attention over thousands of rows, where the tensor cores set the pace.

use tch::{Kind, Tensor};

use crate::{Linear, cuda};

pub(crate) const LARGEST_FP8: f64 = 448.0;
/// Gives a row of zeros a scale.
pub(crate) const SMALLEST_PEAK: f64 = 1e-12;
/// cuDNN plans anew for every shape. From this many rows on, a request's steps soon repay that.
const LEAST_CUDNN_ROWS: i64 = 4096;

/// What a product's operands are rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// The type of activations.
    Full,
    /// e4m3, with a scale for each row, in bf16 on Hopper and data-centre Blackwell. Elsewhere it is the same as `Full`.
    Fp8,
}

impl Precision {
    /// `x` is `[rows, inputs]`.
    pub fn product(self, layer: &Linear, x: &Tensor) -> Tensor {
        self.in_fp8(layer, x, false).unwrap_or_else(|| layer.forward(x))
    }

    /// Two products, with the tanh form of GELU between them.
    pub fn mlp(self, [up, down]: &[Linear; 2], x: &Tensor) -> Tensor {
        match (self.in_fp8(up, x, false), up.matrix()) {
            (Some(mut hidden), _) => {
                self.in_fp8(down, &hidden, true).unwrap_or_else(|| down.forward(&hidden.gelu_("tanh")))
            }
            (None, Some((matrix, Some(bias)))) if cuda::rows::takes(x) => {
                down.forward(&cuda::product_and_gelu(x, matrix, bias))
            }
            _ => down.forward(&up.forward(x).gelu_("tanh")),
        }
    }

    /// The matrix is rounded at each call. Beside so many rows that costs little, and it needs no second copy.
    fn in_fp8(self, layer: &Linear, x: &Tensor, gelu_first: bool) -> Option<Tensor> {
        let (matrix, bias) = layer.matrix()?;
        let fits = self == Self::Fp8 && is_bf16_on_hopper(x) && matrix.size().iter().all(|side| side % 16 == 0);
        fits.then(|| fp8_product(cuda::rows::to_fp8(x, gelu_first), cuda::rows::to_fp8(matrix, false), bias))
    }
}

pub(crate) fn is_bf16_on_hopper(x: &Tensor) -> bool {
    x.kind() == Kind::BFloat16 && x.device().is_cuda() && cuda::is_hopper_or_blackwell()
}

pub(crate) fn fp8_product([x, x_scales]: [Tensor; 2], [matrix, scales]: [Tensor; 2], bias: Option<&Tensor>) -> Tensor {
    x.internal_scaled_mm(&matrix.tr(), &x_scales, &scales.view([1, -1]), bias, None, Kind::BFloat16, true)
}

/// Every query attends to every key. Each operand, and the result, is `[batch, heads, rows, dim]`.
pub fn attend_in_bulk([queries, keys, values]: [&Tensor; 3], bias: Option<&Tensor>) -> Tensor {
    let (_, _, rows, dim) = keys.size4().expect("heads have four axes");
    if bias.is_none() && rows >= LEAST_CUDNN_ROWS && dim == 128 && is_bf16_on_hopper(keys) {
        return cuda::cudnn_attention([queries, keys, values]);
    }
    Tensor::scaled_dot_product_attention(queries, keys, values, bias, 0.0, false, None, false)
}
