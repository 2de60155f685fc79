//! GPUs that are out of service.

use gpu_gate_node::{Node, opened};

use crate::borrowing::{background, lab, wait_for_waiters};
use crate::month::assert_fits_80_columns;
use crate::support::*;

#[test]
fn a_drain_lets_its_holder_finish_shows_everywhere_and_lasts_through_a_reboot() {
    let node = Node::shared();
    let _undrain = node.defer("gpu-gate undrain all || true");
    let _revoke = node.revoke_later("alice");
    node.run("gpu-gate grant alice --gpus 3 --for 1h");
    assert_has(
        &node.user("bob").try_run("gpu-gate drain 3").refusal(),
        &["not authorized"],
    );
    assert_has(
        &node.try_run("gpu-gate drain 3,9").refusal(),
        &["there is no GPU"],
    );
    let said = node.user("carol").run("gpu-gate drain 3 --reason ECC");
    assert_has(&said, &["GPU 3 stays with grant", "scontrol update"]);
    assert_fits_80_columns(&said);
    assert_eq!(node.user("alice").opens(), [1]);
    node.run("gpu-gate revoke --user alice");

    node.reboot();
    let grant = "gpu-gate grant alice --gpus 3 --for 1h";
    for shown in [
        node.try_run(grant).refusal(),
        node.run("gpu-gate status"),
        node.try_run("gpu-gate check").stdout,
    ] {
        assert_has(&shown, &["carol has drained GPU 3: ECC"]);
    }
    let drained = node.run("gpu-gate metrics | grep '^gpu_gate_gpu_drained.* 1$'");
    assert!(drained.lines().count() == 1 && drained.contains("gpu=\"3\""));
    node.run("gpu-gate undrain 3");
    node.run(grant);
    assert_eq!(node.user("alice").opens(), [1]);
}

#[test]
fn a_run_passes_over_a_drained_gpu_and_a_waiter_gets_it_when_it_is_back() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\ngpus = '0-1'\n");
    let _drain = node.change("gpu-gate drain 0", "gpu-gate undrain all || true");
    let mut alice = node.user("alice").shell();
    assert_eq!(opened(&alice.run("gpu-gate run gpu-probe")), [3]);
    background(&mut alice, "both", "gpu-gate run -n 2 gpu-probe");
    wait_for_waiters(&node, &["alice"]);
    node.run("gpu-gate undrain 0");
    assert_eq!(opened(&alice.run("wait; cat both.log")), [2, 3]);
}
