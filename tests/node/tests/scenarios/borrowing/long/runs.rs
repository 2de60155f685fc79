//! `gpu-gate run` changes a command's GPUs, and nothing else about it.

use gpu_gate_node::{NONE, Node, opened, wait_for};

use crate::borrowing::*;
use crate::support::*;

const EVERYONE: &str = "[[borrow]]\nmax_gpus = 4\n[grants]\ngrace = '2s'\n";

#[test]
fn a_run_has_exactly_its_gpus_until_its_last_process_ends() {
    let node = Node::shared();
    let _lab = lab(&node, EVERYONE);
    let mut alice = node.user("alice").shell();
    let _grant = node.grant("alice", "0", "1h");
    let report = alice.run(&format!("gpu-gate run -n 2 -- bash -c '{REPORT}'"));
    assert_eq!(opened_and_numbered(&report), [0, 3]);
    assert_has(&report, &["running on GPUs 1, 2 until"]);
    assert_eq!(
        opened(&alice.run("gpu-gate run --gpu-ids 7 gpu-probe")),
        [5]
    );
    assert_eq!(alice.opens(), [2]);

    let child =
        alice.run("gpu-gate run -- bash -c 'sleep infinity >/dev/null 2>&1 & echo $!' 2>/dev/null");
    assert_has(&node.run("gpu-gate status"), &["alice run "]);
    assert_has(
        &node.run(&format!("gpu-gate why {child}")),
        &["may open GPU 1."],
    );
    let nested = alice.try_run("gpu-gate run gpu-gate run true");
    assert_has(&nested.refusal(), &["inside a job"]);
    node.run(&format!("kill {child}"));
    wait_for("the run to end", || listing(&node, "jobs").is_empty());

    let wrong = alice.try_run("gpu-gate run --gpus 2 true");
    assert_eq!(wrong.status, 2);
    assert_has(&wrong.stdout, &["--count", "--gpu-ids"]);
}

#[test]
fn pipes_exit_statuses_signals_and_the_terminal_work_as_without_it() {
    let node = Node::shared();
    let _lab = lab(&node, EVERYONE);
    let mut alice = node.user("alice").shell();
    assert_eq!(
        alice.run("echo up | gpu-gate run tr a-z A-Z 2>/dev/null"),
        "UP"
    );
    assert_eq!(alice.try_run("gpu-gate run sh -c 'exit 7'").status, 7);
    assert_eq!(alice.try_run("gpu-gate run nonesuch").status, 127);
    assert_eq!(
        alice.run("gpu-gate run yes 2>/dev/null | head -1; echo ${PIPESTATUS[0]}"),
        "y\n141"
    );
    let signals = "grep -E '^Sig(Blk|Ign)' /proc/self/status";
    assert_eq!(
        alice.run(&format!("nohup gpu-gate run {signals} 2>/dev/null")),
        alice.run(&format!("nohup {signals} 2>/dev/null"))
    );

    node.put(
        "/tmp/keyboard.py",
        include_str!("../../../guest/keyboard.py"),
    );
    assert_eq!(
        alice.run("python3 /tmp/keyboard.py"),
        "stopped, resumed and interrupted"
    );
}

#[test]
fn a_run_outlasts_its_login_and_works_from_cron_and_a_user_service() {
    let node = Node::shared();
    let _lab = lab(&node, EVERYONE);
    let _files = node.defer("rm -f /tmp/{go,after-logout,by-cron} /etc/cron.d/run");
    node.user("bob").run(
        "nohup gpu-gate run sh -c 'until [ -e /tmp/go ]; do sleep 0.2; done; gpu-probe >/tmp/after-logout' >/dev/null 2>&1 &
         until gpu-gate jobs | grep bob; do sleep 0.2; done",
    );
    node.wait_until("! loginctl list-sessions | grep 'bob.* active'");
    node.run("touch /tmp/go");
    node.wait_until("grep opened /tmp/after-logout");
    assert_eq!(opened(&node.run("cat /tmp/after-logout")).len(), 1);

    let in_service = node
        .user("alice")
        .run("systemd-run --user -qP gpu-gate run gpu-probe");
    assert_eq!(opened(&in_service).len(), 1);
    node.put(
        "/etc/cron.d/run",
        "* * * * * alice gpu-gate run -n 3 /usr/local/bin/gpu-probe >>/tmp/by-cron\n",
    );
    node.wait_until("grep opened /tmp/by-cron && rm /etc/cron.d/run");
    assert_has(&node.run("cat /tmp/by-cron"), &["opened 3 of 8"]);
}

#[test]
fn twenty_runs_of_three_users_never_share_a_gpu_and_all_finish() {
    let node = Node::shared();
    let _lab = lab(&node, EVERYONE);
    let _files = node.change("install -d -m 777 /tmp/claims", "rm -r /tmp/claims");
    // A GPU's directory exists only while one run has that GPU.
    node.put(
        "/tmp/claims/work",
        "gpus=$(gpu-probe --summary | grep -o 'nvidia[0-9]'); cd /tmp/claims
         [ $(echo $gpus | wc -w) = $1 ] && mkdir $gpus && gpu-probe >/dev/null && sleep 2 && rmdir $gpus && echo done",
    );
    let mut shells = ["alice", "bob", "carol"].map(|user| node.user(user).shell());
    for (shell, runs) in shells.iter_mut().zip([7, 7, 6]) {
        shell.start(&format!(
            "for i in {{1..{runs}}}; do n=$((i % 3 + 1)); gpu-gate run -n $n sh /tmp/claims/work $n 2>>errors & done; wait"
        ));
    }
    let finished = shells
        .each_mut()
        .map(|shell| shell.finish().text().matches("done").count());
    assert_eq!(
        finished,
        [7, 7, 6],
        "{}",
        node.run("grep -h . /home/*/errors; rm /home/*/errors")
    );
    assert_has(
        &node.run("grep -h . /home/*/errors; rm /home/*/errors"),
        &["on the waiting list"],
    );
    assert_eq!(shells[0].opens(), NONE);
}
