//! The build script of every package that links libtorch: its programs then run with no variable set.

pub fn main() {
    println!("cargo:rerun-if-env-changed=LIBTORCH\ncargo:rerun-if-env-changed=LIBTORCH_AT_RUN_TIME");
    let torch = std::env::var("LIBTORCH_AT_RUN_TIME").or_else(|_| std::env::var("LIBTORCH"));
    let torch = torch.expect("run `make setup`, or set LIBTORCH to libtorch's folder");
    // RPATH rather than RUNPATH, so that it also serves libraries that are opened at run time.
    println!("cargo:rustc-link-arg=-Wl,--disable-new-dtags,-rpath,{torch}/lib:{torch}/../nvidia/cu13/lib");
}
