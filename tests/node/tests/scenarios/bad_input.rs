//! A mistake gets one clear message and a non-zero exit, and changes nothing.

use gpu_gate_node::{NONE, Node};

use crate::support::{CONFIG, listing};

/// Each request must be refused in words that repeat its mistake.
#[track_caller]
fn assert_refused(requests: &[(&str, &str)]) {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    for (arguments, mistake) in requests {
        let output = node.try_run(&format!("gpu-gate {arguments}"));
        assert!(matches!(output.status, 1 | 2), "{output}");
        assert!(output.stderr.contains(mistake), "{output}");
        assert!(output.stdout.is_empty(), "{output}");
        assert!(output.stderr.lines().count() <= 6, "{output}");
    }
    assert!(listing(&node, "grants").is_empty());
}

#[test]
fn an_unknown_user_is_refused() {
    assert_refused(&[("grant alicia --gpus 0 --for 1h", "alicia")]);
}

#[test]
fn a_wrong_gpu_is_refused() {
    assert_refused(&[
        ("grant alice --gpus 0,8 --for 1h", "8"),
        ("grant alice --gpus 3-1 --for 1h", "3-1"),
        ("grant alice --gpus '' --for 1h", "GPU"),
        ("grant alice --gpus /dev/nvidia9 --for 1h", "/dev/nvidia9"),
        // Two UUIDs begin like this.
        ("grant alice --gpus GPU-7c --for 1h", "GPU-7c"),
    ]);
}

#[test]
fn a_wrong_duration_is_refused() {
    assert_refused(&[
        ("grant alice --gpus 0 --for 90", "90"),
        ("grant alice --gpus 0 --for 1:30", "1:30"),
        ("grant alice --gpus 0 --for soon", "soon"),
        ("grant alice --gpus 0 --for 31d", "30"),
    ]);
}

#[test]
fn an_unknown_grant_is_refused() {
    assert_refused(&[("revoke 98765", "98765"), ("extend 98765 --by 1h", "98765")]);
}

#[test]
fn a_wrong_config_key_is_named_and_the_running_rules_stay() {
    let node = Node::shared();
    let _reload = node.defer("systemctl reload gpu-gate");
    let _config = node.write(CONFIG, "[[access]]\nusers = [\"bob\"]\ngpus = \"0\"\n");
    node.run("systemctl reload gpu-gate");
    let mut bob = node.user("bob").shell();
    assert_eq!(bob.opens(), [2]);

    node.put(CONFIG, "mode = \"audit\"\nallow_sytem_users = true\n");
    let check = node.try_run(&format!("gpu-gate check --config {CONFIG} 2>&1"));
    assert!(!check.success(), "{check}");
    for part in ["allow_sytem_users", "allow_system_users", "2"] {
        assert!(check.stdout.contains(part), "no {part} in {check}");
    }
    node.try_run("systemctl reload gpu-gate");
    assert_eq!(bob.opens(), [2]);
    assert_eq!(node.user("alice").opens(), NONE);
}
