//! `grant --reserve` keeps lent GPUs out of Slurm's queue.

use gpu_gate_node::{NONE, Node};

use crate::support::*;

const QUEUE_IS_EMPTY: &str = "[[ ! $(squeue -h) ]]";

fn reserve(node: &Node, count: u32, length: &str) -> serde_json::Value {
    node.json(&format!("gpu-gate grant alice --count {count} --for {length} --reserve --json"))
}

#[test]
fn a_full_queue_cannot_take_reserved_gpus_and_revoking_frees_them() {
    let node = Node::shared();
    let _revoke = node.revoke_later("alice");
    let mut alice = node.user("alice").shell();
    let grant = reserve(&node, 2, "2h");
    assert_eq!(alice.opens(), [0, 1]);

    let waiting = node.user("bob").sbatch("--gres=gpu:8").submit("gpu-probe");
    node.wait_until(&format!("squeue -h -j {} -o %r | grep Resources", waiting.id));
    assert_eq!(alice.opens(), [0, 1]);
    node.run(&format!("gpu-gate extend {} --by 1h", grant["id"]));
    assert_has(&node.run(&format!("squeue -h -j {} -o %l", grant["placeholder_job"])), &["3:0"]);

    node.run(&format!("gpu-gate revoke {}", grant["id"]));
    assert_eq!(gpu_gate_node::opened(&waiting.wait().concat()), gpu_gate_node::ALL);
    assert_eq!(alice.opens(), NONE);
}

mod long {
    use super::*;

    #[test]
    fn expiry_frees_the_gpus_and_cancelling_the_job_ends_the_grant() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        reserve(&node, 1, "5s");
        node.wait_until(&format!("{QUEUE_IS_EMPTY} && scontrol show job | grep -q CANCELLED\\\\\\|COMPLETED"));
        assert!(listing(&node, "grants").is_empty());

        let grant = reserve(&node, 1, "2h");
        let _down = stop_daemon(&node);
        assert_eq!(node.user("alice").opens(), [0]);
        node.run(&format!("scancel {}", grant["placeholder_job"]));
        node.wait_until(QUEUE_IS_EMPTY);
        assert_eq!(node.user("alice").opens(), NONE);
    }

    #[test]
    fn the_admin_is_told_whose_grant_a_reservation_suspends() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _bobs = node.grant("bob", "/dev/nvidia0", "1h");
        assert_has(&node.run("gpu-gate grant alice --count 1 --for 2h --reserve"), &["That suspends", "bob on GPU 2"]);
        assert_eq!(node.user("bob").opens(), NONE);
    }

    #[test]
    fn with_no_gpu_free_it_says_so_and_leaves_nothing_queued() {
        let node = Node::shared();
        let _job = node.user("bob").srun("--gres=gpu:7").shell();
        let refusal = node.try_run("gpu-gate grant alice --count 2 --for 2h --reserve").refusal();
        assert_has(&refusal, &["does not have 2 GPUs free"]);
        assert_eq!(node.run("squeue -h -o %u"), "bob");
        assert!(listing(&node, "grants").is_empty());
    }
}
