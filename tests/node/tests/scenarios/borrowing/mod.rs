//! People take GPUs for themselves. All of these are slow, so their modules are below `long`.

mod long {
    mod faults;
    mod idle;
    mod limits;
    mod notify;
    mod runs;
    mod slurm;
    mod telling;
    mod waiting;
}

use gpu_gate_node::{Guard, Node, Shell, wait_for};
use serde_json::Value;

use crate::support::{CONFIG, listing};

/// Ends whatever a scenario has borrowed or left waiting.
pub const CLEAR: &str =
    "pkill -KILL -f '^gpu-gate (run|borrow)' || true; systemctl stop 'gpu-gate-run-*'
    pkill -KILL -x gpu-probe || true
    for user in alice bob carol; do gpu-gate revoke --user $user 2>/dev/null || true; done";

/// The node with no scheduler and this config, until the guards are dropped.
pub fn lab<'a>(node: &'a Node, config: &str) -> [Guard<'a>; 4] {
    let reload = node.defer("systemctl start gpu-gate; systemctl reload gpu-gate");
    let no_slurm = without_slurm(node);
    let file = node.write(CONFIG, config);
    node.run("systemctl reload gpu-gate");
    [node.defer(CLEAR), file, no_slurm, reload]
}

pub fn without_slurm(node: &Node) -> Guard<'_> {
    node.change(
        "[[ -d /etc/slurm ]] || exit 0
         systemctl stop slurmd slurmctld; systemctl stop slurmstepd.scope || true; mv /etc/slurm /etc/slurm.away",
        "[[ -d /etc/slurm.away ]] || exit 0; mv /etc/slurm.away /etc/slurm
         systemctl reset-failed; systemctl start slurmctld slurmd
         until [[ $(sinfo -h -o %t) == idle ]]; do ((SECONDS < 100)); sleep 0.2; done",
    )
}

/// Starts a command in a shell's background, with its output in `~/NAME.log`. Returns its pid.
pub fn background(shell: &mut Shell, name: &str, command: &str) -> String {
    shell.run(&format!("{command} >{name}.log 2>&1 & echo $!"))
}

/// The users on the waiting list, in order.
pub fn waiters(node: &Node) -> Vec<String> {
    let name = |waiter: &Value| waiter["user"].as_str().unwrap().to_owned();
    listing(node, "queue").iter().map(name).collect()
}

#[track_caller]
pub fn wait_for_waiters(node: &Node, users: &[&str]) {
    wait_for(&format!("the waiting list to be {users:?}"), || {
        waiters(node) == users
    });
}

/// The events of the log from the `first` on.
pub fn events_from(node: &Node, first: usize) -> Vec<Value> {
    let log = node.run("cat /var/lib/gpu-gate/events/*.jsonl");
    log.lines()
        .skip(first)
        .map(|line| line.parse().unwrap())
        .collect()
}
