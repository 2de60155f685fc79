//! Putting the proxy in, and taking it out.

use gpu_gate_node::{ALL, NONE, Node, opened};

use crate::docker::*;
use crate::htcondor_pool::{JOBS, NESTED, Pool};
use crate::support::*;

const SOCKET: &str = "stat -c '%U %G %a' /run/docker.sock";

/// To Docker, one GPU is the host's first, and the others have no device file.
fn first_gpu() -> String {
    format!(
        "docker run --rm --network=none --gpus 1 {FOR_HOOK} probe sh -c '/gpu-probe /dev/nvidia[0-7]'"
    )
}

#[test]
fn setup_disturbs_no_container_and_audit_pause_and_undo_give_docker_back() {
    let node = Node::shared();
    let Some(_docker) = prepare(&node) else {
        return;
    };
    let mut alice = node.user("alice").shell();
    alice.run(&sleeper("old", ""));
    let state = "systemctl show -p MainPID docker; docker inspect -f '{{.State.StartedAt}}' old";
    let (before, socket) = (node.run(state), node.run(SOCKET));
    let inode = node.run("stat -c %i /run/docker.sock");
    assert_has(
        &node.run("gpu-gate setup --docker --yes"),
        &[
            "+follow_caller = true",
            "until a person starts them again: old",
        ],
    );
    assert_has(&node.run("gpu-gate setup --yes"), &["nothing to change"]);
    assert_eq!(
        (node.run(state), node.run(SOCKET)),
        (before.clone(), socket.clone())
    );
    assert_eq!(opens_in(&node, "old"), ALL);
    assert_has(
        &node.user("carol").try_run("docker ps").refusal(),
        &["permission denied"],
    );
    assert_has(
        &node.run("gpu-gate check"),
        &["ok docker: the proxy has Docker's socket"],
    );

    alice.run("docker create --name wide --gpus 2 probe true");
    let count = |name| {
        format!("docker inspect -f '{{{{(index .HostConfig.DeviceRequests 0).Count}}}}' {name}")
    };
    assert_eq!(node.run(&count("wide")), "-1");
    for (open, shut) in [
        ("gpu-gate pause", "gpu-gate resume"),
        ("gpu-gate setup --audit --yes", "gpu-gate setup --yes"),
    ] {
        assert_has(&node.run(open), &["they see every GPU: wide."]);
        assert_eq!(opened(&alice.run(&first_gpu())), [2], "{open}");
        node.run(shut);
        assert_eq!(opened(&alice.run(&probe(""))), NONE);
    }
    assert_has(
        &node.run("gpu-gate setup --undo --yes"),
        &["they see every GPU: wide."],
    );
    assert_eq!((node.run(state), node.run(SOCKET)), (before, socket));
    assert_eq!(node.run("stat -c %i /run/docker.sock"), inode);
    assert_eq!(opened(&alice.run(&first_gpu())), [2]);
}

#[test]
fn a_services_container_has_a_rule_by_name_and_check_names_what_the_proxy_cannot_see() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    node.put("/tmp/rule", example("docker.md", "by-name"));
    node.run(&format!(
        "cat /tmp/rule >>{CONFIG}; systemctl reload gpu-gate"
    ));
    node.user("alice").run(&sleeper("ollama", ""));
    assert_eq!(opens_in(&node, "ollama"), [5]);

    let _restart = node.defer("systemctl daemon-reload; systemctl restart docker.socket docker");
    let _tcp = node.write(
        "/etc/systemd/system/docker.socket.d/tcp.conf",
        "[Socket]\nListenStream=127.0.0.1:2375\n",
    );
    node.run("systemctl daemon-reload");
    assert_has(
        &node.run("gpu-gate check"),
        &["also listens at 127.0.0.1:2375"],
    );
    node.run("systemctl stop gpu-gate-docker.socket");
    assert_has(
        &node.try_run("gpu-gate check").stdout,
        &["FAIL docker: /run/docker.sock is not the proxy's"],
    );
    assert_eq!(opened(&node.user("alice").run(&probe(""))), NONE);
    node.run("gpu-gate setup --yes; gpu-gate check");
}

#[test]
fn htcondors_docker_jobs_go_on_working_and_open_no_gpu_to_logins() {
    let node = Node::shared();
    let Some(_docker) = prepare(&node) else {
        return;
    };
    node.run("gpasswd -a condor docker");
    let settings = "DOCKER = /usr/bin/docker\nDOCKER_PERFORM_TEST = false\nDOCKER_EXTRA_ARGUMENTS = --device=/dev/nvidia0 --network=none";
    let Some(_pool) = Pool::start(&node, NESTED, "short", settings) else {
        return;
    };
    node.run("mkdir -p /etc/gpu-gate");
    node.put(
        CONFIG,
        "[[access]]\ncgroups = 'system.slice/docker-*'\ngpus = 'all'\n",
    );
    node.run("gpu-gate setup --docker --yes");
    let submit = format!(
        "cd {JOBS}; rm -f log out; printf '%s\\n' universe=docker docker_image=probe executable=/gpu-probe arguments=/dev/nvidia0 \
         transfer_executable=false should_transfer_files=yes output=out log=log queue | condor_submit >&2
         condor_wait -wait 110 log >&2; cat out"
    );
    assert_eq!(opened(&node.user("alice").run(&submit)), [0]);
    assert_eq!(opened(&node.user("alice").run(&probe(""))), NONE);
}

#[test]
fn what_was_there_before_the_proxy_gains_no_gpu_and_loses_none_in_silence() {
    let node = Node::shared();
    let Some(_docker) = prepare(&node) else {
        return;
    };
    let _grant = node.grant("alice", "/dev/nvidia5", "1h");
    let mut alice = node.user("alice").shell();
    alice.run("docker create --name early --network=none --gpus 1 probe true");
    let _service = node.change(
        "systemd-run -q --unit docker-exporter gpu-probe --hold /dev/nvidia0",
        "systemctl stop docker-exporter",
    );
    node.wait_until("journalctl -I -u docker-exporter | grep holding");
    assert_has(
        &node.run("gpu-gate setup --docker --yes"),
        &["cgroups = [\"system.slice/docker-exporter.service\"]"],
    );
    assert_has(
        &alice.try_run("docker start early").refusal(),
        &["asks for GPU 0 of this host", "create it again"],
    );
    assert_eq!(opened(&node.run(&first_gpu())), [2]);
    let too_deep = probe("--cgroup-parent a-b-c-d-e-f-g-h.slice");
    assert_has(&alice.try_run(&too_deep).refusal(), &["gpu-gate: "]);

    let swarm = node.change(
        "docker swarm init --advertise-addr 127.0.0.1 --listen-addr 127.0.0.1",
        "docker swarm leave --force",
    );
    assert_has(&node.run("gpu-gate check"), &["is in a swarm"]);
    drop(swarm);

    alice.run("docker create --name wide --gpus 1 probe true");
    alice.run(&sleeper("runner", "-v /run/docker.sock:/run/docker.sock"));
    assert_has(
        &node.run(&format!(
            "sed -i 's/follow_caller = true/follow_caller = false/' {CONFIG}; gpu-gate setup --yes"
        )),
        &["every GPU: wide.", "are restarted: runner."],
    );
    assert_eq!(opened(&alice.run(&probe(""))), ALL);
}
