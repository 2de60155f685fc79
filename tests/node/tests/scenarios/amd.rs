//! AMD's GPUs are gated through their DRM nodes, if the config says so.

use gpu_gate_node::{NONE, Node};

use crate::hardware::{gpus_in, load_module, reachable, status};
use crate::support::configure;

const NODES: &str = "/dev/dri/card* /dev/dri/render*";
const GATED: &str = "gate_amd_gpus = true\n";

#[test]
fn amd_gpus_are_open_until_the_config_gates_them_and_can_then_be_granted() {
    let node = Node::shared();
    let _amd = load_module(&node, "amdgpu");
    let mut alice = node.user("alice").shell();
    assert_eq!(
        reachable(&mut alice, NODES),
        ["card0", "card1", "card2", "renderD128", "renderD129"]
    );

    let _config = configure(&node, GATED);
    assert_eq!(reachable(&mut alice, NODES), ["card0"]);
    let listed = status(&node);
    let last = &gpus_in(&listed)[9];
    assert_eq!(
        [&last["node"], &last["uuid"]],
        ["/dev/dri/renderD129", "GPU-e25d3c9a7b104f68"]
    );

    let _grant = node.grant("alice", "GPU-e25d", "1h");
    assert_eq!(
        reachable(&mut alice, &format!("{NODES} /dev/nvidia-modeset")),
        ["card0", "card2", "renderD129"]
    );
    assert_eq!(alice.opens(), NONE);
}

mod long {
    use super::*;
    use crate::hardware::give_slurm;

    #[test]
    fn slurm_can_name_amd_gpus_by_their_render_nodes() {
        let node = Node::shared();
        let _amd = load_module(&node, "amdgpu");
        let _config = configure(&node, GATED);
        let _slurm = give_slurm(
            &node,
            "Name=gpu File=/dev/dri/renderD[128-129] Flags=amd_gpu_env",
            2,
        );
        let mut jobs = ["alice", "bob"].map(|user| node.user(user).srun("--gres=gpu:1").shell());
        for (job, own) in jobs.iter_mut().zip([
            ["card0", "card1", "renderD128"],
            ["card0", "card2", "renderD129"],
        ]) {
            assert_eq!(reachable(job, NODES), own);
            assert_eq!(
                job.run("echo $ROCR_VISIBLE_DEVICES"),
                "0",
                "ROCm counts only the GPUs that it can open"
            );
        }
    }

    #[test]
    fn a_cards_compute_partitions_go_with_it() {
        let node = Node::shared();
        let _amd = node.change(
            "modprobe amdgpu partitions=2; udevadm settle",
            "rmmod amdgpu; udevadm settle",
        );
        let mut alice = node.user("alice").shell();
        let renders = "/dev/dri/render*";
        assert_eq!(reachable(&mut alice, renders).len(), 4);
        let _config = configure(&node, GATED);
        assert_eq!(reachable(&mut alice, NODES), ["card0"]);
        let _grant = node.grant("alice", "GPU-e25d", "1h");
        assert_eq!(reachable(&mut alice, renders), ["renderD130", "renderD131"]);
    }

    #[test]
    fn an_amd_grant_follows_its_gpu_to_other_nodes() {
        let node = Node::shared();
        let _config = configure(&node, GATED);
        let amd = load_module(&node, "amdgpu");
        let _grant = node.grant("alice", "/dev/dri/renderD128", "1h");
        drop(amd);
        let _drm = load_module(&node, "nvidia-drm");
        let _amd = load_module(&node, "amdgpu");
        assert_eq!(
            reachable(&mut node.user("alice").shell(), NODES),
            ["card0", "card9", "renderD136"]
        );
    }
}
