//! `make bench`: what the gate costs and closes, beside its peers.
//! `docs/development/performance.md` has the method.

mod borrowing;
mod docker;
mod scale;
mod usage;

use std::time::Duration;

use gpu_gate_node::{Guard, Node, Spec};

use crate::support::*;
use crate::ways_in::survey;

const PATIENCE: Duration = Duration::from_secs(1800);
const ROUNDS: usize = 7;
/// Microseconds of CPU that all of user space has used, its time in the kernel included.
const USED: &str =
    "used() { local sum=0 unit name value; for unit in system.slice user.slice init.scope; do
    read -r name value </sys/fs/cgroup/$unit/cpu.stat; ((sum += value)); done; now=$sum; }";

/// A node whose clock advances one nanosecond with each instruction.
fn counting_node() -> Node {
    let node = Node::attach(Spec {
        icount: true,
        ..Spec::from_env()
    });
    node.gate();
    node
}

fn numbers(node: &Node, script: &str) -> Vec<f64> {
    let printed = node.try_run_within(script, PATIENCE).text();
    let words = printed
        .split(|c: char| c.is_whitespace() || "[],".contains(c))
        .filter(|word| !word.is_empty());
    let mut numbers: Vec<f64> = words
        .map(|word| word.parse().unwrap_or_else(|_| panic!("{printed}")))
        .collect();
    numbers.sort_by(f64::total_cmp);
    numbers
}

/// Thousands of instructions for each of several runs, after one that warms the caches.
fn cost(node: &Node, command: &str) -> Vec<f64> {
    numbers(
        node,
        &format!(
            "{USED}; run() {{ {command}; }}; run >/dev/null; for _ in {{1..{ROUNDS}}}; do used; before=$now; run >/dev/null; used; echo $((now - before)); done"
        ),
    )
}

fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}

fn report(what: &str, ours: &[f64], beside: &[f64]) {
    assert!(
        median(ours) > 0.0 && median(beside) > 0.0,
        "nothing was measured: {ours:?} and {beside:?}"
    );
    let [low, high] = [ours[0], ours[ours.len() - 1]].map(|value| value / median(beside));
    let (ours, beside) = (median(ours), median(beside));
    println!(
        "bench: {what}: {:.2}x (range {low:.2} to {high:.2}; {ours:.0} / {beside:.0} thousand instructions)",
        ours / beside
    );
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_open_of_a_device_that_is_no_gpu() {
    let node = counting_node();
    let opens = |policy| {
        let time = "start=${EPOCHREALTIME/.}; gpu-probe --loop /dev/null 20000 >/dev/null; echo $((${EPOCHREALTIME/.} - start))";
        // On standard input, since systemd would expand the variables in an argument.
        format!(
            "systemd-run -q --wait --pipe -p DevicePolicy={policy} bash <<<'for _ in {{1..{ROUNDS}}}; do {time}; done'"
        )
    };
    let ours = numbers(&node, &opens("auto"));
    let _paused = node.pause();
    report(
        "20,000 opens of /dev/null / DevicePolicy=closed",
        &ours,
        &numbers(&node, &opens("closed")),
    );
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_share_of_a_login() {
    let node = counting_node();
    let _pam = pam_driver(&node, &["gpu_gate", "systemd", "permit"]);
    let _manager = node.user("alice").shell();
    // From a service, since pam_systemd does nothing for a process that is in a session already.
    let time = |module| {
        let seconds = numbers(
            &node,
            &format!(
                "systemd-run -q --wait --pipe python3 /tmp/pam.py time only-{module} {ROUNDS}"
            ),
        );
        seconds
            .iter()
            .map(|seconds| seconds * 1e6)
            .collect::<Vec<_>>()
    };
    let empty = median(&time("permit"));
    let share = |module| {
        time(module)
            .iter()
            .map(|total| total - empty)
            .collect::<Vec<_>>()
    };
    report(
        "the module / pam_systemd",
        &share("gpu_gate"),
        &share("systemd"),
    );
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_srun() {
    let node = counting_node();
    // The Epilog runs after srun returns, and the daemon a moment after that.
    let srun = "srun --gres=gpu:1 true; sleep 2";
    let ours = cost(&node, srun);
    let _hooks = node.change(
        "cd /usr/libexec/gpu-gate; for hook in slurm-*; do rm $hook; echo '#!/bin/sh' | install /dev/stdin $hook; done",
        "cd /usr/libexec/gpu-gate; for hook in slurm-*; do ln -sf ../../bin/gpu-gate $hook; done",
    );
    report("srun true / with empty hooks", &ours, &cost(&node, srun));
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_job_start() {
    let node = counting_node();
    let start = "gpu-gate job start --scheduler local --id 0 --user alice --cgroup system.slice/job-0 --gpus 0";
    let _jobs = node.change(start, "rm /run/gpu-gate/jobs/local.*; gpu-gate sync");
    let _down = stop_daemon(&node);
    let among = |jobs| {
        node.run(&format!(
            "cd /run/gpu-gate/jobs; record=$(<local.0.json)
             for n in {{1..{jobs}}}; do copy=${{record/job-0/job-$n}}; echo \"${{copy/\\\"0\\\"/\\\"$n\\\"}}\" >local.$n.json; done"
        ));
        cost(&node, start)
    };
    let few = among(100);
    report("job start among 1,000 jobs / 100", &among(1000), &few);
}

#[test]
#[ignore = "a benchmark: make bench"]
fn daemon_at_rest() {
    let node = Node::shared();
    node.run("systemctl restart gpu-gate");
    let _grant = node.grant("alice", "0", "1d");
    node.user("alice")
        .srun("--gres=gpu:1")
        .run("gpu-gate status");
    let busy_seconds = node.try_run_within(
        "switches() { cat /proc/$(systemctl show --value -p MainPID gpu-gate)/task/*/status | grep ctxt_switches | cksum; }
         sleep 30; last=$(switches); SECONDS=0
         while ((SECONDS < 150)); do sleep 1; now=$(switches); [[ $now == \"$last\" ]] || echo $SECONDS; last=$now; done | xargs",
        PATIENCE,
    );
    println!(
        "bench: the daemon at rest: {} KiB resident; in 150 seconds it woke at second {}",
        daemon_kib(&node),
        busy_seconds.text()
    );
}

fn allow_other_devices_in_user_slice(node: &Node) -> Guard<'_> {
    let allowed = [
        "/dev/fuse",
        "/dev/net/tun",
        "/dev/nvidiactl",
        "char-pts",
        "char-tty",
        "/dev/ptmx",
    ]
    .map(|device| format!("DeviceAllow='{device} rw'"));
    node.change(
        &format!(
            "systemctl set-property --runtime user.slice DevicePolicy=closed {}",
            allowed.join(" ")
        ),
        "systemctl set-property --runtime user.slice DevicePolicy=auto DeviceAllow=",
    )
}

/// As pam_slurm_adopt's manual says. alice has a job with no GPU, or she could not log in.
fn adopt_logins(node: &Node) -> [Guard<'_>; 6] {
    let restart = node.restart_slurm_later();
    let contain = node.edit(SLURM_CONF, "$a PrologFlags=Contain");
    node.restart_slurm();
    let job = node.change(
        "runuser -u alice -- sbatch -D /tmp -o /dev/null --wrap 'sleep infinity'",
        &cancel_jobs_of(&["alice"]),
    );
    node.wait_until("pgrep -u alice -x sleep");
    // With pam_systemd off she has no manager, so the one from an earlier login must go.
    node.run("loginctl terminate-user alice || true; systemctl stop user@1001");
    // podman remembers her runtime directory, which a user who never had one would not trip over.
    let forget = "pkill -u alice -x 'podman|catatonit' || true; rm -rf /home/alice/.local/share/containers /tmp/*-run-1001";
    let podman = node.change(forget, forget);
    let adopt = node.edit("/etc/pam.d/sshd", "$a account required pam_slurm_adopt.so");
    [
        node.edit("/etc/pam.d/common-session", "/pam_systemd.so/s/^/#/"),
        adopt,
        podman,
        job,
        contain,
        restart,
    ]
}

#[test]
#[ignore = "a benchmark: make bench"]
fn ways_in_that_each_peer_closes() {
    let gate = survey(&Node::shared());
    let node = Node::ungated();
    // The other two are meant to go with this, and would leave every job open without it.
    let _constrained = constrain_devices(&node);
    let constrain = survey(&node);
    let slice = allow_other_devices_in_user_slice(&node);
    let allow = survey(&node);
    drop(slice);
    let _adopted = adopt_logins(&node);
    let columns = [gate, constrain, survey(&node), allow];

    println!("bench: | Way in | gpu-gate | `ConstrainDevices` | pam_slurm_adopt | `DeviceAllow` |");
    for (row, (way, _)) in columns[0].iter().enumerate() {
        println!(
            "bench: | {way} | {} |",
            columns.each_ref().map(|column| column[row].1).join(" | ")
        );
    }
    let closed = columns.map(|column| {
        column
            .iter()
            .filter(|(_, state)| *state == "closed")
            .count()
            .to_string()
    });
    println!("bench: | Closed | {} |", closed.join(" | "));
}
