#!/bin/bash
# Prints the directory that holds RELEASE's image, after building the layers whose inputs changed.
# Usage: build.sh RELEASE CACHE
set -euo pipefail
umask 022
release=$1 cache=$2
cd "$(dirname "$0")"

hash() { find "$@" -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -c1-12; }
as_root() { if ((EUID == 0)); then "$@"; else sudo --preserve-env=http_proxy,https_proxy "$@"; fi; }

tree=$cache/packages-$release-$(sha256sum <packages.sh | cut -c1-12)
nvidia=$cache/nvidia-$(sha256sum <nvidia.sh | cut -c1-12)
image=$cache/image-$release-$(hash .)

build() {
    # shellcheck disable=SC2016 # apt expands it
    mirror=${NODE_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
    if [[ ! -d $tree ]]; then
        echo "Installing Debian $release for the test node: a few minutes, once."
        : "${mirror:?apt knows no Debian mirror: run apt-get update, or set NODE_MIRROR}"
        as_root rm -rf "$cache/packages-$release-"*
        as_root ./packages.sh "$release" "$mirror" "$tree.part" &>"$log"
        mv "$tree.part" "$tree"
    fi
    if [[ ! -d $nvidia ]] && ! ./nvidia.sh "$mirror" "$nvidia" &>"$nvidia_log"; then
        echo "Cannot get NVIDIA's NVML and nvidia-smi, so the node will use the stand-in NVML." \
            "See $nvidia_log, and remove $image to try again."
    fi
    echo "Building the test node's disk."
    # A node that runs from an older image keeps its open files.
    as_root rm -rf "$cache/image-$release-"*
    mkdir "$image.part"
    [[ -f $cache/key ]] || ssh-keygen -q -t ed25519 -N '' -C gpu-gate-node -f "$cache/key"
    cp "$cache/key.pub" "$image.part/"
    as_root ./disk.sh "$release" "$tree" "$nvidia" "$image.part" &>"$log"
    mv "$image.part" "$image"
}

mkdir -p "$cache"
log=$cache/build-$release.log
nvidia_log=$cache/build-$release-nvidia.log
exec 9>"$cache/build-$release.lock"
flock 9
trap '(($? == 0)) || tail -n 30 "$log" >&2' EXIT
[[ -d $image ]] || build >&2
echo "$image"
