//! The kernel enforces, so nothing depends on a live daemon.

use std::time::{Duration, Instant};

use gpu_gate_node::{Guard, NONE, Node, wait_for};

const KEEP_DOWN: &str = "/run/systemd/system/gpu-gate.service.d/down.conf";
/// The PAM module's deadline.
const MODULE_WAITS: Duration = Duration::from_secs(2);

/// Does all the slow work of keeping the daemon down, so that [`kill`] is quick.
fn no_restarts(node: &Node) -> Guard<'_> {
    node.change(
        &format!(
            "printf '[Service]\\nRestart=no\\n' | install -D -m 644 /dev/stdin {KEEP_DOWN}
             systemctl daemon-reload"
        ),
        &format!("rm {KEEP_DOWN}; systemctl daemon-reload; systemctl start gpu-gate"),
    )
}

fn kill(node: &Node) {
    node.run("kill -KILL $(systemctl show --value -p MainPID gpu-gate | grep -vx 0)");
    node.wait_until("! systemctl -q is-active gpu-gate");
}

#[test]
fn with_the_daemon_dead_logins_grants_and_jobs_are_as_before() {
    let node = Node::shared();
    // Declared first, so that it revokes only once the daemon is back.
    let _revoke = node.revoke_later("alice");
    let _down = no_restarts(&node);
    let mut alice = node.user("alice").shell();

    let length = Duration::from_secs(15);
    let asked = Instant::now();
    node.run("gpu-gate grant alice --gpus /dev/nvidia5 --for 15s");
    let granted = Instant::now();
    kill(&node);
    assert_eq!(alice.opens(), [5]);
    assert_eq!(node.user("bob").opens(), NONE);

    wait_for("the grant to end", || {
        let overdue = granted.elapsed() > length + Duration::from_secs(1);
        let ended = alice.opens().is_empty();
        assert!(ended || !overdue, "the grant outlived its end");
        ended
    });
    assert!(asked.elapsed() >= length - Duration::from_secs(1));

    if node.has_slurm() {
        assert_eq!(node.user("bob").srun("--gres=gpu:2").opens(), [0, 1]);
    }
    node.try_run("systemctl is-active gpu-gate").refusal();
}

#[test]
fn with_the_daemon_frozen_a_login_waits_only_for_the_modules_deadline() {
    let node = Node::shared();
    let login = || {
        let start = Instant::now();
        assert_eq!(node.user("alice").opens(), NONE);
        start.elapsed()
    };
    // The faster of two, since the first may start the user's manager and the host may be busy.
    let usual = login().min(login());
    let _frozen = node.change(
        "systemctl kill -s STOP gpu-gate",
        "systemctl kill -s CONT gpu-gate",
    );
    let frozen = login().min(login());
    let limit = usual * 2 + MODULE_WAITS + Duration::from_millis(500);
    assert!(frozen < limit, "{frozen:?}, against {usual:?} as a rule");
}
