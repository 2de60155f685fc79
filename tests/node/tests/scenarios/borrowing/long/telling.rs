//! Setting borrowing up, and telling people about it.

use gpu_gate_node::{NONE, Node};

use crate::borrowing::*;
use crate::support::*;

#[test]
fn setup_borrow_turns_a_bare_server_into_a_shared_one_and_everyone_is_told_how_to_use_it() {
    let node = installed_only();
    let _no_slurm = without_slurm(&node);
    let _undo = node.defer(&format!(
        "{CLEAR}; gpu-gate setup --undo --yes; rm -rf /etc/gpu-gate"
    ));
    assert_has(
        &node.run("gpu-gate setup --yes"),
        &["run `gpu-gate setup --borrow`"],
    );
    let mut alice = node.user("alice").shell();
    assert_has(
        &alice.try_run("gpu-gate borrow").refusal(),
        &["borrowing is not turned on"],
    );
    assert_has(
        &node.run("gpu-gate setup --borrow --dry-run"),
        &["+[[borrow]]", "+max_gpus = 4"],
    );
    node.run(&format!("test ! -e {CONFIG}"));
    assert_has(
        &node.run("gpu-gate setup --borrow --yes"),
        &["People get GPUs with `gpu-gate run -- COMMAND`"],
    );
    for again in ["--borrow --yes", "--yes"] {
        assert_has(
            &node.run(&format!("gpu-gate setup {again}")),
            &["nothing to change"],
        );
    }

    node.run(&format!("printf '[logins]\\nmessage = \"Questions: #gpu-help\"\\n' >>{CONFIG}; systemctl reload gpu-gate"));
    for told in [
        node.user("alice").terminal("true"),
        alice.run("gpu-gate why"),
    ] {
        assert_has(
            &told,
            &[
                "gpu-gate run -- COMMAND",
                "gpu-gate borrow",
                "Questions: #gpu-help",
            ],
        );
    }
    assert_eq!(alice.opens(), NONE);
    assert_has(
        &alice.try_run("gpu-gate borrow -n 5").refusal(),
        &["max_gpus is 4"],
    );
    assert_has(
        &alice.try_run("gpu-gate borrow --for 25h").refusal(),
        &["max_duration is 1d"],
    );
    alice.run("gpu-gate borrow -n 4");
    assert_has(
        &node.user("alice").terminal("true"),
        &["You have GPUs 0, 1, 2, 3 until"],
    );
    node.run("gpu-gate check");
}

#[test]
fn the_documented_dbus_example_borrows_waits_and_releases() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\ngpus = '0'\n");
    node.put("/tmp/example.py", example("dbus.md", "borrow"));
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    bob.run("gpu-gate borrow");
    background(&mut alice, "example", "python3 /tmp/example.py");
    wait_for_waiters(&node, &["alice"]);
    assert_has(
        &node.run("busctl call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1 ListWaiters"),
        &["\"place\" t 1"],
    );
    bob.run("gpu-gate release");
    assert_has(
        &alice.run("wait $! && cat example.log"),
        &["place 1", "/dev/nvidia2"],
    );
    assert!(listing(&node, "grants").is_empty());
}
