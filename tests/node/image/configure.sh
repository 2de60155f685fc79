#!/bin/bash
# Runs inside the guest's tree, from the directory that holds its sources.
# Usage: configure.sh RELEASE
set -euo pipefail
release=$1

kernel=$(basename /lib/modules/*)
make -s -C "/lib/modules/$kernel/build" M="$PWD/driver" modules
install -D -m 644 -t "/lib/modules/$kernel/extra" driver/*.ko
depmod "$kernel"
gcc -static -O2 -Wall -Wextra -Werror -s -o /usr/local/bin/gpu-probe gpu-probe.c

install container-hook.py /usr/local/bin/nvidia-container-runtime-hook

# gpu-sim links one of the two NVMLs into the library path.
mkdir -p /usr/local/lib/nvml/stand-in
gcc -shared -fPIC -O2 -Wall -Wextra -Werror -s -Wl,-soname,libnvidia-ml.so.1 \
    -o /usr/local/lib/nvml/stand-in/libnvidia-ml.so.1 nvml/*.c
if [[ -d nvidia ]]; then
    install -D -m 644 -t /usr/local/lib/nvml/real nvidia/libnvidia-ml.so.1
    install -m 644 nvidia/libcuda.so.1 /usr/lib/x86_64-linux-gnu/
    install nvidia/nvidia-smi /usr/bin/
fi
/usr/local/sbin/gpu-sim nvml default
mkdir /usr/local/lib/cuda-stand-in
gcc -shared -fPIC -O2 -Wall -Wextra -Werror -s -o /usr/local/lib/cuda-stand-in/libcuda.so.1 \
    cuda.c /usr/local/lib/nvml/stand-in/libnvidia-ml.so.1

# Every home gets the harness's key, and a root file system for containers that need no registry.
install -D -m 600 key.pub /root/.ssh/authorized_keys
install -D -m 600 key.pub /etc/skel/.ssh/authorized_keys
install -D /usr/local/bin/gpu-probe /etc/skel/rootfs/gpu-probe
groupadd --system gpu-admins
useradd --create-home --shell /bin/bash --uid 1001 alice
useradd --create-home --shell /bin/bash --uid 1002 bob
useradd --create-home --shell /bin/bash --uid 1003 --groups gpu-admins carol
rm -f /etc/update-motd.d/* /etc/resolv.conf
systemd-machine-id-setup
echo LANG=C >/etc/default/locale

# Newer versions of sshd would shut the harness out for the connections that it gives up during boot.
if grep -qi PerSourcePenalties /usr/sbin/sshd; then
    echo 'PerSourcePenalties no' >>/etc/ssh/sshd_config.d/node.conf
fi

if [[ -x /usr/sbin/slurmd ]]; then
    systemctl enable munge slurmctld slurmd
    gcc -shared -fPIC -O2 -Wall -Wextra -Werror -s -o /usr/local/lib/spank_pyxis.so pyxis.c
else
    rm -r /etc/slurm
fi
systemctl enable gpu-sim node-network ssh
systemctl set-default multi-user.target
[[ $release != rhel-like ]] || rhel-like/configure.sh

# Scenarios that need these start them.
for unit in slurmdbd.service condor.service docker.service docker.socket containerd.service jupyterhub.service \
    podman.service podman.socket podman-auto-update.service podman-restart.service \
    podman-clean-transient.service netavark-dhcp-proxy.service netavark-dhcp-proxy.socket \
    netavark-firewalld-reload.service; do
    rm -f /etc/systemd/{system,user}/*.wants/"$unit"
done

# These would only burn emulated CPU.
rm -f /etc/systemd/system/timers.target.wants/* /etc/cron.{d,hourly,daily,weekly}/*
rm -f /etc/systemd/user/sockets.target.wants/*
systemctl mask e2scrub_reap.service getty-static.service getty@tty1.service \
    serial-getty@tty{S,AMA}0.service systemd-tmpfiles-clean.timer systemd-pstore.service \
    systemd-binfmt.service ldconfig.service systemd-hwdb-update.service \
    systemd-journal-catalog-update.service sys-kernel-debug.mount sys-kernel-tracing.mount \
    sys-kernel-config.mount dev-hugepages.mount modprobe@efi_pstore.service \
    modprobe@drm.service modprobe@configfs.service
mkdir -p /etc/systemd/system-generators
for generator in getty ssh sysv gpt-auto hibernate-resume cryptsetup veritysetup integritysetup tpm2; do
    ln -s /dev/null "/etc/systemd/system-generators/systemd-$generator-generator"
done
mkdir -p /etc/systemd/user-generators
ln -s /dev/null /etc/systemd/system-generators/podman-system-generator
ln -s /dev/null /etc/systemd/user-generators/podman-user-generator
