//! Where Slurm has the GPUs, Slurm is the queue.

use gpu_gate_node::{NONE, Node, opened, wait_for};

use crate::borrowing::*;
use crate::hardware::give_slurm;
use crate::sites::served::WITH_ACCOUNTING;
use crate::support::*;

const CONFIG: &str = "[[borrow]]\n[grants]\ngrace = '2s'\n";

fn clear_later(node: &Node) -> gpu_gate_node::Guard<'_> {
    node.defer(&format!("{CLEAR}; {}", cancel_jobs_of(&["alice", "bob"])))
}

#[test]
fn borrow_and_run_wait_in_slurms_queue_under_the_users_name_and_the_next_job_finds_an_empty_gpu() {
    let node = Node::shared();
    let _config = configure(&node, CONFIG);
    let _clear = clear_later(&node);
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    assert_eq!(
        opened_and_numbered(&alice.run(&format!("gpu-gate run -n 2 bash -c '{REPORT}'"))),
        [0, 1]
    );
    assert_eq!(alice.try_run("gpu-gate run sh -c 'exit 7'").status, 7);
    assert_has(
        &alice.try_run("gpu-gate borrow --gpu-ids 0").refusal(),
        &["Slurm picks"],
    );

    let grant: serde_json::Value = alice
        .run("gpu-gate borrow -n 8 --json 2>/dev/null")
        .parse()
        .unwrap();
    let job = grant["placeholder_job"].as_str().unwrap();
    assert_eq!(alice.opens().len(), 8);
    assert_eq!(
        node.run("squeue -h -o '%A %u %j'"),
        format!("{job} alice gpu-gate-borrow")
    );
    assert_has(
        &alice
            .try_run(&format!("gpu-gate extend {} --by 1h", grant["id"]))
            .refusal(),
        &["cannot be extended"],
    );
    let steal = format!(
        "busctl call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1 Borrow 'asta{{sv}}' 0 0 1 job s {job}"
    );
    assert_has(&bob.try_run(&steal).refusal(), &["not one of yours"]);
    assert_has(
        &bob.try_run("gpu-gate borrow --no-wait").refusal(),
        &["Slurm did not allocate"],
    );

    alice.run("trap '' TERM");
    let left = hold(&mut alice, "/dev/nvidia0");
    background(
        &mut bob,
        "next",
        &format!("gpu-gate run sh -c 'gpu-probe; ls /proc/{left}/fd || echo gone'"),
    );
    node.wait_until("squeue -h -t PD -u bob | grep .");
    assert!(waiters(&node).is_empty());
    // The Epilog empties the GPUs by itself.
    let down = stop_daemon(&node);
    alice.run(&format!("scancel {job}"));
    let next = bob.run("wait; cat next.log");
    assert_eq!((opened(&next), alice.opens()), (vec![0], vec![]));
    assert_has(&next, &["gone"]);
    drop(down);

    alice.run("gpu-gate borrow");
    let left = hold(&mut alice, "/dev/nvidia0");
    assert_has(
        &alice.run("gpu-gate release"),
        &[&format!("Ended gpu-probe (pid {left})")],
    );
    node.wait_until("[[ -z $(squeue -h) ]]");
    alice.run("gpu-gate borrow --for 3s");
    node.wait_until("[[ -z $(squeue -h) ]]");
    assert_eq!(alice.opens(), NONE);
}

#[test]
fn a_host_that_keeps_some_gpus_out_of_gres_conf_lends_those_first() {
    let node = Node::shared();
    let _slurm = give_slurm(&node, "Name=gpu File=/dev/nvidia[0-5]", 6);
    let _config = configure(&node, CONFIG);
    let _clear = clear_later(&node);
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    alice.run("gpu-gate borrow");
    assert_eq!(
        (alice.opens(), node.run("squeue -h")),
        (vec![6], String::new())
    );
    bob.run("gpu-gate borrow -n 2");
    assert_eq!(
        (bob.opens(), node.run("squeue -h -o %u")),
        (vec![0, 1], "bob".to_owned())
    );
    assert_eq!(opened(&bob.run("gpu-gate run gpu-probe")), [7]);
    assert_eq!(
        opened(&bob.run("gpu-gate run --partition main gpu-probe")),
        [2]
    );
}

#[test]
fn slurms_own_limits_apply_and_the_users_account_is_charged() {
    let node = installed_only();
    let Some(_site) = WITH_ACCOUNTING.host_on(&node) else {
        return;
    };
    node.run("gpu-gate setup --borrow --yes; sacctmgr -i modify user alice set GrpTRES=gres/gpu=2");
    let _clear = clear_later(&node);
    let mut alice = node.user("alice").shell();
    wait_for("Slurm to know the limit", || {
        node.run("scontrol show assoc_mgr users=alice flags=assoc")
            .contains("gres/gpu=2(")
    });
    assert_has(
        &alice.try_run("gpu-gate borrow --account admin").refusal(),
        &["Invalid account"],
    );
    alice.run("gpu-gate borrow -n 2 --account lab");
    background(&mut alice, "third", "gpu-gate run gpu-probe");
    node.wait_until("squeue -h -o %r | grep AssocGrpGRES");
    alice.run("gpu-gate release");
    assert_eq!(opened(&alice.run("wait; cat third.log")).len(), 1);
    node.wait_until("sacct -nXP -u alice -o Account,JobName,AllocTRES | grep '^lab|gpu-gate-borrow|.*gres/gpu=2'");
}
