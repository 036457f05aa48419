//! The audio encoder: Whisper's mel spectrum, convolutions on a second at a time, and attention within windows.

use anyhow::Result;
use compute::{LayerNorm, Linear, Placement, Weights, gelu};
use tch::{Device, Kind, Tensor};

use super::config::Config;
use super::tower::{Block, Mlp};
use super::tracks::{Clip, convolved};
use crate::mel::Mel;

/// The chunks that are convolved at once, which bounds the memory of a long sound.
const CHUNKS_AT_ONCE: i64 = 64;

pub struct AudioTower {
    mel: Mel,
    convolutions: Vec<(Tensor, Tensor)>,
    project: Linear,
    /// For the tokens of a chunk.
    sinusoids: Tensor,
    chunks_per_window: i64,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Mlp,
    placement: Placement,
}

impl AudioTower {
    pub fn load(config: &Config, weights: &Weights) -> Result<Self> {
        let (audio, placement, host) =
            (&config.thinker_config.audio_config, weights.placement(), (Kind::Float, Device::Cpu));
        let (width, channels, fft) = (audio.d_model, audio.downsample_hidden_size, config.preprocessor.n_fft.into());
        let convolution = |(name, inputs)| {
            let layer = weights.at(name);
            Ok((layer.get("weight", &[channels, inputs, 3, 3])?, layer.get("bias", &[channels])?))
        };
        let block = |index| {
            let layer = weights.at("layers").at(index);
            Ok(Block {
                heads: audio.encoder_attention_heads,
                attention_norm: LayerNorm::load(&layer.at("self_attn_layer_norm"), width, 1e-5)?,
                qkv: Linear::load(
                    &layer.at("self_attn"),
                    &["q_proj", "k_proj", "v_proj"].map(|name| (name, width)),
                    width,
                    true,
                )?,
                out: Linear::load(&layer, &[("self_attn.out_proj", width)], width, true)?,
                mlp_norm: LayerNorm::load(&layer.at("final_layer_norm"), width, 1e-5)?,
                mlp: Mlp::load(&layer, ["fc1", "fc2"], [width, audio.encoder_ffn_dim, width], gelu)?,
            })
        };
        let rates = (Tensor::arange(width / 2, host) * (-(1e4f64.ln()) / (width / 2 - 1) as f64)).exp();
        let angles = Tensor::arange(convolved(2 * audio.n_window), host).outer(&rates);
        Ok(Self {
            mel: Mel::new(audio.num_mel_bins, fft, config.preprocessor.hop_length.into()),
            convolutions: [("conv2d1", 1), ("conv2d2", channels), ("conv2d3", channels)]
                .into_iter()
                .map(convolution)
                .collect::<Result<_>>()?,
            project: Linear::load(weights, &[("conv_out", width)], channels * convolved(audio.num_mel_bins), false)?,
            sinusoids: placement.activation(&Tensor::cat(&[angles.sin(), angles.cos()], 1)),
            chunks_per_window: audio.n_window_infer / (2 * audio.n_window),
            blocks: (0..audio.encoder_layers).map(block).collect::<Result<_>>()?,
            norm: LayerNorm::load(&weights.at("ln_post"), width, 1e-5)?,
            head: Mlp::load(
                weights,
                ["proj1", "proj2"],
                [width, width, config.thinker_config.text_config.hidden_size],
                gelu,
            )?,
            placement,
        })
    }

    /// Takes samples on the host to `[tokens, 1, width]`.
    pub fn forward(&self, samples: &Tensor, clip: Clip) -> Tensor {
        let mel = self.placement.activation(&self.mel.spectrum(samples, clip.padded).narrow(1, 0, clip.frames));
        let chunks = mel.constant_pad_nd([0, (-clip.frames).rem_euclid(clip.chunk)]).unflatten(1, [-1, clip.chunk]);
        let per_chunk = convolved(clip.chunk);
        let embed = |chunks: Tensor| {
            let convolve =
                |x: Tensor, (weight, bias): &(Tensor, Tensor)| x.conv2d(weight, Some(bias), 2, 1, 1, 1).gelu("none");
            let x = self.convolutions.iter().fold(chunks.unsqueeze(1), convolve).permute([0, 3, 1, 2]).contiguous();
            let x = self.project.forward(&x.flatten(2, 3).flatten(0, 1)).unflatten(0, [-1, per_chunk]);
            (x + self.sinusoids.narrow(0, 0, per_chunk)).flatten(0, 1)
        };
        let x: Vec<_> = chunks.transpose(0, 1).split(CHUNKS_AT_ONCE, 0).into_iter().map(embed).collect();
        let x = Tensor::cat(&x, 0).narrow(0, 0, clip.tokens());
        let x = self.blocks.iter().fold(x, |x, block| block.forward(&x, per_chunk * self.chunks_per_window, None));
        self.head.forward(&self.norm.forward(&x)).unsqueeze(1)
    }
}
