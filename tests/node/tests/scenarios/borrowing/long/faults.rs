//! Borrowing while the daemon dies.

use std::time::Duration;

use gpu_gate_node::{NONE, Node, wait_for, wait_for_within};

use crate::borrowing::*;
use crate::support::*;

#[test]
fn with_the_daemon_dead_holders_keep_their_gpus_and_lose_them_on_time() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\n[grants]\ngrace = '1s'\n");
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    let run = background(
        &mut bob,
        "run",
        "gpu-gate run --for 30s sh -c \"trap '' TERM HUP; sleep infinity\"",
    );
    node.wait_until("grep running /home/bob/run.log");
    alice.run("gpu-gate borrow --for 30s");
    let _down = stop_daemon(&node);
    assert_eq!(alice.opens(), [3]);
    assert_has(
        &node.run(&format!("gpu-gate why {run}")),
        &["may open GPU 0."],
    );
    for command in ["borrow", "run true", "release"] {
        assert_has(
            &alice.try_run(&format!("gpu-gate {command}")).refusal(),
            &["the daemon is not running"],
        );
    }
    wait_for("both to end", || {
        alice.opens() == NONE && !is_alive(&node, &run)
    });
}

#[test]
fn through_a_hundred_kills_no_gpu_has_two_holders_and_no_waiter_is_lost() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\ngpus = '0-2'\nmax_gpus = 2\n");
    let first = events_from(&node, 0).len();
    let _files = node.change("install -d -m 777 /tmp/claims", "rm -r /tmp/claims");
    let _quick = node.change(
        "mkdir -p /run/systemd/system/gpu-gate.service.d; printf '[Service]\\nRestartSec=0\\n' >/run/systemd/system/gpu-gate.service.d/quick.conf; systemctl daemon-reload",
        "rm -r /run/systemd/system/gpu-gate.service.d; systemctl daemon-reload",
    );
    node.put(
        "/tmp/claims/work",
        "gpus=$(gpu-probe --summary | grep -o 'nvidia[0-9]'); cd /tmp/claims
         [ $(echo $gpus | wc -w) = $1 ] && mkdir $gpus && sleep 1 && rmdir $gpus && echo done || echo WRONG",
    );
    // A request that the daemon never stored fails and is made again. One that waited must run.
    node.put(
        "/tmp/claims/loop",
        "until [ -e /tmp/claims/stop ]; do
             said=$(gpu-gate run -n $1 sh /tmp/claims/work $1 2>&1)
             case $said in *done) echo done;; *WRONG* | *waiting*) echo \"LOST $said\";; *) sleep 1;; esac
         done >>/tmp/claims/log-$USER",
    );
    let mut shells = ["alice", "bob", "carol"].map(|user| node.user(user).shell());
    for shell in &mut shells {
        shell.run("for n in 1 2; do sh /tmp/claims/loop $n >/dev/null 2>&1 & done");
    }
    for kill in 0..100 {
        // Each daemon lives until a further event is logged, and then for a moment that varies.
        node.run(&format!(
            "until systemctl -q is-active gpu-gate; do sleep 0.1; done
             size() {{ cat /var/lib/gpu-gate/events/*.jsonl | wc -c; }}; before=$(size)
             while [[ $(size) == $before ]]; do sleep 0.05; done; sleep 0.{:02}
             pid=$(systemctl show --value -p MainPID gpu-gate); kill -KILL $pid; while [[ -e /proc/$pid ]]; do sleep 0.05; done",
            kill * 37 % 100
        ));
    }
    node.run("touch /tmp/claims/stop");
    wait_for_within("every loop to end", Duration::from_secs(300), || {
        !node.try_run("pgrep -f 'claims/loo[p]'").success()
    });
    let log = node.run("cat /tmp/claims/log-*");
    assert!(log.lines().all(|line| line == "done"), "{log}");
    wait_for("the last run to end", || listing(&node, "jobs").is_empty());

    let events = events_from(&node, first);
    assert!(events.iter().all(|event| event["cause"] != "left"));
    let waits = events
        .iter()
        .filter(|event| event["event"] == "wait")
        .count();
    println!("{} runs, of which {waits} waited", log.lines().count());
    assert!(waits >= 20 && log.lines().count() >= waits);
}
