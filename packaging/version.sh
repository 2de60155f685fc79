#!/bin/bash
# Sourced by the scripts that make packages. It sets `version`, `release` and SOURCE_DATE_EPOCH.
#
# The release is the time of the last commit, so that the package of a later commit is an upgrade.
# With fixed times, the same tree gives the same package.
top=$(dirname "${BASH_SOURCE[0]}")/..
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$top/Cargo.toml")
if [[ -z ${SOURCE_DATE_EPOCH-} ]]; then
    SOURCE_DATE_EPOCH=$(git -C "$top" log -1 --format=%ct 2>/dev/null || stat -c %Y "$top/Cargo.toml")
fi
release=$(date -u -d "@$SOURCE_DATE_EPOCH" +%Y%m%d%H%M%S)
export version release SOURCE_DATE_EPOCH
