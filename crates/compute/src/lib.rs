//! Layers, caches and sampling on libtorch.
//!
//! A hot operation has a plain ATen form, and may have a CPU and a CUDA kernel, each tested against that form.
//! The operation picks among them, so model code is written once for every device.
//!
//! As in tch, an operation panics if its operands do not fit together.

mod attention;
mod bulk;
mod cache;
mod checks;
mod conv;
mod cpu;
mod cuda;
mod encoding;
mod experts;
mod graphs;
mod history;
mod layers;
mod memory;
mod nearby;
mod pickle;
mod placement;
mod sampling;
mod staged;
mod steps;
mod sum;
mod text;
mod transformer;
mod weights;

pub use attention::{Attention, Heads, Rotary, Rotation};
pub use bulk::{Precision, attend_in_bulk};
pub use cache::{BLOCK, KvCache, Layout, Span};
pub use checks::{Finding, check_kernels, verify_kernels, verify_video_kernels};
pub use conv::{Conv, Fused, Linear};
pub use cpu::Noise;
pub use cuda::release_cached_memory;
pub use encoding::{CrossAttention, Encoded, attend_to_all};
pub use experts::{Experts, Routing};
pub use graphs::{Graphs, Inputs};
pub use history::History;
pub use layers::{FeedForward, Gate, GatedMlp, LayerNorm, RmsNorm, Snake, gelu};
pub use memory::device_memory;
pub use nearby::attend_within;
pub use pickle::read_torch_file;
pub use placement::Placement;
pub use sampling::{Draws, Sampler, Strategy};
pub use staged::Staged;
pub use steps::Steps;
pub use sum::{RowNorm, Sum, Then};
pub use text::read_text;
pub use transformer::{Layer, Transformer};
pub use weights::{Checkpoint, Weights};

#[cfg(test)]
#[path = "../../../fuzz/src/fuzzing.rs"]
mod fuzzing;
#[cfg(test)]
mod pickle_properties;
#[cfg(test)]
mod testing;
