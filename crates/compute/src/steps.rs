//! An autoregressive model's step, as two graphs: the transformer over all its rows, and the draws from a few of them.
//! Each has its own bucket, or a prompt's rows would multiply the work of drawing.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::{Graphs, Inputs, Layout, Staged};

pub struct Steps {
    rows: Graphs,
    draws: Graphs,
    /// The last step's rows, and the experts that they visited, summed over its layers. Only the CUDA kernel counts them.
    pub tally: [u32; 2],
}

impl Steps {
    pub fn new(device: Device) -> Self {
        Self { rows: Graphs::new(device), draws: Graphs::new(device), tally: [0; 2] }
    }

    /// `forward` gives the layout's output rows. `draw` takes [`Layout::outputs`] of them to i64 values, which are
    /// returned in row order. Both are under the rules of [`Graphs::run`].
    pub fn run<R: Inputs, D: Inputs>(
        &mut self,
        (layout, rows): (Layout, R),
        forward: impl Fn(&Layout, &R) -> Tensor,
        draws: D,
        draw: impl Fn(&Tensor, &D) -> Tensor,
    ) -> Result<Vec<i64>> {
        let outputs = layout.outputs() as i64;
        let made = self
            .rows
            .run((layout, rows), |(layout, rows)| vec![forward(layout, rows), layout.tally.shallow_clone()])?;
        let drawn = (outputs > 0).then(|| {
            let drawn =
                self.draws.run((made[0].narrow(0, 0, outputs), draws), |(hidden, draws)| vec![draw(hidden, draws)]);
            Staged::start(&drawn?[0])
        });
        // A copy straight to pageable memory would hold up other threads' launches while it waits.
        self.tally = Staged::start(&made[1])?.into_values()?[0];
        drawn.map_or(Ok(Vec::new()), |drawn| drawn?.into_values())
    }
}
