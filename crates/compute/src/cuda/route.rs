//! A mixture of experts: rows are sorted by expert, go through both products, and are gathered again.

use tch::{Kind, Tensor};

use super::operands::{bf16, blocks, dense, new};
use super::product::Tiling;
use super::program::{Program, address};
use super::shim::is_hopper_or_blackwell;
use crate::experts::{Mixture, Stacks};
use crate::{Layout, Routing};

/// One block makes the choices of this many rows sooner than a launch of their own would.
const CHOSEN_IN_ONE_BLOCK: i64 = 64;
/// With more rows to an expert, libtorch's grouped product is the faster.
const FEW_ROWS: i64 = 16;

pub(super) fn program(Routing { experts, per_row, normalized }: Routing) -> Program {
    let definitions =
        format!("constexpr int EXPERTS = {experts}, PER_ROW = {per_row}; constexpr bool NORMALIZED = {normalized};");
    Program { definitions, source: include_str!("route.cu") }
}

pub fn experts(mixture: &Mixture, routing: Routing, stacks: &Stacks) -> Option<Tensor> {
    let Mixture { x, logits, shared, residual, tally } = *mixture;
    let (input, added) = (dense(x)?, dense(residual)?);
    let ((rows, width), (count, _, inner)) = (x.size2().ok()?, stacks.down.size3().ok()?);
    let pairs = rows * routing.per_row;
    let fits = logits.size() == [rows, count]
        && residual.size() == x.size()
        && shared.is_none_or(|[output, gate]| output.size() == x.size() && gate.size() == [rows, 1])
        && stacks.gate_up.size() == [routing.experts, 2 * inner, width]
        && stacks.down.size() == [routing.experts, width, inner];
    if !fits || count > 256 || routing.per_row > count.min(32) || inner % 8 != 0 || pairs >> 20 > 0 {
        return None;
    }
    // Elsewhere libtorch's grouped product waits for the host, which a graph cannot.
    let grouped = pairs / count > FEW_ROWS && (is_hopper_or_blackwell() || rows > Layout::MAX_GRAPH_ROWS as i64);
    let tilings = (!grouped).then(|| [width, inner].map(|depth| Tiling::routed(pairs / count, depth)));
    let group_size = tilings.map_or(0, |[first, second]| first.columns().min(second.columns()));
    let most_groups = tilings.map_or(0, |_| pairs.min(count + pairs / group_size));
    let (shares, output) = (new([pairs], Kind::Float, x), new([rows, width], Kind::BFloat16, x));
    let lists = [pairs, pairs, count, 4 * most_groups].map(|size| new([size], Kind::Int, x));
    let [places, sources, ends, groups] = lists.each_ref().map(|list| address(list, Kind::Int));
    let (router, shares, tally) = (program(routing), address(&shares, Kind::Float), address(tally, Kind::Int));
    // SAFETY: the shapes were checked above, a layout's tally counts no more than its rows, and `route` makes at most
    // `most_groups` groups, of places below `pairs`.
    unsafe {
        let mut logits = bf16(logits);
        if rows > CHOSEN_IN_ONE_BLOCK {
            router.launch(
                c"choose_all",
                (blocks(rows, 4), 1),
                128,
                &[std::mem::take(&mut logits), tally, shares, places],
            );
        }
        let arguments =
            [logits, tally, shares, places, rows as u64, sources, ends, group_size as u64, most_groups as u64, groups];
        router.launch(c"route", (1, 1), 32 * rows.clamp(8, 32) as u32, &arguments);
        let parts = match tilings {
            None => stacks.grouped(&x.index_select(0, &lists[1]), &lists[2]),
            Some([first, second]) => {
                let [hidden, parts] = [inner, width].map(|size| new([pairs, size], Kind::BFloat16, x));
                let [inner, width, up, down] = [inner as u64, width as u64, bf16(&stacks.gate_up), bf16(&stacks.down)];
                let (between, to) = (bf16(&hidden), bf16(&parts));
                first.launch(
                    true,
                    most_groups,
                    [up, inner, width, input, width, 0, 0, 0, 0, 0, 0, groups, sources, between],
                );
                second.launch(
                    false,
                    most_groups,
                    [down, width, inner, between, inner, 0, 0, 0, 0, 0, 0, groups, 0, to],
                );
                parts
            }
        };
        let [shared, gates] = shared.map_or([0, 0], |tensors| tensors.each_ref().map(bf16));
        let arguments = [bf16(&parts), tally, shares, places, shared, gates, added, width as u64 / 8, bf16(&output)];
        router.launch(c"gather", (rows, blocks(width, 1024)), 128, &arguments);
    }
    Some(output)
}
