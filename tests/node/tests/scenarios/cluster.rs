//! Two nodes under one controller, joined by a cable on loopback.

use std::fs::File;
use std::net::TcpListener;

use gpu_gate_node::{Link, Machine, Node, Spec};

use crate::support::*;

/// gpu01 has the controller and minors 0 to 3, and gpu02 has minors 4 to 7. Neither has the package.
pub struct Cluster {
    pub nodes: [Node; 2],
    _turn: File,
}

impl Cluster {
    pub fn boot() -> Self {
        // It takes the place of a usual node, so that not too many run at once.
        let (usual, _turn) = Machine::take(&Spec::from_env());
        usual.stop();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        drop(listener);
        let nodes = [
            member(1, Link::Listen(port), "0-3"),
            member(2, Link::Connect(port), "4-7"),
        ];
        nodes[0].run("systemctl start slurmctld");
        for node in &nodes {
            node.run("systemctl start slurmd");
        }
        nodes[0].wait_until("[[ $(sinfo -h -o '%D %t') == '2 idle' ]]");
        Self { nodes, _turn }
    }
}

impl Drop for Cluster {
    /// Nothing here is undone.
    fn drop(&mut self) {
        for node in &self.nodes {
            node.machine().stop();
        }
    }
}

fn member(number: u32, link: Link, gpus: &str) -> Node {
    let node = Node::attach(Spec {
        name: format!("cluster{number}"),
        pool: 1,
        link: Some(link),
        ..Spec::from_env()
    });
    node.run(&format!(
        "systemctl stop slurmd slurmctld
         rm -rf /var/lib/slurm/slurmctld/*
         hostname gpu0{number}
         printf '127.0.0.1 localhost\\n10.9.0.1 gpu01\\n10.9.0.2 gpu02\\n' >/etc/hosts
         ip address add 10.9.0.{number}/24 dev eth1; ip link set eth1 up
         sed -i 's/^NodeName=gpu01/NodeName=gpu0[1-2]/; s/Gres=gpu:8/Gres=gpu:4/' {SLURM_CONF}
         echo 'Name=gpu File=/dev/nvidia[{gpus}]' >{GRES_CONF}"
    ));
    node
}

mod long {
    use gpu_gate_node::{NONE, opened};

    use super::*;

    #[test]
    fn a_job_across_two_nodes_gets_each_nodes_own_allocation() {
        let cluster = Cluster::boot();
        let [first, second] = &cluster.nodes;
        for node in &cluster.nodes {
            node.install();
            let refusal = node.try_run("gpu-gate setup --yes").refusal();
            assert_has(
                &refusal,
                &["shared with other hosts", "every compute node first"],
            );
            node.run(&format!(
                "[[ $(<{SLURM_CONF}) != *gpu-gate* ]]; echo '{}' >>{SLURM_CONF}",
                lines_to_add(&refusal)
            ));
        }
        first.run("scontrol reconfigure");
        first.wait_until("[[ $(sinfo -h -o '%D %t') == '2 idle' ]]");
        first.run("gpu-gate setup --yes");
        let on_second = opened(
            &first
                .user("alice")
                .srun("-w gpu02 --gres=gpu:1")
                .run("gpu-probe"),
        );
        assert_eq!(
            on_second,
            gpu_gate_node::ALL,
            "a node that is not set up yet runs jobs as before"
        );
        second.run("gpu-gate setup --yes");

        let _earlier = first.user("bob").srun("-w gpu02 --gres=gpu:1").shell();
        first
            .user("alice")
            .srun("-N 2 --gres=gpu:2")
            .run(&format!("{{ {REPORT}; }} >/tmp/report"));
        let opened_on = |node: &Node| opened_and_numbered(&node.run("cat /tmp/report"));
        assert_eq!(
            (opened_on(first), opened_on(second)),
            (vec![0, 1], vec![5, 6])
        );
        assert_eq!(second.user("alice").opens(), NONE);
    }
}
