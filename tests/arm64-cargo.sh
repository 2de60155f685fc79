#!/bin/bash
# Prints a cargo command that can build for arm64. Usage: arm64-cargo.sh CACHE_DIRECTORY
set -euo pipefail
target=aarch64-unknown-linux-gnu
version=1.94.0
prefix=$1/rust-$version-arm64

if [[ ! -x $prefix/bin/cargo ]]; then
    if timeout 60 rustup target add "$target" &>/dev/null; then
        echo "${CARGO:-cargo}"
        exit
    fi
    # Its dependencies are only a C compiler, which the host has.
    micromamba create -q -y --no-deps -p "$prefix" -c conda-forge "rust=$version" "rust-std-$target=$version" >&2
fi
echo "env RUSTC=$prefix/bin/rustc $prefix/bin/cargo"
