//! `grant --reserve` keeps lent GPUs out of Slurm's queue.

use gpu_gate_node::{NONE, Node};

use crate::support::*;

const QUEUE_IS_EMPTY: &str = "[[ ! $(squeue -h) ]]";

fn reserve(node: &Node, count: u32, length: &str) -> serde_json::Value {
    node.json(&format!(
        "gpu-gate grant alice --count {count} --for {length} --reserve --json"
    ))
}

#[test]
fn a_full_queue_cannot_take_reserved_gpus_and_revoking_frees_them() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let mut alice = node.user("alice").shell();
    let grant = reserve(&node, 2, "2h");
    assert_eq!(alice.opens(), [0, 1]);

    let waiting = node.user("bob").sbatch("--gres=gpu:8").submit("gpu-probe");
    node.wait_until(&format!(
        "squeue -h -j {} -o %r | grep Resources",
        waiting.id
    ));
    assert_eq!(alice.opens(), [0, 1]);
    node.run(&format!("gpu-gate extend {} --by 1h", grant["id"]));
    assert_has(
        &node.run(&format!("squeue -h -j {} -o %l", grant["placeholder_job"])),
        &["3:0"],
    );

    node.run(&format!("gpu-gate revoke {}", grant["id"]));
    assert_eq!(
        gpu_gate_node::opened(&waiting.wait().concat()),
        gpu_gate_node::ALL
    );
    assert_eq!(alice.opens(), NONE);
}

mod long {
    use super::*;

    #[test]
    fn expiry_frees_the_gpus_and_cancelling_the_job_ends_the_grant() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        reserve(&node, 1, "5s");
        node.wait_until(&format!(
            "{QUEUE_IS_EMPTY} && scontrol show job | grep -q CANCELLED\\\\\\|COMPLETED"
        ));
        assert!(listing(&node, "grants").is_empty());

        let grant = reserve(&node, 1, "2h");
        let _down = stop_daemon(&node);
        assert_eq!(node.user("alice").opens(), [0]);
        node.run(&format!("scancel {}", grant["placeholder_job"]));
        node.wait_until(QUEUE_IS_EMPTY);
        assert_eq!(node.user("alice").opens(), NONE);
    }

    #[test]
    fn the_admin_is_told_whose_grant_a_reservation_suspends() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _bobs = node.grant("bob", "/dev/nvidia0", "1h");
        assert_has(
            &node.run("gpu-gate grant alice --count 1 --for 2h --reserve"),
            &["That suspends", "bob on GPU 2"],
        );
        assert_eq!(node.user("bob").opens(), NONE);
    }

    #[test]
    fn with_no_gpu_free_it_says_so_and_leaves_nothing_queued() {
        let node = Node::shared();
        let _job = node.user("bob").srun("--gres=gpu:7").shell();
        let refusal = node
            .try_run("gpu-gate grant alice --count 2 --for 2h --reserve")
            .refusal();
        assert_has(
            &refusal,
            &["does not have 2 GPUs free", "for the reason Resources"],
        );
        assert_eq!(node.run("squeue -h -o %u"), "bob");
        assert!(listing(&node, "grants").is_empty());
    }

    #[test]
    fn a_refusal_gives_slurms_own_reason() {
        let node = Node::shared();
        let refusal = || {
            node.try_run("gpu-gate grant alice --count 1 --for 2h --reserve")
                .refusal()
        };
        for (change, undo, reason) in [
            (
                "update partition=main MaxTime=60",
                "update partition=main MaxTime=INFINITE",
                "PartitionTimeLimit",
            ),
            (
                "create reservation=works user=bob nodes=gpu01 start=now+30minutes duration=60 flags=maint",
                "delete reservation=works",
                "ReqNodeNotAvail",
            ),
            (
                "update partition=main DisableRootJobs=YES",
                "update partition=main DisableRootJobs=NO",
                "user id",
            ),
        ] {
            let _changed = node.change(&format!("scontrol {change}"), &format!("scontrol {undo}"));
            assert_has(
                &refusal(),
                &["in the partition main", reason, "reserve_options"],
            );
            node.run(QUEUE_IS_EMPTY);
        }
    }

    #[test]
    fn a_placeholder_takes_little_memory_and_passes_a_waiting_job_under_a_scheduler_that_defers() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        // Under priority/basic, the default before 23.11, sched/builtin lets no job pass another.
        let deferring = "/^SelectTypeParameters/d; s/^SchedulerParameters=/&defer,/
                         s/interval=1$/interval=15/; $a PriorityType=priority/multifactor";
        let _conf = node.edit(SLURM_CONF, deferring);
        node.restart_slurm();
        let _revoke = node.revoke_later("alice");
        let _running = node.user("bob").srun("--gres=gpu:1 --mem=100M").shell();
        let _waiting = node
            .user("bob")
            .sbatch("--gres=gpu:8 --mem=100M")
            .submit("true");
        let grant = reserve(&node, 1, "2h");
        assert_eq!(
            node.run(&format!(
                "squeue -h -j {} -o '%C %m'",
                grant["placeholder_job"]
            )),
            "1 64M"
        );
    }

    #[test]
    fn a_placeholder_preempts_nobody_and_goes_where_it_cannot_be_preempted() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let preempting = "$a PreemptType=preempt/partition_prio\\nPreemptMode=CANCEL\\nPartitionName=urgent Nodes=ALL PriorityTier=9";
        let _conf = node.edit(SLURM_CONF, preempting);
        node.restart_slurm();
        let _revoke = node.revoke_later("alice");
        let mut job = node.user("bob").srun("--gres=gpu:8").shell();
        for request in [
            "grant alice --count 1 --for 1h --reserve 2>&1",
            "check --job",
        ] {
            let refused = node.try_run(&format!("gpu-gate {request}"));
            assert_has(
                &refused.stdout,
                &["in the partition urgent, the job would preempt job"],
            );
        }
        assert_eq!(
            (job.opens().len(), node.run("squeue -h -o %T")),
            (8, "RUNNING".into())
        );
        drop(job);
        let grant = reserve(&node, 1, "1h");
        assert_eq!(
            node.run(&format!("squeue -h -j {} -o %P", grant["placeholder_job"])),
            "urgent"
        );
    }

    #[test]
    fn a_placeholder_that_is_given_more_than_it_asked_for_is_cancelled() {
        let node = Node::shared();
        let _config = configure(&node, "[slurm]\nreserve_options = ['--exclusive']\n");
        let refusal = node
            .try_run("gpu-gate grant alice --count 1 --for 1h --reserve")
            .refusal();
        assert_has(
            &refusal,
            &["gave the placeholder job 8 GPUs when it was asked for 1 GPU"],
        );
        node.wait_until(QUEUE_IS_EMPTY);
        assert_eq!(node.user("alice").opens(), NONE);
    }

    #[test]
    fn a_placeholder_is_cancelled_once_slurm_answers_though_the_daemon_restarts_meanwhile() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let grant = reserve(&node, 4, "1d");
        let down = node.change("systemctl stop slurmctld", "systemctl start slurmctld");
        assert_has(
            &node.run(&format!("gpu-gate revoke {}", grant["id"])),
            &["is revoked", "Slurm does not answer"],
        );
        assert_eq!(node.user("alice").opens(), NONE);
        node.run("systemctl restart gpu-gate");
        drop(down);
        node.wait_until(&format!(
            "[[ $(squeue -h -t all -j {} -o %T) == CANCELLED ]]",
            grant["placeholder_job"]
        ));
    }

    #[test]
    fn a_reboot_ends_both_the_grant_and_its_placeholder() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let grant = reserve(&node, 4, "1d");
        node.reboot();
        node.wait_until(&format!(
            "[[ $(squeue -h -t all -j {} -o %T) == CANCELLED ]]",
            grant["placeholder_job"]
        ));
        assert_eq!(
            (listing(&node, "grants").len(), node.user("alice").opens()),
            (0, NONE.to_vec())
        );
    }

    #[test]
    fn a_job_that_gets_a_placeholders_id_after_slurm_lost_its_state_is_its_owners_alone() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _revoke = node.revoke_later("alice");
        let _conf = node.preserve(SLURM_CONF);
        for (options, expected) in [("", &NONE[..]), ("--gres=gpu:1", &[0])] {
            let grant = reserve(&node, 4, "1d");
            let id = grant["placeholder_job"].as_str().unwrap();
            // With the daemon down, nothing can see the loss before bob's job starts.
            let down = stop_daemon(&node);
            node.run(&format!(
                "systemctl stop slurmctld; rm -r /var/lib/slurm/slurmctld/*
                 sed -i /^FirstJobId/d {SLURM_CONF}; echo FirstJobId={id} >>{SLURM_CONF}; systemctl start slurmctld"
            ));
            let mut job = node.user("bob").srun(options).shell();
            assert_eq!(
                (job.run("echo $SLURM_JOB_ID"), job.opens()),
                (id.to_owned(), expected.to_vec())
            );
            assert_eq!(node.user("alice").opens(), NONE);
            drop(down);
            node.run(&format!(
                "gpu-gate revoke {} || true; gpu-gate status",
                grant["id"]
            ));
            assert_eq!(
                (job.opens(), node.run("squeue -h -o '%u %T'")),
                (expected.to_vec(), "bob RUNNING".into())
            );
        }
    }

    #[test]
    fn roots_other_jobs_and_a_users_job_with_a_placeholders_name_are_left_alone() {
        let node = Node::shared();
        let _jobs = node.change(
            "salloc --no-shell -J mine --gres=gpu:1; runuser -u bob -- salloc --no-shell -J gpu-gate:bob --gres=gpu:1
             salloc --no-shell -J gpu-gate:carol --gres=gpu:1",
            &cancel_jobs_of(&["root", "bob"]),
        );
        node.run("gpu-gate status");
        node.wait_until("[[ $(squeue -h -S i -o %j | xargs) == 'mine gpu-gate:bob' ]]");
    }

    #[test]
    fn a_placeholder_is_cancelled_once_slurm_answers_though_setup_is_undone_meanwhile() {
        let node = Node::shared();
        let _again = node.defer("gpu-gate setup --yes");
        let grant = reserve(&node, 4, "1d");
        let down = node.change("systemctl stop slurmctld", "systemctl start slurmctld");
        let said = node.try_run("gpu-gate setup --undo --yes 2>&1").stdout;
        assert_has(&said, &["gpu-gate-placeholders.service will cancel any"]);
        drop(down);
        node.wait_until(&format!(
            "[[ $(squeue -h -t all -j {} -o %T) == CANCELLED ]]",
            grant["placeholder_job"]
        ));
        node.wait_until("! systemctl is-active gpu-gate-placeholders");
    }

    #[test]
    fn a_step_that_root_starts_in_a_placeholder_leaves_the_grant_alone() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let grant = reserve(&node, 2, "1h");
        node.run(&format!("srun --jobid {} true", grant["placeholder_job"]));
        assert_eq!(node.user("alice").opens(), [0, 1]);
    }

    #[test]
    fn a_site_may_ask_for_memory_and_cpus_in_its_own_way() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _config = configure(
            &node,
            "[slurm]\nreserve_options = ['--mem-per-cpu=10M', '--cpus-per-gpu=2']\n",
        );
        let grant = reserve(&node, 1, "1h");
        assert_eq!(
            node.run(&format!(
                "squeue -h -j {} -o '%C %m'",
                grant["placeholder_job"]
            )),
            "2 10M"
        );
    }

    #[test]
    fn a_drained_node_is_named_as_the_cause() {
        let node = Node::shared();
        let _drained = node.change(
            "scontrol update node=gpu01 state=drain reason=fan",
            "scontrol update node=gpu01 state=resume",
        );
        let refusal = node
            .try_run("gpu-gate grant alice --count 1 --for 2h --reserve")
            .refusal();
        assert!(
            refusal.contains("drained or down") && !refusal.contains("ask for less"),
            "{refusal}"
        );
    }
}
