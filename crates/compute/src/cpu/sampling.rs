//! The CPU form of [`Draws::sample`].

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use tch::Tensor;

use super::pointwise::{exp, peak, sum, sum_of};
use super::pool::parallel;
use super::rows::Rows;
use super::vector::vectorized;
use crate::Draws;
use crate::sampling::Settings;

/// Overwrites the logits.
pub fn sample(logits: &Tensor, draws: &Draws) -> Tensor {
    let (logits, settings) = (Rows::of(logits), Rows::of(&draws.settings));
    let seen = Vec::<i32>::try_from(&draws.seen).expect("`seen` is a list");
    let tokens: Vec<_> = (0..logits.count).map(|_| AtomicI64::new(-1)).collect();
    parallel(logits.count, |row| {
        // SAFETY: each row belongs to one task.
        let logits = unsafe { logits.part_mut(row, 0..logits.width) };
        let settings = settings.row(row).try_into().expect("a row of settings is whole");
        vectorized(
            #[inline(always)]
            || tokens[row].store(draw(logits, settings, seen.as_chunks().0).map_or(-1, |token| token as i64), Relaxed),
        );
    });
    Tensor::from_slice(&tokens.into_iter().map(AtomicI64::into_inner).collect::<Vec<_>>())
}

#[inline(always)]
fn draw(logits: &mut [f32], settings: Settings, seen: &[[i32; 2]]) -> Option<usize> {
    let [temperature, top_k, top_p, repetition, presence, frequency, uniform, start, end] = settings;
    for &[token, count] in &seen[start as usize..end as usize] {
        let logit = logits.get_mut(token as usize)?;
        *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
        *logit -= frequency * count as f32 + presence * count.min(1) as f32;
    }
    let top = peak(logits);
    if !top.is_finite() || sum(logits).is_nan() {
        return None;
    }
    if temperature == 0.0 {
        return logits.iter().position(|&logit| logit == top);
    }
    for logit in logits.iter_mut() {
        *logit = exp((*logit - top) / temperature);
    }
    if top_k > 0.0 {
        keep_largest(logits, top_k, |_| 1.0);
    }
    if top_p < 1.0 {
        keep_largest(logits, top_p * sum(logits), |share| share);
    }
    // Whole runs are summed as vectors, and only the chosen one is walked.
    let runs: Vec<f64> = logits.chunks(256).map(|run| sum(run).into()).collect();
    let mut target = f64::from(uniform) * runs.iter().sum::<f64>();
    let run = passing(runs.into_iter(), &mut target)?;
    Some(run * 256 + passing(logits[run * 256..].iter().take(256).map(|&share| share.into()), &mut target)?)
}

/// The first share at which the running sum passes `target`, or after rounding the last that is not zero.
/// Leaves in `target` what remains of it there.
fn passing(shares: impl Iterator<Item = f64>, target: &mut f64) -> Option<usize> {
    let (mut last, mut rest) = (None, *target);
    for (index, share) in shares.enumerate().filter(|(_, share)| *share > 0.0) {
        (last, *target) = (Some(index), rest);
        rest -= share;
        if rest < 0.0 {
            break;
        }
    }
    last
}

/// Zeroes all but the fewest largest shares whose weights reach `enough`. Ties stay.
#[inline(always)]
fn keep_largest(shares: &mut [f32], enough: f32, weight: impl Fn(f32) -> f32) {
    // Positive floats order as their bits do, so the threshold is found a bit at a time, with no sort.
    let mut threshold = 0u32;
    for bit in (0..30).rev() {
        let trial = f32::from_bits(threshold | 1 << bit);
        let reached = sum_of(shares, |share| if share >= trial { weight(share) } else { 0.0 });
        if reached >= enough && reached > 0.0 {
            threshold = trial.to_bits();
        }
    }
    for share in shares {
        *share = if *share >= f32::from_bits(threshold) { *share } else { 0.0 };
    }
}
