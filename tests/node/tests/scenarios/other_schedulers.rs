//! Any scheduler can use `gpu-gate job start` and `job end`.

use gpu_gate_node::{NONE, Node, opened};

use crate::support::*;

#[test]
fn the_documented_wrapper_gives_a_job_exactly_its_gpus() {
    let node = Node::shared();
    let _script = node.write("/tmp/run-job", &example("other-schedulers.md", "run-job"));
    let _down = stop_daemon(&node);
    node.put("/tmp/report", REPORT);
    let report = node.run("bash /tmp/run-job 7 alice 0,2 bash /tmp/report");
    assert_eq!(opened_and_named(&report, &uuids(&node)), [0, 2]);
    assert_eq!(
        opened(&node.run("bash /tmp/run-job 8 root none gpu-probe")),
        NONE
    );
    assert!(!node.try_run("bash /tmp/run-job 9 alice 0 false").success());
    assert!(listing(&node, "jobs").is_empty());
}

#[test]
fn job_start_prints_numbers_only_if_the_config_asks_for_them() {
    let node = Node::shared();
    let _config = configure(&node, "[jobs]\nvisible_devices = 'numbers'\n");
    let _end = node.defer("gpu-gate job end --scheduler local --id 1");
    let start = "gpu-gate job start --scheduler local --id 1 --user alice --cgroup system.slice/j.scope --gpus 3,5";
    assert_eq!(node.run(start), "CUDA_VISIBLE_DEVICES=0,1");
    let _paused = node.pause();
    assert_eq!(node.run(start), "CUDA_VISIBLE_DEVICES=3,5");
}

#[test]
fn a_cgroup_that_reaches_beyond_the_job_is_refused() {
    let node = Node::shared();
    let _owned = node.change(
        "mkdir /sys/fs/cgroup/system.slice/owned; chown alice /sys/fs/cgroup/system.slice/owned",
        "rmdir /sys/fs/cgroup/system.slice/owned",
    );
    for (cgroup, cause) in [
        ("/tmp/job", "outside the cgroup tree"),
        ("/sys/fs/cgroup/../../etc", "not a plain path"),
        ("/sys/fs/cgroup", "covers every process"),
        ("/", "covers every process"),
        ("system.slice", "more than one job"),
        ("system.slice/cron.service", "more than one job"),
        (
            "user.slice/user-1001.slice/user@1001.service/job",
            "a user owns",
        ),
        ("system.slice/owned/job", "a user owns"),
        ("system.slice/1/2/3/4/5/6/7/8", "too deep"),
    ] {
        let start = format!(
            "gpu-gate job start --scheduler local --id 1 --user alice --gpus 0 --cgroup {cgroup}"
        );
        assert_has(&node.try_run(&start).refusal(), &[cause]);
    }
    let by_a_user =
        "gpu-gate job start --scheduler local --id 1 --user alice --gpus 0 --cgroup system.slice/j";
    assert_has(
        &node.user("alice").try_run(by_a_user).refusal(),
        &["only root"],
    );
    assert!(listing(&node, "jobs").is_empty());
}
