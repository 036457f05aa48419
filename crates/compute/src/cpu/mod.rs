//! CPU kernels. They take f32 activations, and a row's result never depends on the rows beside it.

mod attention;
mod dozens;
mod packed;
mod panels;
mod pointwise;
mod pool;
mod rows;
mod sampling;
mod shim;
mod tile;
mod vector;

pub use attention::attend;
pub use packed::Packed;
pub use panels::{Panels, attend_to_all};
pub use pointwise::{gate, gelu, layer_norm, rms_norm};
pub use pool::start_pool;
pub use rows::Rows;
pub use sampling::sample;
pub use shim::{Noise, enter_inference_mode, hollow};
pub use vector::LANES;
#[cfg(test)]
pub use vector::for_each_cpu_form;
