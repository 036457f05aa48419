//! Builds the program for the wheel, into OUT_DIR: it finds torch beside itself, and holds no path of this machine.

use std::env::{var, var_os};
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    // There is no such file, so this always runs. The cargo below knows what has changed.
    println!("cargo:rerun-if-changed=always");
    let program = var_os("OMNISTAGE_PREBUILT").map_or_else(build, PathBuf::from);
    let out = PathBuf::from(var_os("OUT_DIR").expect("cargo defines it"));
    std::fs::copy(program, out.join("omnistage")).expect("the program exists");
}

fn build() -> PathBuf {
    let torch = var("LIBTORCH").expect("build with pip, or run `make setup`, or set LIBTORCH to libtorch's folder");
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this folder is in the project");
    // A folder of its own: the cargo that runs this script holds a lock, and other flags would spoil `make build`'s.
    let target = root.join(var("CARGO_TARGET_DIR").unwrap_or("target".into())).join("wheel");

    // Panics and asserts name their source files.
    let homes = ["HOME", "CARGO_HOME", "RUSTUP_HOME"].into_iter().filter_map(|name| var(name).ok());
    let folders: Vec<_> = homes.chain([target.display().to_string()]).collect();
    let mut cargo = Command::new(env!("CARGO"));
    let mut hide = |variable, separator: &str, flag, folders: &[String]| {
        let usable = folders.iter().filter(|folder| !folder.contains(separator));
        let given = var(variable).ok().filter(|flags| !flags.is_empty());
        let flags: Vec<_> = given.into_iter().chain(usable.map(|folder| format!("{flag}={folder}=."))).collect();
        cargo.env(variable, flags.join(separator));
    };
    hide("CARGO_ENCODED_RUSTFLAGS", "\x1f", "--remap-path-prefix", &folders);
    hide("CFLAGS", " ", "-ffile-prefix-map", &folders);
    hide("CXXFLAGS", " ", "-ffile-prefix-map", &[&folders[..], &[torch]].concat());

    cargo.args(["build", "--release", "--locked", "--bin", "omnistage"]).current_dir(root);
    cargo.env("CARGO_TARGET_DIR", &target).env("CARGO_BUILD_BUILD_DIR", &target);
    cargo.env("LIBTORCH_AT_RUN_TIME", "$ORIGIN/../torch");
    assert!(cargo.status().expect("cargo is running").success(), "the program did not build");
    target.join("release/omnistage")
}
