//! A mixture of experts: each row goes through the few gated MLPs that a router picks for it.

use anyhow::Result;
use tch::{Kind, Tensor};

use crate::{Gate, GatedMlp, Linear, Weights, cuda};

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
}

enum Bank {
    /// On the CPU, each expert has the packed layout of any other MLP.
    Separate(Vec<GatedMlp>),
    Stacked(Stacks),
}

struct Stacks {
    /// `[experts, 2 * inner, width]`
    gate_up: Tensor,
    /// `[experts, width, inner]`
    down: Tensor,
}

/// Both are `[rows, per_row]`: i64 indexes, and f32 weights.
struct Choice {
    experts: Tensor,
    shares: Tensor,
}

impl Experts {
    /// Under the names that transformers gives them.
    pub fn load(weights: &Weights, routing: Routing, width: i64, inner: i64) -> Result<Self> {
        let experts = weights.at("experts");
        let bank = if weights.placement().device.is_cuda() || weights.is_hollow() {
            Bank::Stacked(Stacks::load(&experts, routing.experts, width, inner)?)
        } else {
            let load = |index| GatedMlp::load(&experts.at(index), width, inner, false);
            Bank::Separate((0..routing.experts).map(load).collect::<Result<_>>()?)
        };
        Ok(Self { routing, router: Linear::load(weights, &[("gate", routing.experts)], width, false)?, bank })
    }

    fn route(&self, logits: &Tensor) -> Choice {
        let Routing { per_row, normalized, .. } = self.routing;
        let scores = if normalized { logits.shallow_clone() } else { logits.softmax(-1, Kind::Float) };
        let (best, experts) = scores.topk(per_row, -1, true, false);
        Choice { experts, shares: if normalized { best.softmax(-1, Kind::Float) } else { best } }
    }

    pub fn forward_plus(&self, x: &Tensor, residual: &Tensor) -> Tensor {
        self.mix(x, &self.router.forward(x), residual)
    }

    pub(crate) fn mix(&self, x: &Tensor, logits: &Tensor, residual: &Tensor) -> Tensor {
        let kernel = match &self.bank {
            Bank::Stacked(Stacks { gate_up, down }) => {
                cuda::fused::experts(x, logits, self.routing, [gate_up, down], residual)
            }
            Bank::Separate(_) => None,
        };
        kernel.unwrap_or_else(|| self.mix_unfused(x, logits, residual))
    }

    pub(crate) fn mix_unfused(&self, x: &Tensor, logits: &Tensor, residual: &Tensor) -> Tensor {
        let choice = self.route(logits);
        match &self.bank {
            Bank::Separate(experts) => one_by_one(experts, x, &choice) + residual,
            Bank::Stacked(stacks) => stacks.mix(x, &choice) + residual,
        }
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

    /// The weighted sum of each row's experts. Neither form waits for the host, or has a shape that routing decides.
    fn mix(&self, x: &Tensor, choice: &Choice) -> Tensor {
        // Grouped products take rows of whole 16-byte words.
        let aligned = self.down.size()[1..].iter().all(|size| size % 8 == 0);
        if x.kind() == Kind::BFloat16 && aligned { self.grouped(x, choice) } else { self.plain(x, choice) }
    }

    fn grouped(&self, x: &Tensor, Choice { experts, shares }: &Choice) -> Tensor {
        let (rows, per_row) = experts.size2().expect("a choice is a matrix");
        let (sorted, order) = experts.flatten(0, 1).sort(0, false);
        let indexes = Tensor::arange(self.down.size()[0], (Kind::Int64, x.device()));
        let ends = indexes.searchsorted(&sorted, true, true, "right", None::<&Tensor>);
        let product =
            |x: Tensor, stack: &Tensor| x.internal_grouped_mm(&stack.transpose(1, 2), Some(&ends), None, None);
        let hidden = product(x.index_select(0, &order.floor_divide_scalar(per_row)), &self.gate_up);
        let outputs = product(Gate::Swiglu.forward(&hidden), &self.down);
        let outputs = outputs.empty_like().index_copy_(0, &order, &outputs).view([rows, per_row, -1]);
        shares.to_kind(x.kind()).unsqueeze(1).bmm(&outputs).squeeze_dim(1)
    }

    /// Every expert takes every row.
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
    use crate::testing::{assert_close, cuda_placements, noise};
    use crate::{Checkpoint, Graphs, Placement};

    const ROUTING: Routing = Routing { experts: 12, per_row: 3, normalized: true };

    /// The same weights, as the CPU holds them and stacked on a device.
    fn both_forms(placement: Placement) -> (Experts, Stacks) {
        let hollow = Checkpoint::hollow();
        Experts::load(&hollow.root(), ROUTING, 32, 24).unwrap();
        let tensors: BTreeMap<_, _> =
            hollow.asked().into_iter().map(|(name, shape)| (name, noise(&shape) / 5)).collect();
        let [host, device] = [Placement::CPU, placement].map(|placement| {
            let copies = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.copy()));
            Checkpoint::from_tensors("test", copies.collect(), placement)
        });
        let stacks = Stacks::load(&device.root().at("experts"), ROUTING.experts, 32, 24);
        (Experts::load(&host.root(), ROUTING, 32, 24).unwrap(), stacks.unwrap())
    }

    #[test]
    fn the_three_forms_agree() {
        let (experts, stacks) = both_forms(Placement::CPU);
        for x in [1, 2, 40].map(|rows| noise(&[rows, 32])) {
            let (choice, expected) =
                (experts.route(&experts.router.forward(&x)), experts.forward_plus(&x, &x.zeros_like()));
            assert_close(&stacks.plain(&x, &choice), &expected, 1e-5);
            assert_close(&stacks.grouped(&x, &choice), &expected, 1e-5);
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn on_cuda_a_graph_follows_new_routes() {
        for placement in cuda_placements() {
            let ((experts, stacks), mut graphs) = (both_forms(placement), Graphs::new(placement.device));
            for x in [1, 1, 40, 40].map(|rows| noise(&[rows, 32])) {
                let Choice { experts: chosen, shares } = experts.route(&experts.router.forward(&x));
                let mixed = graphs.run((x.to_kind(placement.kind()), (chosen, shares)), |(x, (chosen, shares))| {
                    vec![stacks.mix(x, &Choice { experts: chosen.shallow_clone(), shares: shares.shallow_clone() })]
                });
                let expected = experts.forward_plus(&x, &x.zeros_like());
                assert_close(&mixed.unwrap()[0].to(x.device()), &expected, if placement.bf16 { 3e-2 } else { 1e-5 });
            }
        }
    }
}
