//! The decoder's layers. Activations are `[frames, height, width, channels]`, the order that cuDNN is fastest in.

use std::collections::VecDeque;

use anyhow::Result;
use compute::{RowNorm, Sum, Then, Weights};
use tch::{Kind, Tensor};

/// The earlier frames that a causal convolution reads.
pub const TAIL: i64 = 2;
pub const CUBE: &[i64] = &[3, 3, 3];
pub const POINT: &[i64] = &[1, 1, 1];

/// The last input frames of every causal convolution, in the order that they run.
#[derive(Default)]
pub struct Past {
    pub tails: VecDeque<Tensor>,
    /// False during the first latent frame, when every tail is zeros.
    pub started: bool,
}

impl Past {
    /// The next convolution's tail, and then frames of this size, which `write` fills in.
    fn extend(&mut self, mut size: Vec<i64>, like: &Tensor, write: impl FnOnce(&mut Tensor)) -> Tensor {
        let frames = size[0];
        size[0] += TAIL;
        let extended = Tensor::empty(size, (like.kind(), like.device()));
        let mut tail = match self.started {
            true => self.tails.pop_front().expect("each convolution left a tail"),
            false => extended.narrow(0, 0, TAIL).zeros_like(),
        };
        extended.narrow(0, 0, TAIL).copy_(&tail);
        write(&mut extended.narrow(0, TAIL, frames));
        // A view would keep all the frames alive.
        tail.copy_(&extended.narrow(0, frames, TAIL));
        self.tails.push_back(tail);
        extended
    }
}

/// Causal in time, and padded in space to keep the size.
pub struct Conv {
    weight: Tensor,
    bias: Tensor,
}

impl Conv {
    /// A kernel of two axes sees one frame at a time.
    pub fn load(weights: &Weights, inputs: i64, outputs: i64, kernel: &[i64]) -> Result<Self> {
        let weight = weights.get("weight", &[&[outputs, inputs], kernel].concat())?;
        let weight = if kernel.len() == 2 { weight.unsqueeze(2) } else { weight };
        let weight = weight.permute([0, 2, 3, 4, 1]).contiguous().permute([0, 4, 1, 2, 3]);
        Ok(Self { weight, bias: weights.get_as("bias", &[outputs], Kind::Float)? })
    }

    pub fn forward(&self, x: &Tensor, past: &mut Past) -> Sum {
        match self.weight.size()[2] {
            1 => self.convolve(x),
            _ => self.convolve(&past.extend(x.size(), x, |frames| frames.copy_(x))),
        }
    }

    /// A norm and SiLU come first. The kernel must span frames.
    pub fn forward_activated(&self, norm: &Norm, x: &mut Sum, past: &mut Past) -> Sum {
        self.convolve(&past.extend(x.size(), &self.weight, |frames| x.norm_into(norm.then(Then::Silu), frames)))
    }

    fn convolve(&self, x: &Tensor) -> Sum {
        let (_, _, _, height, width) = self.weight.size5().expect("a kernel has three axes");
        let x = x.unsqueeze(0).permute([0, 4, 1, 2, 3]);
        let output = x.conv3d(&self.weight, None::<Tensor>, 1, [0, height / 2, width / 2], 1, 1);
        Sum::biased(output.permute([0, 2, 3, 4, 1]).get(0).contiguous(), &self.bias)
    }
}

pub struct Norm(Tensor);

impl Norm {
    pub fn load(weights: &Weights, width: i64, axes: &[i64]) -> Result<Self> {
        Ok(Self(weights.get_as("gamma", &[&[width], axes].concat(), Kind::Float)?.flatten(0, -1)))
    }

    fn then<'a>(&'a self, then: Then<'a>) -> RowNorm<'a> {
        // The model has no epsilon, only a floor against dividing by zero.
        RowNorm { scale: &self.0, shift: None, epsilon: 1e-24, then }
    }
}

pub struct Residual {
    layers: [(Norm, Conv); 2],
    shortcut: Option<Conv>,
}

impl Residual {
    pub fn load(weights: &Weights, inputs: i64, outputs: i64) -> Result<Self> {
        let layer = |norm: &str, conv: &str, inputs| -> Result<_> {
            Ok((Norm::load(&weights.at(norm), inputs, POINT)?, Conv::load(&weights.at(conv), inputs, outputs, CUBE)?))
        };
        let shortcut = (inputs != outputs).then(|| Conv::load(&weights.at("conv_shortcut"), inputs, outputs, POINT));
        let layers = [layer("norm1", "conv1", inputs)?, layer("norm2", "conv2", outputs)?];
        Ok(Self { layers, shortcut: shortcut.transpose()? })
    }

    pub fn forward(&self, mut x: Sum, past: &mut Past) -> Sum {
        let [(first_norm, first), (second_norm, second)] = &self.layers;
        let mut output =
            second.forward_activated(second_norm, &mut first.forward_activated(first_norm, &mut x, past), past);
        if let Some(conv) = &self.shortcut {
            x = conv.forward(x.value(), past);
        }
        output.add(x.value().shallow_clone(), None);
        output
    }
}

/// One head, within a frame.
pub struct Attention {
    norm: Norm,
    qkv: Conv,
    out: Conv,
}

impl Attention {
    pub fn load(weights: &Weights, width: i64) -> Result<Self> {
        Ok(Self {
            norm: Norm::load(&weights.at("norm"), width, &[1, 1])?,
            qkv: Conv::load(&weights.at("to_qkv"), width, 3 * width, &[1, 1])?,
            out: Conv::load(&weights.at("proj"), width, width, &[1, 1])?,
        })
    }

    pub fn forward(&self, mut x: Sum, past: &mut Past) -> Sum {
        let normed = x.norm(self.norm.then(Then::Nothing));
        let qkv = self.qkv.forward(&normed, past).value().flatten(1, 2).unsqueeze(1).chunk(3, 3);
        let mixed =
            Tensor::scaled_dot_product_attention(&qkv[0], &qkv[1], &qkv[2], None::<Tensor>, 0.0, false, None, false);
        let mut output = self.out.forward(&mixed.reshape_as(&normed), past);
        output.add(x.value().shallow_clone(), None);
        output
    }
}

/// Doubles the height and the width, and with `time` the frames after the clip's first.
pub struct Upsampler {
    time: Option<Conv>,
    space: Conv,
}

impl Upsampler {
    pub fn load(weights: &Weights, inputs: i64, outputs: i64, doubles_time: bool) -> Result<Self> {
        let time = doubles_time.then(|| Conv::load(&weights.at("time_conv"), inputs, 2 * inputs, &[3, 1, 1]));
        Ok(Self { time: time.transpose()?, space: Conv::load(&weights.at("resample.1"), inputs, outputs, &[3, 3])? })
    }

    pub fn forward(&self, x: &Tensor, past: &mut Past) -> Sum {
        let (_, height, width, channels) = x.size4().expect("activations have four axes");
        let frames = match &self.time {
            Some(conv) if past.started => {
                conv.forward(x, past).value().unflatten(3, [2, channels]).permute([0, 3, 1, 2, 4])
            }
            // The first frame passes by the convolution, and stays out of its past.
            Some(_) => {
                drop(past.extend(x.size(), x, |frames| drop(frames.zero_())));
                x.unsqueeze(1)
            }
            None => x.unsqueeze(1),
        };
        let doubled = frames.unsqueeze(3).unsqueeze(5).expand([-1, -1, height, 2, width, 2, channels], false);
        self.space.forward(&doubled.reshape([-1, 2 * height, 2 * width, channels]), past)
    }

    /// Wan 2.2's weightless path around a level: the channels of its input `x`, repeated and spread over the new
    /// frames and pixels to the size `output`.
    pub fn shortcut(&self, x: &Tensor, output: &[i64]) -> Tensor {
        let (frames, height, width, inputs) = x.size4().expect("activations have four axes");
        let (kept, outputs, time) = (output[0], output[3], 1 + i64::from(self.time.is_some()));
        let repeated = x.unsqueeze(4).expand([-1, -1, -1, -1, outputs * time * 4 / inputs], false);
        let spread = repeated.reshape([frames, height, width, outputs, time, 2, 2]).permute([0, 4, 1, 5, 2, 6, 3]);
        spread
            .reshape([frames * time, 2 * height, 2 * width, outputs])
            .narrow(0, frames * time - kept, kept)
            .contiguous()
    }
}
