#!/bin/bash
# Packs a staged tree as a Debian package. Usage: deb.sh TREE OUTPUT_DIRECTORY
set -euo pipefail
tree=$1 output=$2
here=$(dirname "$0")

version=$("$tree/usr/bin/gpu-gate" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)
# The newest symbol version that the two objects really need.
glibc=$(objdump -p "$tree/usr/bin/gpu-gate" "$tree"/usr/lib/*/security/pam_gpu_gate.so |
    grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)

find "$tree/usr/share/man" -type f -exec gzip -9nf {} +
install -d "$tree/DEBIAN" "$output"
install -m 755 "$here"/debian/{postinst,prerm,postrm} "$tree/DEBIAN"
sed -e "s/@VERSION@/$version/" -e "s/@ARCHITECTURE@/$architecture/" -e "s/@GLIBC@/$glibc/" \
    -e "s/@SIZE@/$(du -sk "$tree" | cut -f1)/" "$here/debian/control" >"$tree/DEBIAN/control"
(cd "$tree" && find usr var -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
chmod -R u=rwX,go=rX "$tree"

# With fixed times, the same tree gives the same package. dpkg in Debian 11 cannot read zstd.
rm -f "$output"/gpu-gate_*.deb
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-1700000000} dpkg-deb --root-owner-group -Zgzip --build "$tree" \
    "$output/gpu-gate_${version}_$architecture.deb"
