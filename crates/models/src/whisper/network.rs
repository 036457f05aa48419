//! The architecture, under the checkpoint's names.

use anyhow::Result;
use compute::{
    Attention, Conv, CrossAttention, Encoded, Fused, Heads, KvCache, LayerNorm, Layout, Linear, Placement, Rotary,
    Weights, attend_to_all, gelu,
};
use serde::Deserialize;
use tch::{Kind, Tensor};

use super::WINDOW;
use crate::mel::Mel;

const FFT: i64 = 400;
const HOP: i64 = 160;
/// The encoder's rows: one for every two frames of a window.
const POSITIONS: i64 = WINDOW as i64 / HOP / 2;

#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: u32,
    pub decoder_start_token_id: u32,
    pub eos_token_id: u32,
    pub max_target_positions: u32,
    d_model: i64,
    num_mel_bins: i64,
    encoder_layers: usize,
    encoder_attention_heads: i64,
    encoder_ffn_dim: i64,
    decoder_layers: usize,
    decoder_attention_heads: i64,
    decoder_ffn_dim: i64,
}

impl Config {
    /// The keys and values of one token.
    pub fn cache_values(&self) -> i64 {
        2 * self.decoder_layers as i64 * self.d_model
    }
}

/// What the layers of both halves have.
struct Layer {
    attention_norm: LayerNorm,
    attention: Attention,
    mlp_norm: LayerNorm,
    up: Linear,
    down: Linear,
}

fn norm(weights: &Weights, name: &str, width: i64) -> Result<LayerNorm> {
    LayerNorm::load(&weights.at(name), width, 1e-5)
}

impl Layer {
    fn load(weights: &Weights, width: i64, heads: i64, inner: i64) -> Result<Self> {
        let attention = weights.at("self_attn");
        let matrices = ["q_proj", "k_proj", "v_proj"].map(|name| attention.at(name).matrix("weight", &[width, width]));
        let matrix = Tensor::cat(&matrices.into_iter().collect::<Result<Vec<_>>>()?, 0);
        let (query, value) = (attention.get("q_proj.bias", &[width])?, attention.get("v_proj.bias", &[width])?);
        Ok(Self {
            attention_norm: norm(weights, "self_attn_layer_norm", width)?,
            attention: Attention {
                heads: Heads { query: heads, kv: heads, dim: width / heads },
                qkv: Linear::new(&matrix, Some(Tensor::cat(&[&query, &query.zeros_like(), &value], 0))),
                head_norms: None,
                out: Linear::load(&attention, &[("out_proj", width)], width, true)?,
            },
            mlp_norm: norm(weights, "final_layer_norm", width)?,
            up: Linear::load(weights, &[("fc1", inner)], width, true)?,
            down: Linear::load(weights, &[("fc2", width)], inner, true)?,
        })
    }

    fn add_mlp(&self, x: &Tensor) -> Tensor {
        self.down.forward_plus(&gelu(&self.up.forward(&self.mlp_norm.forward(x))), x)
    }
}

pub struct Encoder {
    mel: Mel,
    first: Conv,
    /// A convolution with a stride of 2. It reads its three taps as one row.
    second: Linear,
    positions: Tensor,
    layers: Vec<Layer>,
    norm: LayerNorm,
    placement: Placement,
}

impl Encoder {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (width, bins, layers) = (config.d_model, config.num_mel_bins, weights.at("layers"));
        let layer = |at| Layer::load(&layers.at(at), width, config.encoder_attention_heads, config.encoder_ffn_dim);
        let [first_bias, second_bias] = ["conv1.bias", "conv2.bias"].map(|name| weights.get(name, &[width]));
        let second = weights.matrix("conv2.weight", &[width, width, 3])?.transpose(1, 2).flatten(1, 2);
        Ok(Self {
            mel: Mel::new(bins, FFT, HOP),
            first: Conv::new(&weights.matrix("conv1.weight", &[width, bins, 3])?, Some(first_bias?), 1),
            second: Linear::new(&second, Some(second_bias?)),
            positions: weights.get("embed_positions.weight", &[POSITIONS, width])?,
            layers: (0..config.encoder_layers).map(layer).collect::<Result<_>>()?,
            norm: norm(weights, "layer_norm", width)?,
            placement: weights.placement(),
        })
    }

    /// Takes up to a window of samples.
    pub fn forward(&self, samples: &[f32]) -> Encoded {
        let mel = self.mel.spectrum(&Tensor::from_slice(samples), WINDOW as i64).tr().contiguous();
        // The extra row in front becomes the second convolution's padding.
        let x = gelu(&self.first.forward(&self.placement.activation(&mel), Fused { pad: (2, 1), ..Fused::default() }));
        let (width, _) = (x.size()[1], x.get(0).zero_());
        let taps = x.as_strided([POSITIONS, 3 * width], [2 * width, 1], None);
        let x = self.layers.iter().fold(gelu(&self.second.forward(&taps)) + &self.positions, |x, layer| {
            let Attention { heads, qkv, out, .. } = &layer.attention;
            let mixed = attend_to_all(&qkv.forward(&layer.attention_norm.forward(&x)), heads.query);
            layer.add_mlp(&out.forward_plus(&mixed, &x))
        });
        Encoded::new(&self.norm.forward(&x))
    }
}

pub struct Decoder {
    embeddings: Tensor,
    positions: Tensor,
    /// It turns nothing, as positions are added to the embeddings.
    rotary: Rotary,
    layers: Vec<(Layer, LayerNorm, CrossAttention)>,
    norm: LayerNorm,
    head: Linear,
    placement: Placement,
}

impl Decoder {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (width, heads, placement) = (config.d_model, config.decoder_attention_heads, weights.placement());
        let layer = |index| {
            let layer = weights.at("layers").at(index);
            Ok((
                Layer::load(&layer, width, heads, config.decoder_ffn_dim)?,
                norm(&layer, "encoder_attn_layer_norm", width)?,
                CrossAttention::load(&layer.at("encoder_attn"), width, heads)?,
            ))
        };
        let embeddings = weights.matrix("embed_tokens.weight", &[config.vocab_size.into(), width])?;
        Ok(Self {
            head: Linear::new(&embeddings, None),
            embeddings,
            positions: weights.get("embed_positions.weight", &[config.max_target_positions.into(), width])?,
            rotary: Rotary { frequencies: Tensor::zeros([width / heads / 2], (Kind::Float, placement.device)) },
            layers: (0..config.decoder_layers).map(layer).collect::<Result<_>>()?,
            norm: norm(weights, "layer_norm", width)?,
            placement,
        })
    }

    pub fn new_cache(&self, tokens: usize) -> Result<KvCache> {
        KvCache::new(self.layers.len(), self.layers[0].0.attention.heads, tokens, self.placement)
    }

    /// The logits of the layout's outputs. Each of `runs` is a count of its rows, and the window that they listen to.
    pub fn forward(&self, tokens: &Tensor, runs: &[(i64, &Encoded)], layout: &Layout, cache: &KvCache) -> Tensor {
        let (positions, embedded) = (layout.positions(), self.embeddings.index_select(0, tokens));
        let (x, rotation) = (self.positions.index_select(0, &positions) + embedded, self.rotary.at(&positions));
        let x = self.layers.iter().enumerate().fold(x, |x, (index, (layer, cross_norm, cross))| {
            let normed = layer.attention_norm.forward(&x);
            let x = layer.attention.forward_plus(&normed, &rotation, layout, (cache, index), &x);
            layer.add_mlp(&cross.forward_plus(&cross_norm.forward(&x), runs, &x))
        });
        self.head.forward(&self.norm.forward(&layout.output_rows(&x).narrow(0, 0, layout.outputs() as i64)))
    }
}
