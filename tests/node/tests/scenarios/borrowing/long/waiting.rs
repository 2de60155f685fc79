//! Borrowing, the waiting list, and the empty GPU that the next person gets.

use gpu_gate_node::{NONE, Node, opened, wait_for};

use crate::borrowing::*;
use crate::hardware::switch;
use crate::support::*;

#[test]
fn a_borrowed_gpu_works_at_once_and_only_its_holder_extends_or_releases_it() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\n");
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    assert_eq!(alice.opens(), NONE);
    assert_has(
        &node.user("alice").run("gpu-gate borrow"),
        &["you have GPU 0 until", "(2h)"],
    );
    assert_eq!((alice.opens(), bob.opens()), (vec![2], vec![]));
    let grant: serde_json::Value = bob
        .run("gpu-gate borrow -n 2 --for 3h --json")
        .parse()
        .unwrap();
    assert_eq!(
        (
            &grant["seconds_left"].as_u64().unwrap().div_ceil(60),
            &grant["borrowed"]
        ),
        (&180, &true.into())
    );

    let id = &grant["id"];
    for command in [
        format!("extend {id} --by 1h"),
        format!("release {id}"),
        format!("revoke {id}"),
    ] {
        assert_has(
            &alice.try_run(&format!("gpu-gate {command}")).refusal(),
            &["not authorized"],
        );
    }
    assert_has(
        &bob.run(&format!("gpu-gate extend {id} --by 1h")),
        &["(4h)"],
    );
    assert_has(&bob.run("gpu-gate release"), &["given back GPUs 1, 2"]);
    assert_eq!((alice.opens(), bob.opens()), (vec![2], vec![]));
    assert_has(
        &bob.try_run("gpu-gate release").refusal(),
        &["you have no grant"],
    );
}

#[test]
fn waiters_see_their_place_keep_it_through_a_restart_and_a_large_request_is_not_starved() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\ngpus = '0-1'\n");
    let [mut alice, mut bob, mut carol] =
        ["alice", "bob", "carol"].map(|user| node.user(user).shell());
    let held = [(); 2].map(|()| {
        alice
            .run("gpu-gate borrow --for 1h --json")
            .parse::<serde_json::Value>()
            .unwrap()
    });
    background(&mut bob, "large", "gpu-gate borrow -n 2 --for 30m");
    wait_for_waiters(&node, &["bob"]);
    let doomed = background(&mut alice, "doomed", "gpu-gate run true");
    wait_for_waiters(&node, &["bob", "alice"]);
    background(
        &mut carol,
        "small",
        "gpu-gate run --reason 'a\ttest' gpu-probe",
    );
    wait_for_waiters(&node, &["bob", "alice", "carol"]);
    wait_for("bob to be told", || {
        bob.run("cat large.log").contains("start")
    });
    assert_has(
        &bob.run("cat large.log"),
        &[
            "number 1 on the waiting list, for 2 GPUs",
            "alice has GPU 1 for up to",
            "should start within",
        ],
    );
    for command in ["queue", "status"] {
        assert_has(
            &carol.run(&format!("gpu-gate {command}")),
            &["PLACE", "1 bob 2 GPUs 30m", "3 carol 1 GPU"],
        );
    }
    assert_has(
        &alice
            .try_run(&format!("gpu-gate extend {} --by 1m", held[0]["id"]))
            .refusal(),
        &["someone is waiting"],
    );

    node.run(&format!("kill -KILL {doomed}"));
    wait_for_waiters(&node, &["bob", "carol"]);
    node.run("systemctl restart gpu-gate");
    alice.run(&format!("gpu-gate release {}", held[0]["id"]));
    assert_has(
        &alice.try_run("gpu-gate borrow --no-wait").refusal(),
        &["cannot be had at once"],
    );
    assert_has(
        &alice.try_run("gpu-gate borrow --wait 1s").refusal(),
        &["gave up"],
    );
    assert_eq!(waiters(&node), ["bob", "carol"]);
    alice.run("gpu-gate release");
    assert_has(&bob.run("wait; cat large.log"), &["you have GPUs 0, 1"]);
    bob.run("gpu-gate release");
    assert_eq!(opened(&carol.run("wait; cat small.log")), [2]);
}

#[test]
fn what_is_left_on_a_gpu_counts_against_its_borrower_and_is_ended_when_someone_waits() {
    let node = Node::shared();
    let _lab = lab(
        &node,
        "[[borrow]]\ngpus = '0-1'\nmax_gpus = 1\n[grants]\ngrace = '2s'\n",
    );
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    alice.run("gpu-gate borrow; trap '' TERM");
    let left = hold(&mut alice, "/dev/nvidia2");
    assert_has(
        &alice.run("gpu-gate release"),
        &[&format!("Still running: gpu-probe (pid {left})")],
    );
    assert_has(
        &alice.try_run("gpu-gate run --no-wait true").refusal(),
        &["max_gpus is 1", "you still have GPU 0 open"],
    );
    assert_has(&bob.run("gpu-gate borrow"), &["GPU 1"]);
    assert!(is_alive(&node, &left));
    let seen = node.user("carol").run(&format!(
        "gpu-gate run sh -c 'gpu-probe; ls /proc/{left}/fd || echo gone'"
    ));
    assert_eq!(opened(&seen), [2]);
    assert_has(&seen, &["gone"]);
    assert_eq!(journal_entry(&node, "kill")["GPU_GATE_SIGNAL"], "SIGKILL");
}

#[test]
fn a_gpu_that_is_in_use_lost_or_a_services_is_not_handed_out_and_one_that_is_only_open_is() {
    let node = Node::shared();
    let _lab = lab(
        &node,
        "[[borrow]]\ngpus = '0-3'\n[[access]]\ncgroups = 'system.slice/a.service'\ngpus = '0'\n",
    );
    let mut root = node.user("root").shell();
    start_probe(&mut root, "--hold /dev/nvidia[0-7]");
    let working = hold(&mut root, "/dev/nvidia3");
    let _lost = switch(&node, "lost", "0");
    let mut alice = node.user("alice").shell();
    assert_has(&alice.run("gpu-gate borrow"), &["you have GPU 3 "]);
    background(&mut alice, "second", "gpu-gate borrow");
    wait_for_waiters(&node, &["alice"]);
    node.run(&format!("kill {working}"));
    assert_has(&alice.run("wait; cat second.log"), &["you have GPU 1 "]);
}
