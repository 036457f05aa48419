//! What a model gives the runtime. Weights are shared and immutable; all that a request changes is its state.

use anyhow::Result;
use compute::Span;
use plane::{Intake, Payload, Profile, Work};
use tch::Tensor;

/// Its tensor may still be on the device.
pub type Output = Payload<Tensor>;

pub trait Model: 'static {
    type State: Work + Send + 'static;

    fn profile(&self) -> Profile;
    fn intake(&self) -> Intake<Self::State>;
    /// Does whatever would make the first request slower than the tenth.
    fn warm_up(&mut self) -> Result<()>;
}

/// Turns a stream of chunks into another, a bounded piece at a time.
pub trait Streaming: Model {
    /// How many requests gain from sharing a step.
    fn batch_limit(&self) -> usize {
        1
    }

    /// Gives each request's outputs, or its own error.
    fn step(&mut self, states: &mut [&mut Self::State]) -> Vec<Result<Vec<Output>>>;
}

pub trait Sequence: Work {
    /// A key for each input row that is known so far. The prefix cache takes rows with equal keys and equal pasts
    /// to be equal, so a key covers everything that shapes the row's embedding.
    fn keys(&self) -> &[u64];

    /// Within a turn, keys only grow. When this changes, the engine drops the blocks and begins at the first key.
    fn turn(&self) -> u64 {
        0
    }
}

/// Runs on the engine, which decides the rows of each step and where they lie in the cache.
pub trait Autoregressive: Model<State: Sequence> {
    /// What the model draws from a sequence's last row.
    type Drawn;

    fn cache_blocks(&self) -> usize;

    /// Embeds the spans' rows, runs them, and draws for each span that completes its sequence.
    /// It leaves the states alone, so the engine can run a failed batch again one request at a time.
    fn run(&mut self, states: &[&Self::State], spans: Vec<Span>) -> Result<Vec<Self::Drawn>>;

    /// Feeds a draw back as the sequence's next row, or ends the sequence.
    fn commit(&self, state: &mut Self::State, drawn: Self::Drawn) -> Result<Vec<Output>>;
}

/// Takes a loaded model, whose type only its family knows.
pub trait Host {
    fn autoregressive(self, model: impl Autoregressive) -> Result<()>;
    fn streaming(self, model: impl Streaming) -> Result<()>;
}
