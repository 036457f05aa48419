//! The VAE's decoder, as a stream: each latent frame gives its final frames at once.

mod layers;

use anyhow::{Result, ensure};
use compute::{Placement, Sum, Weights};
use tch::{Kind, Tensor};

use super::config::VaeConfig;
use super::{Config, Size, load_part};
use crate::Spec;
use crate::video::{COLOURS, Range, Unprepared};
use layers::{Attention, CUBE, Conv, Norm, POINT, Past, Residual, TAIL, Upsampler};

/// The largest activations that are alive at once: a level's input, a block's input, its hidden value, that value's
/// norm, a convolution's output, and as much again for cuDNN's workspace.
const LIVE_ACTIVATIONS: i64 = 6;

pub struct Vae {
    config: VaeConfig,
    placement: Placement,
    mean: Tensor,
    deviation: Tensor,
    entry: [Conv; 2],
    middle: (Residual, Attention, Residual),
    levels: Vec<(Vec<Residual>, Option<Upsampler>)>,
    exit: (Norm, Conv),
}

/// One request's stream. After a failed step it can only be dropped.
pub struct Decoding {
    /// The latent frames to come, each `[1, height, width, channels]`.
    latents: std::vec::IntoIter<Tensor>,
    past: Past,
}

/// The widths of the layers at one resolution.
struct Level {
    inputs: i64,
    width: i64,
    /// The upsampler's outputs, and whether it doubles the frames too.
    up: Option<(i64, bool)>,
}

impl VaeConfig {
    fn levels(&self) -> Vec<Level> {
        let base = self.decoder_base_dim.unwrap_or(self.base_dim);
        let (mut doubles_time, mut carried) = (self.temporal_downsample.iter().rev(), None);
        let level = |multiple: &i64| {
            let width = base * multiple;
            let outputs = if self.is_residual { width } else { width / 2 };
            let inputs = carried.replace(outputs).unwrap_or(width);
            Level { inputs, width, up: doubles_time.next().map(|&time| (outputs, time)) }
        };
        self.dim_mult.iter().rev().map(level).collect()
    }

    /// For each latent pixel: the values in all the tails, and in the largest activation.
    pub(super) fn footprint(&self) -> (i64, i64) {
        let levels = self.levels();
        let (mut area, mut frames, mut largest) = (1, 1, 0);
        let mut tail_channels = self.z_dim + 4 * levels[0].width;
        for Level { inputs, width, up } in levels {
            // One more convolution follows the blocks of the last level, and of each that doubles the frames.
            let follows = i64::from(up.is_none_or(|(_, doubles_time)| doubles_time));
            tail_channels += area * (inputs + width * (2 * self.num_res_blocks as i64 + 1 + follows));
            largest = largest.max(area * (frames + TAIL) * inputs.max(width));
            if let Some((_, doubles_time)) = up {
                (area, frames) = (4 * area, frames << i64::from(doubles_time));
                largest = largest.max(area * frames * width);
            }
        }
        (TAIL * tail_channels, largest)
    }
}

impl Config {
    /// An estimate of the device memory, beyond the weights, that decoding a clip of a valid size needs when
    /// activations have the type `kind`. Only the latents grow with the clip's length.
    pub fn decode_bytes(&self, size: Size, kind: Kind) -> u64 {
        let [channels, frames, height, width] = self.latent_shape(size);
        let (tails, largest) = self.vae.footprint();
        let per_pixel = (tails + LIVE_ACTIVATIONS * largest + channels * frames) as u64;
        per_pixel * (height * width) as u64 * kind.elt_size_in_bytes() as u64
    }
}

impl Vae {
    pub fn load(spec: &Spec, config: &Config) -> Result<Self> {
        load_part(spec, "vae", &["encoder.", "quant_conv."], |weights| Self::new(&config.vae, weights))
    }

    pub(super) fn new(config: &VaeConfig, weights: &Weights) -> Result<Self> {
        let (decoder, placement, levels) = (weights.at("decoder"), weights.placement(), config.levels());
        let (channels, first, last) = (config.z_dim, levels[0].width, levels[levels.len() - 1].width);
        let level = |(index, &Level { inputs, width, up }): (usize, &Level)| -> Result<_> {
            let weights = decoder.at("up_blocks").at(index);
            let block = |index| {
                Residual::load(&weights.at("resnets").at(index), if index == 0 { inputs } else { width }, width)
            };
            let upsampler = weights.at(if config.is_residual { "upsampler" } else { "upsamplers.0" });
            let upsampler = up.map(|(outputs, doubles_time)| Upsampler::load(&upsampler, width, outputs, doubles_time));
            Ok(((0..=config.num_res_blocks).map(block).collect::<Result<_>>()?, upsampler.transpose()?))
        };
        let middle = |index: usize| Residual::load(&decoder.at("mid_block.resnets").at(index), first, first);
        Ok(Self {
            config: config.clone(),
            placement,
            mean: Tensor::from_slice(&config.latents_mean).to(placement.device),
            deviation: Tensor::from_slice(&config.latents_std).to(placement.device),
            entry: [
                Conv::load(&weights.at("post_quant_conv"), channels, channels, POINT)?,
                Conv::load(&decoder.at("conv_in"), channels, first, CUBE)?,
            ],
            middle: (middle(0)?, Attention::load(&decoder.at("mid_block.attentions.0"), first)?, middle(1)?),
            levels: levels.iter().enumerate().map(level).collect::<Result<_>>()?,
            exit: (
                Norm::load(&decoder.at("norm_out"), last, POINT)?,
                Conv::load(&decoder.at("conv_out"), last, COLOURS * config.patch().pow(2), CUBE)?,
            ),
        })
    }

    /// `latents` are `[channels, frames, height, width]`, as the denoiser leaves them.
    pub fn begin(&self, latents: &Tensor) -> Result<Decoding> {
        let (shape, channels) = (latents.size(), self.config.z_dim);
        ensure!(
            shape.len() == 4 && shape[0] == channels && !shape.contains(&0),
            "the decoder takes latents of [{channels}, frames, height, width], got {shape:?}"
        );
        let latents = latents.to(self.placement.device).permute([1, 2, 3, 0]) * &self.deviation + &self.mean;
        let latents = self.placement.activation(&latents).contiguous().split(1, 0).into_iter();
        Ok(Decoding { latents, past: Past::default() })
    }

    /// Decodes the next latent frame: the first gives one frame, and each later one four.
    pub fn step(&self, decoding: &mut Decoding) -> Result<Unprepared> {
        let Some(latent) = decoding.latents.next() else { anyhow::bail!("the clip has no frame left") };
        let past = &mut decoding.past;
        let mut x = self.entry.iter().fold(Sum::from(latent), |mut x, conv| conv.forward(x.value(), past));
        x = self.middle.0.forward(x, past);
        x = self.middle.1.forward(x, past);
        x = self.middle.2.forward(x, past);
        for (blocks, upsampler) in &self.levels {
            let input = (self.config.is_residual && upsampler.is_some()).then(|| x.value().shallow_clone());
            x = blocks.iter().fold(x, |x, block| block.forward(x, past));
            if let Some(upsampler) = upsampler {
                x = upsampler.forward(x.value(), past);
                if let Some(input) = input {
                    x.add(upsampler.shortcut(&input, &x.size()), None);
                }
            }
        }
        let x = self.exit.1.forward_activated(&self.exit.0, &mut x, past).value().clamp(-1.0, 1.0);
        past.started = true;

        // Within a patch, the column comes before the row.
        let ((frames, height, width, _), patch) = (x.size4()?, self.config.patch());
        let pixels = x.unflatten(3, [COLOURS, patch, patch]).permute([0, 1, 5, 2, 4, 3]);
        let pixels = pixels.reshape([1, frames, height * patch, width * patch, COLOURS]);
        let frames = Unprepared::new(pixels.permute([0, 4, 1, 2, 3]), Range::Signed);
        if decoding.is_done() {
            decoding.past.tails.clear();
        }
        frames
    }
}

impl Decoding {
    pub fn is_done(&self) -> bool {
        self.latents.len() == 0
    }

    #[cfg(test)]
    pub(super) fn tail_values(&self) -> usize {
        self.past.tails.iter().map(Tensor::numel).sum()
    }
}
