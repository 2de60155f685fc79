//! The test node itself, where a fault of its own could pass for one of the product.

use gpu_gate_node::Node;

#[test]
fn an_emulated_guest_is_not_offered_the_instruction_that_qemu_gets_wrong() {
    let node = Node::shared();
    let is_emulated = node.run("systemd-detect-virt") != "kvm";
    let has_cmpxchg16b = node
        .run("cat /proc/cpuinfo")
        .split_whitespace()
        .any(|flag| flag == "cx16");
    assert_eq!(has_cmpxchg16b, !is_emulated);
}

mod long {
    use gpu_gate_node::{Spec, wait_for};

    use super::*;

    #[test]
    fn a_panic_of_the_guests_kernel_is_seen_with_its_cause() {
        let node = Node::attach(Spec::from_env());
        assert_eq!(node.machine().crash(), None);
        node.run("systemd-run --on-active=1 --timer-property=AccuracySec=1ms sh -c 'echo c >/proc/sysrq-trigger'");
        wait_for("the panic", || {
            node.machine()
                .crash()
                .is_some_and(|console| console.contains("sysrq triggered"))
        });
        node.machine().stop();
    }
}
