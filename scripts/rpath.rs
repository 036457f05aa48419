//! The build script of every package that links libtorch: its programs then run with no variable set.

pub fn main() {
    println!("cargo:rerun-if-env-changed=LIBTORCH");
    let torch = std::env::var("LIBTORCH").expect("run `make setup`, or set LIBTORCH to the torch wheel's folder");
    // RPATH rather than RUNPATH, so that it also serves libraries that are opened at run time.
    println!("cargo:rustc-link-arg=-Wl,--disable-new-dtags,-rpath,{torch}/lib:{torch}/../nvidia/cu13/lib");
}
