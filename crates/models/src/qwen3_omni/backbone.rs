//! What the thinker and the talker share: a transformer of experts, whose rows have a time, a height and a width.

use anyhow::Result;
use compute::{
    Experts, GatedMlp, Inputs, KvCache, Layer, Layout, RmsNorm, Rotary, Rotation, Routing, Span, Steps, Transformer,
    Weights,
};
use tch::{Device, Kind, Tensor};

use super::config::Stack;
use crate::Visits;
use crate::floor::visited_share;
use crate::llama::LayerShape;

/// Time, height and width. A video's times are not whole.
pub type Position = [f32; 3];

impl Stack {
    /// `layer` loads each layer from its own weights.
    pub fn load<M>(&self, weights: &Weights, layer: impl Fn(&Weights) -> Result<Layer<M>>) -> Result<Transformer<M>> {
        let layers = (0..self.num_hidden_layers).map(|index| layer(&weights.at("layers").at(index)));
        Ok(Transformer {
            layers: layers.collect::<Result<_>>()?,
            norm: RmsNorm::load(&weights.at("norm"), self.hidden_size, self.rms_norm_eps)?,
        })
    }

    pub fn shape(&self, head_norms: bool) -> LayerShape {
        let biases = (self.attention_bias, self.attention_bias);
        LayerShape { width: self.hidden_size, heads: self.heads(), epsilon: self.rms_norm_eps, biases, head_norms }
    }

    pub fn dense_mlp(&self, layer: &Weights) -> Result<GatedMlp> {
        GatedMlp::load(&layer.at("mlp"), self.hidden_size, self.intermediate_size, false)
    }

    fn experts(&self, layer: &Weights) -> Result<Experts> {
        let routing = Routing {
            experts: self.num_experts.into(),
            per_row: self.num_experts_per_tok.into(),
            normalized: self.norm_topk_prob,
        };
        let (inner, shared_inner) = (self.moe_intermediate_size.into(), self.shared_expert_intermediate_size.into());
        Experts::load(&layer.at("mlp"), routing, self.hidden_size, inner, shared_inner)
    }

    /// Of a layer's experts, for one row.
    pub fn expert_share(&self) -> f64 {
        f64::from(self.num_experts_per_tok) / f64::from(self.num_experts)
    }

    pub fn visits(&self, steps: &Steps) -> Option<Visits> {
        let [rows, visited] = steps.tally;
        (visited > 0).then(|| Visits {
            distinct: f64::from(visited) / self.num_hidden_layers as f64,
            uniform: f64::from(self.num_experts) * visited_share(self.expert_share(), rows.into()),
        })
    }

    pub fn rotary(&self, weights: &Weights) -> Rotary {
        Rotary::new(self.heads().dim, self.rope_base(), weights.placement().device)
    }
}

pub struct Backbone {
    pub transformer: Transformer<Experts>,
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
            transformer: stack.load(weights, |layer| stack.shape(true).load(layer, stack.experts(layer)?))?,
            rotary: stack.rotary(weights),
            axes: Tensor::from_slice(&axes).to(weights.placement().device),
        })
    }

    pub fn forward(
        &self,
        x: Tensor,
        (layout, step): (&Layout, &Step),
        cache: &KvCache,
        after: impl Fn(usize, Tensor) -> Tensor,
    ) -> Tensor {
        let rotation = Rotation::new(&(step.positions.index_select(1, &self.axes) * &self.rotary.frequencies));
        self.transformer.forward_with(x, &rotation, layout, cache, after)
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

/// The inputs of a layout's rows.
pub struct Step {
    /// i64, `[rows, ids of a row]`
    pub ids: Tensor,
    /// f32, `[rows, 3]`
    positions: Tensor,
    pub media: Option<Inserted>,
}

impl Step {
    pub fn new(sequences: &[&impl Rows], spans: Vec<Span>, cache: &KvCache) -> (Layout, Self) {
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
            values: joined(&values).expect("media rows are alike"),
        });
        let step = Self {
            ids: Tensor::from_slice(&ids).view([-1, per_row as i64]),
            positions: Tensor::from_slice(positions.as_flattened()).view([-1, 3]),
            media,
        };
        (layout, step)
    }

    /// Rows whose values do not matter, for warming up.
    pub fn blank(spans: Vec<Span>, ids_per_row: usize, cache: &KvCache) -> (Layout, Self) {
        let layout = Layout::new(spans, cache);
        let zeros = |width: usize, kind| Tensor::zeros([layout.rows() as i64, width as i64], (kind, Device::Cpu));
        let step = Self { ids: zeros(ids_per_row, Kind::Int64), positions: zeros(3, Kind::Float), media: None };
        (layout, step)
    }
}

impl Inputs for Step {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        let media = self.media.iter_mut().flat_map(|Inserted { rows, slots, values }| [rows, slots, values]);
        [&mut self.ids, &mut self.positions].into_iter().chain(media).collect()
    }

    /// Media rows come in any number, and each number would need a graph.
    fn replayable(&self) -> bool {
        self.media.is_none()
    }
}

/// An image's rows are megabytes, and every stream waits while they are copied. So a lone part is not.
pub fn joined(parts: &[Tensor]) -> Result<Tensor> {
    Ok(if let [whole] = parts { whole.shallow_clone() } else { Tensor::f_cat(parts, 0)? })
}

/// The states whose span ends in a draw, with that span.
pub fn drawing<'a, S>(states: &[&'a S], spans: &[Span]) -> Vec<(&'a S, Span)> {
    states.iter().zip(spans).filter(|(_, span)| span.completes).map(|(&state, span)| (state, span.clone())).collect()
}
