//! Replays a step as a CUDA graph, one for each set of input shapes. On the CPU a step simply runs.

use std::collections::HashMap;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::cuda::{Graph, copy_without_waiting};

/// The size to which a step of `rows` is padded: a power of two, and from 32 on also the quarters between them.
pub fn bucket(rows: usize) -> usize {
    let whole = rows.next_power_of_two();
    if whole <= 32 { whole } else { rows.next_multiple_of((whole / 8).max(16)) }
}

/// An i32 vector is a list that kernels index into. Its buffer has room to spare, so that its length can vary.
fn buffer_shape(input: &Tensor) -> Vec<i64> {
    match (input.kind(), &input.size()[..]) {
        (Kind::Int, &[length]) => vec![(length as u64).next_power_of_two().max(1 << 17) as i64],
        (_, shape) => shape.into(),
    }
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
        let given: Vec<_> = inputs.tensors().iter().map(|tensor| tensor.shallow_clone()).collect();
        let shapes: Vec<_> = given.iter().map(buffer_shape).collect();
        let fill = |buffers: &[Tensor]| {
            let start = |buffer: &Tensor, input: &Tensor| buffer.narrow(0, 0, input.size()[0]);
            buffers
                .iter()
                .zip(&given)
                .try_for_each(|(buffer, input)| copy_without_waiting(&start(buffer, input), input))
        };
        if !self.captured.contains_key(&shapes) {
            let buffer =
                |(input, shape): (&Tensor, &Vec<i64>)| Tensor::f_empty(&shape[..], (input.kind(), self.device));
            let buffers = given.iter().zip(&shapes).map(buffer).collect::<Result<Vec<_>, _>>()?;
            inputs.tensors().into_iter().zip(&buffers).for_each(|(input, buffer)| *input = buffer.shallow_clone());
            fill(&buffers)?;
            // Libraries and kernels set themselves up on first use, which a capture forbids.
            step(&inputs);
            let (graph, outputs) =
                Graph::capture(self.captured.values().next().map(|other| &other.graph), || step(&inputs))?;
            self.captured.insert(shapes.clone(), Captured { graph, inputs: buffers, outputs });
        }
        let captured = &self.captured[&shapes];
        fill(&captured.inputs)?;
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
