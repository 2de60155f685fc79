//! A Slurm job opens exactly its GPUs, however it was started.

use std::collections::BTreeSet;

use gpu_gate_node::{NONE, Node, opened, wait_for};

use crate::support::{REPORT, constrain_devices, cuda_uses, listing, opened_and_numbered};

const TWO: &str = "--gres=gpu:2";

fn check_sbatch(node: &Node) {
    let output = node.user("alice").sbatch(TWO).submit(REPORT).wait();
    assert_eq!(opened_and_numbered(&output[0]), [0, 1]);
}

fn check_array(node: &Node) {
    let array = node.user("alice").sbatch("--gres=gpu:2 --array=0-2");
    let job = array.submit(&format!("{REPORT}; exec sleep infinity"));
    wait_for("three tasks to report", || {
        job.outputs().concat().matches("visible=").count() == 3
    });
    let mut taken = BTreeSet::new();
    for report in job.outputs() {
        let minors = opened_and_numbered(&report);
        assert_eq!(minors.len(), 2, "{report}");
        taken.extend(minors);
    }
    assert_eq!(taken.len(), 6, "tasks share a GPU: {taken:?}");
}

/// bob takes the job's first GPUs while it is held, so a rule left from its first run would show.
fn check_requeue(node: &Node) {
    let script =
        format!("{REPORT}; echo --; [ -n \"$SLURM_RESTART_COUNT\" ] || exec sleep infinity");
    let job = node.user("alice").sbatch(TWO).submit(&script);
    let id = job.id;
    wait_for("the first run", || job.outputs().concat().contains("--"));
    node.run(&format!("scontrol requeuehold {id}"));
    node.wait_until(&format!("[[ $(squeue -h -j {id} -o %t) == PD ]]"));

    let mut bob = node.user("bob").srun(TWO).shell();
    assert_eq!(bob.opens(), [0, 1]);
    // Within two seconds of another launch, Slurm 22.05 takes the job for one whose Prolog has run.
    node.wait_until(&format!(
        "((EPOCHSECONDS > {} + 2))",
        node.run("echo $EPOCHSECONDS")
    ));
    node.run(&format!(
        "scontrol update job={id} StartTime=now; scontrol release {id}"
    ));
    let output = job.wait().concat();
    let runs: Vec<_> = output.split("--").collect();
    assert_eq!(opened_and_numbered(runs[0]), [0, 1]);
    assert_eq!(opened_and_numbered(runs[1]), [2, 3]);
}

fn check_salloc(node: &Node) {
    let mut shell = node.user("alice").salloc(TWO).shell();
    let report = shell.run(&format!("srun sh -c '{REPORT}'"));
    assert_eq!(opened_and_numbered(&report), [0, 1]);
    assert_eq!(shell.opens(), NONE);
}

#[test]
fn srun_opens_exactly_its_gpus_from_its_first_instruction() {
    let node = Node::shared();
    assert_eq!(node.user("alice").srun(TWO).opens(), [0, 1]);
}

#[test]
fn a_batch_job_opens_exactly_its_gpus() {
    check_sbatch(&Node::shared());
}

#[test]
fn each_task_of_an_array_opens_its_own_gpus() {
    check_array(&Node::shared());
}

#[test]
fn a_requeued_job_opens_its_new_gpus_and_not_its_old() {
    check_requeue(&Node::shared());
}

#[test]
fn srun_inside_salloc_opens_the_gpus_and_the_shell_does_not() {
    check_salloc(&Node::shared());
}

#[test]
fn jobs_that_run_together_get_disjoint_gpus_and_their_owners_logins_none() {
    let node = Node::shared();
    let (alice, bob) = (node.user("alice"), node.user("bob"));
    let mut first = alice.srun(TWO).shell();
    let mut second = bob.srun("--gres=gpu:3").shell();
    assert_eq!(opened_and_numbered(&first.run(REPORT)), [0, 1]);
    assert_eq!(opened_and_numbered(&second.run(REPORT)), [2, 3, 4]);
    assert_eq!(alice.opens(), NONE);
    assert_eq!(bob.opens(), NONE);
}

#[test]
fn a_job_is_listed_while_it_runs() {
    let node = Node::shared();
    let mut job = node.user("alice").srun(TWO).shell();
    let id = job.run("echo $SLURM_JOB_ID");
    let jobs = listing(&node, "jobs");
    let [listed] = &jobs[..] else {
        panic!("expected one job: {jobs:?}");
    };
    assert_eq!(listed["scheduler"], "slurm");
    assert_eq!(listed["id"].to_string().trim_matches('"'), id);
    assert_eq!(listed["user"], "alice");
    assert_eq!(listed["gpus"].as_array().map(Vec::len), Some(2));
    drop(job);
    wait_for("the job to go", || listing(&node, "jobs").is_empty());
}

#[test]
fn a_step_keeps_its_narrower_choice_of_visible_gpus() {
    let node = Node::shared();
    let mut allocation = node.user("alice").salloc("--gres=gpu:3").shell();
    let report = allocation.run(&format!(
        "srun --gres=gpu:1 bash -c '{REPORT}; echo $CUDA_DEVICE_ORDER' </dev/null"
    ));
    assert_eq!(
        (opened(&report), cuda_uses(&report)),
        (vec![0, 1, 2], vec![0])
    );
    assert!(report.ends_with("PCI_BUS_ID"), "{report}");
}

mod long {
    use super::*;

    #[test]
    fn every_kind_of_job_is_exact_under_slurms_own_filter() {
        let node = Node::shared();
        let _constrained = constrain_devices(&node);
        check_sbatch(&node);
        check_array(&node);
        check_requeue(&node);
        check_salloc(&node);
    }

    #[test]
    fn the_gate_agrees_with_slurms_own_filter() {
        let node = Node::shared();
        let _constrained = constrain_devices(&node);
        let mut first = node.user("bob").srun("--gres=gpu:1").shell();
        assert_eq!(first.opens(), [0]);
        let report = node.user("alice").srun(TWO).run(REPORT);
        assert_eq!(opened_and_numbered(&report), [1, 2]);
        assert_eq!(node.user("alice").opens(), NONE);
    }
}
