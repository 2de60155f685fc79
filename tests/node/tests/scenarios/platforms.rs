//! Kernels and cgroup layouts: what works there, or what `setup` says is missing.

use gpu_gate_node::{NONE, Node, opened};

use crate::support::*;

#[test]
fn a_deep_or_long_path_is_matched_on_its_first_part_also_inside_namespaces() {
    let node = Node::shared();
    let _cgroups = node.defer("find /sys/fs/cgroup/system.slice/deep* -depth -type d -delete");
    let _job = node.change(
        "gpu-gate job start --scheduler local --id 1 --user alice --cgroup system.slice/deep --gpus 0",
        "gpu-gate job end --scheduler local --id 1",
    );
    let long = "n".repeat(200);
    for (path, expected) in [
        (format!("deep{}", "/d".repeat(100)), &[2][..]),
        (format!("deep/{long}/{long}"), &[2]),
        (format!("deeper{}", "/d".repeat(100)), &NONE),
        (format!("deep{long}"), &NONE),
    ] {
        let printed = node.run(&format!(
            "cgroup=/sys/fs/cgroup/system.slice/{path}; mkdir -p $cgroup
             sh -c \"echo \\$\\$ >$cgroup/cgroup.procs; exec setpriv --reuid=alice unshare -UrC gpu-probe\""
        ));
        assert_eq!(opened(&printed), expected, "{path}");
    }
}

/// Each of these boots the node with other kernel arguments: `make test-matrix`.
mod boots {
    use gpu_gate_node::{ALL, Spec};

    use super::*;

    fn boot(release: &str, kernel_args: &str) -> Node {
        let node = Node::attach(Spec {
            release: release.into(),
            kernel_args: kernel_args.into(),
            ..Spec::from_env()
        });
        node.install();
        node
    }

    #[track_caller]
    fn assert_setup_changes_nothing(node: &Node, setup: &str, missing_and_fix: &[&str]) {
        let files = "cat /etc/pam.d/* /etc/slurm/* 2>/dev/null | cksum; ls -d /{var/lib,run,sys/fs/bpf}/gpu-gate 2>/dev/null || true";
        let before = node.run(files);
        assert_has(&node.try_run(setup).refusal(), missing_and_fix);
        assert_eq!(
            (node.run(files), node.user("alice").opens()),
            (before, ALL.to_vec())
        );
    }

    #[test]
    #[ignore = "boots another kernel: make test-matrix"]
    fn on_a_hybrid_host_logins_are_refused_and_slurm_keeps_its_jobs_exact() {
        let node = boot("bookworm", "systemd.unified_cgroup_hierarchy=0");
        assert_setup_changes_nothing(
            &node,
            "gpu-gate setup --yes",
            &["hybrid", "enforced_by = \"scheduler\""],
        );
        node.run("sed -i s/=no/=yes/ /etc/slurm/cgroup.conf");
        node.restart_slurm();
        node.put(CONFIG, "[slurm]\nenforced_by = \"scheduler\"\n");
        node.run("gpu-gate setup --yes; gpu-gate check --job");
        assert_eq!(node.user("alice").opens(), NONE);
        assert_eq!(node.user("alice").srun("--gres=gpu:2").opens(), [0, 1]);

        node.run(&format!(
            "echo PrologFlags=Contain >>{SLURM_CONF}; echo 'account required pam_slurm_adopt.so' >>/etc/pam.d/sshd
             sed -i /pam_systemd.so/d /etc/pam.d/common-session"
        ));
        node.restart_slurm();
        node.run(
            "runuser -u alice -- sbatch -D /tmp -o /dev/null --gres=gpu:2 --wrap 'sleep infinity'",
        );
        node.wait_until("pgrep -u alice -x sleep");
        let adopted = node
            .user("alice")
            .run("grep :devices: /proc/self/cgroup; gpu-probe");
        assert_has(&adopted, &["step_extern"]);
        assert_eq!(opened(&adopted), NONE, "in our tree it is still a login");
        node.run(&format!(
            "printf '[logins]\\nshare_job_gpus = true\\n' >>{CONFIG}; systemctl reload gpu-gate"
        ));
        assert_eq!(node.user("alice").opens(), [0, 1]);
        node.machine().stop();
    }

    #[test]
    #[ignore = "boots another kernel: make test-matrix"]
    fn without_cgroup_v2_btf_or_the_right_to_read_the_kernel_setup_names_what_is_missing() {
        let node = boot(
            "bullseye",
            "systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1",
        );
        assert_setup_changes_nothing(
            &node,
            "gpu-gate setup --yes",
            &["no cgroup v2", "systemd.unified_cgroup_hierarchy=1"],
        );
        drop(node);

        let node = boot("bullseye", "");
        let no_btf = "unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf; gpu-gate setup --yes'";
        assert_setup_changes_nothing(&node, no_btf, &["no BTF", "CONFIG_DEBUG_INFO_BTF"]);
        node.run("echo confidentiality >/sys/kernel/security/lockdown");
        assert_setup_changes_nothing(
            &node,
            "gpu-gate setup --yes",
            &["lockdown=confidentiality", "lockdown=integrity"],
        );
        node.machine().stop();
    }
}
