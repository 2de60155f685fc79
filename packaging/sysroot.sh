#!/bin/bash
# Makes a directory with RHEL 8's C library, glibc 2.28, to link against.
# Usage: sysroot.sh ARCHITECTURE LINKER DIRECTORY
set -euo pipefail
architecture=$1 linker=$2 sysroot=$3
prefix=$sysroot.new

rm -rf "$prefix"
micromamba create -q -y -p "$prefix" -c conda-forge "sysroot_linux-${architecture/x86_64/64}=2.28"
files=$prefix/$architecture-conda-linux-gnu/sysroot
# It has no libpam. The linker needs only that library's name, and one function that we call in it.
echo 'void pam_get_item(void) {}' |
    "$linker" -shared -nostdlib -Wl,-soname,libpam.so.0 -o "$files/usr/lib64/libpam.so" -x c -
mv "$files" "$sysroot"
rm -r "$prefix"
