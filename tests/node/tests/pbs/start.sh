#!/bin/bash
# Runs on the node: makes a one-host PBS complex with eight GPUs from the tree in /opt/pbs.
set -euo pipefail

ldconfig
id postgres &>/dev/null || useradd --system --create-home --shell /bin/bash postgres
echo 'd /run/postgresql 2775 postgres postgres' >/etc/tmpfiles.d/postgresql.conf
systemd-tmpfiles --create postgresql.conf
ln -sfn /usr/lib/postgresql/* /opt/pbs/pgsql
chmod 4755 /opt/pbs/sbin/pbs_{iff,rcp}

cat >/etc/pbs.conf <<END
PBS_SERVER=$HOSTNAME
PBS_EXEC=/opt/pbs
PBS_HOME=/var/spool/pbs
PBS_START_SERVER=1
PBS_START_SCHED=1
PBS_START_COMM=1
PBS_START_MOM=1
END
# OpenPBS installs its own unit outside its tree. These are the settings that shape its cgroup.
cat >/etc/systemd/system/pbs.service <<END
[Unit]
After=node-network.service

[Service]
Type=forking
GuessMainPID=no
Delegate=yes
IgnoreSIGPIPE=no
TimeoutStartSec=10min
ExecStart=/opt/pbs/libexec/pbs_init.d start
ExecStop=/opt/pbs/libexec/pbs_init.d stop

[Install]
WantedBy=multi-user.target
END
systemctl daemon-reload
systemctl enable --now pbs.service

qmgr() { /opt/pbs/bin/qmgr -c "$*"; }
until qmgr list server &>/dev/null; do systemctl -q is-active pbs.service; sleep 0.5; done
qmgr list resource ngpus &>/dev/null || qmgr create resource ngpus type=long,flag=nh
qmgr list node "$HOSTNAME" &>/dev/null || qmgr create node "$HOSTNAME"
qmgr set node "$HOSTNAME" resources_available.ngpus=8,resources_available.ncpus=16
sed -i '/^resources:/ { /ngpus/! s/"$/, ngpus"/ }' /var/spool/pbs/sched_priv/sched_config
kill -HUP "$(</var/spool/pbs/sched_priv/sched.lock)"
