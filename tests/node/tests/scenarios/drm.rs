//! Graphics and video reach a GPU through its DRM nodes and through nvidia-modeset.
//!
//! card0 is the BMC's display. GPU 0 has card1 and renderD128, GPU 1 the next two, and so on.

use gpu_gate_node::{Counts, Node};

use crate::hardware::{load_module, reachable};

const NODES: &str = "/dev/dri/card* /dev/dri/render* /dev/nvidia-modeset";

#[test]
fn a_gpus_card_and_render_nodes_follow_it_and_the_bmcs_display_stays_open() {
    let node = Node::shared();
    let _drm = load_module(&node, "nvidia-drm");
    let mut alice = node.user("alice").shell();
    assert_eq!(reachable(&mut alice, NODES), ["card0"]);
    let _grant = node.grant("alice", "2", "1h");
    assert_eq!(
        reachable(&mut alice, NODES),
        ["card0", "card3", "renderD130", "nvidia-modeset"]
    );
    let _pause = node.pause();
    assert_eq!(reachable(&mut alice, NODES).len(), 18);
}

mod long {
    use super::*;
    use crate::support::{assert_has, start_probe, stop_daemon};

    #[test]
    fn a_job_opens_the_drm_nodes_of_its_own_gpu() {
        let node = Node::shared();
        let _drm = load_module(&node, "nvidia-drm");
        let mut job = node.user("alice").srun("--gres=gpu:1").shell();
        assert_eq!(job.opens(), [0]);
        assert_eq!(
            reachable(&mut job, NODES),
            ["card0", "card3", "renderD130", "nvidia-modeset"]
        );
        let mut without = node.user("bob").srun("-n1").shell();
        assert_eq!(reachable(&mut without, NODES), ["card0"]);
    }

    #[test]
    fn a_new_drm_node_is_refused_from_its_first_open_even_with_the_daemon_down() {
        let node = Node::shared();
        let _daemon = stop_daemon(&node);
        let _stop = node.defer("rm -f /run/stop");
        let mut alice = node.user("alice").shell();
        alice.start("gpu-probe --loop /dev/dri/renderD128 /run/stop");
        assert_eq!(alice.read_line(), "looping");
        let _drm = load_module(&node, "nvidia-drm");
        node.run("touch /run/stop");
        let counts = Counts::parse(&alice.finish().text());
        assert!(counts.allowed == 0 && counts.eperm > 0, "{counts:?}");
    }

    #[test]
    fn a_process_left_on_a_render_node_is_seen_and_reclaimed() {
        let node = Node::shared();
        let _drm = load_module(&node, "nvidia-drm");
        let mut alice = node.user("alice").shell();
        let grant = node.grant("alice", "0", "1h");
        let pid = start_probe(&mut alice, "--hold /dev/dri/renderD128");
        let _kill = node.defer(&format!("kill {pid} || true"));
        drop(grant);
        assert_has(&node.run("gpu-gate status"), &["!alice:gpu-probe"]);
        node.run("gpu-gate reclaim --yes");
        assert!(!crate::support::is_alive(&node, &pid));
    }
}
