use gpu_gate_node::{ALL, NONE, Node, quote};

use crate::complex::{self, BIN, Job};

const EXPORT: &str = "export hook gpu_gate application/x-python default";
const EVENTS: &str = "execjob_begin,execjob_launch,execjob_attach,execjob_end,execjob_abort";

fn qmgr(command: &str) -> String {
    format!("{BIN}/qmgr -c {}", quote(command))
}

#[track_caller]
fn assert_wired(node: &Node) {
    let hook = node.run(&qmgr("list hook gpu_gate"));
    for wanted in EVENTS.split(',').chain(["enabled = true"]) {
        assert!(hook.contains(wanted), "no {wanted} in:\n{hook}");
    }
    let shipped = include_str!("../../../../config/pbs/gpu_gate.py");
    assert_eq!(node.run(&qmgr(EXPORT)), shipped.trim());
    node.run("gpu-gate check");
}

/// Breaks the hook; `check` must then fail, naming `fault`, and `setup` must mend it.
#[track_caller]
fn assert_noticed(node: &Node, damage: &str, fault: &str) {
    let mend = node.change(damage, "gpu-gate setup --yes");
    let check = node.try_run("gpu-gate check");
    let said = format!("{}{}", check.stdout, check.stderr);
    assert!(!check.success() && said.contains(fault), "{check}");
    drop(mend);
    assert_wired(node);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn setup_imports_the_hook_and_undo_removes_it() {
    let node = complex::gated();
    assert_wired(&node);
    node.ungate();
    let refusal = node.try_run(&qmgr("list hook gpu_gate")).refusal();
    assert!(refusal.contains("hook not found"), "{refusal}");
    node.gate();
    assert_wired(&node);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_hook_with_no_script_is_noticed() {
    let create = format!("create hook gpu_gate event=\"{EVENTS}\"");
    let damage = format!("{}; {}", qmgr("delete hook gpu_gate"), qmgr(&create));
    assert_noticed(&complex::gated(), &damage, "no script");
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_hook_with_a_missing_event_is_noticed() {
    let damage = qmgr("set hook gpu_gate event -= execjob_launch");
    assert_noticed(&complex::gated(), &damage, "execjob_launch");
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_job_that_the_hook_never_saw_opens_no_gpu() {
    let node = complex::gated();
    let _grant = node.grant("alice", "/dev/nvidia5", "1h");
    let _off = node.change(
        &qmgr("set hook gpu_gate enabled=false"),
        &qmgr("set hook gpu_gate enabled=true"),
    );
    node.wait_until("grep -q enabled=false /var/spool/pbs/mom_priv/hooks/gpu_gate.HK");
    let job = Job::submit(&node, "alice", "-l select=1:ngpus=2", "gpu-probe");
    assert_eq!(job.opened(), NONE);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_job_from_before_setup_keeps_the_gpu_that_it_holds() {
    let node = complex::running();
    node.install();
    node.ungate();
    let script = "gpu-probe >$base.before; exec 3</dev/nvidia6; touch $base.holds
                  until [ -e $base.go ]; do sleep 0.5; done; gpu-probe";
    let job = Job::submit(&node, "alice", "-l select=1:ngpus=2", script);
    let base = format!("/tmp/pbs.{}", job.id);
    node.wait_until(&format!("test -e {base}.holds"));
    assert_eq!(
        gpu_gate_node::opened(&node.run(&format!("cat {base}.before"))),
        ALL
    );
    node.gate();
    node.run(&format!("touch {base}.go"));
    assert_eq!(job.opened(), [2, 6]);
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn check_runs_a_job() {
    let node = complex::gated();
    let _sudo = node.write(
        "/etc/sudoers.d/alice",
        "alice ALL=NOPASSWD: /usr/bin/gpu-gate\n",
    );
    assert!(
        node.user("alice")
            .run("sudo gpu-gate check --job")
            .contains("pbs job")
    );
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn a_job_from_before_setup_that_has_host_wide_numbers_stays_unconfined() {
    let node = complex::running();
    node.install();
    node.ungate();
    let script = "touch $base.runs; until [ -e $base.go ]; do sleep 0.5; done; gpu-probe";
    let job = Job::submit(
        &node,
        "alice",
        "-l select=1:ngpus=1 -v CUDA_VISIBLE_DEVICES=5",
        script,
    );
    node.wait_until(&format!("test -e /tmp/pbs.{}.runs", job.id));
    node.gate();
    node.run(&format!("touch /tmp/pbs.{}.go", job.id));
    assert_eq!(job.opened(), ALL);
    assert!(node.run("gpu-gate jobs").contains("unconfined"));
}

#[test]
#[ignore = "needs PBS_ROOT"]
fn setup_stops_while_pbs_cgroups_is_enabled() {
    let node = complex::running();
    node.install();
    node.ungate();
    let is_disabled = "grep -q enabled=false /var/spool/pbs/mom_priv/hooks/pbs_cgroups.HK";
    let disable = format!(
        "{}; until {is_disabled}; do sleep 0.5; done",
        qmgr("set hook pbs_cgroups enabled=false")
    );
    let enabled = node.change(&qmgr("set hook pbs_cgroups enabled=true"), &disable);
    node.wait_until(&format!("! {is_disabled}"));
    let refusal = node.try_run("gpu-gate setup --dry-run").refusal();
    assert!(
        refusal.contains("set hook pbs_cgroups enabled=false"),
        "{refusal}"
    );
    drop(enabled);
    node.run("gpu-gate setup --dry-run");
}
