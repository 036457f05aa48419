//! Compiles the `.cu` files with NVRTC, once for each set of sizes, and launches their kernels.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString, c_void};

use anyhow::{Result, anyhow};
use cudarc::driver::{result as driver, sys};
use cudarc::nvrtc::{CompileError, CompileOptions, compile_ptx_with_opts};
use tch::{Kind, Tensor};

use super::shim::current_stream;
use crate::attention::Mixing;
use crate::{BLOCK, Draws, Heads};

/// A source file, and the definitions that go before it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Program {
    definitions: String,
    source: &'static str,
}

impl Program {
    /// Needs only the NVRTC library of the torch wheel, so it also runs without a GPU.
    fn compile(&self) -> Result<CString> {
        let source = [include_str!("common.cu"), &self.definitions, self.source].join("\n");
        let options =
            CompileOptions { arch: Some("compute_80"), options: vec!["--std=c++17".into()], ..Default::default() };
        let ptx = compile_ptx_with_opts(source, options).map_err(|error| match error {
            CompileError::CompileError { log, .. } => {
                anyhow!("a CUDA kernel does not compile: {}", log.to_string_lossy())
            }
            other => anyhow!("NVRTC failed: {other}"),
        })?;
        Ok(CString::new(ptx.to_src())?)
    }

    /// Panics on failure, as the ATen operation in its place would.
    ///
    /// # Safety
    /// The arguments, each a 64-bit word, must be the kernel's, and its tensors must have the sizes that it expects.
    unsafe fn launch(&self, name: &CStr, grid: (i64, i64), threads: u32, words: &[u64]) {
        thread_local!(static MODULES: RefCell<HashMap<Program, sys::CUmodule>> = RefCell::default());
        let launched = MODULES.with_borrow_mut(|modules| -> Result<()> {
            let module = match modules.entry(self.clone()) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    // SAFETY: PTX is a C string, and `claim_stream` made libtorch's context current.
                    *entry.insert(unsafe { driver::module::load_data(self.compile()?.as_ptr().cast()) }?)
                }
            };
            let mut arguments: Vec<*mut c_void> =
                words.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()).collect();
            let grid = (grid.0 as u32, grid.1 as u32, 1);
            // SAFETY: modules are never unloaded, and the caller vouches for the arguments.
            unsafe {
                let kernel = driver::module::get_function(module, name.into())?;
                Ok(driver::launch_kernel(kernel, grid, (threads, 1, 1), 0, current_stream()?.cast(), &mut arguments)?)
            }
        });
        launched.unwrap_or_else(|error| panic!("cannot launch {name:?}: {error:#}"));
    }
}

fn address(tensor: &Tensor, kind: Kind) -> u64 {
    assert!(
        tensor.device().is_cuda() && tensor.is_contiguous() && tensor.kind() == kind,
        "a kernel's operand does not fit"
    );
    tensor.data_ptr() as u64
}

fn attention_program(Heads { query, kv, dim }: Heads, kind: Kind) -> Program {
    let element = if kind == Kind::Float { "float" } else { "bf16" };
    let definitions =
        format!("typedef {element} T; constexpr int HEADS = {query}, KV_HEADS = {kv}, DIM = {dim}, BLOCK = {BLOCK};");
    Program { definitions, source: include_str!("attention.cu") }
}

pub fn attend(mixing: &Mixing) -> Tensor {
    let Mixing { heads, qkv, head_norms, rotation, layout, cache } = *mixing;
    let (kind, rows) = (qkv.kind(), layout.rows() as i64);
    let output = Tensor::empty([rows, heads.query * heads.dim], (kind, qkv.device()));
    let [qkv, keys, values, mixed] = [qkv, &cache.keys, &cache.values, &output].map(|tensor| address(tensor, kind));
    let [cos, sin] = [&rotation.cos, &rotation.sin].map(|tensor| address(tensor, Kind::Float));
    let [query_norm, key_norm] =
        head_norms.map_or([0, 0], |norms| norms.each_ref().map(|norm| address(&norm.weight, kind)));
    let epsilon = head_norms.map_or(0.0, |norms| norms[0].epsilon).to_bits();
    let (program, index) = (attention_program(heads, kind), address(&layout.index, Kind::Int));
    // SAFETY: `Mixing::run` checked the shapes, and `Layout::new` that every block lies in the cache.
    unsafe {
        let arguments = [qkv, query_norm, key_norm, epsilon, cos, sin, index, keys, values, mixed];
        program.launch(c"prepare_heads", (rows, heads.query + heads.kv), 32, &arguments);
        program.launch(c"attend", (rows, heads.query), 512, &[index, keys, values, mixed]);
    }
    output
}

fn sampling_program() -> Program {
    Program { definitions: String::new(), source: include_str!("sampling.cu") }
}

/// Overwrites the logits.
pub fn sample(logits: &Tensor, draws: &Draws) -> Tensor {
    let (rows, vocabulary) = logits.size2().expect("logits are a matrix");
    let tokens = Tensor::empty([rows], (Kind::Int64, logits.device()));
    let arguments = [
        address(logits, Kind::Float),
        vocabulary as u64,
        address(&draws.settings, Kind::Float),
        address(&draws.seen, Kind::Int),
        address(&tokens, Kind::Int64),
    ];
    // SAFETY: `Draws::sample` checked the rows, and the kernel checks each token against the vocabulary.
    unsafe { sampling_program().launch(c"sample", (rows, 1), 1024, &arguments) };
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_compiles() {
        let heads = Heads { query: 32, kv: 4, dim: 128 };
        let programs = [
            (attention_program(heads, Kind::Float), "attend"),
            (attention_program(heads, Kind::BFloat16), "attend"),
            (sampling_program(), "sample"),
        ];
        for (program, kernel) in programs {
            assert!(program.compile().unwrap().to_string_lossy().contains(&format!(".entry {kernel}(")));
        }
    }
}
