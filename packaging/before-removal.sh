#!/bin/sh
# Runs before the files are removed, and not on an upgrade.
set -e

# In an image's chroot, the filter and the schedulers in sight are those of the host that builds it.
if [ ! -d /run/systemd/system ] || systemd-detect-virt --quiet --chroot; then
    exec gpu-gate setup --root / --undo --yes
fi

# Slurm drains a node whose Prolog is missing. So lines that only the admin can take out stop the
# removal, before anything has changed, and ours go while the hooks still exist.
gpu-gate check-unwired
gpu-gate setup --undo --yes
gpu-gate check-unwired
