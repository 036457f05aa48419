//! The flow from the prior to the latents: four couplings, each a small WaveNet that shifts half the channels.

use std::ops::Range;

use anyhow::Result;
use compute::{Conv, Gate, Weights};
use tch::Tensor;

use super::CHANNELS;
use super::signal::{Signal, widen};
use super::voice::conv;

const HALF: i64 = CHANNELS / 2;
const LAYERS: i64 = 4;
const TAPS: i64 = 5;

struct Coupling {
    /// Gives the hidden rows, and beside them zeros in which the skips add up.
    pre: Conv,
    /// Each layer's gated convolution, and its projection to the residual and the skip.
    layers: Vec<(Conv, Conv)>,
    /// Negated, so that its output is added.
    post: Conv,
}

pub struct Flow(Vec<Coupling>);

impl Flow {
    pub fn load(weights: &Weights) -> Result<Self> {
        let coupling = |index| {
            let weights = weights.at("flows").at(index);
            let layer = |index| {
                let at = |name| weights.at("enc").at(name).at(index);
                let outputs = if index + 1 < LAYERS { 2 * CHANNELS } else { CHANNELS };
                Ok((
                    conv(&at("in_layers"), [2 * CHANNELS, CHANNELS, TAPS], 1)?,
                    conv(&at("res_skip_layers"), [outputs, CHANNELS, 1], 1)?,
                ))
            };
            let doubled = |tensor: Tensor| Tensor::cat(&[&tensor, &tensor.zeros_like()], 0);
            let (pre, post) = (weights.at("pre"), weights.at("post"));
            Ok(Coupling {
                pre: Conv::new(
                    &doubled(pre.get("weight", &[CHANNELS, HALF, 1])?),
                    Some(doubled(pre.get("bias", &[CHANNELS])?)),
                    1,
                ),
                layers: (0..LAYERS).map(layer).collect::<Result<_>>()?,
                post: Conv::new(&-post.get("weight", &[HALF, CHANNELS, 1])?, Some(-post.get("bias", &[HALF])?), 1),
            })
        };
        Ok(Self([6, 4, 2, 0].into_iter().map(coupling).collect::<Result<_>>()?))
    }

    /// The latents of the `wanted` frames.
    pub fn forward(&self, prior: &Signal, wanted: &Range<i64>) -> Tensor {
        let mut reach = self.0.len() as i64 * LAYERS * (TAPS / 2);
        let read = prior.clip(&widen(wanted, reach));
        let mut z = Signal { rows: prior.at(&read), start: read.start, length: prior.length };
        let columns = |signal: &Signal, start, count| signal.map(|rows| rows.narrow(1, start, count));
        for Coupling { pre, layers, post } in &self.0 {
            z = z.map(|rows| rows.flip(1));
            let (kept, moved) = (columns(&z, 0, HALF), columns(&z, HALF, HALF));
            let mut state = kept.convolve(pre, &widen(wanted, reach), None, &[]);
            for (index, (gated, project)) in (1..).zip(layers) {
                reach -= TAPS / 2;
                let rows = widen(wanted, reach);
                let active = columns(&state, 0, CHANNELS)
                    .convolve(gated, &rows, None, &[])
                    .map(|rows| Gate::WaveNet.forward(rows));
                let carried = if index < LAYERS { state } else { columns(&state, CHANNELS, CHANNELS) };
                state = active.convolve(project, &rows, None, &[&carried]);
            }
            let moved = state.convolve(post, &widen(wanted, reach), None, &[&moved]);
            z = moved.map(|rows| Tensor::cat(&[&kept.at(&(moved.start..moved.end())), rows], 1));
        }
        z.rows
    }
}
