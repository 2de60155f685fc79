//! The program behind the OpenPBS hook, called as the hook calls it. `make test-pbs` has real OpenPBS.

use gpu_gate_node::{NONE, Node};

use crate::support::*;

const HOOK: &str = "/usr/libexec/gpu-gate/pbs-hook";

#[test]
fn the_pbs_hooks_program_moves_a_jobs_own_processes_to_its_gpus_until_its_end() {
    let node = Node::shared();
    let hook = |event: &str| format!("{HOOK} {event} --id '5[1].gpu01'");
    let (mut first, mut second, mut bob) =
        (node.user("alice").shell(), node.user("alice").shell(), node.user("bob").shell());
    let job = node.change(&hook("begin --user alice --count 2"), &hook("end"));
    assert_eq!(first.opens(), NONE);

    let visible = node.run(&hook(&format!("launch --pid {}", first.run("echo $$"))));
    assert_eq!(visible, uuids(&node)[2..4].join(","));
    node.run(&hook(&format!("attach --pid {}", second.run("echo $$"))));
    assert_has(&node.try_run(&hook(&format!("attach --pid {}", bob.run("echo $$")))).refusal(), &["someone else's"]);
    assert_eq!([first.opens(), second.opens(), bob.opens()], [&[2, 3][..], &[2, 3], &NONE]);

    assert_eq!(node.run(&hook("uncounted")), "");
    drop(job);
    assert_eq!(first.opens(), NONE);
    let _paused = node.pause();
    assert_eq!(node.run(&hook("uncounted")), "ungated");
}
