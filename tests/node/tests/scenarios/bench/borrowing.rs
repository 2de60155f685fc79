//! What `gpu-gate run` and a hand-over cost.

use gpu_gate_node::Node;

use super::{ROUNDS, cost, counting_node, median, numbers, report};
use crate::borrowing::lab;

const AS_ALICE: &str = "setpriv --reuid=alice --regid=alice --clear-groups";
const ONE_GPU: &str = "[[borrow]]\ngpus = '0'\n";

/// The microseconds of the node's clock that each of several runs takes, waits included.
fn elapsed(node: &Node, command: &str) -> Vec<f64> {
    numbers(
        node,
        &format!(
            "for _ in {{1..{ROUNDS}}}; do sleep 2; start=${{EPOCHREALTIME/.}}; {command}; echo $((${{EPOCHREALTIME/.}} - start)); done"
        ),
    )
}

/// The microseconds from a run's end to the first instruction of the next, with `others` waiting
/// behind that.
fn hand_over(node: &Node, others: usize) -> Vec<f64> {
    node.put(
        "/tmp/hand_over.py",
        include_str!("../../guest/hand_over.py"),
    );
    numbers(
        node,
        &format!("python3 /tmp/hand_over.py {others} {ROUNDS}"),
    )
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_run_and_hand_over() {
    let node = counting_node();
    let srun = format!("{AS_ALICE} srun -D / --gres=gpu:1 true");
    let run = format!("{AS_ALICE} gpu-gate run true 2>/dev/null");
    // The Epilog runs after srun returns, and the daemon a moment after either.
    let (sruns_work, sruns_time) = (
        cost(&node, &format!("{srun}; sleep 2")),
        elapsed(&node, &srun),
    );
    let _lab = lab(&node, ONE_GPU);
    let (runs_work, runs_time) = (
        cost(&node, &format!("{run}; sleep 2")),
        elapsed(&node, &run),
    );
    let [alone, few, many] = [0, 100, 1000].map(|others| hand_over(&node, others));
    report("run true / srun true, all work", &runs_work, &sruns_work);
    report("a hand-over with 1,000 waiting / 100", &many, &few);
    report("a hand-over / run true, elapsed", &alone, &runs_time);
    report("run true / srun true, elapsed", &runs_time, &sruns_time);
    assert!(median(&runs_time) <= 0.5 * median(&sruns_time));
    assert!(median(&alone) <= median(&runs_time));
    assert!(median(&many) <= 12.0 * median(&few));
}
