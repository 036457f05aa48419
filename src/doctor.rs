//! `omnistage doctor`: what this machine has, what to do about what it lacks, and whether each kernel is right on it.

use std::ffi::{CStr, c_int, c_void};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use compute::{Finding, Placement, check_kernels, device_memory};
use indicatif::HumanBytes;
use tch::Device;

const TORCH: &str = "2.11.0";
const GET_FFMPEG: &str = "Install a full ffmpeg on the PATH (on Debian or Ubuntu: apt install ffmpeg)";
const GET_DRIVER: &str = "For a GPU, install NVIDIA's driver 580 or later; in Docker, also pass --gpus all";
const GET_CUDA: &str = "For a GPU, omnistage must be both built and run on torch's wheel for CUDA 13";

unsafe extern "C" {
    safe fn aoti_torch_abi_version() -> u64;
}

pub fn run() -> Result<()> {
    println!("cpu: {} threads, {}", std::thread::available_parallelism()?, HumanBytes(device_memory(Device::Cpu)?));
    println!("libtorch: {TORCH}, in {}", libtorch_folder());
    report("ffmpeg", ffmpeg());
    report("ffprobe", ask("ffprobe", "-version", "Video, and any audio input but WAV, need it").map(|_| "found"));
    report("driver", driver());
    let gpus: Vec<_> =
        (0..).map(|index| Placement::new(Device::Cuda(index), Some(true))).map_while(Result::ok).collect();
    if let Err(error) = cuda_libraries() {
        println!("cuda: {error:#}. {GET_CUDA}: pip install --force-reinstall torch=={TORCH}");
        return Ok(());
    }
    if gpus.is_empty() {
        println!(
            "cuda: no device, so models run on the CPU. If there is one, check the driver and CUDA_VISIBLE_DEVICES"
        );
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

/// Another release may have every symbol that the program needs, and lay out its objects differently.
pub fn check_libtorch() -> Result<()> {
    let [major, minor, patch, ..] = aoti_torch_abi_version().to_be_bytes();
    let found = format!("{major}.{minor}.{patch}");
    ensure!(
        found == TORCH,
        "omnistage needs libtorch {TORCH}, and {} has {found}. Put that release there: pip install torch=={TORCH}",
        libtorch_folder()
    );
    Ok(())
}

fn libtorch_folder() -> String {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let folder = maps.lines().find_map(|line| line[line.find('/')?..].strip_suffix("/libtorch_cpu.so"));
    folder.unwrap_or("its folder").into()
}

fn report(part: &str, state: Result<impl ToString>) {
    println!("{part}: {}", state.map_or_else(|error| format!("{error:#}"), |state| state.to_string()));
}

fn ask(program: &str, flag: &str, need: &str) -> Result<String> {
    let output = Command::new(program).args(["-hide_banner", flag]).output();
    let output = output.map_err(|_| anyhow!("missing. {need}. {GET_FFMPEG}"))?;
    ensure!(output.status.success(), "broken ({}). {GET_FFMPEG}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn ffmpeg() -> Result<&'static str> {
    let encoders = ask("ffmpeg", "-encoders", "Video, AAC output, and any audio input but WAV, need it")?;
    ensure!(encoders.contains(" libx264 "), "found, but without libx264, which MP4 output needs. {GET_FFMPEG}");
    Ok("found")
}

fn driver() -> Result<String> {
    let get_version = symbol(c"libcuda.so.1", c"cuDriverGetVersion").map_err(|_| anyhow!("missing. {GET_DRIVER}"))?;
    let mut version = 0;
    // SAFETY: this is the function's type, and it writes one int.
    unsafe { std::mem::transmute::<*mut c_void, extern "C" fn(&mut c_int) -> c_int>(get_version)(&mut version) };
    let supported = format!("supports CUDA {}.{}", version / 1000, version % 1000 / 10);
    ensure!(version >= 13000, "too old: it {supported}, and omnistage needs 13.0. {GET_DRIVER}");
    Ok(supported)
}

/// They load without a driver or a device.
fn cuda_libraries() -> Result<()> {
    match Placement::new(Device::Cuda(0), None) {
        Err(error) if error.to_string().starts_with("cannot load") => Err(error),
        _ => symbol(c"libnvrtc.so.13", c"nvrtcVersion").map(drop),
    }
}

fn symbol(library: &CStr, name: &CStr) -> Result<*mut c_void> {
    // SAFETY: both are C strings, and the libraries are NVIDIA's, which a GPU stage loads too.
    let found = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
        (!handle.is_null()).then(|| libc::dlsym(handle, name.as_ptr()))
    };
    found.filter(|address| !address.is_null()).with_context(|| format!("cannot load {}", library.to_string_lossy()))
}
