//! HiFi-GAN, which turns latents into samples.

use std::ops::Range;

use anyhow::Result;
use compute::{Conv, Weights};
use tch::Tensor;

use super::CHANNELS;
use super::signal::{Signal, widen};
use super::voice::{Voice, conv};

/// The samples in a frame.
pub const HOP: i64 = 256;
/// No voice reads more frames than this on either side of those that it decodes.
pub const CONTEXT: i64 = 14;
const LEAK: Option<f32> = Some(0.1);
const BLOCKS: usize = 3;
const POST_TAPS: i64 = 7;
const POST_WIDTH: i64 = 16;

struct Topology {
    channels: i64,
    strides: &'static [i64],
    /// Each residual block's taps, and the dilations of its branches.
    blocks: [(i64, &'static [i64]); BLOCKS],
    /// Whether an undilated convolution follows each dilated one.
    paired: bool,
}

const MEDIUM: Topology =
    Topology { channels: 256, strides: &[8, 8, 4], blocks: [(3, &[1, 2]), (5, &[2, 6]), (7, &[3, 12])], paired: false };
const HIGH: Topology = Topology {
    channels: 512,
    strides: &[8, 8, 2, 2],
    blocks: [(3, &[1, 3, 5]), (7, &[1, 3, 5]), (11, &[1, 3, 5])],
    paired: true,
};

/// Residual branches, each a chain of convolutions.
struct Block(Vec<Vec<Conv>>);

impl Block {
    fn reach(&self) -> i64 {
        self.0.iter().flatten().map(|conv| conv.reach() / 2).sum()
    }

    /// The block's output, added to `sum`.
    fn forward(&self, input: &Signal, wanted: &Range<i64>, sum: Option<Signal>) -> Signal {
        let (mut x, mut reach) = (input.map(Tensor::shallow_clone), self.reach());
        for branch in &self.0 {
            let mut hidden = x.map(Tensor::shallow_clone);
            for (index, conv) in branch.iter().enumerate() {
                reach -= conv.reach() / 2;
                let residual = (index + 1 == branch.len()).then_some(&x);
                let plus: Vec<_> = residual.into_iter().chain(sum.as_ref().filter(|_| reach == 0)).collect();
                hidden = hidden.convolve(conv, &widen(wanted, reach), LEAK, &plus);
            }
            x = hidden;
        }
        x
    }
}

struct Stage {
    upsample: Conv,
    stride: i64,
    blocks: Vec<Block>,
}

impl Stage {
    /// The input rows that the `wanted` output rows depend on.
    fn reads(&self, wanted: &Range<i64>) -> Range<i64> {
        let upsampled = widen(wanted, self.blocks.iter().map(Block::reach).max().unwrap_or(0));
        let latest = |row: i64| (row + self.stride / 2).div_euclid(self.stride);
        latest(upsampled.start) - 1..latest(upsampled.end - 1) + 1
    }

    /// The sum of the blocks. The next layer's weights make it their mean.
    fn forward(&self, x: &Signal, wanted: &Range<i64>) -> Signal {
        let read = self.reads(wanted);
        let read = read.start.max(-1)..read.end.min(x.length + 1);
        let rows = x.convolve_over(&self.upsample, &read, LEAK, &[]);
        let rows = rows.view([rows.size()[0] * self.stride, -1]);
        let x =
            Signal { rows, start: (read.start + 1) * self.stride - self.stride / 2, length: x.length * self.stride };
        self.blocks.iter().fold(None, |sum, block| Some(block.forward(&x, wanted, sum))).unwrap_or(x)
    }
}

pub struct Vocoder {
    pre: Conv,
    stages: Vec<Stage>,
    /// The last convolution has one output, which would fill one vector lane. So its taps are outputs, summed later.
    post: Conv,
}

impl Vocoder {
    pub fn load(voice: &Voice, weights: &Weights) -> Result<Self> {
        let Topology { mut channels, strides, blocks, paired } =
            if voice.audio.quality.as_deref() == Some("high") { HIGH } else { MEDIUM };
        let pre = conv(&weights.at("conv_pre"), [channels, CHANNELS, 7], 1)?;
        let mut stages = Vec::new();
        for (index, &stride) in strides.iter().enumerate() {
            let (up, inputs) = (weights.at("ups").at(index), channels);
            channels /= 2;
            let weight =
                up.get("weight", &[inputs, channels, 2 * stride])? / if index == 0 { 1.0 } else { BLOCKS as f64 };

            let block = |(number, &(taps, dilations)): (usize, &(i64, &[i64]))| {
                let weights = weights.at("resblocks").at(BLOCKS * index + number);
                let branch = |(at, &dilation)| {
                    let chain: &[_] =
                        if paired { &[("convs1", dilation), ("convs2", 1)] } else { &[("convs", dilation)] };
                    chain
                        .iter()
                        .map(|&(name, dilation)| conv(&weights.at(name).at(at), [channels, channels, taps], dilation))
                        .collect()
                };
                dilations.iter().enumerate().map(branch).collect::<Result<_>>().map(Block)
            };
            let upsample = Conv::transposed(&weight, Some(up.get("bias", &[channels])?), stride);
            stages.push(Stage {
                upsample,
                stride,
                blocks: blocks.iter().enumerate().map(block).collect::<Result<_>>()?,
            });
        }
        let post = weights.get("conv_post.weight", &[1, channels, POST_TAPS])? / BLOCKS as f64;
        let post = Conv::new(&post.constant_pad_nd([0, POST_WIDTH - POST_TAPS]).transpose(0, 2), None, 1);
        Ok(Self { pre, stages, post })
    }

    /// The samples of the given frames. `latents` must reach [`CONTEXT`] past them, or to the ends of the phrase.
    pub fn forward(&self, latents: &Signal, frames: &Range<i64>) -> Tensor {
        let last_read = widen(&(frames.start * HOP..frames.end * HOP), POST_TAPS / 2);
        let (mut wanted, mut read) = (Vec::new(), last_read.clone());
        for stage in self.stages.iter().rev() {
            wanted.push(read.clone());
            read = stage.reads(&read);
        }
        let x = latents.convolve(&self.pre, &read, None, &[]);
        let x = self.stages.iter().zip(wanted.iter().rev()).fold(x, |x, (stage, wanted)| stage.forward(&x, wanted));
        let taps = x.convolve_over(&self.post, &last_read, Some(0.01), &[]);
        let tap = |tap| taps.select(1, tap).narrow(0, tap, (frames.end - frames.start) * HOP);
        (1..POST_TAPS).fold(tap(0), |sum, next| sum + tap(next)).tanh()
    }
}
