//! A proxy that is killed, hung or upgraded, and clients that are slow.

use gpu_gate_node::{Node, opened};

use crate::docker::*;

const LISTENER: &str = "$(systemctl show --value -p MainPID gpu-gate-docker.service)";

#[test]
fn the_next_client_is_served_and_a_terminal_goes_on_whatever_happens_to_the_listener() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    let _grants = [
        node.grant("alice", "/dev/nvidia5", "1h"),
        node.grant("bob", "/dev/nvidia6", "1h"),
    ];
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    alice.run(&sleeper("web", ""));
    alice.run("coproc INSIDE { docker exec -i web sh; }");
    let ask_inside =
        "echo /gpu-probe --summary >&${INSIDE[1]}; read -r said <&${INSIDE[0]}; echo $said";
    // It keeps one connection, and starts a container for each line.
    let kept = "import docker, sys
client = docker.from_env()
for line in sys.stdin:
    client.api.restart('kept')
    print('done', flush=True)";
    node.put("/tmp/kept.py", kept);
    node.run(&sleeper("kept", ""));
    bob.run("coproc KEPT { python3 /tmp/kept.py; }");
    let restart_kept = "echo >&${KEPT[1]}; read -r said <&${KEPT[0]}; [[ $said == done ]]";
    for fault in [
        format!("kill -KILL {LISTENER}"),
        format!("kill -STOP {LISTENER}"),
        "cp /usr/bin/gpu-gate /usr/bin/new; mv /usr/bin/new /usr/bin/gpu-gate; systemctl restart gpu-gate-docker.service".to_owned(),
    ] {
        assert_eq!(opened(&alice.run(ask_inside)), [5]);
        bob.run(restart_kept);
        node.run(&fault);
        assert_eq!(opened(&bob.run(&probe(""))), [6], "{fault}");
    }
    assert_eq!(opened(&alice.run(ask_inside)), [5]);
    node.run("docker restart kept");
    bob.run(restart_kept);
    assert_eq!(opens_in(&node, "kept"), [6]);

    node.run("systemctl kill -s KILL gpu-gate-docker.service");
    assert_eq!(opens_in(&node, "web"), [5]);
    node.run("systemctl restart docker.socket docker");
    assert_eq!(opened(&bob.run(&probe(""))), [6]);
}

#[test]
fn slow_and_endless_clients_hold_up_nobody() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    let _grant = node.grant("bob", "/dev/nvidia6", "1h");
    let mut alice = node.user("alice").shell();
    node.put(
        "/tmp/slow_clients.py",
        include_str!("../../../guest/slow_clients.py"),
    );
    alice.run("coproc SLOW { exec python3 /tmp/slow_clients.py; }; read -r said <&${SLOW[0]}; [[ $said == holding ]]");
    assert_eq!(opened(&node.user("bob").run(&probe(""))), [6]);
    alice.run("kill $SLOW_PID");
    node.wait_until("! pgrep -f 'gpu-gate docker [c]onnection'");
}
