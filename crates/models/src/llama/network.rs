//! The architecture, under the checkpoint's names.

use anyhow::Result;
use compute::{
    Attention, GatedMlp, Heads, KvCache, Layer, Layout, Linear, Placement, RmsNorm, Rotary, Transformer, Weights,
};
use tch::Tensor;

use super::config::Config;

pub struct Network {
    embeddings: Tensor,
    rotary: Rotary,
    pub transformer: Transformer,
    pub head: Linear,
    placement: Placement,
}

impl Network {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (model, table) = (weights.at("model"), [config.vocab_size, config.hidden_size]);
        let layers = (0..config.num_hidden_layers).map(|index| layer(config, &model.at("layers").at(index)));
        let layers = layers.collect::<Result<_>>()?;
        let norm = RmsNorm::load(&model.at("norm"), config.hidden_size, config.rms_norm_eps)?;
        let embeddings = model.matrix("embed_tokens.weight", &table)?;
        let head = if config.tie_word_embeddings {
            embeddings.shallow_clone()
        } else {
            weights.matrix("lm_head.weight", &table)?
        };
        let placement = weights.placement();
        let rotary = config.rotary(placement.device)?;
        Ok(Self {
            embeddings,
            rotary,
            transformer: Transformer { layers, norm },
            head: Linear::new(&head, None),
            placement,
        })
    }

    /// The normed hidden states of the layout's outputs.
    pub fn forward(&self, tokens: &Tensor, layout: &Layout, cache: &KvCache) -> Tensor {
        let embedded = self.placement.activation(&self.embeddings.index_select(0, tokens));
        self.transformer.forward(embedded, &self.rotary.at(&layout.positions()), layout, cache)
    }
}

fn layer(config: &Config, weights: &Weights) -> Result<Layer> {
    let shape = LayerShape {
        width: config.hidden_size,
        heads: config.heads(),
        epsilon: config.rms_norm_eps,
        // Qwen2 has biases on the way in alone, and its config does not say so.
        biases: if config.model_type == "qwen2" {
            (true, false)
        } else {
            (config.attention_bias, config.attention_bias)
        },
        head_norms: config.model_type == "qwen3",
    };
    shape.load(weights, GatedMlp::load(&weights.at("mlp"), shape.width, config.intermediate_size, config.mlp_bias)?)
}

/// A layer as Llama and its descendants name it.
pub struct LayerShape {
    pub width: i64,
    pub heads: Heads,
    pub epsilon: f64,
    /// On the way into attention, and out of it.
    pub biases: (bool, bool),
    pub head_norms: bool,
}

impl LayerShape {
    pub fn load<M>(&self, weights: &Weights, mlp: M) -> Result<Layer<M>> {
        let (width, Heads { query, kv, dim }, attention) = (self.width, self.heads, weights.at("self_attn"));
        let norm = |weights: Weights, width| RmsNorm::load(&weights, width, self.epsilon);
        let qkv = [("q_proj", query * dim), ("k_proj", kv * dim), ("v_proj", kv * dim)];
        Ok(Layer {
            attention_norm: norm(weights.at("input_layernorm"), width)?,
            attention: Attention {
                heads: self.heads,
                qkv: Linear::load(&attention, &qkv, width, self.biases.0)?,
                head_norms: match self.head_norms {
                    true => Some([norm(attention.at("q_norm"), dim)?, norm(attention.at("k_norm"), dim)?]),
                    false => None,
                },
                out: Linear::load(&attention, &[("o_proj", width)], query * dim, self.biases.1)?,
            },
            mlp_norm: norm(weights.at("post_attention_layernorm"), width)?,
            mlp,
        })
    }
}
