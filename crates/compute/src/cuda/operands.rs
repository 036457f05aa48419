//! What the bf16 kernels take. Their wrappers give None for other operands, and the ATen form runs.

use tch::{Kind, Tensor};

use super::program::address;

/// The address and strides of a bf16 tensor on CUDA whose last axis can be read 16 bytes at a time.
pub(super) fn strided<const OUTER: usize>(tensor: &Tensor) -> Option<(u64, [u64; OUTER])> {
    if !tensor.device().is_cuda() || tensor.kind() != Kind::BFloat16 || tensor.numel() == 0 {
        return None;
    }
    let (sizes, strides, address) = (tensor.size(), tensor.stride(), tensor.data_ptr() as u64);
    let outer: [i64; OUTER] = strides.strip_suffix(&[1])?.try_into().ok()?;
    let whole = address.is_multiple_of(16) && outer.iter().chain(sizes.last()).all(|size| size % 8 == 0);
    whole.then(|| (address, outer.map(|stride| stride as u64)))
}

/// The same for a matrix.
pub(super) fn aligned(matrix: &Tensor) -> Option<(u64, u64)> {
    strided(matrix).map(|(address, [stride])| (address, stride))
}

pub(super) fn dense(matrix: &Tensor) -> Option<u64> {
    Some(aligned(matrix).filter(|_| matrix.is_contiguous())?.0)
}

pub(super) fn bf16(tensor: &Tensor) -> u64 {
    address(tensor, Kind::BFloat16)
}

pub(super) fn new<const RANK: usize>(shape: [i64; RANK], kind: Kind, like: &Tensor) -> Tensor {
    Tensor::empty(&shape[..], (kind, like.device()))
}

pub(super) fn blocks(items: i64, each: i64) -> i64 {
    (items + each - 1) / each
}
