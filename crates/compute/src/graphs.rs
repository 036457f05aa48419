//! Replays a step as a CUDA graph, one for each set of input shapes. On the CPU a step simply runs.

use std::collections::HashMap;

use anyhow::Result;
use tch::{Device, Tensor};

use crate::cuda::Graph;

/// The batch size to which a step of `rows` is padded.
pub(crate) fn bucket(rows: usize) -> usize {
    rows.next_power_of_two()
}

/// Pads a list whose length varies from step to step, so that its shape seldom does.
pub(crate) fn padded(mut list: Vec<i32>, rows: usize) -> Vec<i32> {
    list.resize(list.len().next_power_of_two().max((2048 * rows).clamp(8192, 65_536)), 0);
    list
}

/// All that varies between two runs of a step.
pub trait Inputs {
    fn tensors(&mut self) -> Vec<&mut Tensor>;

    fn replayable(&self) -> bool {
        true
    }
}

impl Inputs for Tensor {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        vec![self]
    }
}

impl<A: Inputs, B: Inputs> Inputs for (A, B) {
    fn tensors(&mut self) -> Vec<&mut Tensor> {
        self.0.tensors().into_iter().chain(self.1.tensors()).collect()
    }

    fn replayable(&self) -> bool {
        self.0.replayable() && self.1.replayable()
    }
}

struct Captured {
    graph: Graph,
    inputs: Vec<Tensor>,
    outputs: Vec<Tensor>,
}

/// The graphs of one step function.
pub struct Graphs {
    device: Device,
    captured: HashMap<Vec<Vec<i64>>, Captured>,
}

impl Graphs {
    pub fn new(device: Device) -> Self {
        Self { device, captured: HashMap::new() }
    }

    /// Moves the inputs to the device and runs `step`. The outputs hold until the next run.
    ///
    /// `step` must read only its inputs and the model, never wait for the host, and do no harm if it runs twice.
    pub fn run<I: Inputs>(&mut self, mut inputs: I, step: impl Fn(&I) -> Vec<Tensor>) -> Result<Vec<Tensor>> {
        if !(self.device.is_cuda() && inputs.replayable()) {
            inputs.tensors().into_iter().for_each(|tensor| *tensor = tensor.to(self.device));
            return Ok(step(&inputs));
        }
        let shapes: Vec<_> = inputs.tensors().iter().map(|tensor| tensor.size()).collect();
        if !self.captured.contains_key(&shapes) {
            inputs
                .tensors()
                .into_iter()
                .for_each(|tensor| *tensor = tensor.to_device_(self.device, tensor.kind(), false, true));
            // Libraries and kernels set themselves up on first use, which a capture forbids.
            step(&inputs);
            let (graph, outputs) =
                Graph::capture(self.captured.values().next().map(|other| &other.graph), || step(&inputs))?;
            let inputs = inputs.tensors().iter().map(|tensor| tensor.shallow_clone()).collect();
            self.captured.insert(shapes.clone(), Captured { graph, inputs, outputs });
        }
        let captured = &self.captured[&shapes];
        for (buffer, input) in captured.inputs.iter().zip(inputs.tensors()) {
            crate::cuda::copy_without_waiting(buffer, input)?;
        }
        captured.graph.replay()?;
        Ok(captured.outputs.iter().map(Tensor::shallow_clone).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{cuda_placements, noise};

    #[test]
    #[ignore = "needs a GPU"]
    fn on_cuda_a_shape_is_captured_once_and_replays_read_new_inputs() {
        for placement in cuda_placements() {
            let (mut graphs, runs) = (Graphs::new(placement.device), std::cell::Cell::new(0));
            for size in [4, 4, 8, 4, 8] {
                let x = noise(&[size]);
                let outputs = graphs.run(x.copy(), |x| {
                    runs.set(runs.get() + 1);
                    vec![x * 2]
                });
                assert!(outputs.unwrap()[0].to(Device::Cpu).equal(&(x * 2)));
            }
            assert_eq!(runs.get(), 4);
        }
    }
}
