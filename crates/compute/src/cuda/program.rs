//! Compiles a `.cu` file with NVRTC, once for each device and set of definitions, and launches its kernels.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use anyhow::{Result, anyhow};
use cudarc::driver::{result as driver, sys};
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};
use tch::{Kind, Tensor};

use super::shim::current_stream;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program {
    /// Goes before the source.
    pub definitions: String,
    pub source: &'static str,
}

#[derive(Clone, Copy)]
struct Module {
    /// A `CUmodule`, which is never unloaded.
    handle: usize,
    hopper: bool,
}

impl Program {
    /// Needs only the NVRTC library of the torch wheel, so it also runs without a GPU.
    pub fn compile(&self, hopper: bool) -> Result<CString> {
        let source = [include_str!("common.cu"), &self.definitions, self.source].join("\n");
        let arch = Some(if hopper { "compute_90" } else { "compute_80" });
        let options = CompileOptions { arch, options: vec!["--std=c++17".into()], ..Default::default() };
        let ptx = compile_ptx_with_opts(source, options).map_err(|error| match error {
            CompileError::CompileError { log, .. } => {
                anyhow!("a CUDA kernel does not compile: {}", log.to_string_lossy())
            }
            other => anyhow!("NVRTC failed: {other}"),
        })?;
        Ok(CString::new(ptx.to_src())?)
    }

    /// Stages that load side by side compile different programs at once, and each program once.
    fn module(&self) -> Result<Module> {
        type Slot = Arc<OnceLock<Result<Module, String>>>;
        static MODULES: LazyLock<Mutex<HashMap<(sys::CUdevice, Program), Slot>>> = LazyLock::new(Mutex::default);
        let mut device = 0;
        // SAFETY: it writes one int. `claim_stream` made libtorch's context current.
        unsafe { sys::cuCtxGetDevice(&mut device) }.result()?;
        let load = || -> Result<Module> {
            let major = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
            // SAFETY: the device is the driver's own handle, and PTX is a C string.
            unsafe {
                let hopper = driver::device::get_attribute(device, major)? >= 9;
                Ok(Module {
                    handle: driver::module::load_data(self.compile(hopper)?.as_ptr().cast())? as usize,
                    hopper,
                })
            }
        };
        let slot = MODULES.lock().expect("no holder panics").entry((device, self.clone())).or_default().clone();
        slot.get_or_init(|| load().map_err(|error| format!("{error:#}"))).clone().map_err(|error| anyhow!(error))
    }

    /// Panics on failure, as the ATen operation in its place would. The kernel must call `await_inputs`.
    ///
    /// # Safety
    /// The arguments, each a 64-bit word, must be the kernel's, and its tensors must have the sizes that it expects.
    pub unsafe fn launch(&self, name: &CStr, grid: (i64, i64), threads: u32, words: &[u64]) {
        let launch = || -> Result<()> {
            let Module { handle, hopper } = self.module()?;
            let mut arguments: Vec<*mut c_void> =
                words.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()).collect();
            let mut start_early = sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            };
            let config = sys::CUlaunchConfig {
                gridDimX: grid.0.try_into()?,
                gridDimY: grid.1.try_into()?,
                gridDimZ: 1,
                blockDimX: threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: current_stream()?.cast(),
                attrs: &mut start_early,
                numAttrs: hopper.into(),
            };
            // SAFETY: the module is loaded, and the caller vouches for the arguments.
            unsafe {
                let kernel = driver::module::get_function(handle as sys::CUmodule, name.into())?;
                Ok(sys::cuLaunchKernelEx(&config, kernel, arguments.as_mut_ptr(), std::ptr::null_mut()).result()?)
            }
        };
        launch().unwrap_or_else(|error| panic!("cannot launch {name:?}: {error:#}"));
    }
}

/// A contiguous tensor, as a kernel's argument.
pub fn address(tensor: &Tensor, kind: Kind) -> u64 {
    assert!(
        tensor.device().is_cuda() && tensor.is_contiguous() && tensor.kind() == kind,
        "a kernel's operand does not fit"
    );
    tensor.data_ptr() as u64
}
