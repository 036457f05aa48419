//! Streams, events, graphs and run-time compiled kernels, on libtorch's own CUDA context.

mod kernels;
mod operands;
mod pointwise;
mod product;
mod program;
mod route;
pub mod rows;
mod shim;

pub use kernels::{attend, attend_nearby, has_tiled_attention, sample};
pub use pointwise::{rms_norm, rotate, snake, swiglu, unfold};
pub use product::product;
pub use route::experts;
pub use shim::{
    Event, Graph, claim_stream, copy_without_waiting, cudnn_attention, device_count, is_hopper_or_blackwell,
    prioritize, product_and_gelu, release_cached_memory,
};
