//! What scripts rely on: JSON for changes and errors, reloads, and a pause that ends by itself.

use gpu_gate_node::{ALL, NONE, Node};
use serde_json::{Value, json};

use crate::support::*;

/// The exit status and the error of a command that must print nothing else.
#[track_caller]
fn failure(node: &Node, arguments: &str) -> (i32, Value) {
    let output = node.try_run(&format!("gpu-gate {arguments} --json"));
    assert_eq!(output.stdout, "");
    let printed: Value = serde_json::from_str(&output.refusal()).expect("an error in JSON");
    (output.status, printed["error"].clone())
}

#[test]
fn revoke_and_errors_have_json_forms() {
    let node = Node::shared();
    let grant = node.grant("alice", "0", "1h");
    let (status, busy) = failure(&node, "grant bob --gpus 0 --for 1h");
    assert_eq!((status, &busy["kind"]), (1, &json!("GpuBusy")));
    assert_has(busy["message"].as_str().unwrap(), &["alice"]);
    let (status, usage) = failure(&node, "revoke");
    assert_eq!((status, &usage["kind"]), (2, &json!("InvalidArgument")));

    let revoked = &node.json(&format!("gpu-gate revoke {} --json", grant.id))["revoked"];
    assert_eq!(revoked[0]["id"], grant.id);
    assert_eq!(revoked[0]["gpus"], grant.json["gpus"]);
}

mod long {
    use super::*;

    #[test]
    fn setup_says_in_json_whether_it_changed_anything() {
        let node = installed_only();
        let _undo = node.defer("gpu-gate setup --undo --yes");
        let changed = |flags: &str| {
            let report = node.json(&format!("gpu-gate setup --json {flags}"));
            assert_eq!(report["changed"], report["steps"] != json!([]), "{report}");
            report["changed"].as_bool().unwrap()
        };
        let before = node.run(SNAPSHOT);
        assert!(changed("--dry-run"));
        assert_has(
            failure(&node, "setup").1["fix"].as_str().unwrap(),
            &["--yes"],
        );
        assert_eq!(node.run(SNAPSHOT), before);

        for flags in ["--audit --yes", "--yes", "--undo --yes"] {
            assert_eq!([changed(flags), changed(flags)], [true, false], "{flags}");
        }
        assert_eq!(node.run(SNAPSHOT), before);
    }

    #[test]
    fn a_config_can_be_checked_against_the_host_and_a_reload_says_why_it_is_refused() {
        let node = Node::shared();
        let _config = configure(&node, "");
        let check = "gpu-gate check --config /tmp/new.toml";
        for (rule, fault) in [
            ("users = 'alicia'\ngpus = 0", "alicia"),
            ("groups = 'labb'\ngpus = 0", "labb"),
            ("users = 'alice'\ngpus = 12", "12"),
        ] {
            node.put("/tmp/new.toml", format!("\n[[access]]\n{rule}"));
            node.user("alice").run(check);
            let checked = node.try_run(&format!("{check} --host"));
            assert_eq!(checked.status, 1, "{checked}");
            assert_has(&checked.stdout, &["/tmp/new.toml: line 2", fault]);
        }
        let refusal = node
            .try_run(&format!("cp /tmp/new.toml {CONFIG}; gpu-gate reload"))
            .refusal();
        assert_has(&refusal, &["the running rules stay", "line 2", "12"]);
        assert_eq!(failure(&node, "reload").1["kind"], "UnknownGpu");

        node.run(&format!("sed -i s/12/1/ /tmp/new.toml; {check} --host"));
        assert_eq!(node.user("alice").opens(), NONE);
        node.run(&format!("cp /tmp/new.toml {CONFIG}; gpu-gate reload"));
        assert_eq!(node.user("alice").opens(), [3]);
    }

    #[test]
    fn a_pause_for_a_time_ends_without_the_daemon_and_a_later_pause_outlasts_it() {
        let node = Node::shared();
        let mut alice = node.user("alice").shell();
        let _down = stop_daemon(&node);
        let _paused = node.change(
            "gpu-gate pause --for 1h",
            "gpu-gate resume; systemctl stop 'run-*.timer'",
        );
        assert_eq!(alice.opens(), ALL);
        assert!(node.json("gpu-gate status --json")["paused_until"].is_string());
        assert_has(
            &alice.run("gpu-gate status"),
            &["open to everyone until 20"],
        );

        node.run("gpu-gate pause --for 5s; systemctl daemon-reload");
        gpu_gate_node::wait_for("the pause to end", || alice.opens() == NONE);

        node.run("gpu-gate pause --for 20s; gpu-gate pause");
        // Only the timer of the hour's pause is left.
        node.wait_until("(($(systemctl list-units 'run-*' | grep -c 'end the pause') == 1))");
        assert_eq!(alice.opens(), ALL);
        assert!(node.json("gpu-gate status --json")["paused_until"].is_null());
    }
}
