//! An admin's everyday work: history, grants to groups, drains, and processes in a job's way.

mod long {
    mod conflicts;
    mod drains;
    mod groups;
    mod history;
}

use gpu_gate_node::{Guard, Node};

pub const EVENTS: &str = "/var/lib/gpu-gate/events";

/// Empties the event log until the guard is dropped.
pub fn empty_log(node: &Node) -> Guard<'_> {
    let with_daemon_stopped = |script: &str| {
        format!(
            "systemctl stop gpu-gate; {script}; rm -f /var/lib/gpu-gate/events-checkpoint.json; systemctl start gpu-gate"
        )
    };
    node.change(
        &with_daemon_stopped(&format!(
            "mkdir -p {EVENTS}; mv {EVENTS} /var/lib/events.away; mkdir -m 755 {EVENTS}"
        )),
        &with_daemon_stopped(&format!("rm -r {EVENTS}; mv /var/lib/events.away {EVENTS}")),
    )
}

#[track_caller]
fn assert_fits_80_columns(text: &str) {
    assert!(
        text.lines().all(|line| line.chars().count() <= 80),
        "{text}"
    );
}
