#!/bin/bash
# Packs a staged tree as an RPM. Usage: rpm.sh ARCHITECTURE TREE OUTPUT_DIRECTORY
set -euo pipefail
architecture=$1 tree=$(realpath "$2") output=$(realpath -m "$3")
here=$(realpath "$(dirname "$0")")
# shellcheck source=packaging/version.sh
source "$here/version.sh"

find "$tree/usr/share/man" -type f -exec gzip -9nf {} +
# These are where hosts that use RPM expect them. rpm lists only an executable's libraries.
mv "$tree"/usr/share/zsh/{vendor-completions,site-functions}
chmod 755 "$tree/usr/lib64/security/pam_gpu_gate.so"
# Only the polkit of older Debian and Ubuntu releases reads this.
rm -r "$tree/var/lib/polkit-1"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$output"
rm -f "$output"/gpu-gate-*.rpm
rpmbuild -bb --quiet --target "$architecture-linux" --define "_topdir $work" --define "_rpmdir $output" \
    --define "_sourcedir $here" --define "tree $tree" \
    --define "our_version $version" --define "our_release $release" "$here/rpm/gpu-gate.spec" >/dev/null
ls "$output"/gpu-gate-*.rpm
