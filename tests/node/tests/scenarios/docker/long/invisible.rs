//! Docker does the same through the proxy as without it.

use std::time::Duration;

use gpu_gate_node::Node;

use crate::docker::*;

const EXPECTED: &str = "terminal: /dev/pts/0 got typed
input: 3000000 after the end
status: wrong 7
exec: piped
stats: suite
cp: same
attach: second 3
logs: first second
wait: 3
events: destroy
missing: Error response from daemon: No such container: suite Error: failed to start containers: suite
build 0: Loaded image: built:latest 500000
build 1: Loaded image: built:latest 500000
compose: 500000
socket: inner
kept: 200 201 204 304 201 200 204 200 204 True";

#[test]
fn one_suite_gives_the_same_results_on_the_bare_socket_and_through_the_proxy() {
    let node = Node::shared();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    node.put("/tmp/suite", include_str!("../../../guest/docker_suite.sh"));
    for host in [BARE, "unix:///run/docker.sock"] {
        let suite = format!("DOCKER_HOST={host} bash /tmp/suite");
        let printed = node.try_run_within(&suite, Duration::from_secs(900)).text();
        let lines: Vec<&str> = printed.lines().map(str::trim_end).collect();
        assert_eq!(lines.join("\n"), EXPECTED, "at {host}");
    }
    node.wait_until("! pgrep -f 'gpu-gate docker [c]onnection'");
}
