//! The diffusion transformer. Activations are `[batch, tokens, width]`.
//!
//! Under bf16, the timestep embedding, layer norms, modulation, rotation and gated sums are computed in f32.

use anyhow::Result;
use compute::{Linear, Placement, Precision, RowNorm, Sum, Then, Weights, attend_in_bulk};
use tch::{Kind, Tensor};

use super::TEXT_ROWS;
use super::config::{PATCH, TransformerConfig};

const MAX_PERIOD: f64 = 10_000.0;

pub struct Transformer {
    config: TransformerConfig,
    placement: Placement,
    patches: Linear,
    time: [Linear; 2],
    time_modulation: Linear,
    text: [Linear; 2],
    blocks: Vec<Block>,
    final_table: Tensor,
    out: Linear,
}

struct Block {
    /// Shift, scale and gate for self-attention, then for the MLP.
    table: Tensor,
    qkv: Linear,
    own: Attention,
    cross_norm: [Tensor; 2],
    cross_query: Linear,
    cross_key_value: Linear,
    cross: Attention,
    mlp: [Linear; 2],
}

struct Attention {
    /// The scales of RMS norms that span all heads.
    query_norm: Tensor,
    key_norm: Tensor,
    out: Linear,
}

/// A prompt as cross-attention reads it, which is the same at every step.
pub struct Text {
    /// Each block's keys and values, `[1, heads, rows, dim]`.
    blocks: Vec<[Tensor; 2]>,
    /// The padding rows are all equal, so one stands for them, and this term on the logits gives it their weight.
    bias: Tensor,
}

fn linear(weights: &Weights, name: &str, inputs: i64, outputs: i64) -> Result<Linear> {
    Linear::load(weights, &[(name, outputs)], inputs, true)
}

impl Transformer {
    pub fn new(config: &TransformerConfig, weights: &Weights) -> Result<Self> {
        let (width, channels) = (config.num_attention_heads * config.attention_head_dim, config.in_channels);
        let condition = weights.at("condition_embedder");
        let time = |name: &str, inputs| -> Result<_> {
            let layer = condition.at("time_embedder").at(name);
            let bias = layer.get_as("bias", &[width], Kind::Float)?;
            Ok(Linear::new(&layer.get_as("weight", &[width, inputs], Kind::Float)?, Some(bias)))
        };
        let text = |name, inputs| linear(&condition.at("text_embedder"), name, inputs, width);
        let patches = weights.matrix("patch_embedding.weight", &[width, channels, 1, PATCH, PATCH])?;
        let blocks = (0..config.num_layers).map(|index| Block::new(config, width, &weights.at("blocks").at(index)));
        Ok(Self {
            config: config.clone(),
            placement: weights.placement(),
            patches: Linear::new(&patches.flatten(1, -1), Some(weights.get("patch_embedding.bias", &[width])?)),
            time: [time("linear_1", config.freq_dim)?, time("linear_2", width)?],
            time_modulation: linear(&condition, "time_proj", width, 6 * width)?,
            text: [text("linear_1", config.text_dim)?, text("linear_2", width)?],
            blocks: blocks.collect::<Result<_>>()?,
            final_table: weights.get_as("scale_shift_table", &[1, 2, width], Kind::Float)?,
            out: linear(weights, "proj_out", width, channels * PATCH * PATCH)?,
        })
    }

    /// `embeddings` is `[tokens, text width]`, with no padding.
    pub fn read(&self, embeddings: &Tensor) -> Text {
        let tokens = embeddings.size()[0];
        let padding = TEXT_ROWS - tokens;
        let text = Precision::Full.mlp(&self.text, &embeddings.constant_pad_nd([0, 0, 0, padding.min(1)]));
        let keys_and_values = |block: &Block| {
            let halves = block.cross_key_value.forward(&text).unsqueeze(0).chunk(2, 2);
            [&self.norm(&block.cross.key_norm, &halves[0], Then::Nothing), &halves[1]]
                .map(|x| self.heads(x).contiguous())
        };
        // Softmax ignores a common term, so the other rows take up the error of rounding this one to bf16.
        let exact = (padding.max(1) as f64).ln();
        let rounded = Tensor::from(exact).to_kind(self.placement.kind()).double_value(&[]);
        let bias = Tensor::full([1, 1, 1, tokens], rounded - exact, self.placement.options());
        Text {
            blocks: self.blocks.iter().map(keys_and_values).collect(),
            bias: bias.pad([0, padding.min(1)], "constant", rounded),
        }
    }

    /// Takes f32 latents `[batch, channels, frames, height, width]` to their velocities. Each has its own timestep
    /// and text.
    pub fn forward(&self, latents: &Tensor, timesteps: &Tensor, texts: &[&Text], precision: Precision) -> Tensor {
        let (batch, channels, frames, height, width) = latents.size5().expect("latents have five axes");
        let (rows, columns) = (height / PATCH, width / PATCH);
        let patches =
            self.placement.activation(latents).reshape([batch, channels, frames, rows, PATCH, columns, PATCH]);
        let patches = patches.permute([0, 2, 3, 5, 1, 4, 6]).contiguous().view([batch, frames * rows * columns, -1]);
        let time = self.embed_time(timesteps);
        let modulation = self.time_modulation.forward(&time.silu()).view([batch, 6, -1]);
        let rotation = self.rotation([frames, rows, columns]);

        let mut x = Sum::from(project(&self.patches, &patches));
        for (index, block) in self.blocks.iter().enumerate() {
            let terms = terms(&block.table, &modulation);
            let input = self.modulate(&mut x, &terms[0], &(&terms[1] + 1.0));
            x.add(self.attend_to_self(block, &input, &rotation, precision), Some(&terms[2]));
            let input = self.modulate(&mut x, &block.cross_norm[1], &block.cross_norm[0]);
            x.add(self.attend_to_text(index, &input, texts), None);
            let input = self.modulate(&mut x, &terms[3], &(&terms[4] + 1.0));
            x.add(by_rows(&input, |rows| precision.mlp(&block.mlp, rows)), Some(&terms[5]));
        }
        let terms = terms(&self.final_table, &time.unsqueeze(1));
        let patches = project(&self.out, &self.modulate(&mut x, &terms[0], &(&terms[1] + 1.0))).to_kind(Kind::Float);
        let patches = patches.reshape([batch, frames, rows, columns, PATCH, PATCH, channels]);
        patches.permute([0, 6, 1, 2, 4, 3, 5]).reshape_as(latents)
    }

    fn embed_time(&self, timesteps: &Tensor) -> Tensor {
        let half = self.config.freq_dim / 2;
        let rates = (Tensor::arange(half, (Kind::Float, self.placement.device)) * -MAX_PERIOD.ln() / half).exp();
        let angles = timesteps.outer(&rates);
        let hidden = self.time[0].forward(&Tensor::cat(&[angles.cos(), angles.sin()], 1));
        self.placement.activation(&self.time[1].forward(&hidden.silu()))
    }

    /// Cosines and sines, `[tokens, 1, dim / 2, 2]`. A head's pairs of channels turn with time, then height, then width.
    fn rotation(&self, grid: [i64; 3]) -> Tensor {
        let (dim, options) = (self.config.attention_head_dim, (Kind::Double, self.placement.device));
        let positions = Tensor::meshgrid_indexing(&grid.map(|size| Tensor::arange(size, options)), "ij");
        let angles = positions.iter().zip([dim / 2 - 2 * (dim / 6), dim / 6, dim / 6]).map(|(position, pairs)| {
            position.reshape([-1, 1, 1]) * (Tensor::arange(pairs, options) * (-MAX_PERIOD.ln() / pairs as f64)).exp()
        });
        let angles = Tensor::cat(&angles.collect::<Vec<_>>(), 2);
        Tensor::stack(&[angles.cos(), angles.sin()], 3).to_kind(Kind::Float)
    }

    /// `[batch, heads, tokens, dim]`, as a view.
    fn heads(&self, x: &Tensor) -> Tensor {
        x.unflatten(2, [self.config.num_attention_heads, -1]).transpose(1, 2)
    }

    fn modulate(&self, x: &mut Sum, shift: &Tensor, scale: &Tensor) -> Tensor {
        x.norm(RowNorm { scale, shift: Some(shift), epsilon: self.config.eps, then: Then::Nothing })
    }

    fn norm(&self, scale: &Tensor, x: &Tensor, then: Then) -> Tensor {
        Sum::from(x.shallow_clone()).norm(RowNorm { scale, shift: None, epsilon: self.config.eps, then })
    }

    fn attend_to_self(&self, block: &Block, x: &Tensor, rotation: &Tensor, precision: Precision) -> Tensor {
        let qkv = by_rows(x, |rows| precision.product(&block.qkv, rows)).chunk(3, 2);
        let queries = self.heads(&self.norm(&block.own.query_norm, &qkv[0], Then::Rotate(rotation)));
        let keys = self.heads(&self.norm(&block.own.key_norm, &qkv[1], Then::Rotate(rotation)));
        project(&block.own.out, &attend([&queries, &keys, &self.heads(&qkv[2])], None))
    }

    /// Texts differ in length, so each has its own attention, which no neighbour can change.
    fn attend_to_text(&self, index: usize, x: &Tensor, texts: &[&Text]) -> Tensor {
        let block = &self.blocks[index];
        let queries = self.heads(&self.norm(&block.cross.query_norm, &project(&block.cross_query, x), Then::Nothing));
        let mixed = queries.split(1, 0).into_iter().zip(texts).map(|(queries, text)| {
            let [keys, values] = &text.blocks[index];
            attend([&queries, keys, values], Some(&text.bias))
        });
        match &mixed.collect::<Vec<_>>()[..] {
            [only] => project(&block.cross.out, only),
            several => project(&block.cross.out, &Tensor::cat(several, 0)),
        }
    }
}

impl Block {
    fn new(config: &TransformerConfig, width: i64, weights: &Weights) -> Result<Self> {
        let (own, cross) = (weights.at("attn1"), weights.at("attn2"));
        let attention = |weights: &Weights| -> Result<_> {
            Ok(Attention {
                query_norm: weights.get_as("norm_q.weight", &[width], Kind::Float)?,
                key_norm: weights.get_as("norm_k.weight", &[width], Kind::Float)?,
                out: linear(weights, "to_out.0", width, width)?,
            })
        };
        let cross_norm = |name| weights.at("norm2").get_as(name, &[width], Kind::Float);
        Ok(Self {
            table: weights.get_as("scale_shift_table", &[1, 6, width], Kind::Float)?,
            qkv: Linear::load(&own, &[("to_q", width), ("to_k", width), ("to_v", width)], width, true)?,
            own: attention(&own)?,
            cross_norm: [cross_norm("weight")?, cross_norm("bias")?],
            cross_query: linear(&cross, "to_q", width, width)?,
            cross_key_value: Linear::load(&cross, &[("to_k", width), ("to_v", width)], width, true)?,
            cross: attention(&cross)?,
            mlp: [
                linear(weights, "ffn.net.0.proj", width, config.ffn_dim)?,
                linear(weights, "ffn.net.2", config.ffn_dim, width)?,
            ],
        })
    }
}

fn by_rows(x: &Tensor, map: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    map(&x.flatten(0, 1)).unflatten(0, &x.size()[..2])
}

fn project(layer: &Linear, x: &Tensor) -> Tensor {
    by_rows(x, |rows| layer.forward(rows))
}

/// Each row of `table` plus each sequence's own, as a contiguous `[batch, 1, width]`.
fn terms(table: &Tensor, own: &Tensor) -> Vec<Tensor> {
    (table + own).transpose(0, 1).unsqueeze(2).contiguous().unbind(0)
}

/// Takes heads to `[batch, tokens, width]`.
fn attend(qkv: [&Tensor; 3], bias: Option<&Tensor>) -> Tensor {
    attend_in_bulk(qkv, bias).transpose(1, 2).contiguous().flatten(2, 3)
}
