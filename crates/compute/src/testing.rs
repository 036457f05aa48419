//! What the kernels' tests share.

use rand::prelude::*;
use tch::{Device, Kind, Tensor};

use crate::Placement;
pub use crate::cpu::for_each_cpu_form;

/// Values of unit variance. Each test thread has the same series, whatever the others draw.
pub fn noise(shape: &[i64]) -> Tensor {
    thread_local!(static RANDOM: std::cell::RefCell<StdRng> = StdRng::seed_from_u64(0).into());
    let draw = |random: &mut StdRng| (0..3).map(|_| random.random_range(-1.0..1.0f32)).sum();
    let values: Vec<f32> = RANDOM.with_borrow_mut(|random| (0..shape.iter().product()).map(|_| draw(random)).collect());
    Tensor::from_slice(&values).view(shape)
}

/// f32 and bf16 on the first GPU.
pub fn cuda_placements() -> [Placement; 2] {
    let placements = [false, true].map(|bf16| Placement::new(Device::Cuda(0), Some(bf16)).unwrap());
    placements[0].claim_thread(1).unwrap();
    placements
}

/// The tolerance is relative to the largest expected value, or to 1 where sums of unit terms have cancelled.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(actual.size(), expected.size());
    let [actual, expected] = [actual, expected].map(|tensor| tensor.to_kind(Kind::Double));
    let error = (actual - &expected).abs().max().double_value(&[]) / expected.abs().max().double_value(&[]).max(1.0);
    assert!(error <= tolerance, "off by {error:e} at shape {:?}", expected.size());
}
