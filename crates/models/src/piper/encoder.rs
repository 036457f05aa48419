//! The text encoder: post-norm layers with attention to relative positions.

use anyhow::Result;
use compute::{Conv, Fused, LayerNorm, Weights};
use tch::{Kind, Tensor};

use super::CHANNELS;
use super::voice::{SYMBOLS, conv, norm};

const LAYERS: usize = 6;
const HEAD: i64 = CHANNELS / 2;
const INNER: i64 = 768;
/// Positions this far apart, or less, have an embedding of their distance.
const WINDOW: i64 = 4;

struct Layer {
    qkv: [Conv; 3],
    relative_keys: Tensor,
    relative_values: Tensor,
    out: Conv,
    attention_norm: LayerNorm,
    expand: Conv,
    contract: Conv,
    mlp_norm: LayerNorm,
}

pub struct Encoder {
    embeddings: Tensor,
    layers: Vec<Layer>,
    /// Gives the prior's mean and log deviation.
    pub prior: Conv,
}

impl Encoder {
    pub fn load(weights: &Weights) -> Result<Self> {
        let layer = |index| {
            let at = |name| weights.at("encoder").at(name).at(index);
            let (attention, mlp) = (at("attn_layers"), at("ffn_layers"));
            let projection = |name| conv(&attention.at(name), [CHANNELS, CHANNELS, 1], 1);
            let relative = |name| attention.get(name, &[1, 2 * WINDOW + 1, HEAD]).map(|table| table.get(0));
            Ok(Layer {
                qkv: [projection("conv_q")?, projection("conv_k")?, projection("conv_v")?],
                relative_keys: relative("emb_rel_k")?,
                relative_values: relative("emb_rel_v")?,
                out: projection("conv_o")?,
                attention_norm: norm(&at("norm_layers_1"))?,
                expand: conv(&mlp.at("conv_1"), [INNER, CHANNELS, 3], 1)?,
                contract: conv(&mlp.at("conv_2"), [CHANNELS, INNER, 3], 1)?,
                mlp_norm: norm(&at("norm_layers_2"))?,
            })
        };
        Ok(Self {
            embeddings: weights.get("emb.weight", &[SYMBOLS, CHANNELS])? * (CHANNELS as f64).sqrt(),
            layers: (0..LAYERS).map(layer).collect::<Result<_>>()?,
            prior: conv(&weights.at("proj"), [2 * CHANNELS, CHANNELS, 1], 1)?,
        })
    }

    pub fn forward(&self, ids: &[i64]) -> Tensor {
        let mut x = self.embeddings.index_select(0, &Tensor::from_slice(ids).to(self.embeddings.device()));
        for layer in &self.layers {
            x = layer
                .attention_norm
                .forward(&layer.out.forward(&layer.attend(&x), Fused { plus: &[&x], ..Fused::default() }));
            let inner = layer.expand.forward(&x, Fused { pad: (1, 1), ..Fused::default() });
            x = layer
                .mlp_norm
                .forward(&layer.contract.forward(&inner, Fused { leak: Some(0.0), pad: (1, 1), plus: &[&x] }));
        }
        x
    }
}

impl Layer {
    fn attend(&self, x: &Tensor) -> Tensor {
        let length = x.size()[0];
        let [queries, keys, values] =
            self.qkv.each_ref().map(|conv| conv.forward(x, Fused::default()).view([length, -1, HEAD]).transpose(0, 1));
        let queries = queries / (HEAD as f64).sqrt();
        // With a window of hidden keys on each side, the keys near each query are one strided band of the scores.
        let [keys, values] = [keys, values].map(|heads| heads.constant_pad_nd([0, 0, WINDOW, WINDOW]));
        let width = length + 2 * WINDOW;
        let band = |scores: &Tensor| {
            scores.as_strided([CHANNELS / HEAD, length, 2 * WINDOW + 1], [length * width, width + 1, 1], None)
        };
        let scores = queries.bmm(&keys.transpose(1, 2));
        let _ = band(&scores).g_add_(&queries.matmul(&self.relative_keys.tr()));
        for side in [0, length + WINDOW] {
            let _ = scores.narrow(2, side, WINDOW).fill_(f64::NEG_INFINITY);
        }
        let shares = scores.softmax(-1, Kind::Float);
        (shares.bmm(&values) + band(&shares).matmul(&self.relative_values)).transpose(0, 1).reshape([length, CHANNELS])
    }
}
