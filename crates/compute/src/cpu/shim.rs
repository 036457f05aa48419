//! Safe calls into `shim.cpp`.

use std::ffi::c_void;

use tch::{Device, Kind, Tensor};

#[repr(C)]
struct Description {
    data: *mut f32,
    sizes: *const i64,
    strides: *const i64,
    rank: usize,
    dense: bool,
}

unsafe extern "C" {
    safe fn omnistage_enter_inference_mode();
    fn omnistage_describe(tensor: *const c_void) -> Description;
    safe fn omnistage_new_matrix(rows: i64, width: i64) -> *mut c_void;
    fn omnistage_generator_new(seed: u64) -> *mut c_void;
    fn omnistage_generator_free(generator: *mut c_void);
    fn omnistage_fill_normal(generator: *mut c_void, tensor: *mut c_void);
    fn omnistage_hollow(shape: *const i64, rank: usize) -> *mut c_void;
}

/// For the rest of this thread's life, libtorch keeps no records for gradients.
pub fn enter_inference_mode() {
    omnistage_enter_inference_mode();
}

/// An f32 CPU tensor's data, sizes and strides, and whether its values fill one stretch of memory.
pub fn describe(tensor: &Tensor) -> (*mut f32, &[i64], &[i64], bool) {
    // SAFETY: tch's handle points to an `at::Tensor`, which owns the sizes and strides.
    let (data, sizes, strides, dense) = unsafe {
        let Description { data, sizes, strides, rank, dense } = omnistage_describe(tensor.as_ptr().cast());
        (data, std::slice::from_raw_parts(sizes, rank), std::slice::from_raw_parts(strides, rank), dense)
    };
    assert!(!data.is_null() || sizes.contains(&0), "CPU kernels take f32 on the CPU");
    (data, sizes, strides, dense)
}

/// f32, with arbitrary values.
pub fn new_matrix(rows: usize, width: usize) -> Tensor {
    let matrix = omnistage_new_matrix(rows as i64, width as i64);
    assert!(!matrix.is_null(), "there is no memory for {rows} rows of {width}");
    // SAFETY: tch takes over the new `at::Tensor`.
    unsafe { Tensor::from_ptr(matrix.cast()) }
}

/// A request's own noise, with the values of `torch.randn` on a seeded CPU generator.
pub struct Noise(*mut c_void);

// SAFETY: the generator is tied to no thread, and `&mut self` guards its state.
unsafe impl Send for Noise {}

impl Noise {
    /// As in torch, only the seed's low 32 bits count.
    pub fn new(seed: u64) -> Self {
        // SAFETY: any seed will do.
        Self(unsafe { omnistage_generator_new(seed) })
    }

    /// f32, on the host.
    pub fn normal(&mut self, shape: &[i64]) -> Tensor {
        let mut noise = Tensor::empty(shape, (Kind::Float, Device::Cpu));
        // SAFETY: the generator is alive, and tch's handle points to an `at::Tensor`.
        unsafe { omnistage_fill_normal(self.0, noise.as_mut_ptr().cast()) };
        noise
    }
}

impl Drop for Noise {
    fn drop(&mut self) {
        // SAFETY: this is the pointer's last use.
        unsafe { omnistage_generator_free(self.0) }
    }
}

/// A tensor on torch's meta device: a shape with no memory.
pub fn hollow(shape: &[i64]) -> Tensor {
    let bytes = shape.iter().try_fold(4i64, |bytes, &size| bytes.checked_mul(size).filter(|_| size >= 0));
    assert!(bytes.is_some(), "{shape:?} is no tensor's shape");
    // SAFETY: the shape is valid, and tch takes over the new `at::Tensor`.
    unsafe { Tensor::from_ptr(omnistage_hollow(shape.as_ptr(), shape.len()).cast()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_torchs_and_each_request_has_its_own() {
        let (mut first, mut second) = (Noise::new(0), Noise::new(0));
        let drawn = first.normal(&[2]);
        assert!(drawn.allclose(&Tensor::from_slice(&[1.540_996f32, -0.293_429]), 0.0, 1e-6, false));
        assert!(second.normal(&[2]).equal(&drawn) && !first.normal(&[2]).equal(&drawn));
    }
}
