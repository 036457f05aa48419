//! Builds the two shims. CUDA's is a shared library that the program embeds and opens on demand, so a CPU worker never
//! pays for loading libtorch's CUDA half. With a CPU-only libtorch that library is left empty.

#[path = "../../scripts/rpath.rs"]
mod rpath;

use std::path::PathBuf;

fn main() {
    rpath::main();
    println!("cargo:rerun-if-changed=src/cpu/shim.cpp\ncargo:rerun-if-changed=src/cuda/shim.cpp");
    let folder = |variable| PathBuf::from(std::env::var_os(variable).expect("cargo and the set-up define it"));
    let (torch, shim) = (folder("LIBTORCH"), folder("OUT_DIR").join("shim.so"));
    let cuda = torch.join("../nvidia/cu13");
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++17")
        .opt_level(1)
        .warnings(false)
        .include(torch.join("include"))
        .include(cuda.join("include"));
    build.clone().file("src/cpu/shim.cpp").compile("omnistage_shim");
    if !torch.join("lib/libtorch_cuda.so").exists() {
        return std::fs::write(shim, []).expect("OUT_DIR is writable");
    }
    let mut compiler = build.get_compiler().to_command();
    compiler.args(["-shared", "-s", "src/cuda/shim.cpp", "-o"]).arg(shim);
    compiler.arg("-L").arg(torch.join("lib")).arg("-L").arg(cuda.join("lib"));
    compiler.args(["-ltorch_cuda", "-lc10_cuda", "-ltorch_cpu", "-lc10", "-l:libcudart.so.13"]);
    assert!(compiler.status().expect("a C++ compiler is installed").success(), "the CUDA shim did not compile");
}
