#!/bin/bash
# Gives a Debian tree the bus, the PAM layout and the lockdown of a RHEL 9 host with Secure Boot.
set -euo pipefail
cd "$(dirname "$0")"

systemctl enable dbus-broker.service
systemctl --global enable dbus-broker.service

cp node-lockdown.service /etc/systemd/system/
systemctl enable node-lockdown.service

# PAM loads its modules from /usr/lib64/security, where the RPM puts ours.
mv /usr/lib/x86_64-linux-gnu/security /usr/lib64/
ln -s /usr/lib64/security /usr/lib/x86_64-linux-gnu/

# As under authselect, the shared stacks are links to generated files.
mkdir /etc/authselect
for name in system-auth password-auth; do
    cp shared.pam "/etc/authselect/$name"
done
echo 'session optional pam_umask.so silent' >/etc/authselect/postlogin
ln -s /etc/authselect/* /etc/pam.d/
rm -r /etc/pam.d/common-* /usr/sbin/pam-auth-update /usr/share/pam-configs /var/lib/pam
find /etc/pam.d /usr/lib/pam.d -type f -exec sed -E -i \
    's/^@include common-(auth|account|password|session).*/\1 include system-auth/' {} +
sed s/SHARED/password-auth/ service.pam >/etc/pam.d/sshd
sed s/SHARED/system-auth/ service.pam >/etc/pam.d/login
