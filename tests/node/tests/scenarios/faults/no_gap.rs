//! Whatever happens to the daemon, no open gets the wrong verdict.

use std::time::Instant;

use gpu_gate_node::{Counts, Node};

use crate::support::*;

/// bob's logins have minor 3 by a rule that every config here keeps.
const RULE: &str = "[[access]]\nusers = ['bob']\ngpus = '/dev/nvidia3'\n";

/// Runs `faults` while a login, the holders of a grant and of a rule, and a job each open one GPU
/// in a loop.
pub fn assert_no_gap(node: &Node, at_least: u64, faults: impl FnOnce()) {
    assert_no_gap_with_rules(node, "", at_least, faults);
}

/// As [`assert_no_gap`], with more `[[access]]` rules in the config.
pub fn assert_no_gap_with_rules(node: &Node, rules: &str, at_least: u64, faults: impl FnOnce()) {
    node.run("grep -qw preempt=full /proc/cmdline");
    let _config = configure(node, &format!("{RULE}{rules}"));
    let _grant = node.grant("carol", "/dev/nvidia6", "1d");
    let _stop = node.defer("touch /tmp/stop; pkill -x gpu-probe || true; rm /tmp/stop");
    let mut openers = Vec::from(
        [("alice", 0, false), ("carol", 6, true), ("bob", 3, true)]
            .map(|(user, minor, has_right)| (node.user(user).shell(), minor, has_right)),
    );
    openers.extend(
        node.has_slurm()
            .then(|| (node.user("bob").srun("--gres=gpu:1").shell(), 0, true)),
    );
    for (shell, minor, _) in &mut openers {
        shell.start(&format!("gpu-probe --loop /dev/nvidia{minor} /tmp/stop"));
        assert_eq!(shell.read_line(), "looping");
    }
    // They fill the time that the faults leave, which on two CPUs is about one.
    let _weights = node.change(
        "for pid in $(pgrep -x gpu-probe); do echo 5 >/sys/fs/cgroup/$(cut -d/ -f2,3 /proc/$pid/cgroup)/cpu.weight; done",
        "for weight in /sys/fs/cgroup/{user.slice/user-*,system.slice/*slurmstepd.scope}/cpu.weight; do
             echo 100 >$weight || true
         done",
    );
    faults();
    node.run("touch /tmp/stop");
    let mut total = 0;
    for (shell, _, has_right) in &mut openers {
        let counts = Counts::parse(&shell.finish().text());
        let (right, wrong) = if *has_right {
            (counts.allowed, counts.eperm)
        } else {
            (counts.eperm, counts.allowed)
        };
        println!("with a right: {has_right}; {counts:?}");
        assert!(right > 0 && wrong == 0 && counts.other == 0, "{counts:?}");
        total += right;
    }
    assert!(total >= at_least, "only {total} opens");
}

/// Kills land anywhere from the start of `ExecStartPre` to the end of a grant. The delays are
/// seeded.
fn kill_daemon(node: &Node, times: usize) {
    const START_AND_LEND: &str =
        "systemctl start gpu-gate && gpu-gate grant nobody --gpus 5 --for 5s --force";
    let _revoke = node.revoke_later("nobody");
    node.run("systemctl stop gpu-gate");
    let started = Instant::now();
    node.run(START_AND_LEND);
    let span = started.elapsed().as_millis();

    let since = node.run("journalctl -n 0 --show-cursor | grep -oP 'cursor: \\K.*'");
    let mut kills = String::new();
    while kills.lines().count() < times {
        let before = kills.lines().count();
        node.run(&format!(
            "RANDOM={before}; procs=/sys/fs/cgroup/system.slice/gpu-gate.service/cgroup.procs
             for _ in {{1..{}}}; do
                 {{ {START_AND_LEND}; }} &>/dev/null &
                 until read -r _ <$procs; do ((SECONDS < 100)); sleep 0.1; done 2>/dev/null
                 sleep $((RANDOM * {span} / 32768))e-3
                 pids=$(cat $procs || true)
                 while kill -KILL $pids 2>/dev/null; do ((SECONDS < 110)); sleep 0.1; done
                 wait
             done",
            (times - before).min(10)
        ));
        kills = node
            .run(&format!("journalctl --sync; journalctl --after-cursor='{since}' -u gpu-gate | grep status=9/KILL"));
        assert!(
            kills.lines().count() > before,
            "a round of kills hit nothing"
        );
    }
    let early = kills.matches("Control process").count();
    println!(
        "systemd saw {} kills, {early} of them in ExecStartPre",
        kills.lines().count()
    );
    node.wait_until("systemctl start gpu-gate && gpu-gate reload");
}

fn reload_config(node: &Node) {
    drop(configure(
        node,
        &format!("[[access]]\ncgroups = ['system.slice/a/b/c/d']\ngpus = 'all'\n{RULE}"),
    ));
}

#[test]
fn kills_and_reloads_change_no_verdict() {
    let node = Node::shared();
    assert_no_gap(&node, 1000, || {
        kill_daemon(&node, 5);
        reload_config(&node);
        node.run("systemctl daemon-reload");
    });
}

mod long {
    use super::*;

    #[test]
    fn nor_do_two_hundred_kills_restarts_of_the_bus_and_an_upgrade() {
        let next =
            std::env::var("NODE_NEXT_DEB").expect("NODE_NEXT_DEB is set by `make test-faults`");
        let node = Node::shared();
        node.put("/tmp/next.deb", std::fs::read(next).unwrap());
        let versions = "ls /sys/fs/bpf/gpu-gate";
        assert_no_gap(&node, 1_000_000, || {
            kill_daemon(&node, 200);
            reload_config(&node);
            node.run("systemctl daemon-reload");
            node.run("systemctl daemon-reexec");
            node.run("systemctl restart dbus systemd-logind");
            node.wait_until("gpu-gate reload");

            let before = node.run(versions);
            let upgraded = node.change("dpkg --unpack /tmp/next.deb", &format!("dpkg -i {DEB}"));
            // A new hook meets the old filter, and finds the lock taken for longer than it usually
            // waits.
            node.run("systemd-run -q flock /run/gpu-gate/lock sleep 20");
            node.wait_until("pgrep -fx 'sleep 20'");
            assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [1]);
            node.run("dpkg --configure gpu-gate");
            let after = node.run(versions);
            assert!(
                after != before && after.lines().count() == 2,
                "{before}\n{after}"
            );
            drop(upgraded);
            assert_eq!(node.run(versions), before);
        });
    }
}
