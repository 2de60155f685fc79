#!/bin/bash
# Builds the package of the last release from git's history. Usage: last-release.sh DIRECTORY
# The package is DIRECTORY/last-release.deb. It is built once, and kept.
set -euo pipefail
directory=$1
commit=bf5635c
source=$directory/$commit

if ! compgen -G "$source/target/debian/*.deb" >/dev/null; then
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
        echo "this clone lacks commit $commit, the last release: run \`git fetch --unshallow\`" >&2
        exit 1
    fi
    rm -rf "$directory"
    mkdir -p "$source/target"
    # The files get the present time, so that cargo does not take them for those that it has built.
    git archive "$commit" | tar -x --touch -C "$source"
    # Most dependencies are the same, and are built already.
    built=${CARGO_TARGET_DIR:-target}/release
    [[ ! -d $built ]] || cp -a "$built" "$source/target/"
    CARGO_TARGET_DIR=$source/target make -s -C "$source" deb
fi
cp "$source"/target/debian/*.deb "$directory/last-release.deb"
