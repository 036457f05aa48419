//! Where a model runs, and in what precision.

use anyhow::{Result, bail};
use tch::{Device, Kind, Tensor};

use crate::{cpu, cuda};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    pub device: Device,
    /// Whether matrices are rounded to bf16. On CUDA, so are activations.
    pub bf16: bool,
}

impl Placement {
    pub const CPU: Self = Self { device: Device::Cpu, bf16: false };

    /// Loads CUDA if the device needs it. libtorch looks for CUDA once, so this comes before any tensor is made.
    pub fn new(device: Device, bf16: Option<bool>) -> Result<Self> {
        if let Device::Cuda(index) = device {
            let count = cuda::device_count()?;
            if index >= count {
                bail!("there is no device cuda:{index}: this machine has {count} CUDA devices");
            }
        }
        Ok(Self { device, bf16: bf16.unwrap_or(device.is_cuda()) })
    }

    /// Makes this thread a device thread: no gradients, its own CUDA stream, and the process's one CPU pool.
    /// The first call sizes that pool.
    pub fn claim_thread(self, cpu_threads: usize) -> Result<()> {
        cpu::enter_inference_mode();
        // OpenMP's barriers stall whenever another worker holds a core, so ATen stays on the calling thread.
        tch::set_num_threads(1);
        match self.device {
            Device::Cuda(index) => cuda::claim_stream(index),
            _ => {
                cpu::start_pool(cpu_threads);
                Ok(())
            }
        }
    }

    /// Puts this thread's work on the GPU ahead of threads with a lower level. Call it before any work is queued.
    pub fn prioritize(self, level: u8) -> Result<()> {
        if self.device.is_cuda() { cuda::prioritize(level) } else { Ok(()) }
    }

    /// The type of activations.
    pub fn kind(self) -> Kind {
        if self.bf16 && self.device.is_cuda() { Kind::BFloat16 } else { Kind::Float }
    }

    pub fn options(self) -> (Kind, Device) {
        (self.kind(), self.device)
    }

    pub fn activation(self, tensor: &Tensor) -> Tensor {
        tensor.to_device_(self.device, self.kind(), false, false)
    }
}
