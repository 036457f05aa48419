//! A mixture of experts: each row goes through the few gated MLPs that a router picks for it.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::{FeedForward, Gate, GatedMlp, Layout, Linear, RmsNorm, Weights, cuda};

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: i64,
    pub per_row: i64,
    /// Whether the shares of the chosen experts are scaled to add up to one.
    pub normalized: bool,
}

pub struct Experts {
    routing: Routing,
    router: Linear,
    bank: Bank,
    /// An expert that takes every row, and its gate.
    shared: Option<(GatedMlp, Linear)>,
}

/// The operands of the routed experts, and what their output is added to.
pub(crate) struct Mixture<'a> {
    pub x: &'a Tensor,
    pub logits: &'a Tensor,
    /// The shared expert's output, and the logit of its gate.
    pub shared: Option<&'a [Tensor; 2]>,
    pub residual: &'a Tensor,
    /// The layout's.
    pub tally: &'a Tensor,
}

enum Bank {
    /// On the CPU, each expert has the packed layout of any other MLP.
    Separate(Vec<GatedMlp>),
    Stacked(Stacks),
}

pub(crate) struct Stacks {
    /// `[experts, 2 * inner, width]`
    pub gate_up: Tensor,
    /// `[experts, width, inner]`
    pub down: Tensor,
}

/// Both are `[rows, per_row]`: i64 indexes, and f32 weights.
struct Choice {
    experts: Tensor,
    shares: Tensor,
}

impl Experts {
    /// Under the names that transformers gives them. A `shared_inner` of zero is no shared expert.
    pub fn load(weights: &Weights, routing: Routing, width: i64, inner: i64, shared_inner: i64) -> Result<Self> {
        let experts = weights.at("experts");
        let bank = if weights.placement().device.is_cuda() || weights.is_hollow() {
            Bank::Stacked(Stacks::load(&experts, routing.experts, width, inner)?)
        } else {
            let load = |index| GatedMlp::load(&experts.at(index), width, inner, false);
            Bank::Separate((0..routing.experts).map(load).collect::<Result<_>>()?)
        };
        let shared = match shared_inner {
            0 => None,
            inner => Some((
                GatedMlp::load(&weights.at("shared_expert"), width, inner, false)?,
                Linear::load(weights, &[("shared_expert_gate", 1)], width, false)?,
            )),
        };
        Ok(Self { routing, router: Linear::load(weights, &[("gate", routing.experts)], width, false)?, bank, shared })
    }

    fn route(&self, logits: &Tensor) -> Choice {
        let Routing { per_row, normalized, .. } = self.routing;
        let scores = if normalized { logits.shallow_clone() } else { logits.softmax(-1, Kind::Float) };
        let (best, experts) = scores.topk(per_row, -1, true, false);
        Choice { experts, shares: if normalized { best.softmax(-1, Kind::Float) } else { best } }
    }

    pub(crate) fn mix(&self, mixture: &Mixture) -> Tensor {
        let kernel = match &self.bank {
            Bank::Stacked(stacks) => cuda::experts(mixture, self.routing, stacks),
            Bank::Separate(_) => None,
        };
        kernel.unwrap_or_else(|| self.mix_unfused(mixture))
    }

    pub(crate) fn mix_unfused(&self, &Mixture { x, logits, shared, residual, .. }: &Mixture) -> Tensor {
        let choice = self.route(logits);
        let routed = match &self.bank {
            Bank::Separate(experts) => one_by_one(experts, x, &choice),
            Bank::Stacked(stacks) => stacks.plain(x, &choice),
        };
        shared.into_iter().fold(routed + residual, |sum, [output, gate]| sum.addcmul(output, &gate.sigmoid()))
    }
}

impl FeedForward for Experts {
    fn add_to(&self, residual: &Tensor, norm: &RmsNorm, layout: &Layout) -> Tensor {
        let x = &norm.forward(residual);
        let shared = self.shared.as_ref().map(|(expert, gate)| [expert.forward(x), gate.forward(x)]);
        self.mix(&Mixture {
            x,
            logits: &self.router.forward(x),
            shared: shared.as_ref(),
            residual,
            tally: &layout.tally,
        })
    }
}

/// A row adds its experts up in the order of their indexes, whatever rows are beside it.
fn one_by_one(experts: &[GatedMlp], x: &Tensor, choice: &Choice) -> Tensor {
    let chosen = Vec::<i64>::try_from(choice.experts.flatten(0, 1)).expect("experts are indexes");
    let shares = Vec::<f32>::try_from(choice.shares.flatten(0, 1)).expect("shares are floats");
    let (mut takers, per_row) = (vec![(Vec::new(), Vec::new()); experts.len()], choice.experts.size()[1]);
    for ((place, expert), share) in (0..).zip(chosen).zip(shares) {
        takers[expert as usize].extend([(place / per_row, share)]);
    }
    let mut sum = x.zeros_like();
    for (expert, (rows, shares)) in experts.iter().zip(takers).filter(|(_, (rows, _))| !rows.is_empty()) {
        let rows = Tensor::from_slice::<i64>(&rows);
        let output = expert.forward(&x.index_select(0, &rows)) * Tensor::from_slice(&shares).unsqueeze(1);
        let _ = sum.index_add_(0, &rows, &output);
    }
    sum
}

impl Stacks {
    fn load(weights: &Weights, experts: i64, width: i64, inner: i64) -> Result<Self> {
        let names = |parts: &[&str]| -> Vec<String> {
            (0..experts).flat_map(|index| parts.iter().map(move |part| format!("{index}.{part}.weight"))).collect()
        };
        Ok(Self {
            gate_up: weights.stack(&names(&["gate_proj", "up_proj"]), [inner, width])?.view([experts, -1, width]),
            down: weights.stack(&names(&["down_proj"]), [width, inner])?,
        })
    }

    /// `sorted` has the rows of one expert after those of another, and i32 `ends` says where each expert's end.
    pub fn grouped(&self, sorted: &Tensor, ends: &Tensor) -> Tensor {
        let product =
            |x: &Tensor, stack: &Tensor| x.internal_grouped_mm(&stack.transpose(1, 2), Some(ends), None, None);
        product(&Gate::Swiglu.forward(&product(sorted, &self.gate_up)), &self.down)
    }

    /// Every expert takes every row, so that no shape depends on the routing.
    fn plain(&self, x: &Tensor, Choice { experts, shares }: &Choice) -> Tensor {
        let (rows, count) = (x.size()[0], self.down.size()[0]);
        let shares = Tensor::zeros([rows, count], (Kind::Float, x.device())).scatter(1, experts, shares);
        let hidden =
            Gate::Swiglu.forward(&x.linear(&self.gate_up.flatten(0, 1), None::<Tensor>).view([rows * count, -1]));
        let hidden = hidden.view([rows, count, -1]) * shares.to_kind(x.kind()).unsqueeze(2);
        hidden.transpose(0, 1).bmm(&self.down.transpose(1, 2)).sum_dim_intlist(0, false, None)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::testing::{assert_close, noise};
    use crate::{Checkpoint, Placement};

    const ROUTING: Routing = Routing { experts: 12, per_row: 3, normalized: true };

    #[test]
    fn stacked_experts_give_what_separate_ones_do() {
        let hollow = Checkpoint::hollow();
        Experts::load(&hollow.root(), ROUTING, 32, 24, 0).unwrap();
        let tensors: BTreeMap<_, _> =
            hollow.asked().into_iter().map(|(name, shape)| (name, noise(&shape) / 5)).collect();
        let checkpoint = Checkpoint::from_tensors("test", tensors, Placement::CPU);
        let experts = Experts::load(&checkpoint.root(), ROUTING, 32, 24, 0).unwrap();
        let stacks = Stacks::load(&checkpoint.root().at("experts"), ROUTING.experts, 32, 24).unwrap();
        let Bank::Separate(separate) = &experts.bank else { panic!("the CPU stacks its experts") };
        for x in [1, 2, 40].map(|rows| noise(&[rows, 32])) {
            let choice = experts.route(&experts.router.forward(&x));
            assert_close(&stacks.plain(&x, &choice), &one_by_one(separate, &x, &choice), 1e-5);
        }
    }
}
