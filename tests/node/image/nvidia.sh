#!/bin/bash
# Downloads NVIDIA's nvidia-smi, NVML and CUDA library from Debian's non-free into a new directory.
# The packages are only unpacked, since installing them would pull in the real kernel module.
# Usage: nvidia.sh MIRROR OUT
set -euo pipefail
mirror=$1 out=$(realpath -m "$2")

# Every release's node gets this build, since the simulated driver follows one version's layouts.
suite=trixie version=550.163.01

work=$(mktemp -d "$out.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"

# An apt of our own, which shares only the host's proxy and mirror settings.
mkdir -p etc/apt/{apt.conf.d,preferences.d} var/lib/{apt/lists/partial,dpkg} var/cache/apt
touch var/lib/dpkg/status
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
echo "deb [arch=amd64 signed-by=$keyring] $mirror $suite non-free" >etc/apt/sources.list
apt-config dump | grep -E '^Acquire::https?::' >apt.conf || true
cat >>apt.conf <<END
Dir "$work";
Dir::State::status "$work/var/lib/dpkg/status";
APT::Architecture "amd64";
Acquire::Check-Valid-Until "false";
Acquire::Languages "none";
END
export APT_CONFIG=$work/apt.conf
apt-get update
apt-get download {nvidia-smi,libnvidia-ml1,libcuda1}"=$version-*"

for package in *.deb; do
    dpkg-deb --extract "$package" unpacked
done
mkdir files
cp -L unpacked/usr/lib/nvidia/current/nvidia-smi \
    unpacked/usr/lib/x86_64-linux-gnu/nvidia/current/{libnvidia-ml,libcuda}.so.1 files/
# Another release's build may have got there first.
mv -T files "$out" || [[ -d $out ]]
