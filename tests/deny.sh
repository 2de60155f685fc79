#!/bin/bash
# Checks the dependencies with cargo-deny. Usage: deny.sh CACHE_DIRECTORY
# If cargo-deny is not on PATH, it is installed into that directory.
set -euo pipefail
prefix=$1/cargo-deny
version=0.19.0
cargo=${CARGO:-cargo}
PATH=$PATH:$prefix/bin

# conda-forge has it ready built, which saves several minutes.
if ! command -v cargo-deny >/dev/null && command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$prefix" -c conda-forge "cargo-deny=$version" || rm -rf "$prefix"
fi
if ! command -v cargo-deny >/dev/null; then
    "$cargo" install -q --locked --root "$prefix" --version "$version" cargo-deny
fi

"$cargo" deny --locked --workspace check licenses bans sources
"$cargo" deny --locked --manifest-path pam/Cargo.toml check --config pam/deny.toml bans

if GIT_TERMINAL_PROMPT=0 timeout -k 5 30 cargo-deny fetch db </dev/null &>/dev/null; then
    "$cargo" deny --locked --workspace check --disable-fetch advisories
else
    echo 'advisories SKIPPED: their database cannot be reached from this machine'
fi
