#!/bin/bash
# Installs what a make target needs and this Debian or Ubuntu machine lacks. Usage: tools.sh SET...
set -euo pipefail

packages=()
for set in "$@"; do
    case $set in
        build) packages+=(clang gcc libc6-dev libpam0g-dev) ;;
        deb) packages+=(binutils) ;;
        rpm) packages+=(binutils rpm) ;;
        aarch64) packages+=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross) ;;
        arm64-node) packages+=(arch-test binfmt-support qemu-system-arm qemu-user-static) ;;
        lint-packages) packages+=(lintian rpmlint) ;;
        node) packages+=(debian-archive-keyring e2fsprogs mmdebstrap openssh-client qemu-system-x86) ;;
        matrix) packages+=(clang-19) ;;
        lint) packages+=(python3-venv shellcheck) ;;
        *) echo "unknown set of tools: $set" >&2; exit 2 ;;
    esac
done

if ! command -v dpkg-query >/dev/null; then
    echo "this is no Debian system, so install the likes of these yourself: ${packages[*]}" >&2
    exit 0
fi
as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo "${as_root[@]}")
missing=()
for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
# The images come from the mirror that apt's lists name.
if ((${#missing[@]})) || [[ -z $(apt-get indextargets) ]]; then
    echo "updating apt's lists, and installing: ${missing[*]:-nothing}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
fi

# The arm64 image is made by running its programs here. Without systemd, nothing has enabled that.
if [[ " $* " == *' arm64-node '* ]] && ! arch-test arm64 >/dev/null; then
    "${as_root[@]}" update-binfmts --enable qemu-aarch64
fi
