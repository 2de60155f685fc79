//! Borrowed GPUs that do no work.

use gpu_gate_node::{NONE, Node, wait_for};

use crate::borrowing::*;
use crate::hardware::{break_nvml, gpus_in, status};
use crate::support::*;

const CONFIG: &str = "[[borrow]]\ngpus = '0-3'\n[idle]\nrelease_unused_after = '12s'\nwarn_after = '8s'\nend_after = '16s'\n";

fn idle_seconds(node: &Node, gpu: usize) -> Option<u64> {
    gpus_in(&status(node))[gpu]["idle_seconds"].as_u64()
}

fn actions(node: &Node, first: usize, user: &str) -> Vec<String> {
    let mut events = events_from(node, first);
    events.retain(|event| event["event"] == "idle" && event["user"]["name"] == user);
    events
        .iter()
        .map(|event| format!("{} {}", event["state"], event["action"]).replace('"', ""))
        .collect()
}

#[test]
fn an_unused_gpu_is_released_and_idle_work_is_ended_only_for_a_waiter_and_both_are_warned() {
    let node = Node::shared();
    let _lab = lab(&node, CONFIG);
    let first = events_from(&node, 0).len();
    let _usage = node.change("gpu-sim usage 0 90 4096", "gpu-sim usage");
    let [mut alice, mut bob, mut carol] =
        ["alice", "bob", "carol"].map(|user| node.user(user).shell());
    let idle = background(
        &mut bob,
        "idle",
        "gpu-gate run --gpu-ids 1 gpu-probe --compute /dev/nvidia3",
    );
    let busy = background(
        &mut carol,
        "busy",
        "gpu-gate run --gpu-ids 2 gpu-probe --compute /dev/nvidia0",
    );
    alice.run("gpu-gate borrow --gpu-ids 0");
    wait_for("the unused GPU to be released", || alice.opens() == NONE);
    assert_eq!(
        actions(&node, first, "alice"),
        ["unused warned", "unused ended"]
    );

    wait_for("the run to be long idle", || {
        idle_seconds(&node, 1) > Some(24)
    });
    assert_has(
        node.run("gpu-gate status").lines().nth(3).unwrap(),
        &["bob run", "idle "],
    );
    assert!(is_alive(&node, &idle) && idle_seconds(&node, 2).is_none());
    assert_has(
        &alice.run("gpu-gate borrow -n 3"),
        &["you have GPUs 0, 1, 3"],
    );
    assert_eq!(actions(&node, first, "bob"), ["idle warned", "idle ended"]);
    assert!(!is_alive(&node, &idle) && is_alive(&node, &busy));
    assert_eq!(actions(&node, first, "carol"), [""; 0]);
}

#[test]
fn a_sliced_gpu_and_a_failed_reading_are_never_idle_and_nothing_is_sampled_while_nothing_is_held() {
    let node = Node::shared();
    let _slices = node.change("gpu-sim mig 1:1:0", "gpu-sim mig");
    let _lab = lab(&node, CONFIG);
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    alice.run("gpu-gate borrow --gpu-ids 3; gpu-gate borrow --gpu-ids 0");
    wait_for("only the whole GPU to be released", || alice.opens() == [1]);

    let broken = break_nvml(&node, "mismatch");
    bob.run("gpu-gate borrow --gpu-ids 1");
    let sampled_at = || {
        node.json("cat /run/gpu-gate/activity.json")["sampled_at"]["secs"]
            .as_u64()
            .unwrap()
    };
    let began = sampled_at();
    wait_for("twice the time of an unused GPU", || {
        sampled_at() > began + 24
    });
    assert_eq!((alice.opens(), bob.opens()), (vec![1], vec![3]));
    drop(broken);

    // An admin's grant is not sampled, and its expiry shows that several periods have passed.
    alice.run("gpu-gate release");
    bob.run("gpu-gate release");
    let _grant = node.grant("carol", "5", "12s");
    let last = sampled_at();
    node.wait_until("! gpu-gate grants | grep carol");
    assert_eq!(sampled_at(), last);
}
