use std::collections::BTreeSet;

use gpu_gate_node::{ALL, NONE, opened};

use crate::complex::{self, BIN, Job};

const PROBE: &str = "gpu-probe; echo \"visible=${CUDA_VISIBLE_DEVICES-unset}\"";

/// The entries of `CUDA_VISIBLE_DEVICES`, from the output of [`PROBE`].
fn visible(output: &str) -> BTreeSet<String> {
    let (_, list) = output.split_once("visible=").expect("the probe ran");
    list.split_terminator(',').map(Into::into).collect()
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_job_opens_exactly_its_gpus_and_is_told_their_numbers() {
    let node = complex::gated();
    let options = "-l select=1:ngpus=2 -v CUDA_VISIBLE_DEVICES=7";
    let job = Job::submit(&node, "alice", options, PROBE);
    assert_eq!(job.opened().len(), 2);
    assert_eq!(visible(&job.output()), ["0", "1"].map(String::from).into());
    assert_eq!(node.user("alice").opens(), NONE);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn jobs_at_once_share_no_gpu() {
    let node = complex::gated();
    let jobs = [
        Job::submit(&node, "alice", "-l select=1:ngpus=2", PROBE),
        Job::submit(&node, "alice", "-l select=2:ngpus=1+1:ncpus=1", PROBE),
        Job::submit(&node, "bob", "-l select=1:ngpus=4", PROBE),
    ];
    let sets = jobs.each_ref().map(Job::opened);
    assert_eq!(sets.each_ref().map(Vec::len), [2, 2, 4]);
    assert_eq!(BTreeSet::from_iter(sets.concat()), ALL.into());
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_job_that_asks_for_no_gpu_gets_none_despite_a_grant() {
    let node = complex::gated();
    let _grant = node.grant("alice", "/dev/nvidia5", "1h");
    for options in ["-l select=1:ngpus=0", "-v CUDA_VISIBLE_DEVICES=0"] {
        let job = Job::submit(&node, "alice", options, PROBE);
        assert_eq!(job.opened(), NONE, "{options}");
        assert_eq!(visible(&job.output()), [].into(), "{options}");
    }
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn gpus_return_at_the_end_and_after_qdel() {
    let node = complex::gated();
    for end in [Job::finish, Job::qdel, Job::finish] {
        let job = Job::submit(&node, "alice", "-l select=1:ngpus=8", PROBE);
        assert_eq!(job.opened(), ALL);
        assert!(node.run("gpu-gate jobs --json").contains(&job.id));
        end(&job);
        assert!(!node.run("gpu-gate jobs --json").contains(&job.id));
    }
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_lent_gpu_is_the_last_that_a_job_gets() {
    let node = complex::gated();
    let _grant = node.grant("bob", "/dev/nvidia2", "1h");
    let first = Job::submit(&node, "alice", "-l select=1:ngpus=7", PROBE);
    assert_eq!(first.opened(), [0, 1, 3, 4, 5, 6, 7]);
    let last = Job::submit(&node, "alice", "-l select=1:ngpus=1", PROBE);
    assert_eq!(last.opened(), [2]);
    assert_eq!(node.user("bob").opens(), NONE);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn tasks_that_a_job_spawns_get_its_gpus() {
    let node = complex::gated();
    for spawn in ["pbsdsh -n 0 --", "pbs_tmrsh $HOSTNAME"] {
        // A task prints to the job's own output, not to the script's.
        let script = format!(
            "echo \"/usr/local/bin/gpu-probe >$base.task\" >$base.sh
             {spawn} /bin/sh $base.sh; cat $base.task"
        );
        let job = Job::submit(&node, "alice", "-l select=1:ngpus=2", &script);
        assert_eq!(job.opened().len(), 2, "{spawn}");
    }
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn pbs_attach_gives_the_owners_process_the_jobs_gpus() {
    let node = complex::gated();
    let job = Job::submit(&node, "alice", "-l select=1:ngpus=2", PROBE);
    let gpus = job.opened();
    assert_eq!(gpus.len(), 2);
    let attach = format!("{BIN}/pbs_attach -j {} /usr/local/bin/gpu-probe", job.id);
    assert_eq!(opened(&node.user("alice").run(&attach)), gpus);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn pbs_attach_of_someone_elses_process_is_refused() {
    let node = complex::gated();
    let job = Job::submit(&node, "alice", "-l select=1:ngpus=2", PROBE);
    assert_eq!(job.opened().len(), 2);
    let mut bob = node.user("bob").shell();
    let attach = format!("{BIN}/pbs_attach -j {} -p {}", job.id, bob.run("echo $$"));

    // MoM checks the owner too, but only after the hook has had its chance to move the process.
    let refusal = node.user("alice").try_run(&attach).refusal();
    assert!(refusal.contains("a hook has rejected"), "{refusal}");
    assert!(!bob.try_run(&attach).success());
    assert_eq!(bob.opens(), NONE);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_job_gets_its_gpus_while_the_daemon_is_down() {
    let node = complex::gated();
    let _down = node.change("systemctl stop gpu-gate", "systemctl start gpu-gate");
    let job = Job::submit(&node, "alice", "-l select=1:ngpus=2", PROBE);
    assert_eq!(job.opened().len(), 2);
}
