//! `history` and `usage`.

use gpu_gate_node::{Node, wait_for, wait_for_within};
use serde_json::Value;

use crate::borrowing::lab;
use crate::month::*;
use crate::support::*;

/// Each entry as `user kind gpus ending`.
fn history(node: &Node, options: &str) -> Vec<String> {
    let describe = |entry: &Value| {
        let gpus = entry["gpus"].as_array().unwrap().iter();
        let gpus: Vec<String> = gpus.map(|gpu| gpu["index"].to_string()).collect();
        let kind = entry["scheduler"].as_str().unwrap_or("grant");
        let (user, ended) = (&entry["user"], &entry["ended"]);
        format!("{user} {kind} {} {ended}", gpus.join(",")).replace('"', "")
    };
    let entries = listing(node, &format!("history {options}"));
    entries.iter().map(describe).collect()
}

fn hours_of(node: &Node, user: &str) -> Value {
    let report = node.json("gpu-gate usage --json");
    let mut rows = report["rows"].as_array().unwrap().iter();
    rows.find(|row| row["name"] == user)
        .cloned()
        .unwrap_or_default()
}

#[test]
fn the_history_has_jobs_of_every_kind_runs_and_grants_and_says_how_each_ended() {
    let node = Node::shared();
    let _log = empty_log(&node);
    let _revoke = node.revoke_later("alice");
    node.user("bob").srun("--gres=gpu:2").run("true");
    node.wait_until("[[ -z $(squeue -h) ]]");
    node.run(
        "hook=/usr/libexec/gpu-gate/pbs-hook; $hook begin --id 5.gpu01 --user bob --count 1; $hook end --id 5.gpu01
         gpu-gate grant alice --count 1 --for 1h --reserve; gpu-gate revoke --user alice",
    );
    node.wait_until("[[ -z $(squeue -h) ]]");
    {
        let _lab = lab(&node, "[[borrow]]\n");
        let alice = node.user("alice");
        alice.run("gpu-gate run --gpu-ids 4 true; gpu-gate borrow --gpu-ids 5; gpu-gate release");
    }
    node.run("gpu-gate grant alice --gpus 6 --for 5s; gpu-gate grant alice --gpus 7 --for 1h");
    let down = stop_daemon(&node);
    let expected = [
        "bob slurm 2,3 finished",
        "bob pbs 0 finished",
        "alice grant 2 revoked",
        "alice run 4 finished",
        "alice grant 5 released",
        "alice grant 6 expired",
        "alice grant 7 null",
    ];
    wait_for("the short grant to end", || {
        !history(&node, "--gpu-ids 6")[0].ends_with("null")
    });
    assert_eq!(history(&node, ""), expected);
    assert_eq!(listing(&node, "history --gpu-ids 6")[0]["seconds"], 5);
    assert_eq!(
        history(&node, "--user bob --gpu-ids 3"),
        ["bob slurm 3 finished"]
    );
    drop(down);

    let bob = node.user("bob");
    assert_fits_80_columns(&bob.run("gpu-gate history"));
    let call = "busctl call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1";
    assert_has(
        &bob.run(&format!("{call} HistoryJson 'a{{sv}}' 1 user s bob")),
        &["5.gpu01"],
    );
    assert_has(
        &bob.run(&format!("{call} UsageJson 'a{{sv}}' 1 by s gpu")),
        &["hours_held"],
    );
    assert_has(
        &node.run("gpu-gate metrics"),
        &["gpu_gate_gpu_seconds_total{user=\"alice\"}"],
    );
    for (options, said) in [
        ("history --since 2031-02-30", "there is no time"),
        ("history --user nobody-at-all", "nobody-at-all"),
        ("history --gpu-ids 9", "there is no GPU"),
        (
            "usage --since 1h --until 2020-01 --by colour",
            "user, group",
        ),
        ("usage --since 2020-02 --until 2020-01", "before --until"),
    ] {
        assert_has(
            &bob.try_run(&format!("gpu-gate {options}")).refusal(),
            &[said],
        );
    }
}

#[test]
fn load_is_sampled_and_a_power_cut_and_a_torn_line_cost_only_the_last_moments() {
    let node = Node::shared();
    let _log = empty_log(&node);
    let _revoke = [node.revoke_later("alice"), node.revoke_later("bob")];
    let _usage = node.change("gpu-sim usage 2 90 4096", "gpu-sim usage");
    node.run("gpu-gate grant alice --gpus 0 --for 1h; gpu-gate grant bob --gpus 1 --for 1h");
    assert!(hours_of(&node, "alice")["hours_busy"].is_null());
    assert_has(&node.run("gpu-gate usage"), &["unknown"]);
    wait_for_within("a sample", std::time::Duration::from_secs(300), || {
        hours_of(&node, "alice")["hours_busy"].as_f64() > Some(0.0)
    });
    let bobs = hours_of(&node, "bob");
    assert!(bobs["hours_busy"] == 0.0 && bobs["hours_idle"].as_f64() > Some(0.0));

    node.run(&format!(
        "gpu-gate revoke --user bob; printf '{{\"format\":1,\"ti' >>{EVENTS}/$(date -u +%Y-%m).jsonl; sync"
    ));
    node.power_cycle();
    node.wait_until("gpu-gate revoke --user alice");
    assert_eq!(
        history(&node, ""),
        [
            "alice grant 0 host_down",
            "bob grant 1 revoked",
            "alice grant 0 revoked"
        ]
    );
}

#[test]
fn a_month_of_a_lab_adds_up_in_every_form() {
    let node = Node::shared();
    let _log = empty_log(&node);
    node.put("/tmp/month.py", include_str!("../../../guest/month.py"));
    let uuids = uuids(&node);
    let gpus = PCI_ORDER.map(|minor| uuids[minor as usize].as_str());
    let expected = node.json(&format!(
        "python3 /tmp/month.py {EVENTS} {}",
        gpus.join(" ")
    ));
    let alice = node.user("alice");
    let csv = alice.run("gpu-gate usage --since 31d --csv");
    let mut total = 0.0;
    for line in csv.lines().skip(1) {
        let cells: Vec<&str> = line.split(',').collect();
        let hours = expected[cells[0].trim_matches('"')].as_f64().unwrap();
        assert!((cells[1].parse::<f64>().unwrap() - hours).abs() < 0.001);
        total += hours;
    }
    assert_eq!(csv.lines().count(), 26);
    for by in ["user", "group", "gpu", "day"] {
        let command = format!("gpu-gate usage --since 31d --by {by}");
        let shown = alice.run(&command);
        assert_fits_80_columns(&shown);
        assert_has(&shown, &["██"]);
        // The total is in twelfths of an hour, so it can lie halfway between two tenths. Either of
        // those is right, and which one a sum of floats gives depends on its order.
        let rounded = [total - 1e-6, total + 1e-6].map(|hours| format!("{hours:.1}"));
        let last_row = shown.lines().find(|line| line.starts_with("total "));
        let held = last_row.and_then(|line| line.split_whitespace().nth(1));
        assert!(
            rounded.iter().any(|hours| held == Some(hours)),
            "the total is not {total}:\n{shown}"
        );
    }
    alice.run("gpu-gate usage --since 31d --html month.html");
    let page = node.get("/home/alice/month.html");
    assert_has(&String::from_utf8_lossy(&page), &["user25", "GPU 7"]);
    // For a look in a browser.
    std::fs::write(gpu_gate_node::cache().join("month.html"), page).unwrap();
}
