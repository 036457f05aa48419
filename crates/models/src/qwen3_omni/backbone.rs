//! What the thinker and the talker share: a transformer of experts, whose rows have a time, a height and a width.

use anyhow::Result;
use compute::{
    Experts, FeedForward, GatedMlp, Inputs, KvCache, Layout, Linear, RmsNorm, Rotary, Rotation, Routing, Span,
    Transformer, Weights,
};
use tch::Tensor;

use super::config::Stack;
use crate::llama::LayerShape;

/// Time, height and width. A video's times are not whole.
pub type Position = [f32; 3];

pub struct Mixture {
    routed: Experts,
    /// An expert that takes every row, and its gate.
    shared: Option<(GatedMlp, Linear)>,
}

impl FeedForward for Mixture {
    fn add_to(&self, residual: &Tensor, norm: &RmsNorm) -> Tensor {
        let x = &norm.forward(residual);
        let sum = self.routed.forward_plus(x, residual);
        match &self.shared {
            Some((expert, gate)) => sum.addcmul(&expert.forward(x), &gate.forward(x).sigmoid()),
            None => sum,
        }
    }
}

impl Stack {
    pub fn load<M>(
        &self,
        weights: &Weights,
        head_norms: bool,
        mlp: impl Fn(&Weights) -> Result<M>,
    ) -> Result<Transformer<M>> {
        let (width, epsilon, biases) =
            (self.hidden_size, self.rms_norm_eps, (self.attention_bias, self.attention_bias));
        let shape = LayerShape { width, heads: self.heads(), epsilon, biases, head_norms };
        let layers = (0..self.num_hidden_layers).map(|index| weights.at("layers").at(index));
        Ok(Transformer {
            layers: layers.map(|layer| shape.load(&layer, mlp(&layer)?)).collect::<Result<_>>()?,
            norm: RmsNorm::load(&weights.at("norm"), width, epsilon)?,
        })
    }

    pub fn dense_mlp(&self, layer: &Weights) -> Result<GatedMlp> {
        GatedMlp::load(&layer.at("mlp"), self.hidden_size, self.intermediate_size, false)
    }

    fn mixture(&self, layer: &Weights) -> Result<Mixture> {
        let (mlp, width) = (layer.at("mlp"), self.hidden_size);
        let routing = Routing {
            experts: self.num_experts.into(),
            per_row: self.num_experts_per_tok.into(),
            normalized: self.norm_topk_prob,
        };
        let shared = match self.shared_expert_intermediate_size {
            0 => None,
            inner => Some((
                GatedMlp::load(&mlp.at("shared_expert"), width, inner.into(), false)?,
                Linear::load(&mlp, &[("shared_expert_gate", 1)], width, false)?,
            )),
        };
        Ok(Mixture { routed: Experts::load(&mlp, routing, width, self.moe_intermediate_size.into())?, shared })
    }

    pub fn rotary(&self, weights: &Weights) -> Rotary {
        Rotary::new(self.heads().dim, self.rope_base(), weights.placement().device)
    }
}

pub struct Backbone {
    pub transformer: Transformer<Mixture>,
    rotary: Rotary,
    /// The part of a position that each frequency follows.
    axes: Tensor,
}

impl Backbone {
    pub fn load(stack: &Stack, weights: &Weights) -> Result<Self> {
        let sections = stack.rope_sections();
        let axis = |index: i64| if index < 3 * sections[index as usize % 3] { index % 3 } else { 0 };
        let axes: Vec<_> = (0..stack.heads().dim / 2).map(axis).collect();
        Ok(Self {
            transformer: stack.load(weights, true, |layer| stack.mixture(layer))?,
            rotary: stack.rotary(weights),
            axes: Tensor::from_slice(&axes).to(weights.placement().device),
        })
    }

    pub fn forward(&self, x: Tensor, step: &Step, cache: &KvCache, after: impl Fn(usize, Tensor) -> Tensor) -> Tensor {
        let rotation = Rotation::new(&(step.positions.index_select(1, &self.axes) * &self.rotary.frequencies));
        self.transformer.forward_with(x, &rotation, &step.layout, cache, after)
    }
}

/// The rows of a prompt that no table can embed, on the host.
pub struct MediaRows {
    /// Rising indexes in the sequence.
    pub rows: Vec<usize>,
    /// A row for each.
    pub values: Tensor,
}

/// A sequence's rows, as a step takes them.
pub trait Rows {
    /// Appends the indexes that a row looks up.
    fn ids(&self, row: usize, ids: &mut Vec<i64>);
    fn position(&self, row: usize) -> Position;
    fn media(&self) -> Option<&MediaRows>;
}

/// The media rows of a step.
pub struct Inserted {
    pub rows: Tensor,
    /// Their places in the cache.
    pub slots: Tensor,
    pub values: Tensor,
}

pub struct Step {
    pub layout: Layout,
    /// i64, `[rows, ids of a row]`
    pub ids: Tensor,
    /// f32, `[rows, 3]`
    positions: Tensor,
    pub media: Option<Inserted>,
}

impl Step {
    pub fn new(sequences: &[&impl Rows], spans: Vec<Span>, cache: &KvCache) -> Self {
        let (mut ids, mut positions) = (Vec::new(), Vec::new());
        let (mut rows, mut slots, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (sequence, span) in sequences.iter().zip(&spans) {
            if let Some(media) = sequence.media() {
                let [first, end] =
                    [span.positions.start, span.positions.end].map(|at| media.rows.partition_point(|&row| row < at));
                rows.extend(
                    media.rows[first..end].iter().map(|row| (positions.len() + row - span.positions.start) as i64),
                );
                slots.extend(media.rows[first..end].iter().map(|&row| span.slot(row)));
                values.extend((first < end).then(|| media.values.slice(0, first as i64, end as i64, 1)));
            }
            for row in span.positions.clone() {
                sequence.ids(row, &mut ids);
                positions.push(sequence.position(row));
            }
        }
        let (layout, per_row) = (Layout::new(spans, cache), ids.len() / positions.len());
        ids.resize(layout.rows() * per_row, 0);
        positions.resize(layout.rows(), [0.0; 3]);
        let media = (!rows.is_empty()).then(|| Inserted {
            rows: Tensor::from_slice(&rows),
            slots: Tensor::from_slice(&slots),
            values: Tensor::cat(&values, 0),
        });
        Self {
            layout,
            ids: Tensor::from_slice(&ids).view([-1, per_row as i64]),
            positions: Tensor::from_slice(positions.as_flattened()).view([-1, 3]),
            media,
        }
    }

    /// Rows whose values do not matter, for warming up.
    pub fn blank(rows: usize, ids_per_row: usize, cache: &KvCache) -> Self {
        struct Blank(usize);
        impl Rows for Blank {
            fn ids(&self, _: usize, ids: &mut Vec<i64>) {
                ids.resize(ids.len() + self.0, 0);
            }

            fn position(&self, row: usize) -> Position {
                [row as f32; 3]
            }

            fn media(&self) -> Option<&MediaRows> {
                None
            }
        }
        Self::new(&[&Blank(ids_per_row)], vec![Span::first(rows)], cache)
    }
}

impl Inputs for Step {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        let media = self.media.iter_mut().flat_map(|Inserted { rows, slots, values }| [rows, slots, values]);
        self.layout.tensors().into_iter().chain([&mut self.ids, &mut self.positions]).chain(media).collect()
    }

    /// Media rows come in any number, and each number would need a graph.
    fn replayable(&self) -> bool {
        self.layout.replayable() && self.media.is_none()
    }
}

/// The states whose span ends in a draw, with that span.
pub fn drawing<'a, S>(states: &[&'a S], spans: &[Span]) -> Vec<(&'a S, Span)> {
    states.iter().zip(spans).filter(|(_, span)| span.completes).map(|(&state, span)| (state, span.clone())).collect()
}
