//! The stochastic duration predictor: spline flows that turn noise into each symbol's frames.

use anyhow::Result;
use compute::{Conv, Fused, LayerNorm, Weights};
use tch::Tensor;

use super::CHANNELS;
use super::voice::{conv, norm};

const BINS: usize = 10;
const PARAMETERS: usize = 3 * BINS - 1;
const BOUND: f64 = 5.0;
const FLOOR: f64 = 1e-3;
/// Three seconds. It bounds a phrase's memory, whatever the weights say.
const MAX_FRAMES: f64 = 256.0;

struct Separable {
    /// `[taps, channels]`
    taps: Tensor,
    bias: Tensor,
    dilation: i64,
    norms: [LayerNorm; 2],
    mix: Conv,
}

/// A projection in, three separable convolutions, and a projection out.
struct Stack {
    pre: Conv,
    layers: Vec<Separable>,
    proj: Conv,
}

impl Stack {
    fn load(weights: &Weights, inputs: i64, outputs: i64) -> Result<Self> {
        let layer = |index: u32| {
            let at = |name| weights.at("convs").at(name).at(index);
            Ok(Separable {
                taps: at("convs_sep").get("weight", &[CHANNELS, 1, 3])?.squeeze_dim(1).tr().contiguous(),
                bias: at("convs_sep").get("bias", &[CHANNELS])?,
                dilation: 3i64.pow(index),
                norms: [norm(&at("norms_1"))?, norm(&at("norms_2"))?],
                mix: conv(&at("convs_1x1"), [CHANNELS, CHANNELS, 1], 1)?,
            })
        };
        Ok(Self {
            pre: conv(&weights.at("pre"), [CHANNELS, inputs, 1], 1)?,
            layers: (0..3).map(layer).collect::<Result<_>>()?,
            proj: conv(&weights.at("proj"), [outputs, CHANNELS, 1], 1)?,
        })
    }

    fn forward(&self, input: &Tensor, context: &[&Tensor]) -> Tensor {
        let mut x = self.pre.forward(input, Fused { plus: context, ..Fused::default() });
        for Separable { taps, bias, dilation, norms, mix } in &self.layers {
            let padded = x.constant_pad_nd([0, 0, *dilation, *dilation]);
            let shifted = |tap| padded.narrow(0, tap * dilation, x.size()[0]);
            let filtered = (0..3).fold(bias.shallow_clone(), |sum, tap| sum.addcmul(&shifted(tap), &taps.get(tap)));
            let mixed = mix.forward(&norms[0].forward(&filtered).gelu("none"), Fused::default());
            x += norms[1].forward(&mixed).gelu("none");
        }
        self.proj.forward(&x, Fused::default())
    }
}

pub struct Durations {
    context: Stack,
    splines: Vec<Stack>,
    shift: f64,
    scale: f64,
}

impl Durations {
    pub fn load(weights: &Weights) -> Result<Self> {
        let flows = weights.at("flows");
        let first = |name| flows.at(0).get(name, &[2, 1]).map(|pair| pair.double_value(&[0, 0]));
        Ok(Self {
            context: Stack::load(weights, CHANNELS, CHANNELS)?,
            splines: [7, 5, 3]
                .iter()
                .map(|index| Stack::load(&flows.at(index), 1, PARAMETERS as i64))
                .collect::<Result<_>>()?,
            shift: first("m")?,
            scale: first("negated_logs")?.exp(),
        })
    }

    /// `noise` is `[2, symbols]`, on the host.
    pub fn frames(&self, hidden: &Tensor, noise: &Tensor, length_scale: f64) -> Result<Vec<i64>> {
        let context = self.context.forward(hidden, &[]);
        let (mut kept, mut moved) = (Vec::<f32>::try_from(noise.get(0))?, Vec::<f32>::try_from(noise.get(1))?);
        for spline in &self.splines {
            std::mem::swap(&mut kept, &mut moved);
            let parameters = spline.forward(&Tensor::from_slice(&kept).unsqueeze(1).to(hidden.device()), &[&context]);
            let parameters = Vec::<f64>::try_from(parameters.view([-1]))?;
            for (value, parameters) in moved.iter_mut().zip(parameters.as_chunks::<PARAMETERS>().0) {
                *value = invert_spline(f64::from(*value), parameters) as f32;
            }
        }
        let frames = |log: f32| {
            (((f64::from(log) - self.shift) * self.scale).exp() * length_scale).ceil().clamp(1.0, MAX_FRAMES)
        };
        Ok(moved.into_iter().map(|log| frames(log) as i64).collect())
    }
}

/// The borders of the bins, whose sizes are a softmax with a floor.
fn knots(logits: &[f64]) -> [f64; BINS + 1] {
    let weight = |logit: &f64| (logit / (CHANNELS as f64).sqrt()).exp();
    let total: f64 = logits.iter().map(weight).sum();
    let mut knots = [-BOUND; BINS + 1];
    for (bin, logit) in logits.iter().enumerate() {
        knots[bin + 1] = knots[bin] + 2.0 * BOUND * (FLOOR + (1.0 - FLOOR * BINS as f64) * weight(logit) / total);
    }
    knots
}

/// Solves a monotonic rational-quadratic spline for its argument. Outside its bounds it is the identity.
fn invert_spline(y: f64, parameters: &[f64; PARAMETERS]) -> f64 {
    if y.abs() > BOUND {
        return y;
    }
    let (xs, ys) = (knots(&parameters[..BINS]), knots(&parameters[BINS..2 * BINS]));
    let bin = ys[1..BINS].partition_point(|&knot| knot <= y);
    let slope = |knot: usize| {
        if knot == 0 || knot == BINS { 1.0 } else { FLOOR + parameters[2 * BINS + knot - 1].exp().ln_1p() }
    };
    let (width, height, rise) = (xs[bin + 1] - xs[bin], ys[bin + 1] - ys[bin], y - ys[bin]);
    let secant = height / width;
    let bend = rise * (slope(bin) + slope(bin + 1) - 2.0 * secant);
    let (a, b, c) = (height * (secant - slope(bin)) + bend, height * slope(bin) - bend, -secant * rise);
    xs[bin] + width * 2.0 * c / (-b - (b * b - 4.0 * a * c).max(0.0).sqrt())
}
