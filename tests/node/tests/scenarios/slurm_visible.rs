//! `CUDA_VISIBLE_DEVICES` under Slurm, as the gate starts and stops confining jobs.

use gpu_gate_node::{ALL, Node, opened};

use crate::support::*;

const TWO: &str = "--gres=gpu:2";

#[test]
fn a_pause_names_the_jobs_that_it_disturbs_and_a_job_from_the_pause_keeps_its_view() {
    let node = Node::shared();
    let mut earlier = node.user("bob").srun(TWO).shell();
    let _resume = node.defer("gpu-gate resume");
    assert_has(
        &node.run("gpu-gate pause"),
        &[&format!(
            "Slurm job {} of bob",
            earlier.run("echo $SLURM_JOB_ID")
        )],
    );
    let mut allocation = node.user("alice").salloc(TWO).shell();
    let step = format!("srun bash -c '{REPORT}' </dev/null");
    let in_the_pause = allocation.run(&step);
    assert_eq!(
        (opened(&in_the_pause), visible(&in_the_pause)),
        (ALL.to_vec(), "2,3")
    );

    node.run("gpu-gate resume");
    assert_eq!(allocation.run(&step), in_the_pause);
    let name = format!(
        "Slurm job {} of alice",
        allocation.run("echo $SLURM_JOB_ID")
    );
    assert_has(&node.run("gpu-gate status"), &[&name, "stays unconfined"]);
    assert_eq!(opened_and_numbered(&earlier.run(REPORT)), [0, 1]);
}

mod long {
    use super::*;

    #[test]
    fn of_the_jobs_that_run_when_the_gate_shuts_those_whose_numbers_would_break_stay_unconfined() {
        let node = installed_only();
        let _undo = node.defer("gpu-gate setup --undo --yes");
        let mut first = node.user("bob").srun(TWO).shell();
        let mut second = node.user("bob").srun(TWO).shell();
        let mut without_gpus = node.user("bob").srun("").shell();
        let mut without_a_step = node.user("alice").salloc(TWO).shell();
        node.run("gpu-gate setup --audit --yes");
        let mut audited = node.user("alice").srun(TWO).shell();
        assert_eq!(first.opens(), ALL);

        let said = node.run("gpu-gate setup --yes");
        assert_eq!(
            (
                opened_and_numbered(&first.run(REPORT)),
                without_gpus.opens()
            ),
            (vec![0, 1], vec![])
        );
        for (job, numbers) in [(&mut second, "2,3"), (&mut audited, "6,7")] {
            let report = job.run(REPORT);
            assert_eq!((opened(&report), visible(&report)), (ALL.to_vec(), numbers));
            assert_has(
                &said,
                &[&format!("Slurm job {} of", job.run("echo $SLURM_JOB_ID"))],
            );
            assert_has(&job.run("gpu-gate why"), &["stays unconfined"]);
        }
        assert_eq!(
            opened_and_numbered(
                &without_a_step.run(&format!("srun bash -c '{REPORT}' </dev/null"))
            ),
            [4, 5]
        );
        drop(second);
        assert_eq!(
            opened_and_numbered(&node.user("bob").srun(TWO).run(REPORT)),
            [2, 3]
        );
    }

    #[test]
    fn a_job_from_before_slurms_own_filter_was_turned_on_stays_unconfined_and_a_later_one_does_not()
    {
        let node = installed_only();
        let _restart = node.restart_slurm_later();
        let _undo = node.defer("gpu-gate setup --undo --yes");
        let _first = node.user("carol").srun(TWO).shell();
        let mut earlier = node.user("bob").srun(TWO).shell();
        let _constrained = node.edit("/etc/slurm/cgroup.conf", "s/=no/=yes/");
        node.run("systemctl restart slurmd");
        let _later = node.user("alice").srun(TWO).shell();
        node.run("gpu-gate setup --yes");
        assert_eq!(earlier.opens(), ALL);
        let unconfined: Vec<_> = listing(&node, "jobs")
            .iter()
            .map(|job| job["unconfined"] == true)
            .collect();
        assert_eq!(unconfined.iter().filter(|&&flag| flag).count(), 1);
        // Only carol's job depends on the gate for its numbers.
        let disturbed = node.run("gpu-gate pause; gpu-gate resume >/dev/null");
        assert_eq!(
            ["of carol", "of bob", "of alice"].map(|job| disturbed.contains(job)),
            [true, false, false]
        );
    }

    #[test]
    fn the_config_can_ask_for_uuids_with_slurms_own_filter_on_or_off() {
        let node = Node::shared();
        let _config = configure(&node, "[jobs]\nvisible_devices = 'uuid'\n");
        let job = || {
            let _first = node.user("bob").srun("--gres=gpu:1").shell();
            opened_and_named(&node.user("alice").srun(TWO).run(REPORT), &uuids(&node))
        };
        assert_eq!(job(), [1, 2]);
        let _constrained = constrain_devices(&node);
        assert_eq!(job(), [1, 2]);
        node.run("gpu-gate check --job");
    }

    #[test]
    fn tasks_that_are_bound_to_gpus_compute_on_the_files_that_slurm_gave_them() {
        let node = Node::shared();
        let _first = node.user("bob").srun("--gres=gpu:1").shell();
        let reports = node
            .user("alice")
            .srun("-n 3 --gpus-per-task=1")
            .run(&format!(
                "echo $SLURM_PROCID $({{ {REPORT}; }} | tr '\\n' '|')"
            ));
        let mut lines: Vec<String> = reports
            .lines()
            .map(|line| line.replace('|', "\n"))
            .collect();
        lines.sort();
        assert_eq!(
            lines
                .iter()
                .map(|report| cuda_uses(report))
                .collect::<Vec<_>>(),
            [[1], [2], [3]]
        );
    }
}
