//! The cases for the kernels of video models.

use tch::{Kind, Tensor};

use super::{Case, Operands};
use crate::bulk::{LARGEST_FP8, SMALLEST_PEAK, fp8_product, is_bf16_on_hopper};
use crate::{Linear, Precision, RowNorm, Sum, Then, attend_in_bulk};

/// No block of rows divides it.
const TOKENS: i64 = 67;

fn term(operands: &mut Operands, shape: &[i64]) -> Tensor {
    operands.values(shape, 1.0).to_kind(Kind::Float)
}

/// The norm, and beside it the sum.
fn outcome(mut sum: Sum, norm: RowNorm, kernel: bool) -> Tensor {
    let normed = if kernel { sum.norm(norm) } else { sum.plain_norm(norm).to_kind(sum.base.kind()) };
    Tensor::cat(&[&normed, sum.value()], 0)
}

fn modulation(width: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let [gate, scale, shift] = [(); 3].map(|()| term(operands, &[2, 1, width]));
        let mut sum = Sum::from(operands.values(&[2, TOKENS, width], 1.0));
        // Positive updates give the rows a mean.
        sum.add(operands.values(&[2, TOKENS, width], 1.0).abs(), Some(&gate.abs()));
        Ok(outcome(sum, RowNorm { scale: &scale, shift: Some(&shift), epsilon: 1e-6, then: Then::Nothing }, kernel))
    };
    (format!("gated sum and modulation, {width} wide"), Box::new(run))
}

fn rotation(width: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let (scale, turns) = (term(operands, &[width]), term(operands, &[TOKENS, 1, 64, 2]));
        let keys = operands.values(&[2, TOKENS, 3 * width], 3.0).narrow(2, width, width);
        Ok(outcome(
            keys.into(),
            RowNorm { scale: &scale, shift: None, epsilon: 1e-6, then: Then::Rotate(&turns) },
            kernel,
        ))
    };
    (format!("norm and rotation, {width} wide"), Box::new(run))
}

fn activation(width: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let ([bias, scale], shape) = ([(); 2].map(|()| term(operands, &[width])), [3, 5, TOKENS, width]);
        let mut sum = Sum::biased(operands.values(&shape, 1.0), &bias);
        sum.add(operands.values(&shape, 1.0), None);
        Ok(outcome(sum, RowNorm { scale: &scale, shift: None, epsilon: 1e-24, then: Then::Silu }, kernel))
    };
    (format!("sum, norm and SiLU, {width} wide"), Box::new(run))
}

fn plain_fp8(x: &Tensor) -> [Tensor; 2] {
    let scales = x.abs().amax(1, true).to_kind(Kind::Float).clamp_min(SMALLEST_PEAK) / LARGEST_FP8;
    [(x / &scales).to_kind(Kind::Float8e4m3fn), scales]
}

fn mlp(width: i64, inner: i64, precision: Precision) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let layers = [[inner, width], [width, inner]]
            .map(|shape| (operands.values(&shape, (shape[1] as f64).powf(-0.5)), operands.values(&shape[..1], 0.1)));
        let x = operands.values(&[TOKENS, width], 1.0);
        let product = |x: &Tensor, (matrix, bias): &(Tensor, Tensor)| match precision {
            Precision::Fp8 if is_bf16_on_hopper(x) => fp8_product(plain_fp8(x), plain_fp8(matrix), Some(bias)),
            _ => x.linear(matrix, Some(bias)),
        };
        Ok(match kernel {
            true => precision.mlp(&layers.map(|(matrix, bias)| Linear::new(&matrix, Some(bias))), &x),
            false => product(&product(&x, &layers[0]).gelu("tanh"), &layers[1]),
        })
    };
    (format!("MLP {width}x{inner}{}", if precision == Precision::Fp8 { ", fp8" } else { "" }), Box::new(run))
}

fn attention(rows: i64) -> (String, Case) {
    let run = move |operands: &mut Operands, kernel| {
        let qkv = operands.values(&[1, rows, 3, 2, 128], 1.5).transpose(1, 3).unbind(2);
        let [queries, keys, values] = [0, 1, 2].map(|part| &qkv[part]);
        Ok(match kernel {
            true => attend_in_bulk([queries, keys, values], None),
            false => {
                Tensor::scaled_dot_product_attention(queries, keys, values, None::<Tensor>, 0.0, false, None, false)
            }
        })
    };
    (format!("attention over all of {rows} rows"), Box::new(run))
}

pub(super) fn cases(thorough: bool) -> Vec<(String, Case)> {
    let mut cases = vec![modulation(1536), rotation(1536), activation(96), mlp(96, 1536, Precision::Full)];
    if thorough {
        cases.extend([3072, 5120].into_iter().flat_map(|width| [modulation(width), rotation(width)]));
        cases.extend([192, 384, 1024].map(activation));
        cases.extend([mlp(1536, 8960, Precision::Fp8), attention(4100)]);
    }
    cases
}
