#!/bin/bash
# Writes a tar archive of the packages that OpenPBS needs at run time and the node lacks.
# The node has no network, and unpacking here spares it minutes of emulated dpkg.
# Usage: libraries.sh RELEASE < THE NODE'S /var/lib/dpkg/status > ARCHIVE
set -euo pipefail
umask 022
release=$1
packages=(postgresql libcjson1 libedit2 libhwloc15 libical3t64 libx11-6 libpython3.13)

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists,archives}/partial "$work"/{none,tree}
cat >"$work/status"
# shellcheck disable=SC2016 # apt expands it
mirror=${NODE_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" >"$work/sources.list"

# The host's proxy settings apply. Its sources, state and hooks do not.
{
    apt-config dump | grep -E '^Acquire::https?::' || true
    cat <<END
Dir::Etc { Main "/dev/null"; Parts "$work/none"; PreferencesParts "$work/none"; };
Dir::Etc { SourceList "$work/sources.list"; SourceParts "$work/none"; };
Dir::State "$work";
Dir::State::Status "$work/status";
Dir::Cache "$work";
Acquire::Check-Valid-Until "false";
Acquire::Languages "none";
APT::Sandbox::User "$(id -un)";
END
} >"$work/apt.conf"
export APT_CONFIG=$work/apt.conf
apt-get -qq update >&2
apt-get -qq install --download-only --no-install-recommends "${packages[@]}" >&2

for deb in "$work"/archives/*.deb; do
    # Only PostgreSQL's JIT compiler uses these, and they are most of the bytes.
    [[ ${deb##*/} == @(libllvm|libz3)* ]] || dpkg-deb --extract "$deb" "$work/tree"
done
tar -C "$work/tree" --owner=0 --group=0 --exclude={doc,locale,man,i18n,bitcode,'llvmjit*'} -c usr
