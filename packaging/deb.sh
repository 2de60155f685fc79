#!/bin/bash
# Packs a staged tree as a Debian package. Usage: deb.sh ARCHITECTURE TREE OUTPUT_DIRECTORY
set -euo pipefail
tree=$2 output=$3
here=$(dirname "$0")
# shellcheck source=packaging/version.sh
source "$here/version.sh"

case $1 in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) architecture=$(dpkg --print-architecture) ;;
esac
# The newest symbol version that the two objects really need.
glibc=$(objdump -p "$tree/usr/bin/gpu-gate" "$tree"/usr/lib/*/security/pam_gpu_gate.so |
    grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -n 1)

find "$tree/usr/share/man" -type f -exec gzip -9nf {} +
cat "$here/debian/copyright" "$here/../LICENSE-MIT" >"$tree/usr/share/doc/gpu-gate/copyright"
install -D -m 644 "$here/debian/lintian-overrides" "$tree/usr/share/lintian/overrides/gpu-gate"
install -d "$tree/DEBIAN" "$output"
install -m 755 "$here/debian/postrm" "$tree/DEBIAN"
cat "$here/debian/postinst" "$here/after-install.sh" >"$tree/DEBIAN/postinst"
cat "$here/debian/prerm" "$here/before-removal.sh" >"$tree/DEBIAN/prerm"
chmod 755 "$tree"/DEBIAN/{postinst,prerm}
sed -e "s/@VERSION@/$version-$release/" -e "s/@ARCHITECTURE@/$architecture/" -e "s/@GLIBC@/$glibc/" \
    -e "s/@SIZE@/$(du -sk "$tree" | cut -f1)/" "$here/debian/control" >"$tree/DEBIAN/control"
(cd "$tree" && find usr var -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
chmod -R u=rwX,go=rX "$tree"

# dpkg in Debian 11 cannot read zstd.
rm -f "$output"/gpu-gate_*.deb
dpkg-deb --root-owner-group -Zgzip --build "$tree" "$output/gpu-gate_$version-${release}_$architecture.deb"
