//! The UMT5 text encoder. It runs on a prompt's own tokens, with no padding.

use anyhow::{Result, ensure};
use compute::{Linear, Placement, RmsNorm, Weights};
use tch::{Device, Kind, Tensor};

use super::config::TextConfig;
use super::{Config, TEXT_ROWS, load_part};
use crate::Spec;

pub struct TextEncoder {
    embedding: Tensor,
    blocks: Vec<Block>,
    norm: RmsNorm,
    /// `[query, key]`: the row of a block's bias table for each pair of positions.
    buckets: Tensor,
    placement: Placement,
}

struct Block {
    attention_norm: RmsNorm,
    qkv: Linear,
    /// `[heads, buckets]`
    position_bias: Tensor,
    out: Linear,
    mlp_norm: RmsNorm,
    gate_up: Linear,
    down: Linear,
}

impl TextEncoder {
    pub fn load(spec: &Spec, config: &Config) -> Result<Self> {
        // Some checkpoints store the embedding under a second name too.
        load_part(spec, "text_encoder", &["encoder.embed_tokens."], |weights| Self::new(&config.text, weights))
    }

    pub(super) fn new(config: &TextConfig, weights: &Weights) -> Result<Self> {
        let (encoder, placement) = (weights.at("encoder"), weights.placement());
        let blocks = (0..config.num_layers).map(|index| Block::new(config, &encoder.at("block").at(index).at("layer")));
        Ok(Self {
            embedding: weights.matrix("shared.weight", &[config.vocab_size, config.d_model])?,
            blocks: blocks.collect::<Result<_>>()?,
            norm: RmsNorm::load(&encoder.at("final_layer_norm"), config.d_model, config.layer_norm_epsilon)?,
            buckets: buckets(config).to(placement.device),
            placement,
        })
    }

    /// `[tokens, text width]`, on the device and in the type of its activations.
    pub fn encode(&self, tokens: &[u32]) -> Result<Tensor> {
        let (rows, vocabulary) = (tokens.len() as i64, self.embedding.size()[0]);
        let ids: Vec<i64> = tokens.iter().map(|&id| id.into()).collect();
        ensure!(
            (1..=TEXT_ROWS).contains(&rows) && ids.iter().all(|&id| id < vocabulary),
            "the text encoder takes 1 to {TEXT_ROWS} tokens below {vocabulary}"
        );
        let embedded = self.embedding.index_select(0, &Tensor::from_slice(&ids).to(self.placement.device));
        let buckets = self.buckets.narrow(0, 0, rows).narrow(1, 0, rows).flatten(0, 1);
        let x = self.blocks.iter().fold(self.placement.activation(&embedded), |x, block| block.forward(&x, &buckets));
        Ok(self.norm.forward(&x))
    }
}

/// Each direction has half of the buckets. Half of those are exact distances, and the rest grow logarithmically.
fn buckets(config: &TextConfig) -> Tensor {
    let (half, exact) = (config.relative_attention_num_buckets / 2, config.relative_attention_num_buckets / 4);
    let positions = Tensor::arange(TEXT_ROWS, (Kind::Int64, Device::Cpu));
    let offset = &positions - positions.unsqueeze(1);
    let distance = offset.abs();
    let span = (config.relative_attention_max_distance as f64 / exact as f64).ln();
    let growth = (distance.clamp_min(exact).to_kind(Kind::Float) / exact).log() / span * (half - exact);
    let far = (growth.to_kind(Kind::Int64) + exact).clamp_max(half - 1);
    distance.where_self(&distance.lt(exact), &far) + offset.gt(0) * half
}

impl Block {
    fn new(config: &TextConfig, weights: &Weights) -> Result<Self> {
        let &TextConfig { d_model, d_ff, num_heads, relative_attention_num_buckets: buckets, .. } = config;
        let (attention, mlp) = (weights.at("0.SelfAttention"), weights.at("1.DenseReluDense"));
        let norm = |name| RmsNorm::load(&weights.at(name), d_model, config.layer_norm_epsilon);
        let inner = num_heads * config.d_kv;
        Ok(Self {
            attention_norm: norm("0.layer_norm")?,
            qkv: Linear::load(&attention, &[("q", inner), ("k", inner), ("v", inner)], d_model, false)?,
            position_bias: attention.get("relative_attention_bias.weight", &[buckets, num_heads])?.tr().contiguous(),
            out: Linear::load(&attention, &[("o", d_model)], inner, false)?,
            mlp_norm: norm("1.layer_norm")?,
            gate_up: Linear::load(&mlp, &[("wi_0", d_ff), ("wi_1", d_ff)], d_model, false)?,
            down: Linear::load(&mlp, &[("wo", d_model)], d_ff, false)?,
        })
    }

    fn forward(&self, x: &Tensor, buckets: &Tensor) -> Tensor {
        let (rows, heads) = (x.size()[0], self.position_bias.size()[0]);
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)).view([1, rows, 3, heads, -1]);
        let [q, k, v] = [0, 1, 2].map(|part| qkv.select(2, part).transpose(1, 2));
        let bias = self.position_bias.index_select(1, buckets).view([1, heads, rows, rows]);
        let mixed = Tensor::scaled_dot_product_attention(&q, &k, &v, Some(bias), 0.0, false, Some(1.0), false);
        let x = self.out.forward_plus(&mixed.transpose(1, 2).contiguous().view([rows, -1]), x);
        let halves = self.gate_up.forward(&self.mlp_norm.forward(&x)).chunk(2, 1);
        self.down.forward_plus(&(halves[0].gelu("tanh") * &halves[1]), &x)
    }
}
