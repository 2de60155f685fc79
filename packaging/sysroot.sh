#!/bin/bash
# Unpacks Debian 11's C library and libpam into a directory. What is linked against them needs no
# glibc newer than 2.31. Usage: sysroot.sh DIRECTORY
set -euo pipefail
sysroot=$1

# shellcheck disable=SC2016 # apt expands it
mirror=${NODE_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
if [[ -z $mirror ]]; then
    echo "apt knows no Debian mirror: run \`make deps\`, set NODE_MIRROR, or build for this host with PORTABLE=no" >&2
    exit 1
fi

rm -rf "$sysroot" "$sysroot.new"
mkdir -p "$(dirname "$sysroot")"
mmdebstrap --quiet --variant=extract --include=libc6-dev,libpam0g-dev,libgcc-s1 \
    --aptopt='Acquire::Check-Valid-Until "false"' bullseye "$sysroot.new" "deb $mirror bullseye main"
# Absolute links would lead back to the host's libraries.
find "$sysroot.new"/{lib*,usr/lib} -type l -lname '/*' -print0 | while IFS= read -r -d '' link; do
    ln -sfr "$sysroot.new$(readlink "$link")" "$link"
done
mv "$sysroot.new" "$sysroot"
