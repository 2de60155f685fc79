//! The RPM, on a node with RHEL 9's bus, PAM layout and lockdown. `make test-matrix` runs these.

use gpu_gate_node::{ALL, NONE, Node};

use crate::faults::no_gap::assert_no_gap;
use crate::support::*;

#[test]
#[ignore = "needs NODE_RELEASE=rhel-like: make test-matrix"]
fn the_node_is_shaped_like_rhel_9_and_setup_leaves_its_shared_stacks_alone() {
    let node = Node::shared();
    node.run("pgrep -x dbus-broker; ! pgrep -x dbus-daemon");
    assert_has(
        &node.run("cat /sys/kernel/security/lockdown"),
        &["[integrity]"],
    );
    assert_eq!(
        node.run("cd /etc/pam.d; grep -l pam_gpu_gate * | xargs"),
        "login sshd"
    );
    node.run("rpm --query --file /usr/lib64/security/pam_gpu_gate.so; gpu-gate check --job");
}

#[test]
#[ignore = "needs NODE_RELEASE=rhel-like: make test-matrix"]
fn a_kernel_that_calls_itself_too_old_is_judged_by_what_it_loads() {
    let node = installed_only();
    let _undo = node.defer("gpu-gate setup --undo --yes");
    assert!(node.run("setarch --uname-2.6 uname -r").starts_with("2.6."));
    node.run("setarch --uname-2.6 sh -ec 'gpu-gate setup --yes; gpu-gate check'");
    assert_eq!(node.user("alice").opens(), NONE);
}

#[test]
#[ignore = "needs NODE_RELEASE=rhel-like: make test-matrix"]
fn an_upgrade_of_the_rpm_leaves_no_gap_and_erasing_it_undoes_the_setup() {
    let next = std::env::var("NODE_NEXT_RPM").expect("`make test-matrix` sets NODE_NEXT_RPM");
    let node = installed_only();
    let files = node.run("rpm --query --list gpu-gate | xargs");
    let before = node.run(SNAPSHOT);
    node.gate();
    node.put("/tmp/next.rpm", std::fs::read(next).unwrap());
    let _reinstall = node.defer("rm -f /var/lib/node/installed /var/lib/node/set-up");

    let versions = "ls /sys/fs/bpf/gpu-gate";
    let old_filter = node.run(versions);
    assert_no_gap(&node, 10_000, || {
        // rpm takes a script's failure for a warning.
        let said = node.run("rpm --upgrade --nodeps /tmp/next.rpm 2>&1");
        assert!(!said.contains("scriptlet failed"), "{said}");
        assert_ne!(node.run(versions), old_filter);
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [1]);
    });
    node.run("gpu-gate check; rpm --verify --nodeps gpu-gate");

    node.run("rpm --erase --nodeps gpu-gate");
    assert_eq!(node.run(SNAPSHOT), before);
    assert_eq!(node.run(&format!("ls -d {files} 2>/dev/null || true")), "");
    assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), ALL);
}
