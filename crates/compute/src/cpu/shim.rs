//! Safe calls into `shim.cpp`.

use std::ffi::c_void;

use tch::{Device, Kind, Tensor};

unsafe extern "C" {
    fn omnistage_generator_new(seed: u64) -> *mut c_void;
    fn omnistage_generator_free(generator: *mut c_void);
    fn omnistage_fill_normal(generator: *mut c_void, tensor: *mut c_void);
    fn omnistage_hollow(shape: *const i64, rank: usize) -> *mut c_void;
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
