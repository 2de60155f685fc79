#!/bin/bash
# The image's second layer: adds the guest's files and the driver to a package tree, and makes a disk.
# Usage, as root: disk.sh RELEASE TREE NVIDIA OUT
# NVIDIA is the directory that nvidia.sh made. It may be absent.
set -euo pipefail
release=$1 tree=$2 nvidia=$3 out=$4 here=$(dirname "$0")
root=$out/root

# /usr is nearly all of the tree. Hard links spare copying it, so its files must only be replaced.
mkdir -p "$root"
cp -al "$tree/usr" "$root/"
find "$tree" -mindepth 1 -maxdepth 1 ! -name usr -exec cp -a -t "$root" {} +
cp -r --remove-destination "$here/guest/." "$root/"

sources=$root/tmp/sources
mkdir "$sources"
cp -r "$here"/{driver,nvml,*.c,*.py,configure.sh,rhel-like} "$out/key.pub" "$sources/"
[[ ! -d $nvidia || $release == arm64 ]] || cp -r "$nvidia" "$sources/nvidia"
# The kernel's objtool reads /proc. In a namespace, the mount cannot outlive a failure.
env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin unshare --mount-proc=/proc --root="$root" \
    --wd=/tmp/sources ./configure.sh "$release"
rm -r "$sources"

mv "$root"/boot/vmlinuz-* "$out/vmlinuz"
mv "$root"/boot/initrd.img-* "$out/initrd"
# The compiler and the headers have done their job, and are a third of the disk.
rm -rf "$root"/usr/src/* "$root"/usr/lib/gcc "$root"/usr/libexec/gcc "$root"/usr/include
mke2fs -q -t ext4 -E lazy_itable_init=0 -d "$root" "$out/disk.raw" 6G
rm -rf "$root"
chown -R --reference="$out" "$out"
