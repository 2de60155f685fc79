//! What the proxy on Docker's socket costs.

use gpu_gate_node::Node;

use super::scale::report_at_most;
use super::{USED, counting_node, numbers, report};
use crate::docker::{BARE, with_proxy};

const HOSTS: [&str; 2] = [BARE, "unix:///run/docker.sock"];

/// Docker's own cost varies by a tenth from run to run.
const RUNS: usize = 21;

/// A container that writes this many MiB, with nothing to slow it down.
fn stream(host: &str, mebibytes: u32) -> String {
    format!(
        "docker -H {host} run --rm --network=none --log-driver=none probe \
         dd if=/dev/zero bs=1M count={mebibytes} status=none"
    )
}

/// The instructions of each run on the bare socket, and through the proxy. The first warms the caches.
fn costs(node: &Node, runs: usize, command: impl Fn(&str) -> String) -> [Vec<f64>; 2] {
    HOSTS.map(|host| {
        let command = command(host);
        let script = format!(
            "{USED}
             for run in {{0..{runs}}}; do
                 used; before=$now; {command} >/dev/null; sleep 1; used
                 ((run == 0)) || echo $((now - before))
             done"
        );
        numbers(node, &script)
    })
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_docker_run_and_stream() {
    let node = counting_node();
    let Some(_docker) = with_proxy(&node) else {
        return;
    };
    let [bare, proxied] = costs(&node, RUNS, |host| {
        format!("docker -H {host} run --rm --network=none probe true")
    });
    let [bare_stream, proxied_stream] = costs(&node, 1, |host| stream(host, 1024));
    let _file = node.change(
        "truncate -s 128M /var/tmp/empty; docker create --name source -v /var/tmp/empty:/empty probe true",
        "rm /var/tmp/empty",
    );
    let [bare_copy, proxied_copy] = costs(&node, 1, |host| {
        format!("docker -H {host} cp source:/empty -")
    });
    report("docker cp, proxy / bare socket", &proxied_copy, &bare_copy);
    // The reader stops for a moment before the last MiB, while the connection still has its process.
    let [small, large] = [16, 1024].map(|mebibytes| {
        let peaks = "for pid in $(pgrep -f 'gpu-gate docker [c]onnection'); do
            awk '/^VmHWM/ { print $2 }' /proc/$pid/status; done";
        let reader = format!(
            "head -c {}M >/dev/null; {peaks}; cat >/dev/null",
            mebibytes - 8
        );
        let script = format!("{} | {{ {reader}; }}", stream(HOSTS[1], mebibytes));
        numbers(&node, &script).iter().sum::<f64>()
    });
    println!("bench: the proxy's peak memory: {small} KiB after 16 MiB, {large} KiB after 1 GiB");
    report_at_most(
        1.05,
        "docker run --rm true, proxy / bare socket",
        &proxied,
        &bare,
    );
    report_at_most(
        1.0 / 0.9,
        "a 1 GiB stream, proxy / bare socket",
        &proxied_stream,
        &bare_stream,
    );
    assert!(large <= 1.1 * small);
}
