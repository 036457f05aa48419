//! Row-by-row kernels, written as plain loops that the compiler vectorizes.

use tch::Tensor;

use super::pool::parallel;
use super::rows::Rows;
use super::shim::new_matrix;
use super::vector::{LANES, vectorized};
use crate::{Gate, LayerNorm, RmsNorm};

const VALUES_PER_TASK: usize = 4096;

/// Within two units in the last place. Unlike libm's it vectorizes; below -87 it gives zero.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2, as a short part whose multiples are exact and a remainder.
    const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    let bounded = x.clamp(-87.0, 87.0);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = bounded - power * LN_2.0 - power * LN_2.1;
    let taylor = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = taylor.into_iter().fold(1.0 / 5040.0, |sum, coefficient| sum * rest + coefficient);
    if x < -87.0 { 0.0 } else { series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23) }
}

/// Folds lane by lane, which vectorizes and fixes the order.
#[inline(always)]
fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, (whole, rest)) = ([start; LANES], values.as_chunks::<LANES>());
    for chunk in whole {
        lanes.iter_mut().zip(chunk).for_each(|(lane, &value)| *lane = join(*lane, term(value)));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &value)| *lane = join(*lane, term(value)));
    lanes.into_iter().fold(start, join)
}

#[inline(always)]
pub fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |a, b| a + b)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    sum_of(values, |value| value)
}

/// Passes over NaN.
#[inline(always)]
pub fn peak(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |value| value, |a, b| if b > a { b } else { a })
}

#[inline(always)]
pub fn normalize(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let squares = sum_of(values, |value| value * value);
    let scale = 1.0 / (squares / values.len() as f32 + epsilon).sqrt();
    values.iter_mut().zip(weight).for_each(|(value, weight)| *value = *value * scale * weight);
}

fn map_rows(x: Rows, width: usize, map: impl Fn(&[f32], &mut [f32]) + Sync) -> Tensor {
    let output = new_matrix(x.count, width);
    let (rows, height) = (Rows::of(&output), VALUES_PER_TASK.div_ceil(x.width));
    parallel(x.count.div_ceil(height), |task| {
        vectorized(
            #[inline(always)]
            || {
                for row in task * height..x.count.min((task + 1) * height) {
                    // SAFETY: each row belongs to one task.
                    map(x.row(row), unsafe { rows.part_mut(row, 0..width) });
                }
            },
        );
    });
    output
}

pub fn rms_norm(x: &Tensor, norm: &RmsNorm) -> Tensor {
    let (weight, epsilon) = (Rows::of(&norm.weight).row(0), norm.epsilon as f32);
    map_rows(
        Rows::of(x),
        weight.len(),
        #[inline(always)]
        |row, output| {
            output.copy_from_slice(row);
            normalize(output, weight, epsilon);
        },
    )
}

pub fn layer_norm(x: &Tensor, norm: &LayerNorm) -> Tensor {
    let ([weight, bias], epsilon) = ([&norm.weight, &norm.bias].map(|row| Rows::of(row).row(0)), norm.epsilon as f32);
    map_rows(
        Rows::of(x),
        weight.len(),
        #[inline(always)]
        |row, output| {
            let mean = sum(row) / row.len() as f32;
            output.iter_mut().zip(row).for_each(|(output, value)| *output = value - mean);
            normalize(output, weight, epsilon);
            output.iter_mut().zip(bias).for_each(|(output, bias)| *output += bias);
        },
    )
}

/// The error function is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
pub fn gelu(x: &Tensor) -> Tensor {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let x = Rows::of(x);
    map_rows(
        x,
        x.width,
        #[inline(always)]
        |row, output| {
            for (output, &x) in output.iter_mut().zip(row) {
                let t = 1.0 / (1.0 + 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2 * x.abs());
                // Past 10 the tail is nothing, and would be a subnormal number, which is slow.
                let bell = exp(-0.5 * (x * x).min(100.0));
                let tail = 0.5 * SERIES.into_iter().fold(0.0, |sum, coefficient| (sum + coefficient) * t) * bell;
                *output = x * if x < 0.0 { tail } else { 1.0 - tail };
            }
        },
    )
}

pub fn gate(x: &Tensor, gate: Gate) -> Tensor {
    let x = Rows::of(x);
    map_rows(
        x,
        x.width / 2,
        #[inline(always)]
        |row, output| {
            let (first, second) = row.split_at(output.len());
            for ((output, &a), &b) in output.iter_mut().zip(first).zip(second) {
                *output = match gate {
                    Gate::Swiglu => a / (1.0 + exp(-a)) * b,
                    Gate::WaveNet => (2.0 / (1.0 + exp(-2.0 * a)) - 1.0) / (1.0 + exp(-b)),
                };
            }
        },
    )
}
