//! Whatever happens to the daemon, no open gets the wrong verdict.

use gpu_gate_node::{Counts, Node};

use crate::support::*;

/// bob's logins have minor 3 by a rule that every config here keeps.
const RULE: &str = "[[access]]\nusers = ['bob']\ngpus = '/dev/nvidia3'\n";

/// Runs `faults` while a login, the holders of a grant and of a rule, and a job each open one GPU in a loop.
fn assert_no_gap(node: &Node, at_least: u64, faults: impl FnOnce()) {
    node.run("grep -qw preempt=full /proc/cmdline");
    let _config = configure(node, RULE);
    let _grant = node.grant("carol", "/dev/nvidia1", "1d");
    let _stop = node.defer("touch /tmp/stop; pkill -x gpu-probe || true; rm /tmp/stop");
    let mut openers = Vec::from(
        [("alice", 0, false), ("carol", 1, true), ("bob", 3, true)]
            .map(|(user, minor, has_right)| (node.user(user).shell(), minor, has_right)),
    );
    openers.extend(node.has_slurm().then(|| (node.user("bob").srun("--gres=gpu:1").shell(), 0, true)));
    for (shell, minor, _) in &mut openers {
        shell.start(&format!("nice -n 10 gpu-probe --loop /dev/nvidia{minor} /tmp/stop"));
        assert_eq!(shell.read_line(), "looping");
    }
    faults();
    node.run("touch /tmp/stop");
    let mut total = 0;
    for (shell, _, has_right) in &mut openers {
        let counts = Counts::parse(&shell.finish().text());
        let (right, wrong) = if *has_right { (counts.allowed, counts.eperm) } else { (counts.eperm, counts.allowed) };
        println!("with a right: {has_right}; {counts:?}");
        assert!(right > 0 && wrong == 0 && counts.other == 0, "{counts:?}");
        total += right;
    }
    assert!(total >= at_least, "only {total} opens");
}

/// Kills land anywhere from the start of `ExecStartPre` to a daemon that is lending. The delays are seeded.
fn kill_daemon(node: &Node, times: u32) {
    let _revoke = node.revoke_later("nobody");
    let since = node.run("journalctl --sync; journalctl -n 0 --show-cursor | grep -oP 'cursor: \\K.*'");
    let count =
        format!("journalctl --sync; journalctl --after-cursor='{since}' -u gpu-gate | grep -c status=9/KILL || true");
    let mut killed = 0;
    while killed < times {
        node.run(&format!(
            "RANDOM={killed}
             for _ in 1 2 3 4 5; do
                 systemctl start --no-block gpu-gate
                 until pgrep -x gpu-gate >/dev/null; do ((SECONDS < 100)); done
                 gpu-gate grant nobody --gpus /dev/nvidia7 --for 5s --force &>/dev/null &
                 sleep 0.$((RANDOM % 10))$((RANDOM % 10))
                 until systemctl kill -s KILL gpu-gate 2>/dev/null; do ((SECONDS < 100)); done
                 wait
             done"
        ));
        let before = std::mem::replace(&mut killed, node.run(&count).parse().unwrap());
        assert!(killed > before, "five kills in a row hit nothing");
    }
    println!("systemd saw {killed} kills");
    node.wait_until("systemctl start gpu-gate && gpu-gate reload");
}

fn reload_everything(node: &Node) {
    node.run("systemctl daemon-reload");
    drop(configure(node, &format!("[[access]]\ncgroups = ['system.slice/a/b/c/d']\ngpus = 'all'\n{RULE}")));
}

#[test]
fn kills_and_reloads_change_no_verdict() {
    let node = Node::shared();
    assert_no_gap(&node, 1000, || {
        kill_daemon(&node, 5);
        reload_everything(&node);
    });
}

mod long {
    use super::*;

    #[test]
    fn nor_do_two_hundred_kills_restarts_of_the_bus_and_an_upgrade() {
        let next = std::env::var("NODE_NEXT_DEB").expect("NODE_NEXT_DEB is set by `make test-faults`");
        let node = Node::shared();
        node.put("/tmp/next.deb", std::fs::read(next).unwrap());
        let versions = "ls /sys/fs/bpf/gpu-gate";
        assert_no_gap(&node, 1_000_000, || {
            kill_daemon(&node, 200);
            reload_everything(&node);
            node.run("systemctl daemon-reexec");
            node.run("systemctl restart dbus systemd-logind");
            node.wait_until("gpu-gate reload");

            let before = node.run(versions);
            let upgraded = node.change("dpkg --unpack /tmp/next.deb", "dpkg -i /var/lib/node/gpu-gate.deb");
            // A new hook meets the old filter, and finds the lock taken for longer than it usually waits.
            node.run("systemd-run -q flock /run/gpu-gate/lock sleep 20");
            assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [1]);
            node.run("dpkg --configure gpu-gate");
            let after = node.run(versions);
            assert!(after != before && after.lines().count() == 2, "{before}\n{after}");
            drop(upgraded);
            assert_eq!(node.run(versions), before);
        });
    }
}
