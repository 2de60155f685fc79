# `make rpm` builds and stages the files. This only packs them.

%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
# The module is no library for other packages.
%global __provides_exclude_from ^/usr/lib64/security/

Name: gpu-gate
Version: %{our_version}
Release: %{our_release}
Summary: Keep the GPUs of a shared server for batch jobs
License: MIT OR Apache-2.0
Requires: pam, dbus, /usr/bin/udevadm, systemd >= 246
Requires(post): systemd
Requires(preun): systemd
Recommends: polkit

%description
gpu-gate makes the kernel refuse GPUs to logins. A Slurm, HTCondor or PBS job
gets exactly the GPUs that it was allocated, and an admin can lend one for a
while.

Installing it changes nothing until "gpu-gate setup" is run.

%install
cp -a %{tree}/. %{buildroot}

%post
%include %{_sourcedir}/after-install.sh

%preun
# On an upgrade this runs after the new package's script, with a count above 0.
[ "$1" = 0 ] || exit 0
%include %{_sourcedir}/before-removal.sh

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

%files
%defattr(-,root,root,-)
/usr/bin/gpu-gate
/usr/lib64/security/pam_gpu_gate.so
/usr/libexec/gpu-gate
/usr/lib/systemd/system/*
/usr/lib/udev/rules.d/*
/usr/share/bash-completion/completions/*
/usr/share/dbus-1/*/*
/usr/share/fish/vendor_completions.d/*
/usr/share/gpu-gate
/usr/share/polkit-1/*/*
/usr/share/zsh/site-functions/*
/usr/share/man/*/*
%dir /usr/share/doc/gpu-gate
%doc /usr/share/doc/gpu-gate/docs
%doc /usr/share/doc/gpu-gate/*.md
%license /usr/share/doc/gpu-gate/LICENSE-*
