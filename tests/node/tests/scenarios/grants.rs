//! An admin lends a GPU.

use gpu_gate_node::{NONE, Node, wait_for};

use crate::support::{listing, uuids};

const CALL: &str = "busctl call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1";

#[test]
fn a_grant_works_at_once_in_an_open_shell_for_that_gpu_and_user_only() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    assert_eq!(alice.opens(), NONE);
    let grant = node.grant("alice", "0", "1h");
    assert_eq!(alice.opens(), [2], "index 0 is nvidia-smi's, not minor 0");
    assert_eq!(node.user("bob").opens(), NONE);
    node.run(&format!("gpu-gate revoke {}", grant.id));
    assert_eq!(alice.opens(), NONE);
}

#[test]
fn a_grant_can_be_made_extended_and_revoked_over_dbus() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let mut alice = node.user("alice").shell();
    let reply = node.run(&format!("{CALL} Grant 'sasta{{sv}}' alice 1 0 3600 0"));
    let id = reply.strip_prefix("t ").expect("Grant returns an id");
    assert_eq!(alice.opens(), [2]);
    node.run(&format!("{CALL} Extend tt {id} 3600"));
    assert!(listing(&node, "grants")[0]["seconds_left"].as_u64() > Some(3600));
    node.run(&format!("{CALL} Revoke 'ta{{sv}}' {id} 0"));
    assert_eq!(alice.opens(), NONE);
}

#[test]
fn a_member_of_gpu_admins_may_grant() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let grant = "gpu-gate grant alice --gpus 0 --for 1h --reason deadline";
    node.user("carol").run(grant);
    assert_eq!(node.user("alice").opens(), [2]);

    let listed = &listing(&node, "grants")[0];
    assert_eq!(listed["user"], "alice");
    assert_eq!(listed["uid"], 1001);
    assert_eq!(listed["granted_by"], "carol");
    assert_eq!(listed["reason"], "deadline");
    assert_eq!(listed["gpus"][0]["index"], 0);
    assert_eq!(listed["gpus"][0]["node"], "/dev/nvidia2");
    assert_eq!(listed["gpus"][0]["uuid"], uuids(&node)[2]);
}

#[test]
fn the_daemon_lets_anyone_else_look_but_not_change() {
    let node = Node::shared();
    let _revoke = node.revoke_later("bob");
    let grant = node.grant("alice", "1", "1h");
    let id = grant.id;
    let mut bob = node.user("bob").shell();
    for request in [
        "gpu-gate grant bob --gpus 0 --for 1h".into(),
        format!("{CALL} Grant 'sasta{{sv}}' bob 1 0 3600 0"),
        format!("{CALL} Extend tt {id} 3600"),
        format!("{CALL} Revoke 'ta{{sv}}' {id} 0"),
    ] {
        bob.try_run(&request).refusal();
    }
    assert_eq!(bob.opens(), NONE);
    assert!(bob.run("gpu-gate status").contains("alice"));
    let grants = listing(&node, "grants");
    assert_eq!(grants.len(), 1);
    assert!(grants[0]["seconds_left"].as_u64() <= Some(3600));
}

#[test]
fn a_gpu_that_a_job_holds_is_refused_with_the_holders_name() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let mut job = node.user("bob").srun("--gres=gpu:1").shell();
    let id = job.run("echo $SLURM_JOB_ID");
    let refused = node.try_run("gpu-gate grant alice --gpus /dev/nvidia0 --for 1h");
    let message = refused.refusal();
    assert!(
        message.contains("bob") && message.contains(&id),
        "{message}"
    );
    assert!(listing(&node, "grants").is_empty());
}

#[test]
fn a_grant_does_not_widen_a_job() {
    let node = Node::shared();
    let _grant = node.grant("alice", "/dev/nvidia5", "1h");
    assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [0]);
}

#[test]
fn a_grant_ends_by_itself() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    let _grant = node.grant("alice", "0", "6s");
    assert_eq!(alice.opens(), [2]);
    wait_for("the grant to end", || alice.opens().is_empty());
    wait_for("its record to go", || listing(&node, "grants").is_empty());
}

#[test]
fn a_gpu_may_be_named_in_every_documented_way() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let mut alice = node.user("alice").shell();
    let names: [(&str, &[u32]); 6] = [
        ("0,2", &[0, 2]),
        ("1-3", &[0, 1, 3]),
        ("GPU-7c1e", &[2]),
        ("0000:3b:00.0", &[2]),
        ("00000000:3B:00.0", &[2]),
        ("all", &gpu_gate_node::ALL),
    ];
    for (name, minors) in names {
        node.run(&format!("gpu-gate grant alice --gpus {name} --for 1h"));
        assert_eq!(alice.opens(), minors, "--gpus {name}");
        node.run("gpu-gate revoke --user alice");
    }
}
