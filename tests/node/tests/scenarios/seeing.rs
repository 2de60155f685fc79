//! `status`, `why`, the metrics, the journal and the manual.

use std::io::Write;
use std::process::{Command, Stdio};

use gpu_gate_node::{NONE, Node, Shell};

use crate::support::*;

#[test]
fn status_shows_a_refused_user_who_has_what_and_who_should_not() {
    let node = Node::shared();
    let _usage = node.change("gpu-sim usage 0 87 40960", "gpu-sim usage");
    let mut job = node.user("bob").srun("--gres=gpu:1 --time=90").shell();
    hold(&mut job, "/dev/nvidia0");
    let _grant = node.grant("carol", "0", "2h");
    let mut alice = node.user("alice").shell();
    let paused = node.pause();
    let _kill = node.defer(&format!("kill {}", hold(&mut alice, "/dev/nvidia3")));
    drop(paused);
    assert_eq!(alice.opens(), NONE);

    let status = alice.run("gpu-gate status");
    let row = |index: &str| {
        status
            .lines()
            .find(|line| line.starts_with(index))
            .unwrap_or_default()
    };
    assert_has(row("0 "), &["Simulated GPU", "carol grant", "2h", "idle"]);
    assert_has(row("1 "), &["in use", "!alice:"]);
    assert_has(row("3 "), &["free"]);
    assert_has(row("2 "), &["bob job", "87%", "40.0/80G", "gpu-probe"]);
    assert!(
        status.lines().all(|line| line.chars().count() <= 80) && !status.contains('\x1b'),
        "{status}"
    );

    let on_terminal = |variable| {
        format!("env TERM=xterm {variable} script -qec 'gpu-gate status' /dev/null </dev/null")
    };
    assert!(alice.run(&on_terminal("")).contains('\x1b'));
    assert!(!alice.run(&on_terminal("NO_COLOR=1")).contains('\x1b'));
    let watched = alice.run(
        "(gpu-gate status --watch; echo exit $? >&2) 2>errors | grep -m 2 -c enforcing; cat errors",
    );
    assert_eq!(
        watched, "2\nexit 0",
        "it redraws, and ends quietly with its reader"
    );

    let metrics = alice.run("gpu-gate metrics");
    assert_has(
        &metrics,
        &[
            "gpu_gate_enforcing 1",
            "gpu_gate_grants 1",
            "kind=\"slurm\",user=\"bob\"",
            "\ngpu_gate_denials_total ",
        ],
    );
    let mut promtool = Command::new("promtool")
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("promtool");
    writeln!(promtool.stdin.take().unwrap(), "{metrics}").unwrap();
    assert!(promtool.wait().unwrap().success());
}

/// The rule that `why` names for GPU 2, once the kernel has agreed with all that it says.
#[track_caller]
fn rule_in(shell: &mut Shell) -> String {
    let why: serde_json::Value = serde_json::from_str(&shell.run("gpu-gate why --json")).unwrap();
    let answers = why["gpus"].as_array().unwrap();
    let minor = |answer: &serde_json::Value| {
        answer["node"].as_str().unwrap()["/dev/nvidia".len()..]
            .parse::<u32>()
            .unwrap()
    };
    let mut said: Vec<u32> = answers
        .iter()
        .filter(|answer| answer["opens"] == true)
        .map(minor)
        .collect();
    said.sort_unstable();
    assert_eq!(said, shell.opens(), "{why}");
    answers[2]["rule"].as_str().unwrap().to_owned()
}

#[test]
fn why_names_the_rule_and_agrees_with_the_kernel() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    assert_eq!(rule_in(&mut alice), "default");
    assert_eq!(rule_in(&mut node.user("root").shell()), "system_user");
    {
        let _config = configure(&node, "[[access]]\nusers = ['alice']\ngpus = '2,5'\n");
        assert_eq!(rule_in(&mut alice), "access");
    }
    let _grant = node.grant("alice", "2-3", "1h");
    assert_eq!(rule_in(&mut alice), "grant");
    let mut job = node.user("bob").srun("--gres=gpu:1").shell();
    assert_eq!(
        (rule_in(&mut job), rule_in(&mut alice)),
        ("job".into(), "default".into())
    );
    assert_has(
        &alice.run("gpu-gate why"),
        &["is suspended while Slurm job", "srun --gres=gpu:1"],
    );
}

#[test]
fn why_says_when_proc_hides_a_process() {
    let node = Node::shared();
    let why = node.try_run(
        "unshare --mount sh -ec 'mount -t proc -o hidepid=2 proc /proc
         exec setpriv --reuid=alice --regid=65534 --clear-groups gpu-gate why 1'",
    );
    assert_has(&why.refusal(), &["/proc hides process 1", "sudo"]);
}

#[test]
fn the_documented_dbus_examples_work_and_signals_follow_changes() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let _monitor = node.change(
        "systemd-run --unit=monitor -p StandardOutput=truncate:/tmp/signals dbus-monitor --system sender=org.gpugate.Gate1
         until grep -q NameLost /tmp/signals; do ((SECONDS < 60)); sleep 0.1; done",
        "systemctl stop monitor",
    );
    node.run(&example("dbus.md", "busctl"));
    node.put("/tmp/example.py", example("dbus.md", "python"));
    node.run("python3 /tmp/example.py");
    let last = journal_entry(&node, "revoke")["GPU_GATE_GRANT"].clone();
    assert_eq!(last, journal_entry(&node, "grant")["GPU_GATE_GRANT"]);
    assert!(listing(&node, "grants").is_empty());

    let _grant = node.grant("alice", "0", "1h");
    let _job = node.change(
        "gpu-gate job start --scheduler local --id 1 --user bob --cgroup system.slice/j.scope --gpus none",
        "gpu-gate job end --scheduler local --id 1",
    );
    node.wait_until("grep -q GrantsChanged /tmp/signals && grep -q JobsChanged /tmp/signals");

    let elements = "sed -n '/name=.org.gpugate.Gate1\"/,/<.interface/p' | grep -oE '<(method|signal) name=\"\\w+|<arg [^/]*'";
    let served = node.run(&format!(
        "busctl introspect --xml-interface org.gpugate.Gate1 /org/gpugate/Gate1 | {elements}"
    ));
    assert_eq!(
        served,
        node.run(&format!(
            "cat /usr/share/dbus-1/interfaces/org.gpugate.Gate1.xml | {elements}"
        ))
    );
}

#[test]
fn the_package_holds_the_manual_the_completions_and_the_metrics_timer() {
    let node = Node::shared();
    let files = node.run("dpkg -L gpu-gate");
    assert_has(
        &files,
        &[
            "man1/gpu-gate.1.gz",
            "man1/gpu-gate-grant.1.gz",
            "man5/gpu-gate.toml.5.gz",
            "man8/pam_gpu_gate.8.gz",
        ],
    );
    let completed = node.run(
        "source /usr/share/bash-completion/completions/gpu-gate
         COMP_WORDS=(gpu-gate re) COMP_CWORD=1; $(complete -p gpu-gate | grep -o '_gpu[^ ]*') gpu-gate re gpu-gate; echo ${COMPREPLY[*]}",
    );
    assert_eq!(completed, "resume reload release revoke reclaim");
    let _timer = node.change(
        "systemctl start gpu-gate-metrics.timer",
        "systemctl stop gpu-gate-metrics.timer; rm -rf /var/lib/prometheus",
    );
    node.wait_until("grep 'gpu_gate_daemon_up 1' /var/lib/prometheus/node-exporter/gpu-gate.prom");
}
