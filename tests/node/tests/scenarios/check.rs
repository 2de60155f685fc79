//! `gpu-gate check` finds each kind of breakage, and says how to mend it.

use gpu_gate_node::Node;

use crate::support::*;

#[test]
fn a_sound_host_passes_with_a_real_job() {
    let node = Node::shared();
    let report = node.run("gpu-gate check --job");
    assert_has(
        &report,
        &[
            "refused 8 GPUs",
            "slurm job: was allocated, opened and saw only GPU-",
        ],
    );
    assert!(
        report.lines().all(|line| line.starts_with("ok")),
        "{report}"
    );
}

#[test]
fn a_file_alone_is_checked_without_root() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    alice.run(
        r#"printf '\xef\xbb\xbf\r\nMode = "Audit"\r\n\r\n' >good.toml; echo 'mdoe = 1' >bad.toml"#,
    );
    assert_has(
        &alice.run("gpu-gate check --config good.toml"),
        &["is valid"],
    );
    let refused = alice.try_run("gpu-gate check --config bad.toml");
    assert_eq!(refused.status, 1);
    assert_has(
        &refused.stdout,
        &["line 1: unknown key \"mdoe\"", "did you mean \"mode\"?"],
    );
}

mod long {
    use super::*;

    #[track_caller]
    fn assert_fails(node: &Node, command: &str, parts: &[&str]) {
        let report = node.try_run(command);
        assert_eq!(report.status, 1, "{report}");
        assert_has(&report.stdout, parts);
    }

    #[test]
    fn a_stopped_slurmd_has_a_line_even_if_it_does_not_start_at_boot() {
        let node = Node::shared();
        let stopped = ["FAIL  slurm: Slurm is wired, but is not running"];
        let _stopped = node.change("systemctl stop slurmd", "systemctl start slurmd");
        assert_fails(&node, "gpu-gate check", &stopped);
        let _disabled = node.change("systemctl disable slurmd", "systemctl enable slurmd");
        assert_fails(&node, "gpu-gate check", &stopped);
    }

    #[test]
    fn a_script_that_an_earlier_setup_left_is_named_and_slurm_conf_is_not_blamed() {
        const SCRIPT: &str = "/etc/gpu-gate/slurm/taskprolog";
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let _conf = node.edit(SLURM_CONF, "$a TaskProlog=/bin/true");
        let _setup = node.change("gpu-gate setup --yes", "gpu-gate setup --undo --yes");
        // The site drops its own TaskProlog.
        node.run(&format!(
            "test -e {SCRIPT}; sed -i '/TaskProlog=.bin.true/d' {SLURM_CONF}"
        ));
        let report = node.try_run("gpu-gate check").stdout;
        assert_has(&report, &[&format!("{SCRIPT} is left")]);
        assert!(!report.contains(SLURM_CONF), "{report}");
        node.run(&format!("gpu-gate setup --yes; test ! -e {SCRIPT}"));
    }

    #[test]
    fn each_breakage_fails_with_its_fix() {
        let node = Node::shared();
        let check = "gpu-gate check";
        {
            // A running daemon would put the link back.
            let _down = stop_daemon(&node);
            node.run("rm /sys/fs/bpf/gpu-gate/link");
            node.wait_until("setpriv --reuid=1999 gpu-probe /dev/nvidia0 | grep -v errno");
            let parts = [
                "FAIL  filter: its link is not attached",
                "systemctl restart gpu-gate",
                "FAIL  open: an unprivileged user opened 8",
                "FAIL  daemon",
            ];
            assert_fails(&node, check, &parts);
        }
        {
            let _pam = node.edit("/etc/pam.d/common-session", "/pam_gpu_gate/d");
            assert_fails(
                &node,
                check,
                &[
                    "FAIL  pam: pam_gpu_gate.so is not in the stack of sshd, login",
                    "gpu-gate setup",
                ],
            );
        }
        {
            let _restart = node.restart_slurm_later();
            let _slurm = node.edit(SLURM_CONF, "/^Prolog=/d");
            node.restart_slurm();
            assert_fails(
                &node,
                "gpu-gate check --job",
                &[
                    "FAIL  slurm: Slurm is not wired",
                    "FAIL  slurm job: the job had no record",
                ],
            );
        }
        node.run("mkdir -p /etc/gpu-gate");
        for (config, cause) in [
            ("mode = 'of'", "line 1: mode"),
            (
                "[[access]]\nusers = ['alcie']\ngpus = '0'",
                "did you mean alice?",
            ),
            (
                "[[access]]\nusers = ['alice']\ngpus = '9'",
                "there is no GPU \"9\"",
            ),
            ("mode = 'audit'", "not in force"),
        ] {
            let _config = node.write(CONFIG, config);
            assert_fails(&node, check, &["FAIL  config", cause]);
        }
        let no_btf = "unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf; gpu-gate check'";
        assert_fails(
            &node,
            no_btf,
            &[
                "FAIL  kernel: this kernel has no BTF",
                "CONFIG_DEBUG_INFO_BTF",
            ],
        );
        node.run(check);
    }
}
