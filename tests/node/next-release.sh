#!/bin/bash
# Builds, in a directory, the package of a made-up later release whose maps have another layout.
# Usage: next-release.sh DIRECTORY (deb | rpm)
set -euo pipefail
copy=$1 kind=$2

rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z | xargs -0 cp --parents -t "$copy"
sed -i 's/PATH_BYTES = 196/PATH_BYTES = 188/; s/RIGHT_WORDS = 84/RIGHT_WORDS = 96/' "$copy/ebpf/filter.c"
sed -i 's/KEY_BYTES: usize = 196/KEY_BYTES: usize = 188/' "$copy/src/policy/cgroup.rs"
sed -i 's/RIGHT_WORDS: usize = 84/RIGHT_WORDS: usize = 96/' "$copy/src/policy/rights.rs"
# It starts from the dependencies that are built already. In a shared directory, cargo would take
# this build for that of the real sources from then on.
mkdir "$copy/target"
cp -a "${CARGO_TARGET_DIR:-target}/release" "$copy/target/"
SOURCE_DATE_EPOCH=$(date +%s) CARGO_TARGET_DIR=$copy/target make -s -C "$copy" "$kind"
