#!/bin/sh
# Runs once the files are in place, after an upgrade too.
set -e

# In an image's chroot, /run and /sys may be those of the host that builds it.
if [ ! -d /run/systemd/system ] || systemd-detect-virt --quiet --chroot; then
    [ -e /etc/gpu-gate/enabled ] ||
        echo 'gpu-gate is installed and does nothing yet. In an image, run "gpu-gate setup --root /".'
    exit 0
fi

systemctl daemon-reload
if [ ! -e /var/lib/gpu-gate/enabled ] && [ ! -e /run/gpu-gate/enabled ]; then
    echo 'gpu-gate is installed and does nothing yet. Run "gpu-gate setup" to see its plan.'
    exit 0
fi

# The new filter takes over from the old in one step. If it cannot, the old one stays.
systemctl try-restart gpu-gate.service gpu-gate-docker.service || true
if ! gpu-gate sync; then
    echo 'The old filter still enforces, but no job or grant can change it. Install the previous' >&2
    echo 'version of gpu-gate again, or lift the filter with "gpu-gate pause".' >&2
    exit 1
fi
