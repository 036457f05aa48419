//! How much memory a device has.

use anyhow::{Context, Result, ensure};
use cudarc::driver::{result as driver, sys};
use tch::Device;

/// All of it, used or not, so that processes which start side by side see the same. It makes no CUDA context.
pub fn device_memory(device: Device) -> Result<u64> {
    let Device::Cuda(index) = device else {
        let system = rustix::system::sysinfo();
        return Ok((system.totalram + system.totalswap) * u64::from(system.mem_unit));
    };
    let ask = || -> Result<u64> {
        // SAFETY: it only tries to open the driver's library.
        ensure!(unsafe { sys::is_culib_present() }, "this machine has no CUDA driver");
        driver::init()?;
        let device = driver::device::get(index.try_into()?)?;
        // SAFETY: the driver has just given this handle.
        Ok(unsafe { driver::device::total_mem(device) }? as u64)
    };
    ask().with_context(|| format!("there is no device cuda:{index}"))
}
