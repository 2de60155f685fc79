//! Slurm and its host as they change under a gate that is set up.

use gpu_gate_node::{NONE, Node, opened};

use crate::hardware::{gpus_in, status};
use crate::support::*;

const TWO: &str = "--gres=gpu:2";

#[test]
fn an_allocation_with_no_step_holds_its_gpus() {
    let node = Node::shared();
    let _revoke = node.revoke_later("bob");
    let first = node.user("alice").salloc("--gres=gpu:1").shell();
    assert_has(
        &node
            .try_run("gpu-gate grant bob --gpus /dev/nvidia0 --for 1h")
            .refusal(),
        &["of alice holds it"],
    );
    let _second = node.user("alice").salloc("--gres=gpu:1").shell();
    assert_eq!(gpus_in(&status(&node))[3]["holders"][0]["user"], "alice");
    drop(first);
    node.run("gpu-gate grant bob --gpus /dev/nvidia0 --for 1h");
}

mod long {
    use gpu_gate_node::{ALL, Guard, wait_for};

    use super::*;

    const PLUGSTACK: &str = "/etc/slurm/plugstack.conf";

    /// Sets the gate up afresh when dropped. Take it before the guards that change Slurm.
    fn set_up_again_later(node: &Node) -> [Guard<'_>; 2] {
        [
            node.restart_slurm_later(),
            node.defer("gpu-gate setup --yes"),
        ]
    }

    #[test]
    fn share_job_gpus_follows_an_allocation_with_no_step() {
        let node = Node::shared();
        let _config = configure(&node, "[logins]\nshare_job_gpus = true\n");
        let mut allocation = node.user("alice").salloc(TWO).shell();
        wait_for("the login to share the GPUs", || {
            allocation.opens() == [0, 1]
        });
        drop(allocation);
        assert_eq!(node.user("alice").opens(), NONE);
    }

    #[test]
    fn status_and_grants_go_on_while_the_controller_is_down() {
        let node = Node::shared();
        let _down = node.change("systemctl stop slurmctld", "systemctl start slurmctld");
        let status = status(&node);
        assert_eq!(status["daemon_running"], true);
        assert_has(&status["notes"].to_string(), &["Slurm does not answer"]);
        let _grant = node.grant("alice", "0", "1h");
        assert_eq!(node.user("alice").opens(), [2]);
    }

    #[test]
    fn a_job_gets_its_gpus_while_run_is_full() {
        let node = Node::shared();
        let mut alice = node.user("alice").shell();
        // The Prolog must then store what it learns of the new slurmd too.
        let _down = stop_daemon(&node);
        node.run("systemctl restart slurmd; rm -f /run/gpu-gate/slurm.json");
        let _first = node.user("bob").salloc("--gres=gpu:1").shell();
        let full = node.change("cat /dev/zero >/run/fill || true", "rm /run/fill");
        let report = alice.run(&format!(
            "srun {TWO} bash -c '{REPORT}; gpu-gate jobs' </dev/null"
        ));
        assert_eq!(opened_and_numbered(&report), [1, 2]);
        assert_has(&report, &["alice"]);
        node.wait_until("[[ ! $(squeue -h -u alice) && ! $(sinfo -Rh) ]]");
        assert!(listing(&node, "jobs").is_empty());
        drop(full);
    }

    #[test]
    fn a_gres_conf_that_is_touched_after_slurmd_starts_changes_nothing_and_one_that_is_edited_is_not_believed()
     {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _down = stop_daemon(&node);
        let restart_and = |edit: &str| {
            node.run(&format!(
                "systemctl restart slurmd; rm -f /run/gpu-gate/slurm.json
                 booted=$EPOCHSECONDS; until ((EPOCHSECONDS > booted + 1)); do sleep 0.2; done; {edit}"
            ))
        };
        restart_and(&format!("touch {GRES_CONF}"));
        assert_eq!(node.user("alice").srun(TWO).opens(), [0, 1]);

        let _gres = node.write(
            GRES_CONF,
            "Name=gpu File=/dev/nvidia[4-7]\nName=gpu File=/dev/nvidia[0-3]\n",
        );
        assert_eq!(
            node.user("alice").srun(TWO).opens(),
            [0, 1],
            "slurmd has not read it"
        );
        assert_has(
            &node.try_run("gpu-gate check").stdout,
            &["other GPUs than slurmd has read"],
        );
    }

    #[test]
    fn a_slurmd_that_rereads_its_files_under_the_same_pid_is_asked_again() {
        let node = Node::shared();
        if !node.try_run(crate::sites::SLURM_24_05).success() {
            return println!("this release's slurmd does not start itself afresh");
        }
        let _restart = node.restart_slurm_later();
        let _reload = node.defer("systemctl daemon-reload");
        let _unit = node.write(
            "/run/systemd/system/slurmd.service.d/d.conf",
            "[Service]\nType=simple\nExecStart=\nExecStart=/usr/sbin/slurmd -D -s\n",
        );
        node.run("systemctl daemon-reload");
        node.restart_slurm();
        let _down = stop_daemon(&node);
        assert_eq!(node.user("alice").srun(TWO).opens(), [0, 1]);
        let (pid, booted) = (
            node.run("pgrep -ox slurmd"),
            node.run("scontrol show slurmd | grep Boot"),
        );
        let _gres = node.write(
            GRES_CONF,
            "Name=gpu File=/dev/nvidia[4-7]\nName=gpu File=/dev/nvidia[0-3]\n",
        );
        node.run("scontrol reconfigure");
        node.wait_until(&format!(
            "scontrol show slurmd | grep Boot | grep -v '{booted}'"
        ));
        assert_eq!(
            (
                node.user("alice").srun(TWO).opens(),
                node.run("pgrep -ox slurmd")
            ),
            (vec![4, 5], pid)
        );
    }

    #[test]
    fn a_task_prolog_that_is_no_longer_needed_keeps_working_until_setup_takes_it_out() {
        let node = Node::shared();
        let _again = set_up_again_later(&node);
        let _constrained = constrain_devices(&node);
        assert_eq!(
            opened_and_numbered(&node.user("alice").srun(TWO).run(REPORT)),
            [0, 1]
        );
        assert_has(
            &node.run("gpu-gate check"),
            &["warn  slurm: /etc/slurm/slurm.conf:", "so it can go"],
        );

        let _pyxis = node.write(PLUGSTACK, "required /usr/local/lib/spank_pyxis.so\n");
        node.restart_slurm();
        let in_a_container = "srun --gres=gpu:2 --container-image=ubuntu gpu-probe";
        assert_has(
            &node.user("alice").try_run(in_a_container).refusal(),
            &["TaskProlog failed"],
        );
        assert_has(
            &node.try_run("gpu-gate check").stdout,
            &["FAIL  slurm", "fails every job in a container of pyxis"],
        );

        assert_has(&node.run("gpu-gate setup --yes"), &["\n-TaskProlog="]);
        assert_eq!(opened(&node.user("alice").run(in_a_container)), [0, 1]);
        assert!(
            node.run("gpu-gate check --job")
                .lines()
                .all(|line| line.starts_with("ok"))
        );
    }

    #[test]
    fn check_fails_once_containers_hide_a_task_prolog_that_is_needed() {
        let node = Node::shared();
        let _pyxis = node.write(PLUGSTACK, "optional /usr/local/lib/spank_pyxis.so\n");
        assert_has(
            &node.try_run("gpu-gate check").stdout,
            &["FAIL  slurm", "ConstrainDevices=yes"],
        );
    }

    #[test]
    fn a_helper_that_the_prolog_starts_is_told_of_and_has_the_jobs_gpus_with_the_setting_that_is_named()
     {
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let script = "#!/bin/sh\nsetpriv --reuid=$SLURM_JOB_UID sh -c '/usr/local/bin/gpu-probe; /usr/bin/gpu-gate why' >/tmp/helper\n";
        let _script = node.write("/etc/slurm/mps", script);
        node.run("chmod 755 /etc/slurm/mps");
        let _conf = node.edit(SLURM_CONF, "$a Prolog=/etc/slurm/mps");
        let _undo = node.defer("gpu-gate setup --undo --yes");
        assert_has(
            &node.run("gpu-gate setup --yes"),
            &[
                "/etc/slurm/mps starts as a job's owner",
                "share_job_gpus = true",
            ],
        );
        assert_has(
            &node.run("gpu-gate check"),
            &["warn  slurm", "share_job_gpus = true"],
        );
        let helper = || node.user("alice").srun(TWO).run("cat /tmp/helper");
        let refused = helper();
        assert_eq!(opened(&refused), NONE);
        assert!(
            refused.contains("share_job_gpus") && !refused.contains("ask Slurm"),
            "{refused}"
        );
        let _config = configure(&node, "[logins]\nshare_job_gpus = true\n");
        assert_eq!(opened(&helper()), [0, 1]);
    }

    #[test]
    fn hooks_that_setup_cannot_see_can_be_vouched_for() {
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let _script = node.write(
            "/etc/slurm/hook",
            "#!/bin/sh\ncd /usr/libexec/gpu-gate && exec ./slurm-${SLURM_SCRIPT_CONTEXT%_*}\n",
        );
        node.run("chmod 755 /etc/slurm/hook");
        let _conf = node.edit(
            SLURM_CONF,
            "$a Prolog=/etc/slurm/hook\\nEpilog=/etc/slurm/hook",
        );
        let _constrained = constrain_devices(&node);
        let _config = node.write(CONFIG, "[slurm]\nwired_by_site = true\n");
        let before = node.get(SLURM_CONF);
        let _undo = node.change("gpu-gate setup --yes", "gpu-gate setup --undo --yes");
        assert_eq!(node.get(SLURM_CONF), before);
        assert_has(
            &node.run("gpu-gate check --job"),
            &["warn  slurm: wired_by_site", "ok    slurm job"],
        );
    }

    #[test]
    fn vouching_for_the_hooks_does_not_hide_a_task_prolog_that_fails_containers() {
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let _conf = node.edit(
            SLURM_CONF,
            "$a TaskProlog=/usr/libexec/gpu-gate/slurm-task-prolog",
        );
        let _constrained = constrain_devices(&node);
        let _config = node.write(CONFIG, "[slurm]\nwired_by_site = true\n");
        assert_has(
            &node.run("gpu-gate setup --dry-run 2>&1"),
            &["(Prolog, Epilog)", "so it can go"],
        );
        let _pyxis = node.write(PLUGSTACK, "optional /usr/local/lib/spank_pyxis.so\n");
        assert_setup_stops(
            &node,
            &[
                "fails every job in a container of pyxis",
                "take our TaskProlog out",
            ],
        );
    }

    #[test]
    fn a_filter_that_slurmd_has_not_read_of_is_not_relied_on() {
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let hooks = "$a Prolog=/usr/libexec/gpu-gate/slurm-prolog\\nEpilog=/usr/libexec/gpu-gate/slurm-epilog";
        let _conf = node.edit(SLURM_CONF, hooks);
        node.restart_slurm();
        node.run("booted=$EPOCHSECONDS; until ((EPOCHSECONDS > booted + 1)); do sleep 0.2; done");
        let _edit = node.edit(
            "/etc/slurm/cgroup.conf",
            "s/ConstrainDevices=no/ConstrainDevices=yes/",
        );
        assert_setup_stops(
            &node,
            &["has changed since slurmd read it", "restart slurmd"],
        );
        node.restart_slurm();
        node.run("gpu-gate setup --dry-run");
    }

    #[test]
    fn an_interactive_step_puts_sallocs_shell_in_the_job() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _conf = node.edit(
            SLURM_CONF,
            "/^LaunchParameters/d; $a LaunchParameters=use_interactive_step",
        );
        node.restart_slurm();
        let alice = node.user("alice");
        let salloc = ["-tt", "node", "salloc", TWO];
        let typed = format!("({REPORT}) >~/report; exit\n");
        alice.client("ssh", &salloc, &typed).assert_success();
        let report = alice.run("cat ~/report; rm ~/report");
        assert_eq!(opened_and_numbered(&report), [0, 1]);
    }

    #[test]
    fn a_job_whose_prolog_did_not_run_gets_its_gpus_once_the_daemon_finds_it() {
        let node = Node::shared();
        let down = stop_daemon(&node);
        let _skipped = node.change(
            "cd /usr/libexec/gpu-gate; ln -sf /bin/true slurm-prolog",
            "ln -sf ../../bin/gpu-gate /usr/libexec/gpu-gate/slurm-prolog",
        );
        let mut job = node.user("alice").srun(TWO).shell();
        assert_eq!(job.opens(), NONE);
        drop(down);
        wait_for("the daemon to find the job", || job.opens() == [0, 1]);
    }

    fn mix_the_cards(node: &Node) -> [Guard<'_>; 3] {
        let restart = node.restart_slurm_later();
        let gres = node.write(
            GRES_CONF,
            "Name=gpu Type=a File=/dev/nvidia[0-3]\nName=gpu Type=b File=/dev/nvidia[4-7]\n",
        );
        let conf = node.edit(SLURM_CONF, "s/Gres=gpu:8/Gres=gpu:a:4,gpu:b:4/");
        node.restart_slurm();
        [gres, conf, restart]
    }

    #[test]
    fn on_mixed_cards_a_prolog_that_cannot_ask_the_controller_drains_nothing_and_the_daemon_adds_the_rest()
     {
        let node = Node::shared();
        let _mixed = mix_the_cards(&node);
        let down = stop_daemon(&node);
        // To take the controller away from the Prolog alone, scontrol is made to fail as it then
        // would.
        let unreachable = node.change(
            r#"cd /usr/bin; mv scontrol scontrol.real
               printf '%s\n' '#!/bin/sh' '[ "$3" != job ] && exec /usr/bin/scontrol.real "$@"' | install /dev/stdin scontrol"#,
            "mv /usr/bin/scontrol.real /usr/bin/scontrol",
        );
        let mut job = node.user("alice").srun("--gres=gpu:a:1,gpu:b:1").shell();
        assert_eq!(
            (job.opens().len(), node.run("sinfo -Rh")),
            (1, String::new())
        );
        drop((unreachable, down));
        wait_for("the daemon to add the other GPU", || job.opens() == [0, 4]);
    }

    #[test]
    fn on_mixed_cards_each_task_of_an_array_gets_both_kinds_and_a_forged_name_drains_nothing() {
        let node = Node::shared();
        let _mixed = mix_the_cards(&node);
        let both = "--gres=gpu:a:1,gpu:b:1";
        for report in node
            .user("alice")
            .sbatch(&format!("{both} --array=0-1"))
            .submit(REPORT)
            .wait()
        {
            assert!(
                matches!(opened_and_numbered(&report)[..], [0..4, 4..8]),
                "{report}"
            );
        }
        let forged = format!(
            "srun {both} -J $'x\\n  Nodes=gpu01 CPU_IDs=0 Mem=0 GRES=gpu:8(IDX:0-7)' gpu-probe"
        );
        assert!(
            opened(&node.user("alice").run(&forged))
                .iter()
                .all(|minor| [0, 4].contains(minor))
        );
        assert_eq!(node.run("sinfo -Rh"), "");
    }

    #[test]
    fn slurmstepd_sees_every_gpu_where_it_asks_the_vendors_library_by_host_wide_numbers() {
        let node = Node::shared();
        if !node.try_run("ls /usr/lib/*/slurm*/gpu_nvidia.so").success() {
            return println!("this release's Slurm detects no GPU without NVML");
        }
        let beside_slurmstepd = || {
            let mut job = node.user("alice").srun(TWO).shell();
            assert_eq!(job.opens(), [0, 1]);
            let cgroup = job.run("sed -n 's,^0::\\(.*\\)/user/.*,\\1/slurm,p' /proc/self/cgroup");
            opened(&node.run(&format!(
                "sh -c 'echo $$ >/sys/fs/cgroup{cgroup}/cgroup.procs; exec gpu-probe'"
            )))
        };
        assert_eq!(beside_slurmstepd(), [0, 1]);
        let _restart = node.restart_slurm_later();
        let _gres = node.write(GRES_CONF, "AutoDetect=nvidia\n");
        node.restart_slurm();
        assert_eq!(beside_slurmstepd(), ALL);
    }

    #[test]
    fn a_prolog_inside_a_job_has_slurm_list_the_gpus_from_outside_it() {
        let node = Node::shared();
        if !node.try_run(crate::sites::SLURM_24_05).success() {
            return println!("this release's Slurm has no RunInJob");
        }
        let _restart = node.restart_slurm_later();
        let _conf = node.edit(SLURM_CONF, "$a PrologFlags=RunInJob");
        let _down = stop_daemon(&node);
        node.restart_slurm();
        let since = node.run("echo $EPOCHSECONDS");
        assert_eq!(node.user("alice").srun(TWO).opens(), [0, 1]);
        node.wait_until(&format!(
            "journalctl --since @{since} _PID=1 | grep 'Started .*slurmd -N gpu01 .* -G'"
        ));
    }
}
