//! Builds the two shims. CUDA's is a shared library that the program embeds and opens on demand, so a CPU worker never
//! pays for loading libtorch's CUDA half. With a CPU-only libtorch that library is left empty.

#[path = "../../scripts/rpath.rs"]
mod rpath;

use std::env::var_os;
use std::path::{Path, PathBuf};

fn main() {
    rpath::main();
    println!("cargo:rerun-if-changed=src/cpu/shim.cpp\ncargo:rerun-if-changed=src/cuda/shim.cpp");
    println!("cargo:rerun-if-env-changed=CUDA_HOME\ncargo:rerun-if-env-changed=OMNISTAGE_NO_CUDA");
    let folder = |variable| PathBuf::from(var_os(variable).expect("cargo and the set-up define it"));
    let (torch, shim) = (folder("LIBTORCH"), folder("OUT_DIR").join("shim.so"));
    let version = std::fs::read_to_string(torch.join("include/torch/headeronly/version.h")).unwrap_or_default();
    if !version.contains("\"2.11.0\"") {
        return println!("cargo::error=LIBTORCH must be a folder of libtorch 2.11.0, and {torch:?} is not");
    }
    let mut build = cc::Build::new();
    build.cpp(true).std("c++17").opt_level(1).warnings(false).include(torch.join("include"));
    build.clone().file("src/cpu/shim.cpp").compile("omnistage_shim");
    if !torch.join("lib/libtorch_cuda.so").exists() || var_os("OMNISTAGE_NO_CUDA").is_some() {
        return std::fs::write(shim, []).expect("OUT_DIR is writable");
    }
    let Some((cuda, libraries)) = find_cuda(&torch) else {
        return println!(
            "cargo::error=CUDA 13's headers are missing. Run `pip install 'nvidia-cuda-crt==13.0.*'` where torch is, \
             or set CUDA_HOME to a CUDA 13 toolkit, or set OMNISTAGE_NO_CUDA=1 to build for the CPU alone"
        );
    };
    let mut compiler = build.include(cuda.join("include")).get_compiler().to_command();
    compiler.args(["-shared", "-s", "src/cuda/shim.cpp", "-o"]).arg(shim);
    compiler.arg("-L").arg(torch.join("lib")).arg("-L").arg(libraries);
    compiler.args(["-ltorch_cuda", "-lc10_cuda", "-ltorch_cpu", "-lc10", "-l:libcudart.so.13"]);
    assert!(compiler.status().expect("a C++ compiler is installed").success(), "the CUDA shim did not compile");
}

/// The CUDA that came with the torch wheel, or else a toolkit, and its folder of libraries.
fn find_cuda(torch: &Path) -> Option<(PathBuf, PathBuf)> {
    let toolkit = PathBuf::from(var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    [(torch.join("../nvidia/cu13"), "lib"), (toolkit, "lib64")]
        .map(|(cuda, libraries)| (cuda.clone(), cuda.join(libraries)))
        .into_iter()
        .find(|(cuda, libraries)| cuda.join("include/crt").exists() && libraries.join("libcudart.so.13").exists())
}
