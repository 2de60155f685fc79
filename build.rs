//! Compiles the eBPF filter, and names the version of its maps after its source.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;
use std::{env, fs};

const SOURCES: [&str; 2] = ["ebpf/filter.c", "ebpf/kernel.h"];

fn main() {
    println!("cargo::rerun-if-changed=ebpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let var = |name| env::var(name).expect("cargo sets this variable");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let target = match var("CARGO_CFG_TARGET_ENDIAN").as_str() {
        "big" => "--target=bpfeb",
        _ => "--target=bpfel",
    };
    // Newer compilers default to instructions that Linux 5.10 does not have.
    let status = Command::new(&clang)
        .args([target, "-mcpu=v2", "-O2", "-g", "-Wall", "-Werror"])
        .args(["-fdebug-compilation-dir=.", "-c", SOURCES[0], "-o"])
        .arg(format!("{}/filter.o", var("OUT_DIR")))
        .status()
        .unwrap_or_else(|error| {
            panic!("cannot run {clang}: {error}; install clang, or name one in $CLANG")
        });
    assert!(status.success(), "{clang} could not compile the filter");

    let mut hasher = DefaultHasher::new();
    for source in SOURCES {
        fs::read(source).expect("it compiled").hash(&mut hasher);
    }
    println!("cargo::rustc-env=FILTER_VERSION={:016x}", hasher.finish());
}
