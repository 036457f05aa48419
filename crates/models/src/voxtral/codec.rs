//! The codec's decoder: causal convolutions and windowed attention, from codes to samples.

use anyhow::Result;
use compute::{Conv, History, Layer, Placement, RmsNorm, Weights};
use tch::{Kind, Tensor};

use super::config::{CodecConfig, Config};
use super::layer;

pub struct Codec {
    /// The semantic codes' latents.
    codebook: Tensor,
    levels: i64,
    stages: Vec<Stage>,
    output: Conv,
    /// f32: ALiBi's slope for each head.
    slopes: Tensor,
    placement: Placement,
}

struct Stage {
    /// Transposed, in all but the first stage.
    conv: Conv,
    stride: i64,
    window: i64,
    blocks: Vec<Block>,
}

struct Block {
    layer: Layer,
    /// Each spans all the heads.
    query_norm: RmsNorm,
    key_norm: RmsNorm,
}

impl Codec {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (codec, codebooks, placement) = (&config.codec, config.codebooks, weights.placement());
        let (dim, blocks) = (codec.shape.dim, weights.at("decoder_blocks"));
        let mut stages = Vec::new();
        for (index, stage) in codec.stages.iter().enumerate() {
            let inputs = if index == 0 { codec.semantic_dim + codebooks.acoustic_count } else { dim };
            let weight = normed_weight(&blocks.at(2 * index), [dim, inputs, stage.kernel])?;
            let missing_taps = (-stage.kernel).rem_euclid(stage.stride);
            let layers = blocks.at(2 * index + 1).at("layers");
            stages.push(Stage {
                conv: match index {
                    0 => Conv::new(&weight, None, 1),
                    _ => Conv::transposed(&weight.constant_pad_nd([0, missing_taps]), None, stage.stride),
                },
                stride: stage.stride,
                window: stage.window,
                blocks: (0..stage.layers).map(|index| Block::load(codec, &layers.at(index))).collect::<Result<_>>()?,
            });
        }
        let quantizer = weights.at("quantizer.semantic_codebook");
        let sums = quantizer.get_as("embedding_sum", &[codebooks.semantic_size, codec.semantic_dim], Kind::Float)?;
        let usage = quantizer.get_as("cluster_usage", &[codebooks.semantic_size], Kind::Float)?;
        let output = normed_weight(&weights.at("output_proj"), [codec.patch_size, dim, codec.patch_kernel])?;
        Ok(Self {
            codebook: sums / usage.clamp_min(1e-5).unsqueeze(1),
            levels: codebooks.acoustic_size,
            stages,
            output: Conv::new(&output, None, 1),
            slopes: Tensor::from_slice(&alibi_slopes(codec.shape.heads.query)).to(placement.device),
            placement,
        })
    }

    fn latents(&self, codes: &Tensor) -> Tensor {
        let semantic = Tensor::embedding(&self.codebook, &codes.select(2, 0), -1, false, false);
        let acoustic = codes.slice(2, 1, None, 1).to_kind(Kind::Float) * (2.0 / (self.levels - 1) as f64) - 1.0;
        self.placement.activation(&Tensor::cat(&[semantic, acoustic], 2))
    }
}

impl crate::codec_decoder::Codec for Codec {
    fn forward(&self, codes: &Tensor, before: &Tensor, history: &mut History) -> Tensor {
        let (batch, mut x, mut before) = (codes.size()[0], self.latents(codes), before.shallow_clone());
        for (index, Stage { conv, stride, window, blocks }) in self.stages.iter().enumerate() {
            let mut extended = history.extend(&x, conv.reach());
            if index == 0 {
                extended = pad_start(&extended, conv.reach(), &before, |place| place.clamp_min(0));
            }
            let upsampled = conv.forward_batch(&extended);
            let mut rows = upsampled.reshape([batch * x.size()[1] * stride, -1]);
            before = &before * *stride;
            for Block { layer, query_norm, key_norm } in blocks {
                let [queries, keys, values] = layer.project(&rows);
                let heads = [query_norm.forward(&queries), key_norm.forward(&keys), values]
                    .map(|x| x.unflatten(1, [-1, layer.attention.heads.dim]).unflatten(0, [batch, -1]));
                let mixed = history.attend(heads.each_ref(), *window, &before, Some(&self.slopes));
                rows = layer.finish(&mixed, &rows);
            }
            x = rows.unflatten(0, [batch, -1]);
        }
        let reach = self.output.reach();
        let extended = pad_start(&history.extend(&x, reach), reach, &before, Tensor::abs);
        self.output.forward_batch(&extended).flatten(1, 2).to_kind(Kind::Float)
    }
}

impl Block {
    fn load(codec: &CodecConfig, weights: &Weights) -> Result<Self> {
        let (shape, attention) = (codec.shape, weights.at("attention"));
        let scale = |name| weights.get_as(name, &[shape.dim], Kind::Float);
        let scaled =
            weights.scaling([("attention.wo", scale("attention_scale")?), ("feed_forward.w2", scale("ffn_scale")?)]);
        let norm = |name, heads: i64| RmsNorm::load(&attention.at(name), heads * shape.heads.dim, codec.qk_norm_eps);
        Ok(Self {
            layer: layer::load(&scaled, shape, |matrix| matrix)?,
            query_norm: norm("q_norm", shape.heads.query)?,
            key_norm: norm("k_norm", shape.heads.kv)?,
        })
    }
}

/// Undoes torch's weight norm: a gain and a direction for each index of the first axis.
fn normed_weight(weights: &Weights, shape: [i64; 3]) -> Result<Tensor> {
    let parts = weights.at("conv.parametrizations.weight");
    let gain = parts.get_as("original0", &[shape[0], 1, 1], Kind::Float)?;
    let direction = parts.get_as("original1", &shape, Kind::Float)?;
    let length = direction.square().sum_dim_intlist(&[1, 2][..], true, None).sqrt();
    Ok((direction * (gain / length)).to_kind(weights.placement().kind()))
}

/// Fills the rows that lie before the start of a stream. `source` takes a row's place in its stream to the place that
/// stands in for it. `extended` has `reach` old rows in front, and its new rows begin at the places `before`.
fn pad_start(extended: &Tensor, reach: i64, before: &Tensor, source: impl Fn(&Tensor) -> Tensor) -> Tensor {
    let first = before.view([-1, 1, 1]) - reach;
    let places = Tensor::arange(extended.size()[1], (Kind::Int64, extended.device())).unsqueeze(1) + &first;
    extended.gather(1, &(source(&places) - first).expand_as(extended), false)
}

/// Heads past the largest power of two take every other slope of the next one.
fn alibi_slopes(heads: i64) -> Vec<f32> {
    let series = |count: i32| (0..count).map(move |head| (-8.0 * f64::from(head) / f64::from(count)).exp2() as f32);
    let whole = 1 << heads.ilog2();
    series(whole).chain(series(2 * whole).step_by(2)).take(heads as usize).collect()
}
