//! Processes with no right that are on the GPU which a job is given.

use gpu_gate_node::{Node, Shell, wait_for};

use crate::htcondor_pool::{NESTED, Pool};
use crate::support::*;

const TERMINATE: &str = "[jobs]\non_conflict = 'terminate'\n";
/// Slurm's first GPU, which `status` calls 2.
const FIRST: &str = "/dev/nvidia0";

/// Prints `gone` unless the process is alive.
fn look_for(pid: &str) -> String {
    format!("grep -qs '^State:.[^Z]' /proc/{pid}/status && echo alive || echo gone")
}

fn seen_by_next_job(node: &Node, pid: &str) -> String {
    let seen = node.user("bob").srun("--gres=gpu:1").run(&look_for(pid));
    node.wait_until("[[ -z $(squeue -h) ]]");
    seen
}

fn left_by_a_grant(node: &Node, alice: &mut Shell) -> String {
    let _grant = node.grant("alice", FIRST, "1h");
    hold(alice, FIRST)
}

#[test]
fn by_default_the_jobs_owner_and_the_journal_are_told_and_nothing_is_ended() {
    let node = Node::shared();
    let _probes = node.defer("pkill -KILL -x gpu-probe || true");
    let mut alice = node.user("alice").shell();
    let left = left_by_a_grant(&node, &mut alice);
    let logged = format!("journalctl GPU_GATE_EVENT=conflict GPU_GATE_PIDS={left} | grep -q bob");
    let _job = node.defer(&cancel_jobs_of(&["bob"]));
    let _flag = node.defer("rm -f /tmp/told");
    let shown = std::thread::scope(|scope| {
        scope.spawn(|| {
            node.wait_until(&logged);
            node.run("touch /tmp/told");
        });
        let job = "srun --gres=gpu:1 sh -c 'until [ -e /tmp/told ]; do sleep 0.2; done'";
        node.user("bob").terminal(job)
    });
    assert_has(
        &shown,
        &["your Slurm job", &format!("(pid {left}) of alice")],
    );
    assert!(is_alive(&node, &left));
}

#[test]
fn with_terminate_a_job_starts_on_an_empty_gpu_whatever_left_a_process_there() {
    let node = Node::shared();
    let _probes = node.defer("pkill -KILL -x gpu-probe || true");
    let _config = configure(
        &node,
        &format!("{TERMINATE}[logins]\nshare_job_gpus = true\n"),
    );
    let mut alice = node.user("alice").shell();
    let _other = node.grant("carol", "/dev/nvidia5", "1h");
    let mut carol = node.user("carol").shell();
    let rightful = hold(&mut carol, "/dev/nvidia5");

    // Its owner's work elsewhere goes on, though it has the job's GPU open too.
    let both = node.grant("alice", &format!("{FIRST},/dev/nvidia6"), "1h");
    let left = hold(&mut alice, &format!("{FIRST} /dev/nvidia6"));
    let elsewhere = hold(&mut alice, &format!("/dev/nvidia6 {FIRST}"));
    drop(both);
    assert_eq!(seen_by_next_job(&node, &left), "gone");
    assert!(is_alive(&node, &elsewhere));
    alice.run(&format!("kill {elsewhere}"));

    let suspended = node.grant("alice", FIRST, "1h");
    let left = hold(&mut alice, FIRST);
    assert_eq!(seen_by_next_job(&node, &left), "gone");
    drop(suspended);

    let own_job = node.user("alice").srun("--gres=gpu:1").shell();
    let left = hold(&mut alice, FIRST);
    drop(own_job);
    node.wait_until("[[ -z $(squeue -h) ]]");
    assert!(is_alive(&node, &left));
    assert_eq!(seen_by_next_job(&node, &left), "gone");

    // Neither a deaf process nor a dead daemon changes that.
    alice.run("trap '' TERM");
    let left = left_by_a_grant(&node, &mut alice);
    let down = stop_daemon(&node);
    assert_eq!(seen_by_next_job(&node, &left), "gone");
    drop(down);
    assert!(is_alive(&node, &rightful));
    assert_eq!(node.run("sinfo -h -o %t"), "idle");
}

#[test]
fn with_terminate_a_process_from_before_setup_makes_way_for_any_schedulers_job() {
    let node = installed_only();
    let _probes = node.defer("pkill -KILL -x gpu-probe || true");
    let mut alice = node.user("alice").shell();
    let [slurms, pbss, others] =
        [FIRST, "/dev/nvidia2", "/dev/nvidia7"].map(|gpu| hold(&mut alice, gpu));
    node.gate();
    let _config = configure(&node, TERMINATE);
    assert_eq!(seen_by_next_job(&node, &slurms), "gone");
    for (start, end, left) in [
        (
            "/usr/libexec/gpu-gate/pbs-hook begin --id 5.gpu01 --user bob --count 1",
            "/usr/libexec/gpu-gate/pbs-hook end --id 5.gpu01",
            pbss,
        ),
        (
            "gpu-gate job start --scheduler local --id 1 --user bob --cgroup system.slice/j.scope --gpus /dev/nvidia7",
            "gpu-gate job end --scheduler local --id 1",
            others,
        ),
    ] {
        assert!(is_alive(&node, &left));
        let _end = node.defer(end);
        assert_eq!(
            node.run(&format!("{start} >/dev/null; {}", look_for(&left))),
            "gone"
        );
    }
}

#[test]
fn an_htcondor_job_starts_on_an_empty_gpu_too_and_is_in_the_history() {
    let node = installed_only();
    let Some(pool) = Pool::start(&node, NESTED, "short", "") else {
        return;
    };
    let _probes = node.defer("pkill -KILL -x gpu-probe || true");
    let mut alice = node.user("alice").shell();
    let left = hold(&mut alice, FIRST);
    node.gate();
    let _config = configure(&node, TERMINATE);
    let job = pool.submit("bob", "next", "request_gpus = 8", &look_for(&left));
    assert_has(&job.output(), &["gone"]);
    job.finish();
    wait_for("the job to be in the history", || {
        let entries = listing(&node, "history --user bob");
        let last = entries.last().unwrap();
        last["scheduler"] == "htcondor" && !last["ended"].is_null()
    });
}
