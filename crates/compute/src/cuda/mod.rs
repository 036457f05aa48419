//! Streams, events, graphs and run-time compiled kernels, on libtorch's own CUDA context.

pub mod fused;
mod kernels;
mod program;
mod shim;

pub use kernels::{attend, sample};
pub use shim::{Event, Graph, claim_stream, copy_without_waiting, device_count, prioritize, release_cached_memory};
