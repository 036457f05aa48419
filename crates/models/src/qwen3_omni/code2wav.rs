//! code2wav: a transformer and a stack of causal convolutions that turn codes into samples.
//!
//! Each of the last transposed convolutions drops its first stride of output. Here those rows stay, and are read as
//! zeros, so that a stream's first chunk has the shape of any other; the caller drops [`Code2Wav::lead_in`] samples instead.

use anyhow::Result;
use compute::{Conv, Fused, History, LayerNorm, Placement, Rotary, Snake, Transformer, Weights, gelu};
use tch::{Kind, Tensor};

use super::config::Config;
use super::tower::Mlp;
use crate::codec_decoder::Codec;

const TAPS: i64 = 7;
const DILATIONS: [i64; 3] = [1, 3, 9];

pub struct Code2Wav {
    embeddings: Tensor,
    /// The row of each group's first code.
    starts: Tensor,
    transformer: Transformer,
    rotary: Rotary,
    window: i64,
    upsamplers: Vec<Upsampler>,
    first: Conv,
    blocks: Vec<Block>,
    last: (Snake, Conv),
    placement: Placement,
}

/// A transposed convolution and a ConvNeXt block.
struct Upsampler {
    spread: Conv,
    /// `[channels, 1, TAPS]`, and a bias.
    depthwise: (Tensor, Tensor),
    norm: LayerNorm,
    mlp: Mlp,
    scale: Tensor,
}

struct Block {
    snake: Snake,
    spread: Conv,
    stride: i64,
    units: Vec<[(Snake, Conv); 2]>,
}

fn snake(weights: &Weights, channels: i64) -> Result<Snake> {
    let exp = |name| weights.get_as(name, &[channels], Kind::Float).map(|log| log.exp());
    let kind = weights.placement().kind();
    Ok(Snake { frequency: exp("alpha")?.to_kind(kind), gain: (exp("beta")? + 1e-9).reciprocal().to_kind(kind) })
}

fn conv(weights: &Weights, shape: [i64; 3], dilation: i64) -> Result<Conv> {
    Ok(Conv::new(&weights.matrix("conv.weight", &shape)?, Some(weights.get("conv.bias", &shape[..1])?), dilation))
}

fn transposed(weights: &Weights, shape: [i64; 3], stride: i64) -> Result<Conv> {
    let (weight, bias) = (weights.matrix("conv.weight", &shape)?, Some(weights.get("conv.bias", &shape[1..2])?));
    Ok(Conv::transposed(&weight, bias, stride))
}

impl Upsampler {
    fn load(weights: &Weights, width: i64, stride: i64) -> Result<Self> {
        let block = weights.at(1);
        Ok(Self {
            spread: transposed(&weights.at(0), [width, width, stride], stride)?,
            depthwise: (block.get("dwconv.conv.weight", &[width, 1, TAPS])?, block.get("dwconv.conv.bias", &[width])?),
            norm: LayerNorm::load(&block.at("norm"), width, 1e-6)?,
            mlp: Mlp::load(&block, ["pwconv1", "pwconv2"], [width, 4 * width, width], gelu)?,
            scale: block.get("gamma", &[width])?,
        })
    }

    fn forward(&self, x: &Tensor, history: &mut History) -> Tensor {
        let ((batch, _, width), (taps, bias)) =
            (x.size3().expect("a stream is [batch, rows, channels]"), &self.depthwise);
        let x = self.spread.forward_batch(x).reshape([batch, -1, width]);
        let windows = history.extend(&x, TAPS - 1).unfold(1, TAPS, 1);
        let mixed = (windows * taps.squeeze_dim(1)).sum_dim_intlist(-1, false, None::<Kind>) + bias;
        x.addcmul(&self.mlp.forward(&self.norm.forward(&mixed)).view_as(&x), &self.scale)
    }
}

impl Block {
    fn load(weights: &Weights, inputs: i64, stride: i64) -> Result<Self> {
        let width = inputs / 2;
        let unit = |(index, dilation)| {
            let unit = weights.at(index);
            Ok([
                (snake(&unit.at("act1"), width)?, conv(&unit.at("conv1"), [width, width, TAPS], dilation)?),
                (snake(&unit.at("act2"), width)?, conv(&unit.at("conv2"), [width, width, 1], 1)?),
            ])
        };
        Ok(Self {
            snake: snake(&weights.at(0), inputs)?,
            spread: transposed(&weights.at(1), [inputs, width, 2 * stride], stride)?,
            stride,
            units: (2..).zip(DILATIONS).map(unit).collect::<Result<_>>()?,
        })
    }

    /// `starts` are where each stream starts, in the rows of `x` and in those of the output.
    fn forward(&self, x: &Tensor, starts: [Option<&Tensor>; 2], history: &mut History) -> Tensor {
        let (batch, rows, _) = x.size3().expect("a stream is [batch, rows, channels]");
        let spread = history.convolve(&self.spread, x, Some(&self.snake), starts[0]);
        self.units.iter().fold(spread.reshape([batch, rows * self.stride, -1]), |x, [wide, narrow]| {
            let hidden = narrow.0.forward(&history.convolve(&wide.1, &x, Some(&wide.0), starts[1])).flatten(0, 1);
            narrow.1.forward(&hidden, Fused { plus: &[&x.flatten(0, 1)], ..Fused::default() }).view_as(&x)
        })
    }
}

impl Code2Wav {
    pub fn load(config: &Config, root: &Weights) -> Result<Self> {
        let (config, weights, placement) = (&config.code2wav_config, root.at("code2wav"), root.placement());
        let (stack, decoder, depth) = (&config.stack, weights.at("decoder"), config.upsample_rates.len());
        let (width, narrowest) = (stack.hidden_size, config.decoder_dim >> depth);
        let scaled_layer = |layer: &Weights| {
            let scale = |name| layer.at(name).get_as("scale", &[width], Kind::Float);
            let scales =
                [("self_attn.o_proj", scale("self_attn_layer_scale")?), ("mlp.down_proj", scale("mlp_layer_scale")?)];
            let layer = layer.scaling(scales);
            stack.shape(false).load(&layer, stack.dense_mlp(&layer)?)
        };
        let upsampler = |(index, &stride)| Upsampler::load(&weights.at("upsample").at(index), width, stride);
        let block =
            |(index, &stride)| Block::load(&decoder.at(index + 1).at("block"), config.decoder_dim >> index, stride);
        Ok(Self {
            embeddings: weights.matrix("code_embedding.weight", &[config.num_quantizers * stack.vocab_size, width])?,
            starts: Tensor::arange(config.num_quantizers, (Kind::Int64, placement.device)) * stack.vocab_size,
            transformer: stack.load(&weights.at("pre_transformer"), scaled_layer)?,
            rotary: stack.rotary(root),
            window: i64::from(stack.sliding_window.unwrap_or(1)) - 1,
            upsamplers: config.upsampling_ratios.iter().enumerate().map(upsampler).collect::<Result<_>>()?,
            first: conv(&decoder.at(0), [config.decoder_dim, width, TAPS], 1)?,
            blocks: config.upsample_rates.iter().enumerate().map(block).collect::<Result<_>>()?,
            last: (snake(&decoder.at(depth + 1), narrowest)?, conv(&decoder.at(depth + 2), [1, narrowest, TAPS], 1)?),
            placement,
        })
    }

    /// The samples at the start of a stream that are no part of it.
    pub fn lead_in(&self) -> i64 {
        self.blocks.iter().fold(0, |rows, block| (rows + 1) * block.stride)
    }

    fn attend(&self, codes: &Tensor, before: &Tensor, history: &mut History) -> Tensor {
        let (batch, frames, _) = codes.size3().expect("codes are [batch, frames, groups]");
        let embedded = Tensor::embedding(&self.embeddings, &(codes + &self.starts), -1, false, false);
        let mut x = self.placement.activation(&embedded).mean_dim(2, false, None::<Kind>).flatten(0, 1);
        let rotation =
            self.rotary.at(&(before.view([-1, 1]) + Tensor::arange(frames, (Kind::Int64, x.device()))).view(-1));
        for layer in &self.transformer.layers {
            let [queries, keys, values] = layer.project(&x).map(|x| x.unflatten(1, [-1, layer.attention.heads.dim]));
            let heads =
                [rotation.apply(&queries), rotation.apply(&keys), values].map(|x| x.unflatten(0, [batch, frames]));
            x = layer.finish(&history.attend(heads.each_ref(), self.window, before, None), &x);
        }
        self.transformer.norm.forward(&x).view([batch, frames, -1])
    }
}

impl Codec for Code2Wav {
    fn forward(&self, codes: &Tensor, before: &Tensor, history: &mut History) -> Tensor {
        let x = self.upsamplers.iter().fold(self.attend(codes, before, history), |x, layer| layer.forward(&x, history));
        let (mut x, mut lead_in, mut starts) = (history.convolve(&self.first, &x, None, None), 0, None);
        for block in &self.blocks {
            lead_in = (lead_in + 1) * block.stride;
            let later = before * (-x.size()[1] * block.stride / codes.size()[1]) + lead_in;
            x = block.forward(&x, [starts.as_ref(), Some(&later)], history);
            starts = Some(later);
        }
        let samples = history.convolve(&self.last.1, &x, Some(&self.last.0), starts.as_ref());
        samples.squeeze_dim(2).to_kind(Kind::Float).clamp(-1, 1)
    }
}
