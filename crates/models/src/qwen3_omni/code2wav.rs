//! code2wav: a transformer and a stack of causal convolutions that turn codes into samples.
//!
//! Each of the last transposed convolutions drops its first stride of output. Here those rows stay, as zeros, so that
//! a stream's first chunk has the shape of any other; the caller drops [`Code2Wav::lead_in`] samples instead.

use anyhow::Result;
use compute::{Conv, GatedMlp, Heads, History, LayerNorm, Placement, Rotary, Snake, Transformer, Weights};
use tch::{Kind, Tensor};

use super::config::Config;
use super::tower::{Mlp, gelu};

const TAPS: i64 = 7;
const DILATIONS: [i64; 3] = [1, 3, 9];

pub struct Code2Wav {
    embeddings: Tensor,
    /// The row of each group's first code.
    starts: Tensor,
    /// Each MLP has the scales of its layer's two halves.
    transformer: Transformer<(GatedMlp, [Tensor; 2])>,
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

fn causal(conv: &Conv, x: &Tensor, history: &mut History, plus: Option<&Tensor>) -> Tensor {
    match conv.reach() {
        0 => conv.forward_batch(x, plus),
        reach => conv.forward_batch(&history.extend(x, reach), plus),
    }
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
        let x = self.spread.forward_batch(x, None).reshape([batch, -1, width]);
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

    /// `real` is `[batch, output rows, 1]`: zero for the rows before a stream's start, and one for the rest.
    fn forward(&self, x: &Tensor, real: &Tensor, history: &mut History) -> Tensor {
        let spread = causal(&self.spread, &self.snake.forward(x), history, None);
        self.units.iter().fold(spread.reshape([real.size()[0], real.size()[1], -1]) * real, |x, [wide, narrow]| {
            let hidden = causal(&wide.1, &wide.0.forward(&x), history, None);
            x.addcmul(&causal(&narrow.1, &narrow.0.forward(&hidden), history, None), real)
        })
    }
}

impl Code2Wav {
    pub fn load(config: &Config, root: &Weights) -> Result<Self> {
        let (config, weights, placement) = (&config.code2wav_config, root.at("code2wav"), root.placement());
        let (stack, decoder, depth) = (&config.stack, weights.at("decoder"), config.upsample_rates.len());
        let (width, narrowest) = (stack.hidden_size, config.decoder_dim >> depth);
        let scaled_mlp = |layer: &Weights| {
            let scale = |name| layer.at(name).get("scale", &[width]);
            Ok((stack.dense_mlp(layer)?, [scale("self_attn_layer_scale")?, scale("mlp_layer_scale")?]))
        };
        let upsampler = |(index, &stride)| Upsampler::load(&weights.at("upsample").at(index), width, stride);
        let block =
            |(index, &stride)| Block::load(&decoder.at(index + 1).at("block"), config.decoder_dim >> index, stride);
        Ok(Self {
            embeddings: weights.matrix("code_embedding.weight", &[config.num_quantizers * stack.vocab_size, width])?,
            starts: Tensor::arange(config.num_quantizers, (Kind::Int64, placement.device)) * stack.vocab_size,
            transformer: stack.load(&weights.at("pre_transformer"), false, scaled_mlp)?,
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

    /// Takes `[batch, frames, groups]` codes to f32 `[batch, samples]`. `before` counts each stream's earlier frames.
    pub fn forward(&self, codes: &Tensor, before: &Tensor, history: &mut History) -> Tensor {
        let x = self.upsamplers.iter().fold(self.attend(codes, before, history), |x, layer| layer.forward(&x, history));
        let (mut x, mut lead_in) = (causal(&self.first, &x, history, None), 0);
        for block in &self.blocks {
            lead_in = (lead_in + 1) * block.stride;
            let rows = x.size()[1] * block.stride;
            let places =
                before.view([-1, 1]) * (rows / codes.size()[1]) + Tensor::arange(rows, (Kind::Int64, x.device()));
            x = block.forward(&x, &places.ge(lead_in).to_kind(x.kind()).unsqueeze(2), history);
        }
        causal(&self.last.1, &self.last.0.forward(&x), history, None).squeeze_dim(2).to_kind(Kind::Float).clamp(-1, 1)
    }

    fn attend(&self, codes: &Tensor, before: &Tensor, history: &mut History) -> Tensor {
        let (batch, frames, _) = codes.size3().expect("codes are [batch, frames, groups]");
        let embedded = Tensor::embedding(&self.embeddings, &(codes + &self.starts), -1, false, false);
        let mut x = self.placement.activation(&embedded).mean_dim(2, false, None::<Kind>).flatten(0, 1);
        let rotation =
            self.rotary.at(&(before.view([-1, 1]) + Tensor::arange(frames, (Kind::Int64, x.device()))).view(-1));
        for layer in &self.transformer.layers {
            let (Heads { query, kv, dim }, (mlp, scales)) = (layer.attention.heads, &layer.mlp);
            let qkv = layer.attention.qkv.forward_normed(&x, &layer.attention_norm).view([batch * frames, -1, dim]);
            let turned = rotation.apply(&qkv.narrow(1, 0, query + kv));
            let heads = [turned.narrow(1, 0, query), turned.narrow(1, query, kv), qkv.narrow(1, query + kv, kv)];
            let mixed = history.attend(
                heads.map(|heads| heads.unflatten(0, [batch, frames])).each_ref(),
                self.window,
                before,
                None,
            );
            x = x.addcmul(&layer.attention.out.forward(&mixed.reshape([batch * frames, -1])), &scales[0]);
            x = x.addcmul(&mlp.forward(&layer.mlp_norm.forward(&x)), &scales[1]);
        }
        self.transformer.norm.forward(&x).view([batch, frames, -1])
    }
}
