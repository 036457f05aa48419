//! Frame interpolation with RIFE 4.22.lite. It runs in f32 on every device: bf16 cannot address a pixel of a wide frame.

use anyhow::{Result, ensure};
use compute::{Checkpoint, Weights};
use plane::Fault;
use tch::{Device, Kind, Tensor};

use crate::Spec;
use crate::video::is_clip;

/// Each block's width, and how much it shrinks the frame.
const PYRAMID: [(i64, f64); 4] = [(192, 8.0), (128, 4.0), (64, 2.0), (32, 1.0)];
const MAX_EXPONENT: u32 = 3;
pub(crate) const WEIGHTS: &str = "flownet.pkl";
const SCALES: [f64; 5] = [0.25, 0.5, 1.0, 2.0, 4.0];
const BILINEAR: i64 = 0;
const BORDER: i64 = 1;

pub struct Rife {
    /// Three convolutions, then one that is transposed.
    encoder: Vec<Conv>,
    blocks: Vec<Block>,
    device: Device,
}

/// One request's settings, and the frame that its next chunk follows.
pub struct Interpolation {
    exponent: u32,
    scale: f64,
    last: Option<Tensor>,
}

struct Block {
    down: [Conv; 2],
    residuals: Vec<Conv>,
    up: Conv,
}

struct Conv {
    weight: Tensor,
    bias: Tensor,
}

impl Interpolation {
    /// Multiplies the frame rate by `2^exponent`. Motion is estimated at `scale` times the frames' resolution.
    pub fn new(exponent: u32, scale: f64) -> Result<Self, Fault> {
        if !(1..=MAX_EXPONENT).contains(&exponent) {
            return Err(Fault::invalid(
                "frame_interpolation_exp",
                format!("must be 1 to {MAX_EXPONENT}, got {exponent}"),
            ));
        }
        if !SCALES.contains(&scale) {
            return Err(Fault::invalid("frame_interpolation_scale", format!("must be one of {SCALES:?}, got {scale}")));
        }
        Ok(Self { exponent, scale, last: None })
    }

    /// What the frame rate is multiplied by.
    pub fn factor(&self) -> u32 {
        1 << self.exponent
    }

    /// How many frames a whole clip of `frames` becomes.
    pub fn frames(&self, frames: u32) -> u32 {
        frames.saturating_sub(1) * self.factor() + frames.min(1)
    }
}

impl Rife {
    /// The published file has its tensors under `module.`, beside others that only training uses.
    pub(crate) fn open(spec: &Spec) -> Result<Self> {
        if spec.random_weights {
            return Self::load(&Checkpoint::random(spec.placement).root());
        }
        let path = spec.path.join(WEIGHTS);
        let tensors = compute::read_torch_file(&path)?.into_iter();
        let tensors = tensors.map(|(name, tensor)| (name.trim_start_matches("module.").into(), tensor)).collect();
        Self::load(&Checkpoint::from_tensors(path.display(), tensors, spec.placement).root())
    }

    pub fn load(weights: &Weights) -> Result<Self> {
        let encoder = weights.at("encode");
        let block = |(index, (width, _))| {
            // Two frames, their features and the time; then also the mask, the last block's features and the flow.
            Block::load(&weights.at(format_args!("block{index}")), if index == 0 { 15 } else { 28 }, width)
        };
        Ok(Self {
            encoder: vec![
                Conv::load(&encoder.at("cnn0"), 3, 16)?,
                Conv::load(&encoder.at("cnn1"), 16, 16)?,
                Conv::load(&encoder.at("cnn2"), 16, 16)?,
                Conv::load_transposed(&encoder.at("cnn3"), 16, 4)?,
            ],
            blocks: PYRAMID.into_iter().enumerate().map(block).collect::<Result<_>>()?,
            device: weights.placement().device,
        })
    }

    /// Takes a clip's next frames, `[batch, 3, frames, height, width]` from 0 to 1, and gives them on the model's device,
    /// each after the new frames that lead up to it. Chunks of any size join into the same clip.
    pub fn push(&self, state: &mut Interpolation, chunk: &Tensor) -> Result<Tensor> {
        ensure!(is_clip(&chunk.size(), 1), "cannot interpolate frames of {:?}", chunk.size());
        let mut frames = Vec::new();
        for frame in chunk.to_device_(self.device, Kind::Float, false, false).unbind(2) {
            if let Some(last) = state.last.replace(frame.copy()) {
                ensure!(last.size() == frame.size(), "the frames changed from {:?} to {:?}", last.size(), frame.size());
                self.bisect([&last, &frame], state.exponent, state.scale, &mut frames);
            }
            frames.push(frame);
        }
        Ok(Tensor::stack(&frames, 2))
    }

    fn bisect(&self, [before, after]: [&Tensor; 2], depth: u32, scale: f64, frames: &mut Vec<Tensor>) {
        if depth > 0 {
            let middle = self.middle([before, after], scale);
            self.bisect([before, &middle], depth - 1, scale, frames);
            frames.push(middle.shallow_clone());
            self.bisect([&middle, after], depth - 1, scale, frames);
        }
    }

    fn middle(&self, ends: [&Tensor; 2], scale: f64) -> Tensor {
        let (_, _, height, width) = ends[0].size4().expect("a frame has four axes");
        // The coarsest block works at 1/32 of the scaled frame.
        let multiple = (32.0 / scale.min(1.0)) as i64;
        let padding = [0, (-width).rem_euclid(multiple), 0, (-height).rem_euclid(multiple)];
        let frames = ends.map(|frame| frame.constant_pad_nd(padding));
        let features = frames.each_ref().map(|frame| self.encode(frame));
        let time = frames[0].narrow(1, 0, 1).full_like(0.5);

        let input = Tensor::cat(&[&frames[0], &frames[1], &features[0], &features[1], &time], 1);
        let (mut flow, mut hints) = self.blocks[0].forward(&input, None, PYRAMID[0].1 / scale);
        for (block, (_, shrink)) in self.blocks.iter().zip(PYRAMID).skip(1) {
            let ([a, b], [c, d]) = (warp(&frames, &flow), warp(&features, &flow));
            let input = Tensor::cat(&[&a, &b, &c, &d, &time, &hints], 1);
            let refined = block.forward(&input, Some(&flow), shrink / scale);
            (flow, hints) = (flow + refined.0, refined.1);
        }
        let [before, after] = warp(&frames, &flow);
        after.lerp_tensor(&before, &hints.narrow(1, 0, 1).sigmoid()).narrow(2, 0, height).narrow(3, 0, width)
    }

    fn encode(&self, frame: &Tensor) -> Tensor {
        let hidden = self
            .encoder
            .iter()
            .zip([2, 1, 1])
            .fold(frame.shallow_clone(), |x, (conv, stride)| leaky(conv.forward(&x, stride)));
        self.encoder[3].double(&hidden)
    }
}

impl Block {
    fn load(weights: &Weights, inputs: i64, width: i64) -> Result<Self> {
        let residual = |index| -> Result<_> {
            let weights = weights.at("convblock").at(index);
            let Conv { weight, bias } = Conv::load(&weights.at("conv"), width, width)?;
            let gain = weights.get_as("beta", &[1, width, 1, 1], Kind::Float)?;
            Ok(Conv { weight: weight * gain.transpose(0, 1), bias: bias * gain.view([width]) })
        };
        Ok(Self {
            down: [
                Conv::load(&weights.at("conv0.0.0"), inputs, width / 2)?,
                Conv::load(&weights.at("conv0.1.0"), width / 2, width)?,
            ],
            residuals: (0..8).map(residual).collect::<Result<_>>()?,
            up: Conv::load_transposed(&weights.at("lastconv.0"), width, 4 * 13)?,
        })
    }

    /// Gives a change to the flow towards both ends, and hints: the blending mask, then features for the next block.
    fn forward(&self, x: &Tensor, flow: Option<&Tensor>, shrink: f64) -> (Tensor, Tensor) {
        let mut x = resize(x, 1.0 / shrink);
        if let Some(flow) = flow {
            x = Tensor::cat(&[x, resize(flow, 1.0 / shrink) / shrink], 1);
        }
        x = self.down.iter().fold(x, |x, conv| leaky(conv.forward(&x, 2)));
        x = self.residuals.iter().fold(x, |x, conv| leaky(conv.forward(&x, 1) + x));
        let output = resize(&self.up.double(&x).pixel_shuffle(2), shrink);
        (output.narrow(1, 0, 4) * shrink, output.narrow(1, 4, 9))
    }
}

impl Conv {
    fn load(weights: &Weights, inputs: i64, outputs: i64) -> Result<Self> {
        Self::with_shape(weights, [outputs, inputs, 3, 3], outputs)
    }

    fn load_transposed(weights: &Weights, inputs: i64, outputs: i64) -> Result<Self> {
        Self::with_shape(weights, [inputs, outputs, 4, 4], outputs)
    }

    fn with_shape(weights: &Weights, shape: [i64; 4], outputs: i64) -> Result<Self> {
        let weight = weights.get_as("weight", &shape, Kind::Float)?;
        Ok(Self { weight, bias: weights.get_as("bias", &[outputs], Kind::Float)? })
    }

    fn forward(&self, x: &Tensor, stride: i64) -> Tensor {
        x.conv2d(&self.weight, Some(&self.bias), stride, 1, 1, 1)
    }

    fn double(&self, x: &Tensor) -> Tensor {
        x.conv_transpose2d(&self.weight, Some(&self.bias), 2, 1, 0, 1, 1)
    }
}

fn leaky(x: Tensor) -> Tensor {
    x.maximum(&(&x * 0.2))
}

fn resize(x: &Tensor, factor: f64) -> Tensor {
    x.upsample_bilinear2d([2, 3].map(|axis| (x.size()[axis] as f64 * factor) as i64), false, None, None)
}

/// Samples each of a pair where its two channels of `flow`, in pixels across and down, point to.
fn warp(pair: &[Tensor; 2], flow: &Tensor) -> [Tensor; 2] {
    let (_, _, height, width) = flow.size4().expect("a flow has four axes");
    let places = |channel: usize, size: i64, shape: [i64; 2]| {
        let even = Tensor::linspace(-1.0, 1.0, size, (Kind::Float, flow.device())).view(shape);
        even + flow.select(1, channel as i64) / ((size - 1) as f64 / 2.0)
    };
    [0, 1].map(|end| {
        let grid = Tensor::stack(&[places(2 * end, width, [1, -1]), places(2 * end + 1, height, [-1, 1])], 3);
        pair[end].grid_sampler(&grid, BILINEAR, BORDER, true)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use compute::{Noise, Placement};

    use super::*;
    use crate::files::reference;
    use crate::wan::testing::distance;

    fn run(rife: &Rife, mut state: Interpolation, clip: &Tensor, chunk: i64) -> Tensor {
        tch::set_num_threads(1);
        let chunks: Vec<_> = clip.split(chunk, 2).iter().map(|chunk| rife.push(&mut state, chunk).unwrap()).collect();
        Tensor::cat(&chunks, 2)
    }

    #[test]
    fn chunks_of_any_size_join_into_a_clip_that_keeps_its_frames() {
        let rife = Rife::load(&Checkpoint::random(Placement::CPU).root()).unwrap();
        let (clip, state) =
            (Noise::new(0).normal(&[1, 3, 3, 16, 48]).sigmoid(), || Interpolation::new(2, 0.5).unwrap());
        let whole = run(&rife, state(), &clip, 3);
        assert_eq!((whole.size()[2], state().frames(3)), (9, 9));
        assert!(whole.slice(2, 0, None, 4).equal(&clip));
        assert!([1, 2].iter().all(|&chunk| run(&rife, state(), &clip, chunk).equal(&whole)));
    }

    #[test]
    fn a_bad_setting_is_refused_by_name() {
        for (exponent, scale, param) in
            [(0, 1.0, "_exp`"), (40, 1.0, "_exp`"), (1, 0.3, "_scale`"), (1, f64::NAN, "_scale`")]
        {
            assert!(Interpolation::new(exponent, scale).err().unwrap().message.contains(param));
        }
    }

    /// `scripts/rife_reference.py` writes the set.
    #[test]
    fn random_weights_give_what_vllm_omni_gives() {
        let Some(folder) = reference("fixtures/rife") else { return };
        let checkpoint = Checkpoint::open(&folder, "flownet", Placement::CPU).unwrap();
        let rife = Rife::load(&checkpoint.root()).unwrap();
        checkpoint.check_all_used(|_| true).unwrap();
        let cases: HashMap<_, _> =
            Tensor::read_safetensors(folder.join("cases.safetensors")).unwrap().into_iter().collect();
        for (exponent, scale) in [(1, 1.0), (2, 1.0), (1, 0.5), (3, 2.0)] {
            let actual = run(&rife, Interpolation::new(exponent, scale).unwrap(), &cases["clip"], 2);
            let error = distance(&actual, &cases[&format!("exp {exponent}, scale {scale:?}")]);
            println!("exp {exponent}, scale {scale}: off by {error:e}");
            assert!(error < 1e-4, "exp {exponent}, scale {scale}: off by {error:e}");
        }
    }
}
