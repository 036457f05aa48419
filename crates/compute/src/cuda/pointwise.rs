//! Kernels that make one pass over their input.

use tch::{Kind, Tensor};

use super::operands::{aligned, bf16, blocks, dense, new, strided};
use super::program::{Program, address};
use crate::history::Unfolding;
use crate::{RmsNorm, Rotation, Snake};

pub(super) fn program() -> Program {
    Program { definitions: String::new(), source: include_str!("pointwise.cu") }
}

/// Runs a kernel that makes `width` values for each row of `x`, with further operands that are a row each.
fn pointwise(name: &std::ffi::CStr, x: &Tensor, width: i64, operands: &[&Tensor]) -> Option<Tensor> {
    let input = dense(x).filter(|_| width % 8 == 0 && operands.iter().all(|operand| operand.size() == [width]))?;
    let output = new([x.size()[0], width], Kind::BFloat16, x);
    let (runs, operands) = (output.numel() as u64 / 8, operands.iter().map(|operand| bf16(operand)));
    let arguments: Vec<_> =
        [input, runs, width as u64 / 8].into_iter().chain(operands).chain([bf16(&output)]).collect();
    // SAFETY: each caller passes its kernel's operands, and a width that goes with that of `x`.
    unsafe { program().launch(name, (runs.div_ceil(256) as i64, 1), 256, &arguments) };
    Some(output)
}

pub fn swiglu(x: &Tensor) -> Option<Tensor> {
    pointwise(c"swiglu", x, x.size2().ok()?.1 / 2, &[])
}

pub fn snake(x: &Tensor, Snake { frequency, gain }: &Snake) -> Option<Tensor> {
    pointwise(c"snake", x, x.size2().ok()?.1, &[frequency, gain])
}

pub fn rms_norm(x: &Tensor, RmsNorm { weight, epsilon }: &RmsNorm) -> Option<Tensor> {
    let ((input, stride), (rows, width)) = (aligned(x)?, x.size2().ok()?);
    let (weights, _) = strided::<0>(weight).filter(|_| weight.size() == [width])?;
    let output = new([rows, width], Kind::BFloat16, x);
    let arguments = [input, stride / 8, width as u64 / 8, weights, epsilon.to_bits(), bf16(&output)];
    // SAFETY: the shapes were checked above.
    unsafe { program().launch(c"rms_norm", (rows, 1), 256, &arguments) };
    Some(output)
}

pub fn rotate(x: &Tensor, Rotation { cos, sin }: &Rotation) -> Option<Tensor> {
    let ((input, [stride, head_stride]), (rows, heads, dim)) = (strided(x)?, x.size3().ok()?);
    let fits = dim % 16 == 0 && head_stride == dim as u64 && cos.size() == [rows, dim / 2];
    let (output, count) = (fits.then(|| new([rows, heads, dim], Kind::BFloat16, x))?, rows * heads * dim / 16);
    let [cos, sin] = [cos, sin].map(|table| address(table, Kind::Float));
    let arguments = [input, stride / 8, count as u64, heads as u64, dim as u64 / 16, cos, sin, bf16(&output)];
    // SAFETY: the shapes were checked above.
    unsafe { program().launch(c"rotate", (blocks(count, 256), 1), 256, &arguments) };
    Some(output)
}

/// The windows, `[batch, windows, taps * width]`, and the next past.
pub fn unfold(unfolding: &Unfolding, taps: i64, dilation: i64) -> Option<[Tensor; 2]> {
    let Unfolding { x, past, snake, starts } = *unfolding;
    let (batch, rows, width) = x.size3().ok()?;
    let flat = x.device().is_cuda().then(|| x.flatten(0, 1))?;
    let ((input, stride), (before, past_stride)) = (aligned(&flat)?, past.map_or(Some((0, 0)), aligned)?);
    let keep = past.map_or(0, |past| past.size()[1] / width);
    let windows = keep + rows - (taps - 1) * dilation;
    let fits = past.is_none_or(|past| past.size() == [batch, keep * width])
        && snake.is_none_or(|snake| snake.frequency.size() == [width] && snake.gain.size() == [width])
        && starts.is_none_or(|starts| starts.size() == [batch]);
    let outputs = (fits && windows > 0).then(|| {
        [new([batch, windows, taps * width], Kind::BFloat16, x), new([batch, keep * width], Kind::BFloat16, x)]
    })?;
    let [frequency, gain] = snake.map_or([0, 0], |snake| [&snake.frequency, &snake.gain].map(bf16));
    let starts = starts.map_or(0, |starts| address(starts, Kind::Int64));
    let (grid, [out, next]) = ((blocks((keep + rows) * width / 8, 256), batch), outputs.each_ref().map(bf16));
    let [rows, runs, keep, taps, dilation] = [rows, width / 8, keep, taps, dilation].map(|size| size as u64);
    let arguments = [
        input,
        stride / 8,
        rows,
        runs,
        before,
        past_stride / 8,
        keep,
        frequency,
        gain,
        starts,
        taps,
        dilation,
        out,
        next,
    ];
    // SAFETY: the shapes were checked above.
    unsafe { program().launch(c"unfold", grid, 256, &arguments) };
    Some(outputs)
}
