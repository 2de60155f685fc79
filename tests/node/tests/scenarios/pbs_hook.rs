//! The program behind the OpenPBS hook, called as the hook calls it. `make test-pbs` has real
//! OpenPBS.

use gpu_gate_node::{NONE, Node};

use crate::support::*;

const HOOK: &str = "/usr/libexec/gpu-gate/pbs-hook";

#[test]
fn the_pbs_hooks_program_moves_a_jobs_own_processes_to_its_gpus_until_its_end() {
    let node = Node::shared();
    let hook = |event: &str| format!("{HOOK} {event} --id '5[1].gpu01'");
    let (mut first, mut second, mut bob) = (
        node.user("alice").shell(),
        node.user("alice").shell(),
        node.user("bob").shell(),
    );
    let job = node.change(&hook("begin --user alice --count 2"), &hook("end"));
    assert_eq!(first.opens(), NONE);

    let visible = node.run(&hook(&format!("launch --pid {}", first.run("echo $$"))));
    assert_eq!(visible, "0,1");
    node.run(&hook(&format!("attach --pid {}", second.run("echo $$"))));
    assert_has(
        &node
            .try_run(&hook(&format!("attach --pid {}", bob.run("echo $$"))))
            .refusal(),
        &["someone else's"],
    );
    assert_eq!(
        [first.opens(), second.opens(), bob.opens()],
        [&[2, 3][..], &[2, 3], &NONE]
    );

    assert_eq!(node.run(&hook("uncounted")), "");
    drop(job);
    assert_eq!(first.opens(), NONE);
    let _paused = node.pause();
    assert_eq!(node.run(&hook("uncounted")), "ungated");
}

mod long {
    use gpu_gate_node::ALL;

    use super::*;

    #[test]
    fn a_pbs_job_that_begins_in_a_pause_gets_host_wide_numbers_and_keeps_their_meaning() {
        let node = Node::shared();
        let begin = |id: u32, count: u32| {
            node.change(
                &format!("{HOOK} begin --id {id} --user alice --count {count}"),
                &format!("{HOOK} end --id {id}"),
            )
        };
        let launch = |id: u32| {
            let mut shell = node.user("alice").shell();
            (
                node.run(&format!(
                    "{HOOK} launch --id {id} --pid {}",
                    shell.run("echo $$")
                )),
                shell,
            )
        };
        let paused = node.pause();
        let _jobs = [begin(1, 2), begin(2, 2), begin(3, 0)];
        let [mut first, mut second, without] = [1, 2, 3].map(launch);
        assert_eq!(
            [&*first.0, &second.0, &without.0],
            ["0,1", "2,3", "ungated"]
        );
        drop(paused);
        assert_eq!(
            (first.1.opens(), second.1.opens()),
            (vec![2, 3], ALL.to_vec())
        );
        assert_eq!(launch(2).0, "2,3");

        let _config = configure(&node, "[jobs]\nvisible_devices = 'uuid'\n");
        let _named = begin(4, 2);
        assert_eq!(launch(4).0, uuids(&node)[6..8].join(","));
    }
}
