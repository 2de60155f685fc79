#!/bin/bash
# The image's first layer: a Debian tree with every package that the scenarios need.
# Usage, as root: packages.sh RELEASE MIRROR TREE
set -euo pipefail
release=$1 mirror=$2 tree=$3
suite=$release architecture=amd64

packages=(
    initramfs-tools zstd kmod
    gcc make libc6-dev
    systemd systemd-sysv udev dbus dbus-user-session libpam-systemd login passwd
    openssh-server openssh-sftp-server openssh-client cron at sudo
    iproute2 procps psmisc less nano
    python3 python3-dbus libnss-extrausers
    podman crun uidmap
)
slurm=(slurmctld slurmd slurm-client munge libpam-slurm-adopt libslurm-dev)
accounting=(slurmdbd slurm-wlm-mysql-plugin mariadb-server-core mariadb-client-core)
case $release in
    # Its slurmd cannot run on cgroup v2.
    bullseye) packages+=(policykit-1) ;;
    bookworm) packages+=(polkitd "${slurm[@]}") ;;
    trixie)
        packages+=(polkitd "${slurm[@]}" "${accounting[@]}" condor minicondor)
        packages+=(docker.io docker-cli docker-compose docker-buildx python3-docker busybox-static)
        packages+=(jupyterhub jupyter-notebook python3-apt gdb)
        ;;
    forky) packages+=(mount polkitd "${slurm[@]}" condor minicondor) ;;
    # Debian 12 has RHEL 9's version of systemd.
    rhel-like)
        suite=bookworm
        packages+=(polkitd "${slurm[@]}" dbus-broker rpm dnf)
        ;;
    arm64)
        suite=trixie architecture=arm64
        packages+=(polkitd "${slurm[@]}")
        ;;
    *)
        echo "unknown release $release: use bullseye, bookworm, trixie, forky, rhel-like or arm64" >&2
        exit 2
        ;;
esac
packages+=(linux-{image,headers}-cloud-"$architecture")

# The host's proxy and mirror settings apply to the guest's packages too.
aptconf=$(mktemp)
trap 'rm -f "$aptconf"' EXIT
apt-config dump | grep -E '^Acquire::https?::' >"$aptconf" || true
echo 'Acquire::Check-Valid-Until "false";' >>"$aptconf"

# shellcheck disable=SC2016 # mmdebstrap gives each hook the tree as $1
mmdebstrap --mode=root --variant=apt --architectures="$architecture" --include="${packages[*]}" \
    --aptopt="$aptconf" \
    --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/locale/*' \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools/conf.d"' \
    --essential-hook='printf "MODULES=list\nRESUME=none\n" >"$1/etc/initramfs-tools/conf.d/node"' \
    --essential-hook='printf "%s\n" virtio_pci virtio_blk ext4 >"$1/etc/initramfs-tools/modules"' \
    --dpkgopt=force-confold \
    --customize-hook='rm "$1/etc/apt/apt.conf.d/99mmdebstrap" "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"' \
    "$suite" "$tree" "deb $mirror $suite main"
