#!/bin/bash
# Stops a build that lacks a tool, and installs nothing. Usage: require.sh SET...
set -euo pipefail

missing=()

require_programs() {
    local program
    for program in "$@"; do
        command -v "$program" >/dev/null || missing+=("$program")
    done
}

for set in "$@"; do
    case $set in
        build)
            require_programs "${CLANG:-clang}" cc
            # The compiler prints the bare name of a library that it cannot find.
            if [[ $(cc -print-file-name=libpam.so 2>/dev/null) != /* ]]; then
                missing+=("libpam's development files")
            fi
            ;;
        deb) require_programs dpkg-deb objdump ;;
        rpm) require_programs rpmbuild objdump ;;
        sysroot) require_programs micromamba ;;
        *) echo "unknown set of tools: $set" >&2; exit 2 ;;
    esac
done

if ((${#missing[@]})); then
    printf 'this build needs %s\n' "${missing[@]}" >&2
    echo "on Debian or Ubuntu, \`make deps\` installs all but micromamba, with sudo apt-get" >&2
    exit 1
fi
