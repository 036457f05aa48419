//! Safe calls into `shim.cpp`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use anyhow::{Result, anyhow, bail, ensure};
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};
use tch::Tensor;

type OnTwo = unsafe extern "C" fn(*const c_void, *const c_void) -> *const c_char;

static SHIM: LazyLock<Result<Library>> = LazyLock::new(|| {
    let image = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
    ensure!(!image.is_empty(), "this program was built on a libtorch without CUDA");
    let mut file = File::from(memfd_create("omnistage-shim", MemfdFlags::CLOEXEC)?);
    file.write_all(image)?;
    // SAFETY: the library is our own, and its initializers are libtorch's.
    Ok(unsafe { Library::new(format!("/proc/self/fd/{}", file.as_raw_fd())) }?)
});

/// # Safety
/// `F` must be the type of the function `name`, and `invoke` must pass it valid arguments.
unsafe fn call_as<F: Copy>(name: &CStr, invoke: impl FnOnce(F) -> *const c_char) -> Result<()> {
    let shim = SHIM.as_ref().map_err(|error| anyhow!("cannot load libtorch's CUDA libraries: {error:#}"))?;
    // SAFETY: the caller vouches for the type.
    let failure = invoke(*unsafe { shim.get::<F>(name) }?);
    if !failure.is_null() {
        // SAFETY: the message is a C string that lasts until this thread's next call.
        bail!("{}", unsafe { CStr::from_ptr(failure) }.to_string_lossy());
    }
    Ok(())
}

/// # Safety
/// The function `name` must take just this argument.
unsafe fn call<A>(name: &CStr, argument: A) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { call_as(name, |function: unsafe extern "C" fn(A) -> *const c_char| function(argument)) }
}

pub fn device_count() -> Result<usize> {
    let mut count: c_int = 0;
    // SAFETY: it writes one int.
    unsafe { call(c"device_count", &raw mut count) }?;
    Ok(count as usize)
}

/// Gives this thread a stream of its own, as graph capture requires.
pub fn claim_stream(device: usize) -> Result<()> {
    // SAFETY: it takes one int.
    unsafe { call(c"claim_stream", device as c_int) }
}

/// Hands the CUDA allocator's spare blocks back to the driver, in a process that uses CUDA.
pub fn release_cached_memory() {
    if LazyLock::get(&SHIM).is_some() {
        // If it fails, so will the allocation that it was to make room for.
        // SAFETY: it takes one int, which it ignores.
        let _ = unsafe { call(c"release_cached_memory", 0 as c_int) };
    }
}

pub fn prioritize(level: u8) -> Result<()> {
    // SAFETY: it takes one int.
    unsafe { call(c"prioritize", c_int::from(level)) }
}

pub fn current_stream() -> Result<*mut c_void> {
    let mut stream = null_mut();
    // SAFETY: it writes one pointer.
    unsafe { call(c"current_stream", &raw mut stream) }?;
    Ok(stream)
}

pub fn copy_without_waiting(to: &Tensor, from: &Tensor) -> Result<()> {
    // SAFETY: tch's handles point to `at::Tensor`s.
    unsafe { call_as(c"copy_without_waiting", |copy: OnTwo| copy(to.as_ptr().cast(), from.as_ptr().cast())) }
}

/// Of this thread's device. On other cards libtorch has no grouped product, and no fp8 one with a scale for each row.
pub fn is_hopper_or_blackwell() -> bool {
    let mut major: c_int = 0;
    // SAFETY: it writes one int.
    unsafe { call(c"compute_major", &raw mut major) }.expect("the thread has claimed a device");
    matches!(major, 9 | 10)
}

/// Panics on failure, as an operation of tch's would.
fn operate(name: &CStr, operands: [&Tensor; 3]) -> Tensor {
    let (operands, mut result) = (operands.map(Tensor::as_ptr), Tensor::new());
    // SAFETY: tch's handles point to `at::Tensor`s. It reads three, and assigns to one that nothing else holds.
    unsafe { call_as(name, |function: OnTwo| function(operands.as_ptr().cast(), result.as_mut_ptr().cast())) }
        .unwrap_or_else(|error| panic!("{error:#}"));
    result
}

/// cuBLAS applies the tanh form of GELU as it writes the product. tch's own binding passes its flag for GELU as `beta`.
pub fn product_and_gelu(x: &Tensor, matrix: &Tensor, bias: &Tensor) -> Tensor {
    operate(c"product_and_gelu", [bias, x, &matrix.tr()])
}

/// ATen itself never chooses cuDNN's attention in this process: see `claim_stream` in the shim.
pub fn cudnn_attention(qkv: [&Tensor; 3]) -> Tensor {
    operate(c"cudnn_attention", qkv)
}

/// An object of the shim's, freed by the function that it names.
struct Handle(*mut c_void, &'static CStr);

// SAFETY: CUDA's events and graphs may be used from any thread, by one at a time.
unsafe impl Send for Handle {}

impl Handle {
    fn new(create: &CStr, free: &'static CStr) -> Result<Self> {
        let mut handle = Self(null_mut(), free);
        // SAFETY: each creating function writes one pointer.
        unsafe { call(create, &raw mut handle.0) }?;
        Ok(handle)
    }

    fn call(&self, name: &CStr) -> Result<()> {
        // SAFETY: this module passes only the names of this object's own functions.
        unsafe { call(name, self.0) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A device that cannot free has already failed a call whose error was reported.
        let _ = self.call(self.1);
    }
}

/// A point in the current stream's work.
pub struct Event(Handle);

impl Event {
    pub fn record() -> Result<Self> {
        Handle::new(c"event_record", c"event_free").map(Self)
    }

    pub fn wait(&self) -> Result<()> {
        self.0.call(c"event_wait")
    }
}

/// Recorded device work. A replay reads and writes the very buffers that the capture used.
pub struct Graph(Handle);

impl Graph {
    /// It shares its working memory with `sibling`, so the two must never run at once.
    pub fn capture<T>(sibling: Option<&Self>, work: impl FnOnce() -> T) -> Result<(Self, T)> {
        // libtorch's generator keeps one capture's state for the whole process.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        let (graph, sibling) =
            (Handle::new(c"graph_new", c"graph_free")?, sibling.map_or(null_mut(), |graph| graph.0.0));
        // SAFETY: both are graphs, and the second may be null.
        unsafe { call_as(c"graph_begin", |begin: OnTwo| begin(graph.0, sibling)) }?;
        // The stream is of no use until its capture has ended.
        let output = catch_unwind(AssertUnwindSafe(work));
        let ended = graph.call(c"graph_end");
        let output = output.unwrap_or_else(|panic| resume_unwind(panic));
        ended.map(|()| (Self(graph), output))
    }

    pub fn replay(&self) -> Result<()> {
        self.0.call(c"graph_replay")
    }
}
