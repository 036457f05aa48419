//! The layer that the backbone, the flow and the codec share, under Mistral's names.

use anyhow::Result;
use compute::{Attention, FeedForward, GatedMlp, Heads, Layer, Linear, RmsNorm, Weights};
use tch::Tensor;

use super::config::Shape;

/// `adapt` may rework the attention's matrices and `w2`, each given with its name.
pub fn load(weights: &Weights, shape: Shape, adapt: impl Fn(&str, Tensor) -> Result<Tensor>) -> Result<Layer> {
    let Shape { dim, hidden_dim, heads, norm_eps } = shape;
    let (attention, mlp) = (weights.at("attention"), weights.at("feed_forward"));
    let matrix = |weights: &Weights, name, size: [i64; 2]| adapt(name, weights.at(name).matrix("weight", &size)?);
    let qkv = [("wq", heads.query), ("wk", heads.kv), ("wv", heads.kv)].into_iter();
    let qkv = qkv.map(|(name, count)| matrix(&attention, name, [count * heads.dim, dim]));
    Ok(Layer {
        attention_norm: RmsNorm::load(&weights.at("attention_norm"), dim, norm_eps)?,
        attention: Attention {
            heads,
            qkv: Linear::new(&Tensor::f_cat(&qkv.collect::<Result<Vec<_>>>()?, 0)?, None),
            head_norms: None,
            out: Linear::new(&matrix(&attention, "wo", [dim, heads.query * heads.dim])?, None),
        },
        mlp_norm: RmsNorm::load(&weights.at("ffn_norm"), dim, norm_eps)?,
        mlp: GatedMlp {
            gate_up: Linear::load(&mlp, &[("w1", hidden_dim), ("w3", hidden_dim)], dim, false)?,
            down: Linear::new(&matrix(&mlp, "w2", [dim, hidden_dim])?, None),
        },
    })
}

/// The queries, keys and values of `x`. Each is `[rows, heads * dim]`.
pub fn project(layer: &Layer, x: &Tensor) -> [Tensor; 3] {
    let Heads { query, kv, dim } = layer.attention.heads;
    let qkv = layer.attention.qkv.forward_normed(x, &layer.attention_norm);
    [(0, query), (query, kv), (query + kv, kv)].map(|(start, count)| qkv.narrow(1, start * dim, count * dim))
}

/// The rest of the layer, once attention has `mixed` the values for each row of `x`.
pub fn finish(layer: &Layer, mixed: &Tensor, x: &Tensor) -> Tensor {
    let x = layer.attention.out.forward_plus(&mixed.reshape([x.size()[0], -1]), x);
    layer.mlp.add_to(&x, &layer.mlp_norm)
}
