//! What a login, a hook and each command cost as the host gets busier.

use gpu_gate_node::{Guard, Node};

use super::{PATIENCE, ROUNDS, counting_node, median, numbers, report};
use crate::support::*;

/// Users, rules, grants and jobs.
const BUSY: &str = "1000 100 100 200";
const TEN_TIMES: &str = "10000 1000 1000 2000";

/// Microseconds of CPU that this shell, the daemon, the bus and the journal have used. It first
/// waits until the daemon is at rest, so that its work counts for the command that caused it.
const USED: &str = "own=$(cut -d: -f3 /proc/self/cgroup); exec 9<> <(:)
    used() { local unit name value=0 last=
        until [[ $value == \"$last\" ]]; do last=$value; read -r -t 0.3 -u 9 || true
            read -r name value </sys/fs/cgroup/system.slice/gpu-gate.service/cpu.stat; done
        now=0
        for unit in $own /system.slice/{gpu-gate,dbus,systemd-journald}.service; do
            read -r name value </sys/fs/cgroup$unit/cpu.stat; now=$((now + value)); done; }";

/// Slurm's first GPU is /dev/nvidia0, which is GPU 2. Its fifth is /dev/nvidia4, which is GPU 6.
fn hook(name: &str, gpu: u32) -> String {
    format!(
        "SLURM_JOB_ID=999999 SLURM_JOB_UID=1002 SLURM_JOB_USER=bob SLURM_JOB_GPUS={gpu} \
         /usr/libexec/gpu-gate/slurm-{name}"
    )
}

/// Thousands of instructions for each run of `command` but the first. `after` is not counted.
fn cost_in(rounds: usize, node: &Node, command: &str, after: &str) -> Vec<f64> {
    let script = format!(
        "{USED}
         for round in {{0..{rounds}}}; do
             used; before=$now; {command} >/dev/null; used
             ((round == 0)) || echo $((now - before))
             {{ {after}; }} >/dev/null
         done"
    );
    numbers(node, &script)
}

/// Instruction counts do not depend on the machine or its load, so a bound on them can be a test.
#[track_caller]
pub fn report_at_most(most: f64, what: &str, ours: &[f64], beside: &[f64]) {
    report(what, ours, beside);
    assert!(
        median(ours) <= most * median(beside),
        "{what} is over {most}x"
    );
}

fn prolog(node: &Node, gpu: u32) -> Vec<f64> {
    cost_in(ROUNDS, node, &hook("prolog", gpu), &hook("epilog", gpu))
}

fn login(node: &Node) -> Vec<f64> {
    let time = format!(
        "systemd-run -q --wait --pipe --slice=user.slice python3 /tmp/pam.py time only-gpu_gate {ROUNDS}"
    );
    numbers(node, &time)
        .iter()
        .map(|seconds| seconds * 1e6)
        .collect()
}

/// Puts the node back as it is now when dropped.
fn prepare_for_crowd(node: &Node) -> Vec<Guard<'_>> {
    node.put("/tmp/crowd.py", include_str!("../../guest/crowd.py"));
    node.run("mkdir -p /etc/gpu-gate");
    let mut guards =
        vec![node.defer(
            "rm -f /run/gpu-gate/jobs/local.*; systemctl restart gpu-gate; gpu-gate reload",
        )];
    for path in [
        CONFIG,
        "/etc/passwd",
        "/etc/group",
        "/etc/subuid",
        "/var/lib/gpu-gate/grants.json",
    ] {
        guards.push(node.preserve(path));
    }
    guards.reverse();
    guards
}

fn crowd(node: &Node, size: &str) {
    let script = format!(
        "gpu-gate grant alice --gpus 4 --for 1d --force
         gpu-gate job start --scheduler local --id 0 --user alice --cgroup system.slice/job-0 --gpus 0
         python3 /tmp/crowd.py {size}; gpu-gate reload; {UPKEEP}; sleep 20"
    );
    node.try_run_within(&script, PATIENCE).assert_success();
}

/// The daemon runs an upkeep at once when something is removed from beside the filter's pins.
const UPKEEP: &str = "mkdir /sys/fs/bpf/gpu-gate/x; rmdir /sys/fs/bpf/gpu-gate/x";

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_login_and_prolog_on_a_busy_host() {
    let node = counting_node();
    let _pam = pam_driver(&node, &["gpu_gate"]);
    let empty_login = login(&node);
    let empty_prolog = prolog(&node, 0);
    let _crowd = prepare_for_crowd(&node);
    crowd(&node, BUSY);
    report_at_most(
        2.0,
        "a login, busy host / empty host",
        &login(&node),
        &empty_login,
    );
    report_at_most(
        2.0,
        "a Prolog, busy host / empty host",
        &prolog(&node, 0),
        &empty_prolog,
    );
    report(
        "a Prolog that suspends grants, busy host / empty host",
        &prolog(&node, 4),
        &empty_prolog,
    );
    node.run(&format!("{USED}; {UPKEEP}; used"));
    println!(
        "bench: the daemon at rest on the busy host: {} KiB resident",
        daemon_kib(&node)
    );
}

/// Ends every grant at once, and counts what the daemon does about it.
fn expiry(node: &Node) -> Vec<f64> {
    let script = format!(
        "{USED}; cd /var/lib/gpu-gate
         sed -E 's/\"secs\": [0-9]+/\"secs\": 1/' grants.json >ended; used; before=$now
         mv ended grants.json; {UPKEEP}
         until read -r -N 200 start <grants.json; ((${{#start}} < 200)); do used; done
         used; echo $((now - before))"
    );
    numbers(node, &script)
}

fn costs_of_everything(node: &Node) -> Vec<(&'static str, Vec<f64>)> {
    const START: &str =
        "job start --scheduler local --id x --user bob --cgroup system.slice/x --gpus 2";
    const END: &str = "job end --scheduler local --id x";
    const GRANT: &str = "grant bob --count 1 --for 1h";
    let grant_id = listing(node, "grants")[0]["id"].to_string();
    let mut costs = Vec::new();
    for (name, arguments, after) in [
        ("status", "status", ""),
        ("why", "why", ""),
        ("grants", "grants", ""),
        ("jobs", "jobs", ""),
        ("denials", "denials", ""),
        ("metrics", "metrics", ""),
        ("reclaim", "reclaim", ""),
        ("check", "check", ""),
        ("setup --dry-run", "setup --dry-run", ""),
        ("reload", "reload", ""),
        ("extend", &format!("extend {grant_id} --by 1m"), ""),
        ("grant", GRANT, "revoke --user bob"),
        ("job start", START, END),
        ("pause", "pause", "resume"),
    ] {
        let after = if after.is_empty() {
            ":".to_owned()
        } else {
            format!("gpu-gate {after}")
        };
        costs.push((
            name,
            cost_in(3, node, &format!("gpu-gate {arguments}"), &after),
        ));
    }
    for (name, before, arguments) in [
        ("revoke", GRANT, "revoke --user bob"),
        ("job end", START, END),
        ("resume", "pause", "resume"),
    ] {
        node.run(&format!("gpu-gate {before}"));
        costs.push((
            name,
            cost_in(
                3,
                node,
                &format!("gpu-gate {arguments}"),
                &format!("gpu-gate {before}"),
            ),
        ));
        node.run(&format!("gpu-gate {arguments}"));
    }
    costs.push(("a login", login(node)));
    costs.push(("a Prolog", prolog(node, 0)));
    costs.push(("the expiry of every grant", expiry(node)));
    costs
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_growth_from_a_busy_host_to_ten_times_its_size() {
    let node = counting_node();
    let _pam = pam_driver(&node, &["gpu_gate"]);
    let _crowd = prepare_for_crowd(&node);
    crowd(&node, BUSY);
    let busy = costs_of_everything(&node);
    crowd(&node, TEN_TIMES);
    let kib = daemon_kib(&node);
    let mut too_costly = Vec::new();
    for ((name, large), (_, small)) in costs_of_everything(&node).iter().zip(&busy) {
        report(
            &format!("{name}, ten times the size / busy host"),
            large,
            small,
        );
        if median(large) > 12.0 * median(small) {
            too_costly.push(*name);
        }
    }
    println!("bench: the daemon at ten times the size: {kib} KiB resident");
    assert!(too_costly.is_empty(), "over 12x: {too_costly:?}");
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_grant_beside_a_user_who_hoards() {
    let node = counting_node();
    let _revoke = node.revoke_later("alice");
    let costs = || {
        [
            cost_in(
                3,
                &node,
                "gpu-gate grant alice --count 1 --for 1h",
                "gpu-gate revoke --user alice",
            ),
            cost_in(3, &node, "gpu-gate status", ":"),
        ]
    };
    let quiet = costs();
    for (processes, each) in [(1, 100_000), (500, 1000)] {
        let _hoard = hoard(&node, processes, each);
        for ((name, ours), beside) in ["grant", "status"].into_iter().zip(costs()).zip(&quiet) {
            report(
                &format!("{name}, while bob has {processes} x {each} descriptors / none"),
                &ours,
                beside,
            );
        }
        assert_has(&node.run("gpu-gate metrics"), &["gpu_gate_daemon_up 1"]);
    }
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_parse_of_a_long_config() {
    let node = counting_node();
    let [short, long] = [2_000, 20_000].map(|rules| {
        node.run(&format!(
            "printf '[[access]]\\ncgroups = \"a/%s\"\\ngpus = \"0\"\\n' {{1..{rules}}} >/tmp/long.toml"
        ));
        cost_in(1, &node, "gpu-gate check --config /tmp/long.toml", ":")
    });
    report_at_most(12.0, "check --config, 20,000 rules / 2,000", &long, &short);
}
