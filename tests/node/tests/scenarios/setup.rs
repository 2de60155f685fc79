//! Trying the gate safely, and taking it out again.

use gpu_gate_node::{ALL, NONE, Node};

use crate::support::*;

fn gpu_service(node: &Node) -> gpu_gate_node::Guard<'_> {
    node.change(
        "systemd-run --unit=inference -p User=bob -p Type=exec gpu-probe --compute /dev/nvidia3",
        "systemctl stop inference; systemctl reset-failed",
    )
}

#[test]
fn pause_and_resume_need_no_daemon_and_a_pause_is_plain_to_see() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    let _down = stop_daemon(&node);
    let paused = node.change("gpu-gate pause --reason 'driver test'", "gpu-gate resume");
    assert_eq!(alice.opens(), ALL);
    assert_has(
        &alice.run("gpu-gate status; gpu-gate metrics"),
        &["PAUSED", "gpu_gate_state{state=\"paused\"} 1"],
    );
    assert_has(
        &node.try_run("gpu-gate check").stdout,
        &["FAIL  filter: the gate is paused", "gpu-gate resume"],
    );
    node.run("systemctl start gpu-gate");
    assert_eq!(alice.opens(), ALL, "a restart does not end a pause");
    node.run("systemctl stop gpu-gate");
    drop(paused);
    assert_eq!(alice.opens(), NONE);
    assert_has(
        &journal_entry(&node, "pause").to_string(),
        &[
            "\"GPU_GATE_BY\":\"root\"",
            "\"GPU_GATE_REASON\":\"driver test\"",
        ],
    );
}

#[test]
fn grants_and_reloads_work_during_a_pause_and_the_daemon_puts_a_lost_filter_back() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let mut alice = node.user("alice").shell();
    let paused = node.pause();
    let id = node.json("gpu-gate grant alice --gpus /dev/nvidia4 --for 1h --json")["id"].clone();
    node.run(&format!(
        "gpu-gate extend {id} --by 1h; systemctl reload gpu-gate"
    ));
    node.run(&format!(
        "gpu-gate grant alice --gpus /dev/nvidia5 --for 1h; gpu-gate revoke {id}"
    ));
    assert_eq!(alice.opens(), ALL);
    drop(paused);
    assert_eq!(alice.opens(), [5]);

    // A pause that ends without `resume` leaves the attaching to the daemon.
    let _paused = node.pause();
    assert_eq!(alice.opens(), ALL);
    node.run("rm /run/gpu-gate/paused; systemctl reload gpu-gate");
    assert_eq!(alice.opens(), [5]);
}

mod long {
    use super::*;

    /// A job's wrapper, which waits for the daemon wherever the gate has a say.
    const WRAPPED: &str = "/usr/libexec/gpu-gate/condor-wrapper echo ran";

    #[test]
    fn declining_or_a_failure_midway_leaves_the_host_as_it_was() {
        let node = installed_only();
        let _broken = node.change(
            "mkdir -p /run/systemd/system/gpu-gate.service.d
             printf '[Service]\\nExecStartPre=/bin/false\\n' >/run/systemd/system/gpu-gate.service.d/fail.conf
             systemctl daemon-reload",
            "rm -r /run/systemd/system/gpu-gate.service.d; systemctl daemon-reload",
        );
        let before = node.run(SNAPSHOT);
        assert!(
            !node
                .try_run("echo n | script -qec 'gpu-gate setup' /dev/null")
                .success()
        );
        assert_has(
            &node.try_run("gpu-gate setup --yes").refusal(),
            &["systemctl restart", "is as it was"],
        );
        assert_eq!(node.run(SNAPSHOT), before);
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), ALL);
    }

    /// Slurm 24.11.5 now and then misses the call that wakes it for a reconfiguration. Here it
    /// misses every one, until it has restarted itself.
    #[test]
    fn a_controller_that_stalls_while_it_rereads_its_files_is_woken() {
        let node = installed_only();
        let main_pid = "systemctl show --value -p MainPID slurmctld";
        let pid = node.run(main_pid);
        assert_ne!(pid, "0", "slurmctld is not running");
        let x86_return = "0xc3";
        let _stalling = node.change(
            &format!("gdb -batch -p {pid} -ex 'set {{char}} pollctl_interrupt = {x86_return}'"),
            &format!(
                "if [[ $({main_pid}) == {pid} ]]; then
                     kill -KILL {pid}; systemctl restart slurmctld
                 fi"
            ),
        );
        let _setup = node.change("gpu-gate setup --yes", "gpu-gate setup --undo --yes");
        assert_ne!(node.run(main_pid), pid);
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [0]);
    }

    #[test]
    fn a_setup_that_is_killed_holds_up_no_job_and_can_be_undone() {
        let node = installed_only();
        let before = node.run(SNAPSHOT);
        let undo = node.change(
            "gpu-gate setup --yes & until [[ -e /var/lib/gpu-gate/setup.json ]]; do kill -0 $!; done; kill -KILL $!",
            "gpu-gate setup --undo --yes",
        );
        node.run("test -e /run/gpu-gate/setting-up -a ! -e /var/lib/gpu-gate/enabled");
        assert_eq!(node.user("alice").run(WRAPPED), "ran");
        drop(undo);
        assert_eq!(node.run(SNAPSHOT), before);
    }

    #[test]
    fn audit_mode_refuses_nothing_and_denials_are_summed_up_in_both_modes() {
        let node = installed_only();
        let _undo = node.defer("gpu-gate setup --undo --yes");
        node.run("rm -f /var/lib/gpu-gate/denials.json; gpu-gate setup --audit --yes");
        let mut alice = node.user("alice").shell();
        assert_eq!(alice.opens(), ALL);
        // A rule is suggested only for a unit that systemd can still describe.
        let _reload = node.defer("systemctl daemon-reload");
        let _unit = node.write(
            "/run/systemd/system/inference.service",
            "[Service]\nType=oneshot\nUser=bob\nEnvironmentFile=-/run/inference\n\
             ExecStart=gpu-probe $NODES\nStandardOutput=truncate:/run/probed\n",
        );
        let _probed = node.defer("rm -f /run/probed /run/inference");
        node.run("echo NODES=/dev/nvidia3 >/run/inference; systemctl start inference");
        assert_has(&alice.run("gpu-gate why"), &["audit mode", "refused"]);
        let down = stop_daemon(&node);
        assert_eq!(alice.run(WRAPPED), "ran");
        drop(down);

        node.run(&format!(
            "sed -i '/^# END/i gate_amd_gpus = false' {CONFIG}"
        ));
        assert_has(
            &node.try_run("gpu-gate setup --yes").refusal(),
            &["gate_amd_gpus", "below `# END gpu-gate`"],
        );
        node.run(&format!(
            "sed -i /^gate_amd/d {CONFIG}; gpu-gate setup --yes; test ! -e {CONFIG}"
        ));
        assert_eq!(alice.opens(), NONE);
        let rows = node.json("gpu-gate denials --since 1d --json");
        let row = |n: usize| {
            ["user", "unit", "program", "refused", "audited"]
                .map(|key| rows[n][key].to_string())
                .join(" ")
        };
        assert_eq!(
            [row(0), row(1)],
            [
                r#""alice" "login" "gpu-probe" 8 8"#,
                r#""bob" "inference.service" "gpu-probe" 0 1"#
            ]
        );

        let shown = node.run("gpu-gate denials");
        let rule = &shown[shown.find("[[access]]").expect("a rule to paste")..];
        let config = configure(&node, rule);
        let opened = node.run("rm /run/inference; systemctl start inference; cat /run/probed");
        assert_eq!(gpu_gate_node::opened(&opened), [3]);
        assert!(
            !node.run("gpu-gate denials").contains("[[access]]"),
            "the rule is in force, and a holder's tries of the other GPUs are no denials"
        );

        drop(config);
        node.run("systemctl start inference");
        let _config = configure(&node, rule);
        assert_has(
            &node.run("gpu-gate denials"),
            &["[[access]]", "gpus = \"0,1,2,3,4,5,6,7\""],
        );
    }

    #[test]
    fn setup_starts_enforcing_under_a_config_that_was_copied_from_a_host_in_audit_mode() {
        let node = installed_only();
        let _undo = node.defer(&format!("gpu-gate setup --undo --yes; rm -f {CONFIG}"));
        let copied = node.run(&format!(
            "gpu-gate setup --audit --yes >&2; cat {CONFIG}; gpu-gate setup --undo --yes >&2"
        ));
        node.run("mkdir -p /etc/gpu-gate");
        node.put(CONFIG, format!("{copied}\n# mine\n"));
        assert_eq!(node.user("alice").opens(), ALL);
        assert_has(&node.run("gpu-gate setup --yes"), &["-mode = \"audit\""]);
        assert_eq!(node.user("alice").opens(), NONE);
        assert_eq!(node.run(&format!("cat {CONFIG}")), "# mine");
    }

    #[test]
    fn a_byte_that_is_not_utf8_in_login_defs_does_not_make_regular_users_system_users() {
        let node = Node::shared();
        let _reload = node.defer("systemctl reload gpu-gate");
        let _defs = node.preserve("/etc/login.defs");
        let opens = || gpu_gate_node::opened(&node.run("setpriv --reuid=600 gpu-probe"));
        assert_eq!(opens(), ALL);
        node.run(
            "printf '# caf\\351\\nUID_MIN 500\\n' >>/etc/login.defs; systemctl reload gpu-gate",
        );
        assert_eq!(opens(), NONE);
    }

    #[test]
    fn removing_the_package_keeps_the_admins_later_edits_and_drains_no_node() {
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let before = node.run(SNAPSHOT);
        // pam-auth-update leaves its records alone once the stack is edited, and manages the stack
        // only while the two match. So they go back together.
        let files = [
            SLURM_CONF,
            "/etc/pam.d/common-session",
            "/var/lib/pam/session",
            "/var/lib/pam/seen",
        ]
        .map(|path| node.preserve(path));
        let edit = format!(
            "echo '# later' >>{SLURM_CONF}; sed -i '/pam_systemd/s/^/#/' /etc/pam.d/common-session"
        );
        let expected = node.run(&format!(
            "cp -a {SLURM_CONF} /etc/pam.d/common-session /tmp; {edit}; ({SNAPSHOT})
             cp -a /tmp/slurm.conf /etc/slurm; cp -a /tmp/common-session /etc/pam.d"
        ));
        node.run(&format!("gpu-gate setup --yes; {edit}"));
        let job = node.user("alice").srun("--gres=gpu:1").shell();
        node.run("apt-get remove -y gpu-gate; ! command -v gpu-gate");
        drop(job);
        let without_records = |snapshot: &str| {
            snapshot
                .lines()
                .rev()
                .skip(1)
                .collect::<Vec<_>>()
                .join("\n")
        };
        assert_eq!(
            without_records(&node.run(SNAPSHOT)),
            without_records(&expected)
        );
        assert_eq!(
            node.run(&format!("cat {SLURM_CONF} /etc/pam.d/common-session")),
            node.run(
                "cat /tmp/slurm.conf; echo '# later'; sed '/pam_systemd/s/^/#/' /tmp/common-session"
            )
        );
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), ALL);
        node.wait_until("[[ $(sinfo -h -o %t) == idle ]]");
        drop(files);
        assert_eq!(node.run(SNAPSHOT), before);
    }

    #[test]
    fn purging_the_package_removes_its_metrics_and_no_others() {
        const TEXTFILES: &str = "/var/lib/prometheus/node-exporter";
        let node = installed_only();
        let _ours = node.write(&format!("{TEXTFILES}/gpu-gate.prom"), "");
        let _other = node.write(&format!("{TEXTFILES}/other.prom"), "");
        node.run("dpkg --purge gpu-gate");
        assert_eq!(
            node.run(&format!(
                "ls {TEXTFILES} | grep -x -e gpu-gate.prom -e other.prom"
            )),
            "other.prom"
        );
    }

    #[test]
    fn a_stack_without_pam_systemd_gets_the_module_whether_pam_auth_update_manages_it_or_not() {
        let node = installed_only();
        // pam-auth-update takes a deleted line for a choice, and records it. A comment stops it.
        for (edit, files_with_module) in [
            ("/pam_systemd/d", "common-session"),
            ("/pam_systemd/s/^/#/", "login sshd"),
        ] {
            let _record = node.preserve("/var/lib/pam/session");
            let _edited = node.edit("/etc/pam.d/common-session", edit);
            let files = "cat /etc/pam.d/* | cksum";
            let before = node.run(files);
            let undo = node.change("gpu-gate setup --yes", "gpu-gate setup --undo --yes");
            assert_eq!(
                node.run("cd /etc/pam.d; grep -l pam_gpu_gate * | xargs"),
                files_with_module
            );
            assert_has(
                &node.user("alice").run("cat /proc/self/cgroup"),
                &["/user.slice/user-1001.slice/"],
            );
            assert_has(&node.run("gpu-gate setup --yes"), &["nothing to change"]);
            drop(undo);
            assert_eq!(node.run(files), before);
        }
    }

    #[test]
    fn the_preview_names_the_service_files_where_pam_auth_update_will_leave_the_stack_alone() {
        let node = installed_only();
        let _edited = node.edit("/etc/pam.d/common-session", "/pam_systemd/s/^/#/");
        let _undo = node.defer("gpu-gate setup --undo --yes");
        let plan = node.run("gpu-gate setup --yes");
        let headers = plan
            .lines()
            .filter_map(|line| line.strip_prefix("+++ /etc/pam.d/"));
        assert_eq!(headers.collect::<Vec<_>>(), ["sshd", "login"], "{plan}");
        assert_eq!(
            node.run("cd /etc/pam.d; grep -l pam_gpu_gate * | xargs"),
            "login sshd"
        );
    }

    #[test]
    fn setup_previews_asks_changes_once_and_undoes_byte_for_byte() {
        let node = installed_only();
        let _service = gpu_service(&node);
        let mut alice = node.user("alice").shell();
        let pid = hold(&mut alice, "/dev/nvidia2");
        let _kill = node.defer(&format!("kill {pid}"));
        let before = node.run(SNAPSHOT);

        let plan = node.run("gpu-gate setup --dry-run");
        assert_has(
            &plan,
            &[
                "Setup will:\n\n1. edit /etc/slurm/slurm.conf:",
                "+++ /etc/slurm/slurm.conf",
                "\n+Prolog=",
                "+++ /etc/pam.d/common-session",
                "pam-auth-update",
            ],
        );
        assert_has(
            &plan,
            &[
                &format!("gpu-probe (pid {pid}) of alice"),
                "users = [\"alice\"]\n    gpus = \"0\"",
            ],
        );
        assert_has(
            &plan,
            &[
                "of bob in inference.service",
                "cgroups = [\"system.slice/inference.service\"]\n    gpus = \"1\"",
            ],
        );
        assert_has(
            &node.try_run("gpu-gate setup </dev/null").refusal(),
            &["--yes"],
        );
        assert_eq!(
            (node.run(SNAPSHOT), alice.opens()),
            (before.clone(), ALL.to_vec())
        );

        let _undo = node.defer("gpu-gate setup --undo --yes");
        assert_has(
            &node.run("echo y | script -qec 'gpu-gate setup' /dev/null"),
            &["Go ahead?", "The gate is set up"],
        );
        assert_eq!(alice.opens(), NONE);
        let after = node.run(SNAPSHOT);
        assert_has(&node.run("gpu-gate setup --yes"), &["nothing to change"]);
        assert_eq!(node.run(SNAPSHOT), after);
        assert_eq!(
            node.run("systemctl show --value -p NeedDaemonReload ssh"),
            "no"
        );

        assert_has(
            &node.run("gpu-gate setup --undo --yes"),
            &[
                "Undoing the setup will:\n\n1. stop",
                "have Slurm reread its configuration",
            ],
        );
        assert_eq!((node.run(SNAPSHOT), alice.opens()), (before, ALL.to_vec()));
    }
}
