//! `omnistage doctor`: what this machine has, and whether each kernel is right on it.

use anyhow::{Result, ensure};
use compute::{Finding, Placement, check_kernels, device_memory};
use indicatif::HumanBytes;
use tch::Device;

pub fn run() -> Result<()> {
    let gpus: Vec<_> =
        (0..).map(|index| Placement::new(Device::Cuda(index), Some(true))).map_while(Result::ok).collect();
    println!("cpu: {} threads, {}", std::thread::available_parallelism()?, HumanBytes(device_memory(Device::Cpu)?));
    for program in ["ffmpeg", "ffprobe"] {
        let found = std::process::Command::new(program).arg("-version").output().is_ok();
        println!(
            "{program}: {}",
            if found { "found" } else { "missing; video, and any audio input but WAV, need it on the PATH" }
        );
    }
    if let Err(error) = Placement::new(Device::Cuda(0), None) {
        println!("cuda: {error:#}");
    }
    let mut failed = 0;
    for (index, placement) in gpus.into_iter().enumerate() {
        println!(
            "cuda:{index}: {}; errors against f32, of our kernel and of ATen in bf16",
            HumanBytes(device_memory(placement.device)?)
        );
        placement.claim_thread(1)?;
        for finding in check_kernels(placement, true)? {
            let Finding { kernel, error, aten_error } = &finding;
            println!("  {kernel:44}{error:9.2e}{aten_error:9.2e}  {}", if finding.passes() { "ok" } else { "WRONG" });
            failed += usize::from(!finding.passes());
        }
    }
    ensure!(failed == 0, "{failed} kernels are wrong on this machine");
    Ok(())
}
