//! The code predictor: a small transformer that completes a frame, one code group after another.

use anyhow::Result;
use compute::{BLOCK, KvCache, Layout, Linear, Placement, Rotary, Rotation, Transformer, Weights};
use tch::{Kind, Tensor};

use super::config::TalkerConfig;

pub struct Predictor {
    /// A row of zeros, then the embeddings of every group, the talker's own first.
    table: Tensor,
    /// The row of each group's first code.
    starts: Tensor,
    transformer: Transformer,
    rotary: Rotary,
    heads: Vec<Linear>,
    placement: Placement,
}

/// A cache for one size of batch, and the constants of each step. Every frame overwrites the one before.
pub struct Scratch {
    cache: KvCache,
    steps: Vec<(Layout, Rotation)>,
}

impl Predictor {
    /// `weights` are the talker's.
    pub fn load(config: &TalkerConfig, weights: &Weights) -> Result<Self> {
        let (stack, own, placement) =
            (&config.code_predictor_config, weights.at("code_predictor"), weights.placement());
        let (codes, width, first_codes) = (stack.vocab_size, stack.hidden_size, config.text_config.vocab_size);
        let mut tables = vec![weights.embeddings("model.codec_embedding.weight", first_codes, width)?];
        let (mut heads, mut starts) = (Vec::new(), vec![1]);
        for group in 0..config.num_code_groups - 1 {
            tables.push(own.embeddings(&format!("model.codec_embedding.{group}.weight"), codes, width)?);
            heads.push(Linear::load(&own, &[(&format!("lm_head.{group}"), codes)], width, false)?);
            starts.push(1 + first_codes + group * codes);
        }
        Ok(Self {
            table: Tensor::f_cat(&tables, 0)?.f_constant_pad_nd([0, 0, 1, 0])?,
            starts: Tensor::from_slice(&starts).to(placement.device),
            transformer: stack
                .load(&own.at("model"), |layer| stack.shape(true).load(layer, stack.dense_mlp(layer)?))?,
            rotary: stack.rotary(weights),
            heads,
            placement,
        })
    }

    pub fn scratch(&self, batch: usize) -> Result<Scratch> {
        let groups = self.heads.len() + 1;
        let cache = self.transformer.new_cache(batch * groups.next_multiple_of(BLOCK), self.placement)?;
        let step = |group| {
            // The first step has the talker's hidden state before the first code.
            let layout = Layout::lockstep(batch, if group == 1 { 0..2 } else { group..group + 1 }, &cache);
            let rotation = self.rotary.at(&layout.positions());
            (layout, rotation)
        };
        Ok(Scratch { steps: (1..groups).map(step).collect(), cache })
    }

    fn look_up(&self, rows: &Tensor) -> Tensor {
        self.placement.activation(&Tensor::embedding(&self.table, rows, -1, false, false))
    }

    /// The sum of the embeddings of `[rows, groups]` codes, where a negative code adds nothing.
    pub fn feedback(&self, codes: &Tensor) -> Tensor {
        self.look_up(&((codes + &self.starts) * codes.ge(0))).sum_dim_intlist(1, false, None::<Kind>)
    }

    /// Gives `[batch, groups]` codes. `choose` takes the index of a step and its logits to a code for each row.
    pub fn complete(
        &self,
        hidden: &Tensor,
        first: Tensor,
        scratch: &Scratch,
        mut choose: impl FnMut(i64, Tensor) -> Tensor,
    ) -> Tensor {
        let mut codes = vec![first];
        for ((step, head), (layout, rotation)) in (0..).zip(&self.heads).zip(&scratch.steps) {
            // A failed draw is -1, which stays inside the table.
            let x = self.look_up(&(&codes[step as usize] + self.starts.get(step)));
            let x = if step == 0 { Tensor::stack(&[hidden, &x], 1).flatten(0, 1) } else { x };
            codes.push(choose(step, head.forward(&self.transformer.forward(x, rotation, layout, &scratch.cache))));
        }
        Tensor::stack(&codes, 1)
    }
}
