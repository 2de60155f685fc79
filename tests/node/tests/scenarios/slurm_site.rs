//! Slurm as sites run it: with hooks, jobs and habits of their own.

use gpu_gate_node::{NONE, Node, wait_for};

use crate::support::*;

mod long {
    use super::*;

    #[test]
    fn a_sites_hooks_keep_running_and_their_failures_still_count() {
        let node = Node::ungated();
        node.install();
        let _hooks = node.change(
            "for hook in Prolog Epilog TaskProlog; do
                 printf '#!/bin/sh\\necho export RAN=%s\\necho %s >>/tmp/site/ran\\ntest ! -e /tmp/site/fail-%s\\n' \
                     $hook $hook $hook | install -D /dev/stdin /opt/site/$hook
             done
             install -D -m 666 /dev/null /tmp/site/ran",
            "rm -rf /opt/site /tmp/site",
        );
        let _restart = node.restart_slurm_later();
        let lines =
            "$a Prolog=/opt/site/Prolog\\nEpilog=/opt/site/Epi*\\nTaskProlog=/opt/site/TaskProlog";
        let _conf = node.edit(SLURM_CONF, lines);
        let before = node.get(SLURM_CONF);
        let undo = node.change("gpu-gate setup --yes", "gpu-gate setup --undo --yes");

        let report = node
            .user("alice")
            .srun("--gres=gpu:2")
            .run(&format!("test $RAN = TaskProlog; {REPORT}"));
        assert_eq!(opened_and_numbered(&report), [0, 1]);
        assert_eq!(node.run("cat /tmp/site/ran"), "Prolog\nTaskProlog\nEpilog");

        for hook in ["TaskProlog", "Prolog", "Epilog"] {
            let _failing = node.write(&format!("/tmp/site/fail-{hook}"), "");
            let job = node.user("alice").try_run("srun --gres=gpu:1 true");
            assert_eq!(job.success(), hook == "Epilog", "{job:?}");
            if hook != "TaskProlog" {
                node.wait_until(&format!(
                    "sinfo -Rh | grep '{hook} error' && [[ ! $(squeue -h) ]]"
                ));
                node.run("scontrol update node=$HOSTNAME state=resume");
            }
        }
        drop(undo);
        assert_eq!(node.get(SLURM_CONF), before);
    }

    #[test]
    fn a_configless_node_is_told_what_to_add_and_then_gated() {
        let node = Node::ungated();
        node.install();
        let _restart = node.restart_slurm_later();
        let _conf = node.edit(SLURM_CONF, "$a SlurmctldParameters=enable_configless");
        let _options = node.write(
            "/etc/default/slurmd",
            "SLURMD_OPTIONS=\"--conf-server gpu01\"\n",
        );
        node.restart_slurm();
        let _undo = node.defer("gpu-gate setup --undo --yes");
        let before = node.get(SLURM_CONF);
        let refusal = node.try_run("gpu-gate setup --yes").refusal();
        assert_has(&refusal, &["comes from the controller"]);
        assert_eq!(
            (node.get(SLURM_CONF), node.user("alice").opens()),
            (before, gpu_gate_node::ALL.to_vec())
        );

        node.run(&format!("echo '{}' >>{SLURM_CONF}", lines_to_add(&refusal)));
        node.restart_slurm();
        node.run("gpu-gate setup --yes");
        assert_eq!(node.user("alice").srun("--gres=gpu:2").opens(), [0, 1]);
        assert_has(
            &node.try_run("gpu-gate check-unwired").refusal(),
            &["still runs a gpu-gate hook"],
        );
    }

    #[test]
    fn a_login_that_pam_slurm_adopt_placed_keeps_its_jobs_gpus() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _contain = node.edit(SLURM_CONF, "$a PrologFlags=Contain");
        node.restart_slurm();
        let _adopt = node.edit("/etc/pam.d/sshd", "$a account required pam_slurm_adopt.so");
        let job = node.change(
            "runuser -u alice -- sbatch -D /tmp -o /dev/null --gres=gpu:2 --wrap 'sleep infinity'",
            &cancel_jobs_of(&["alice"]),
        );
        node.wait_until("pgrep -u alice -x sleep");
        assert_eq!(
            node.user("alice").opens(),
            NONE,
            "pam_systemd moves the login out again"
        );
        let _no_systemd = without_pam_systemd(&node);
        let report = node.user("alice").run("cat /proc/self/cgroup; gpu-probe");
        assert_has(&report, &["step_extern"]);
        assert_eq!(gpu_gate_node::opened(&report), [0, 1]);
        drop(job);
    }

    #[test]
    fn a_job_whose_epilog_never_ran_loses_its_rule_once_slurm_confirms_the_end() {
        let node = Node::shared();
        let epilog = "/usr/libexec/gpu-gate/slurm-epilog";
        let _broken = node.change(
            &format!("ln -sf /bin/true {epilog}"),
            &format!("ln -sf ../../bin/gpu-gate {epilog}"),
        );
        let mut allocation = node.user("alice").salloc("--gres=gpu:1").shell();
        allocation.run("srun true </dev/null");
        node.run("systemctl reload gpu-gate");
        assert_eq!(
            listing(&node, "jobs").len(),
            1,
            "between steps a job has no cgroup, and is not over"
        );
        drop(allocation);
        wait_for("the daemon to ask Slurm", || {
            listing(&node, "jobs").is_empty()
        });
        node.wait_until("journalctl -t gpu-gate -n 20 | grep 'ended without its end hook'");
    }

    #[test]
    fn jobs_are_left_to_slurm_only_where_its_own_filter_is_on() {
        let node = Node::shared();
        let left = "[slurm]\nenforced_by = \"scheduler\"\n";
        {
            node.run("mkdir -p /etc/gpu-gate");
            let _file = node.write(CONFIG, left);
            assert_has(
                &node.try_run("gpu-gate reload").refusal(),
                &["own device filter is off", "ConstrainDevices=yes"],
            );
        }
        let _constrained = constrain_devices(&node);
        let _config = configure(&node, left);
        let mut job = node.user("alice").srun("--gres=gpu:2").shell();
        assert_eq!(job.opens(), [0, 1]);
        assert_has(&job.run("gpu-gate why"), &["left to Slurm"]);
        assert_eq!(node.user("alice").opens(), NONE);
        drop(job);

        let _down = stop_daemon(&node);
        let _restart = node.restart_slurm_later();
        let _off = node.edit("/etc/slurm/cgroup.conf", "s/=yes/=no/");
        node.restart_slurm();
        assert_eq!(
            node.user("alice").srun("--gres=gpu:2").opens(),
            [0, 1],
            "the gate takes over by itself"
        );
    }

    #[test]
    fn a_login_shares_its_jobs_gpus_only_if_the_config_says_so() {
        let node = Node::shared();
        let mut login = node.user("alice").shell();
        let job = node.user("alice").srun("--gres=gpu:2").shell();
        assert_eq!(login.opens(), NONE);
        let _config = configure(&node, "[logins]\nshare_job_gpus = true\n");
        assert_eq!(login.opens(), [0, 1]);
        assert_eq!(node.user("bob").opens(), NONE);
        drop(job);
        assert_eq!(login.opens(), NONE);
    }
}
