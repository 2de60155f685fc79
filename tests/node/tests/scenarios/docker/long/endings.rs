//! What becomes of a container when its grant or job ends, and what reports call it.

use gpu_gate_node::{NONE, Node, wait_for};

use crate::docker::*;
use crate::support::*;

#[test]
fn a_grant_reaches_a_running_container_and_ends_there_on_time_and_reports_name_its_owner() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    let mut alice = node.user("alice").shell();
    alice.run(&sleeper("web", ""));
    assert_eq!(opens_in(&node, "web"), NONE);
    assert_has(
        &node.run("gpu-gate denials"),
        &["alice docker:web gpu-probe"],
    );
    let why = "gpu-gate why $(docker inspect -f '{{.State.Pid}}' web)";
    assert_has(
        &node.run(why),
        &[
            "(sleep@web) of alice may open no GPU",
            "the GPUs of alice's logins",
            "srun",
        ],
    );

    let _grant = node.grant("alice", "/dev/nvidia5", "45s");
    assert_eq!(opens_in(&node, "web"), [5]);
    alice.run("docker restart web");
    work_in(&mut alice, "web", "/dev/nvidia5");
    let down = stop_daemon(&node);
    wait_for("the grant to end", || opens_in(&node, "web").is_empty());
    drop(down);
    assert_has(&alice.run("gpu-gate status"), &["!alice:gpu-probe@"]);
    assert_has(&alice.run("gpu-gate usage"), &["containers of alice: web"]);
    assert_has(
        &node.run("gpu-gate reclaim --yes"),
        &["alice gpu-probe@web", "Ended 1 of 1"],
    );
    assert!(listing(&node, "reclaim").is_empty() && is_running(&node, "web"));

    node.run("docker rm -f web; systemctl restart gpu-gate");
    node.wait_until("! grep web /var/lib/gpu-gate/containers.json");
}

#[test]
fn a_jobs_containers_that_hold_a_gpu_are_stopped_before_the_next_job_and_its_others_go_on() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    let mut job = node.user("alice").srun("--gres=gpu:8").shell();
    job.run(&sleeper("training", "--restart always"));
    job.run(&sleeper("database", ""));
    work_in(&mut job, "training", "/dev/nvidia0");
    let _down = stop_daemon(&node);
    drop(job);
    let next = node.user("bob").srun("--gres=gpu:8");
    assert_eq!(next.run("docker ps --format '{{.Names}}'"), "database");
    assert_eq!(opens_in(&node, "database"), NONE);
    assert_has(
        &node.run("gpu-gate why $(docker inspect -f '{{.State.Pid}}' database)"),
        &["a job that is over"],
    );
    assert_eq!(
        journal_entry(&node, "container_stop")["GPU_GATE_USER"],
        "alice"
    );
    assert!(!is_running(&node, "training"));
}
