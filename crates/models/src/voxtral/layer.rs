//! The layer that the backbone, the flow and the codec share, under Mistral's names.

use anyhow::Result;
use compute::{Attention, GatedMlp, Layer, Linear, RmsNorm, Weights};
use tch::Tensor;

use super::config::Shape;

/// `reorder` takes the matrices of the queries and the keys.
pub fn load(weights: &Weights, shape: Shape, reorder: impl Fn(Tensor) -> Tensor) -> Result<Layer> {
    let Shape { dim, hidden_dim, heads, norm_eps } = shape;
    let (attention, mlp) = (weights.at("attention"), weights.at("feed_forward"));
    let matrix = |name, count: i64| attention.at(name).matrix("weight", &[count * heads.dim, dim]);
    let qkv = [reorder(matrix("wq", heads.query)?), reorder(matrix("wk", heads.kv)?), matrix("wv", heads.kv)?];
    Ok(Layer {
        attention_norm: RmsNorm::load(&weights.at("attention_norm"), dim, norm_eps)?,
        attention: Attention {
            heads,
            qkv: Linear::new(&Tensor::f_cat(&qkv, 0)?, None),
            head_norms: None,
            out: Linear::load(&attention, &[("wo", dim)], heads.query * heads.dim, false)?,
        },
        mlp_norm: RmsNorm::load(&weights.at("ffn_norm"), dim, norm_eps)?,
        mlp: GatedMlp {
            gate_up: Linear::load(&mlp, &[("w1", hidden_dim), ("w3", hidden_dim)], dim, false)?,
            down: Linear::load(&mlp, &[("w2", dim)], hidden_dim, false)?,
        },
    })
}
