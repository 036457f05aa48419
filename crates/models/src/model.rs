//! What a model gives the runtime. Weights are shared and immutable; all that a request changes is its state.

use anyhow::Result;
use compute::Span;
use plane::{ClipProfile, Codes, Intake, Payload, Profile, RawTensor, Size, Work};
use tch::Tensor;

use crate::video::Unprepared;

/// Its tensor may still be on the device.
pub type Output = Payload<Tensor>;

pub trait Model: 'static {
    type State: Work + Send + 'static;

    fn profile(&self) -> Profile;
    fn clips(&self) -> Option<ClipProfile> {
        None
    }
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

/// The experts that a step read in a layer, on average. They decide its time.
pub struct Visits {
    pub distinct: f64,
    /// What uniform routing would give.
    pub uniform: f64,
}

/// Runs on the engine, which decides the rows of each step and where they lie in the cache.
pub trait Autoregressive: Model<State: Sequence> {
    /// What the model draws from a sequence's last row.
    type Drawn;

    fn cache_blocks(&self) -> usize;

    /// How many sequences gain from sharing a step. The less urgent wait.
    fn batch_limit(&self) -> usize {
        usize::MAX
    }

    /// Of the last step, if the model is a mixture of experts and has counted.
    fn experts_visited(&self) -> Option<Visits> {
        None
    }

    /// Embeds the spans' rows, runs them, and draws for each span that completes its sequence.
    /// It leaves the states alone, so the engine can run a failed batch again one request at a time.
    fn run(&mut self, states: &[&Self::State], spans: Vec<Span>) -> Result<Vec<Self::Drawn>>;

    /// Feeds a draw back as the sequence's next row, or ends the sequence.
    fn commit(&self, state: &mut Self::State, drawn: Self::Drawn) -> Result<Vec<Output>>;

    /// A talker's draw, to and from its form in the journal. After a failover the engine commits the draws again, in
    /// place of running the model. A thinker has no use for this: its tokens come back in its job.
    fn to_codes(_: &Self::Drawn) -> Option<Codes> {
        None
    }

    fn from_codes(_: Codes) -> Option<Self::Drawn> {
        None
    }
}

/// Where a request stands in its denoising.
#[derive(Clone, Copy, Debug)]
pub struct Course<Shape = Size> {
    /// Only requests of equal shapes share a step.
    pub shape: Shape,
    pub steps: usize,
    /// The work in one step, in any unit that all requests share.
    pub step_cost: u64,
    /// The steps that are done.
    pub step_index: usize,
    pub has_solver_state: bool,
}

pub trait Denoise: Work {
    fn course(&self) -> Course;
    /// The solver's state, from which a job's snapshot goes on to the same result.
    fn save(&self) -> Result<Tensor>;
    /// What the decoder takes, after the last step.
    fn latents(&self) -> Result<Tensor>;

    /// The steps so far that a cache has served in place of the model.
    fn skipped_steps(&self) -> u32 {
        0
    }

    /// What the last turn gave, if that was only a part of a step which two replicas share.
    fn take_midway(&mut self) -> Option<Vec<Output>> {
        None
    }
}

/// Runs on the step scheduler. A step's credit covers a snapshot, a notice and the latents.
pub trait Diffusion: Model<State: Denoise> {
    /// The most work in a step that several requests share.
    fn batch_cost(&self) -> u64;

    /// Advances requests of one shape by a step each. If it fails, none has advanced.
    fn step(&mut self, states: &mut [&mut Self::State]) -> Result<()>;
}

/// Turns a clip's latents into frames, a few at a time.
pub trait VideoDecoder: 'static {
    type Decoding: Send + 'static;

    /// The bytes of device memory that the model leaves for decoding.
    fn spare_memory(&self) -> Result<u64>;
    /// How much of that a clip takes. It is asked at admission, on another thread.
    fn memory_estimate(&self) -> Box<dyn Fn(Size) -> u64 + Send>;
    /// The most frames that a step gives.
    fn step_frames(&self) -> u32;
    fn warm_up(&self) -> Result<()>;
    fn begin(&self, size: Size, latents: &RawTensor) -> Result<Self::Decoding>;
    fn step(&self, decoding: &mut Self::Decoding) -> Result<Unprepared>;
    fn is_done(decoding: &Self::Decoding) -> bool;
}

/// Takes a loaded model, whose type only its family knows.
pub trait Host {
    fn autoregressive(self, model: impl Autoregressive) -> Result<()>;
    fn streaming(self, model: impl Streaming) -> Result<()>;
    fn diffusion(self, model: impl Diffusion) -> Result<()>;
    fn video_decoder(self, model: impl VideoDecoder) -> Result<()>;
}
