//! The acoustic transformer: flow matching, with guidance, from noise to a frame's acoustic codes.

use anyhow::Result;
use compute::{Layer, Linear, Placement, RmsNorm, Rotary, Weights, attend_within};
use tch::{Device, Kind, Tensor};

use super::config::Config;
use super::layer;

const GUIDANCE: f64 = 1.2;
/// Each branch attends over the state, the time and the condition.
pub const TOKENS: i64 = 3;

pub struct Flow {
    input: Linear,
    condition: Linear,
    /// The time's token at each step.
    times: Vec<Tensor>,
    layers: Vec<Layer>,
    norm: RmsNorm,
    output: Linear,
    /// f32, `[2, 1, 1]`: how far one step moves along each branch's velocity.
    strides: Tensor,
    levels: i64,
    placement: Placement,
}

impl Flow {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (dim, codes, placement) = (config.flow.dim, config.codebooks.acoustic_count, weights.placement());
        let steps = config.flow_steps as f64;
        let times = Tensor::arange(config.flow_steps, (Kind::Float, Device::Cpu)) / steps;
        let angles = times.outer(&Rotary::new(dim, 1e4, Device::Cpu).frequencies);
        let projection = weights.get_as("time_projection.weight", &[dim, dim], Kind::Float)?;
        let times = Tensor::cat(&[angles.cos(), angles.sin()], 1).type_as(&projection).f_mm(&projection.tr())?;
        let layer = |index| layer::load(&weights.at("layers").at(index), config.flow, |matrix| matrix);
        let strides = [GUIDANCE, 1.0 - GUIDANCE].map(|share| (share / steps) as f32);
        Ok(Self {
            input: Linear::load(weights, &[("input_projection", dim)], codes, false)?,
            condition: Linear::load(weights, &[("llm_projection", dim)], dim, false)?,
            times: times.to_kind(placement.kind()).unbind(0),
            layers: (0..config.flow_layers).map(layer).collect::<Result<_>>()?,
            norm: RmsNorm::load(&weights.at("norm"), dim, config.flow.norm_eps)?,
            output: Linear::load(weights, &[("acoustic_codebook_output", codes)], dim, false)?,
            strides: Tensor::from_slice(&strides).view([2, 1, 1]).to(placement.device),
            levels: config.codebooks.acoustic_size,
            placement,
        })
    }

    /// Takes the backbone's `[batch, dim]` and f32 noise `[batch, codes]` to i64 codes. The state stays in f32.
    pub fn codes(&self, hidden: &Tensor, noise: &Tensor) -> Tensor {
        // With no bias, the unconditional branch's token is zero.
        let conditions = self.condition.forward(hidden).unsqueeze(0).constant_pad_nd([0, 0, 0, 0, 0, 1]);
        let step = |x: Tensor, time: &Tensor| {
            let state = self.input.forward(&self.placement.activation(&x));
            let tokens = [&state, time, &conditions].map(|token| token.expand_as(&conditions));
            self.advance(&x, &self.velocities(Tensor::stack(&tokens, 2).flatten(0, 2)))
        };
        let x = self.times.iter().fold(noise.shallow_clone(), step);
        ((x.clamp(-1.0, 1.0) + 1.0) * ((self.levels - 1) as f64 / 2.0)).round().to_kind(Kind::Int64)
    }

    /// Takes `[2 * batch * TOKENS, dim]` to `[2 * batch, codes]`.
    fn velocities(&self, mut x: Tensor) -> Tensor {
        for (index, layer) in self.layers.iter().enumerate() {
            // Only the state's token is read from the last layer.
            let kept = if index + 1 == self.layers.len() { 1 } else { TOKENS };
            let mixed = mix_tokens(layer.project(&x), layer.attention.heads.dim, kept);
            x = layer.finish(&mixed, &x.slice(0, 0, None, TOKENS / kept));
        }
        self.output.forward_normed(&x, &self.norm)
    }

    /// A guided Euler step.
    fn advance(&self, x: &Tensor, velocities: &Tensor) -> Tensor {
        x + (velocities.unflatten(0, [2, -1]) * &self.strides).sum_dim_intlist(0, false, None)
    }
}

/// Attention with no mask and no positions, within each run of [`TOKENS`] rows, for the first `kept` rows of each.
fn mix_tokens(qkv: [Tensor; 3], head_dim: i64, kept: i64) -> Tensor {
    let [queries, keys, values] = qkv.map(|x| x.unflatten(1, [-1, head_dim]).unflatten(0, [-1, TOKENS]));
    attend_within([&queries.narrow(1, 0, kept), &keys, &values])
}
