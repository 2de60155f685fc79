//! `setup --dry-run` finds what would make `setup` fail, and names what the gate will not cover.

mod long {
    use gpu_gate_node::{NONE, Node, opened};

    use crate::support::*;

    /// The node has no chattr. 0x10 is its `+i`, and 0x80000 a flag that ext4 keeps on every file.
    fn set_flags(flags: u32) -> String {
        let flags = format!("({flags} | 0x80000).to_bytes(8, 'little')");
        format!(
            "python3 -c \"import fcntl; fcntl.ioctl(open('{SLURM_CONF}'), 0x40086602, {flags})\""
        )
    }

    #[test]
    fn a_dry_run_finds_each_fault_of_the_host() {
        let node = installed_only();
        let old_systemd = "printf '#!/bin/sh\\n[ \"$4\" = Version ] && exec echo 245.4-4ubuntu3; exec /usr/bin/systemctl \"$@\"' | \
                           install /dev/stdin /usr/local/bin/systemctl";
        for (fault, undo, cause) in [
            (
                &*set_flags(0x10),
                &*set_flags(0),
                "slurm.conf: chattr has made it immutable",
            ),
            (
                "mount --bind -o ro /etc/slurm /etc/slurm",
                "umount /etc/slurm",
                "slurm.conf: Read-only file system",
            ),
            (
                "mount --bind -o ro /etc/pam.d /etc/pam.d",
                "umount /etc/pam.d",
                "common-session: Read-only file system",
            ),
            (
                "mkdir -p /var/lib/gpu-gate; mount -t tmpfs -o size=4k none /var/lib/gpu-gate; head -c 4k /dev/zero >/var/lib/gpu-gate/x",
                "umount /var/lib/gpu-gate",
                "No space left",
            ),
            (
                "systemctl mask gpu-gate",
                "systemctl unmask gpu-gate",
                "systemctl unmask gpu-gate.service",
            ),
            (
                old_systemd,
                "rm /usr/local/bin/systemctl",
                "systemd 245 cannot",
            ),
            (
                "systemctl stop slurmctld",
                "systemctl start slurmctld",
                "scontrol ping",
            ),
        ] {
            let _fault = node.change(fault, undo);
            assert_setup_stops(&node, &[cause]);
        }
        let job = node.user("alice").srun("--gres=gpu:1").shell();
        let stopped = node.change("systemctl stop slurmd", "systemctl start slurmd");
        assert_setup_stops(&node, &["running here while slurmd is stopped"]);
        drop((stopped, job));

        let _forged = node.change(
            "runuser -u bob -- salloc --no-shell -J $'x\\n Nodes=gpu01 GRES=gpu:8(IDX:0-7)'",
            &cancel_jobs_of(&["bob"]),
        );
        assert_setup_stops(&node, &["cannot tell the GPUs of Slurm job"]);
    }

    #[test]
    fn a_dry_run_finds_a_filter_at_the_root_that_allows_no_other() {
        let node = installed_only();
        node.put(
            "/tmp/exclusive.py",
            include_str!("../guest/htcondor_exclusive.py"),
        );
        node.run("python3 /tmp/exclusive.py /sys/fs/cgroup");
        assert_setup_stops(
            &node,
            &[
                "another device filter is attached to /sys/fs/cgroup",
                "bpftool",
            ],
        );
        node.reboot();
        node.run("gpu-gate setup --dry-run");
    }

    #[test]
    fn setup_and_check_name_the_services_that_hold_a_gpu() {
        let node = installed_only();
        let _services = node.change(
            "systemd-run --unit=ollama -p User=daemon -p Type=exec gpu-probe --compute /dev/nvidia2
             systemd-run --unit=nvidia-persistenced -p Type=exec gpu-probe --hold /dev/nvidia2
             systemd-run --unit=inference -p User=bob -p Type=exec gpu-probe --compute /dev/nvidia3",
            "systemctl stop ollama nvidia-persistenced inference; systemctl reset-failed",
        );
        let exempt = [
            "root or a system user: ollama.service",
            "cgroups = [\"system.slice/ollama.service\"]",
        ];
        let plan = node.run("gpu-gate setup --dry-run");
        assert_has(
            &plan,
            &[exempt[0], exempt[1], "of bob in inference.service"],
        );
        node.gate();
        let report = node.run("gpu-gate check");
        assert_has(
            &report,
            &[
                exempt[0],
                exempt[1],
                "inference.service has GPU 1 open, and will be refused",
            ],
        );
        assert!(!report.contains("nvidia-persistenced"), "{report}");
    }

    #[test]
    fn a_kernel_is_judged_by_what_it_loads_and_not_by_its_version() {
        let node = installed_only();
        let _undo = node.defer("gpu-gate setup --undo --yes");
        assert_has(&node.run("setarch --uname-2.6 uname -r"), &["2.6."]);
        node.run("setarch --uname-2.6 gpu-gate setup --yes; setarch --uname-2.6 gpu-gate check");
        assert_eq!(node.user("alice").opens(), NONE);
    }

    #[test]
    fn new_drm_nodes_are_gated_though_udevd_may_not_use_bpf() {
        let node = Node::shared();
        let _restart = node.defer("systemctl daemon-reload; systemctl restart systemd-udevd");
        let _sandbox = node.write(
            "/run/systemd/system/systemd-udevd.service.d/old.conf",
            "[Service]\nSystemCallFilter=~bpf\nSystemCallErrorNumber=EPERM\n",
        );
        node.run("systemctl daemon-reload; systemctl restart systemd-udevd");
        let _down = stop_daemon(&node);
        let _drm = crate::hardware::load_module(&node, "nvidia-drm");
        let mut alice = node.user("alice").shell();
        assert!(crate::hardware::reachable(&mut alice, "/dev/dri/render*").is_empty());
        let _paused = node.pause();
        assert_eq!(
            crate::hardware::reachable(&mut alice, "/dev/dri/render*").len(),
            8
        );
    }

    #[test]
    fn logins_whose_stacks_are_the_vendors_run_the_module() {
        let node = installed_only();
        let _unmanaged = node.edit(
            "/etc/pam.d/common-session",
            "/end of pam-auth-update/d; /pam_systemd/d",
        );
        let _moved = node.change(
            "mkdir -p /usr/lib/pam.d; mv /etc/pam.d/{sshd,login} /usr/lib/pam.d/",
            "mv /usr/lib/pam.d/{sshd,login} /etc/pam.d/",
        );
        let before = node.run(SNAPSHOT);
        let undo = node.change("gpu-gate setup --yes", "gpu-gate setup --undo --yes");
        let login = node
            .user("alice")
            .run("cat /proc/self/cgroup /proc/self/loginuid; gpu-probe");
        assert_has(
            &login,
            &["/user.slice/user-1001.slice/gpu-gate-login", "\n1001"],
        );
        assert_eq!(opened(&login), NONE);
        assert_has(&node.run("gpu-gate check"), &["ok    pam"]);
        drop(undo);
        assert_eq!(node.run(SNAPSHOT), before);
    }
}
