//! A tensor on its way to the host.

use anyhow::Result;
use tch::{Device, Tensor};

use crate::cuda::Event;

/// The device thread starts the copy, and another thread waits for it.
pub struct Staged {
    host: Tensor,
    copied: Option<Event>,
}

impl Staged {
    /// On CUDA the copy goes to pinned memory, behind the work that is queued on this thread's stream.
    pub fn start(tensor: &Tensor) -> Result<Self> {
        let host = tensor.f_contiguous()?.f_to_device_(Device::Cpu, tensor.kind(), true, false)?;
        Ok(Self { host, copied: tensor.device().is_cuda().then(Event::record).transpose()? })
    }

    /// Waits for the values, and releases the tensor.
    pub fn into_bytes(self) -> Result<Vec<u8>> {
        self.copied.as_ref().map(Event::wait).transpose()?;
        let mut bytes = vec![0; self.host.numel() * self.host.kind().elt_size_in_bytes()];
        self.host.f_copy_data_u8(&mut bytes, self.host.numel())?;
        Ok(bytes)
    }

    pub(crate) fn into_values<T: bytemuck::Pod>(self) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(&self.into_bytes()?))
    }
}

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::testing::cuda_placements;

    fn another_thread_gets_the_values_in_row_order(device: Device) {
        let staged = Staged::start(&Tensor::arange(6, (Kind::Uint8, device)).view([2, 3]).tr()).unwrap();
        assert_eq!(std::thread::spawn(|| staged.into_bytes()).join().unwrap().unwrap(), [0, 3, 1, 4, 2, 5]);
    }

    #[test]
    fn from_the_cpu() {
        another_thread_gets_the_values_in_row_order(Device::Cpu);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn from_cuda() {
        another_thread_gets_the_values_in_row_order(cuda_placements()[0].device);
    }
}
