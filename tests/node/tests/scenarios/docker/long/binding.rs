//! Whose GPUs a container gets.

use gpu_gate_node::{ALL, NONE, Node, opened};

use crate::borrowing::without_slurm;
use crate::docker::*;
use crate::support::*;

const COMPOSE: &str = "services:
  work:
    image: probe
    command: /gpu-probe
    network_mode: none
    device_cgroup_rules: ['c 195:* rw']
    deploy: {resources: {reservations: {devices: [{count: 1, capabilities: [gpu]}]}}}
";

const WITH_SDK: &str = "import docker
request = docker.types.DeviceRequest(count=1, capabilities=[['gpu']])
print(docker.from_env().containers.run(
    'probe', '/gpu-probe', network_mode='none', remove=True,
    device_requests=[request], device_cgroup_rules=['c 195:* rw']).decode())
";

fn with_gpus(count: &str) -> String {
    format!("docker run --rm --network=none --gpus {count} {FOR_HOOK} probe /gpu-probe")
}

#[test]
fn every_client_gives_a_container_no_gpu_from_a_login_and_those_of_a_grant_or_a_job() {
    let node = Node::shared();
    let Some(_docker) = prepare(&node) else {
        return;
    };
    let _sudo = node.write(
        "/etc/sudoers.d/alice",
        "alice ALL=NOPASSWD: /usr/bin/docker\n",
    );
    let mut alice = node.user("alice").shell();
    assert_eq!(opened(&alice.run(&probe(""))), ALL);
    node.run("gpu-gate setup --docker --yes");
    node.put("/tmp/compose.yaml", COMPOSE);
    node.put("/tmp/with_sdk.py", WITH_SDK);
    let asking = [
        with_gpus("all"),
        with_gpus("1"),
        "docker compose -f /tmp/compose.yaml up --no-log-prefix".to_owned(),
        "python3 /tmp/with_sdk.py".to_owned(),
    ];
    let others = [
        probe("--user 1002"),
        probe("--privileged"),
        format!("sudo {}", probe("")),
    ];
    for command in &asking {
        assert_has(
            &alice.try_run(command).refusal(),
            &["asks for a GPU, and you have none", "srun --gres=gpu:1"],
        );
    }
    let _bobs = node.grant("bob", "/dev/nvidia6", "1h");
    for command in &others {
        assert_eq!(opened(&alice.run(command)), NONE, "{command}");
    }
    let _alices = node.grant("alice", "/dev/nvidia5", "1h");
    let mut job = node.user("alice").srun("--gres=gpu:2").shell();
    for command in asking.iter().chain(&others) {
        assert_eq!(opened(&alice.run(command)), [5], "{command}");
        assert_eq!(opened(&job.run(command)), [0, 1], "{command}");
    }
    assert_has(
        &job.try_run(&with_gpus("device=0")).refusal(),
        &["asks for GPU 0 of this host, and you have GPUs 2, 3"],
    );
    assert_eq!(
        opened(&job.run(&(with_gpus("device=3") + " /dev/nvidia1"))),
        [1]
    );
    assert_eq!(
        opened(&node.run(&format!("DOCKER_HOST={BARE} {}", probe("")))),
        NONE
    );
}

#[test]
fn a_container_follows_each_new_starter_and_two_at_once_get_their_own_gpus() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    let _grants = [
        node.grant("alice", "/dev/nvidia5", "1h"),
        node.grant("bob", "/dev/nvidia6", "1h"),
    ];
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    alice.run(&sleeper("dev", "--cgroup-parent lab-dev.slice"));
    bob.run("docker start dev");
    bob.try_run("docker restart --signal NONSENSE dev")
        .refusal();
    assert_eq!(opens_in(&node, "dev"), [5]);
    bob.run("docker stop dev; docker start dev");
    assert_eq!(opens_in(&node, "dev"), [6]);
    node.run("systemd-run -q --wait docker restart dev");
    assert_eq!(opens_in(&node, "dev"), [6]);
    let mut job = node.user("alice").srun("--gres=gpu:1").shell();
    job.run("docker restart dev");
    assert_eq!(opens_in(&node, "dev"), [0]);

    // Docker's client refuses `--device` if its ping takes two seconds, as it can among so many.
    // `--privileged` supplies the device files too, and needs no answer.
    let several = "for n in 1 2 3; do
        docker run --rm --network=none --privileged probe /gpu-probe --summary &
        done 2>&1; wait";
    alice.start(several);
    bob.start(several);
    for (shell, device) in [(&mut alice, "/dev/nvidia5"), (&mut bob, "/dev/nvidia6")] {
        let printed = shell.finish().text();
        assert_eq!(
            printed.matches(&format!("opened 1 of 8: {device}")).count(),
            3,
            "{printed}"
        );
    }

    let client = "-v /run/docker.sock:/var/run/docker.sock -v /usr:/usr:ro -v /usr/lib:/lib:ro -v /usr/lib64:/lib64:ro";
    let nested = format!(
        "docker run --rm --network=none {client} probe {}",
        probe("")
    );
    assert_eq!(opened(&bob.run(&nested)), [6]);
}

#[test]
fn with_no_scheduler_a_container_has_what_was_borrowed_and_ends_with_its_run() {
    let node = Node::shared();
    let Some(_docker) = prepare(&node) else {
        return;
    };
    let _clear = node.revoke_later("alice");
    let _no_slurm = without_slurm(&node);
    node.run("gpu-gate setup --borrow --docker --yes");
    let mut alice = node.user("alice").shell();
    assert_has(
        &alice.try_run(&with_gpus("all")).refusal(),
        &["gpu-gate borrow"],
    );
    alice.run("gpu-gate borrow --gpu-ids 0");
    assert_eq!(opened(&alice.run(&with_gpus("all"))), [2]);
    assert_eq!(
        opened(&alice.run(&format!("gpu-gate run --gpu-ids 1 {}", with_gpus("1")))),
        [3]
    );

    let left = format!(
        "docker run -d --name left --network=none {DEVICES} probe /gpu-probe --hold /dev/nvidia3"
    );
    alice.run(&format!(
        "gpu-gate run --gpu-ids 1 bash -c {}",
        gpu_gate_node::quote(&format!(
            "{left}; until docker logs left | grep holding; do :; done"
        ))
    ));
    assert_eq!(
        opened(&node.user("bob").run("gpu-gate run --gpu-ids 1 gpu-probe")),
        [3]
    );
    assert!(!is_running(&node, "left"));
}

#[test]
fn a_restart_policy_and_a_reboot_keep_a_users_binding_and_drop_a_jobs() {
    let node = Node::shared();
    let Some(_docker) = prepare(&node) else {
        return;
    };
    node.run(&sleeper("old", "--restart always"));
    node.run("gpu-gate setup --docker --yes");
    let _grant = node.grant("alice", "/dev/nvidia5", "1h");
    node.user("alice").run(&sleeper("own", "--restart always"));
    let job = format!("{}; sleep 9999", sleeper("jobs", "--restart always"));
    node.put("/tmp/job", job);
    let _job = node.defer("scancel -u bob");
    node.user("bob")
        .run("sbatch --no-requeue --gres=gpu:1 --wrap 'bash /tmp/job'");
    node.wait_until("docker exec jobs true");
    assert_eq!(opens_in(&node, "jobs"), [0]);
    node.run("kill -KILL $(docker inspect -f '{{.State.Pid}}' own)");
    node.wait_until(
        "docker inspect -f '{{.RestartCount}} {{.State.Status}}' own | grep '1 running'",
    );
    assert_eq!(opens_in(&node, "own"), [5]);

    node.run("sync");
    node.power_cycle();
    node.run("systemctl start docker");
    node.wait_until("[[ $(docker ps -q | wc -l) == 3 ]]");
    let opens = ["old", "own", "jobs"].map(|name| opens_in(&node, name));
    assert_eq!(opens, [&ALL[..], &[5], &NONE]);
    assert_eq!(opened(&node.user("alice").run(&probe(""))), [5]);
}
