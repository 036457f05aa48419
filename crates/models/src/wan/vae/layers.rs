//! The decoder's layers. Activations are `[frames, height, width, channels]`, the order that cuDNN is fastest in.

use std::collections::VecDeque;

use anyhow::Result;
use compute::Weights;
use tch::Tensor;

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
    fn extend(&mut self, x: &Tensor) -> Tensor {
        let extended = match self.started {
            true => Tensor::cat(&[&self.tails.pop_front().expect("each convolution left a tail"), x], 0),
            false => x.constant_pad_nd([0, 0, 0, 0, 0, 0, TAIL, 0]),
        };
        // A view would keep all the frames alive.
        self.tails.push_back(extended.narrow(0, x.size()[0], TAIL).copy());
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
        Ok(Self { weight, bias: weights.get("bias", &[outputs])? })
    }

    pub fn forward(&self, x: &Tensor, past: &mut Past) -> Tensor {
        let (_, _, frames, height, width) = self.weight.size5().expect("a kernel has three axes");
        let x = if frames > 1 { past.extend(x) } else { x.shallow_clone() };
        let x = x.unsqueeze(0).permute([0, 4, 1, 2, 3]);
        let output = x.conv3d(&self.weight, Some(&self.bias), 1, [0, height / 2, width / 2], 1, 1);
        output.permute([0, 2, 3, 4, 1]).get(0).contiguous()
    }
}

pub struct Norm(Tensor);

impl Norm {
    pub fn load(weights: &Weights, width: i64, axes: &[i64]) -> Result<Self> {
        Ok(Self(weights.get("gamma", &[&[width], axes].concat())?.flatten(0, -1)))
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        // The model has no epsilon, only a floor against dividing by zero.
        x.rms_norm(self.0.size(), Some(&self.0), 1e-24)
    }

    pub fn then_silu(&self, x: &Tensor) -> Tensor {
        self.forward(x).silu_()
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

    pub fn forward(&self, x: &Tensor, past: &mut Past) -> Tensor {
        let update =
            self.layers.iter().fold(x.shallow_clone(), |x, (norm, conv)| conv.forward(&norm.then_silu(&x), past));
        update + self.shortcut.as_ref().map_or_else(|| x.shallow_clone(), |conv| conv.forward(x, past))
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

    pub fn forward(&self, x: &Tensor, past: &mut Past) -> Tensor {
        let qkv = self.qkv.forward(&self.norm.forward(x), past).flatten(1, 2).unsqueeze(1).chunk(3, 3);
        let mixed =
            Tensor::scaled_dot_product_attention(&qkv[0], &qkv[1], &qkv[2], None::<Tensor>, 0.0, false, None, false);
        x + self.out.forward(&mixed.reshape_as(x), past)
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

    pub fn forward(&self, x: &Tensor, past: &mut Past) -> Tensor {
        let (_, height, width, channels) = x.size4().expect("activations have four axes");
        let frames = match &self.time {
            Some(conv) if past.started => conv.forward(x, past).unflatten(3, [2, channels]).permute([0, 3, 1, 2, 4]),
            // The first frame passes by the convolution, and stays out of its past.
            Some(_) => {
                drop(past.extend(&x.zeros_like()));
                x.unsqueeze(1)
            }
            None => x.unsqueeze(1),
        };
        let doubled = frames.unsqueeze(3).unsqueeze(5).expand([-1, -1, height, 2, width, 2, channels], false);
        self.space.forward(&doubled.reshape([-1, 2 * height, 2 * width, channels]), past)
    }

    /// Wan 2.2's weightless path around a level: the channels of its input `x`, repeated and spread over the new
    /// frames and pixels to the shape of `output`.
    pub fn shortcut(&self, x: &Tensor, output: &Tensor) -> Tensor {
        let (frames, height, width, inputs) = x.size4().expect("activations have four axes");
        let (kept, outputs, time) = (output.size()[0], output.size()[3], 1 + i64::from(self.time.is_some()));
        let repeated = x.unsqueeze(4).expand([-1, -1, -1, -1, outputs * time * 4 / inputs], false);
        let spread = repeated.reshape([frames, height, width, outputs, time, 2, 2]).permute([0, 4, 1, 5, 2, 6, 3]);
        spread.reshape([frames * time, 2 * height, 2 * width, outputs]).narrow(0, frames * time - kept, kept)
    }
}
