//! Two nodes under one controller, joined by a cable on loopback.

mod long {
    use gpu_gate_node::{Link, Machine, NONE, Node, Spec, opened};

    use crate::support::*;

    /// Stops its node when dropped, since nothing here is undone.
    struct Member(Node);

    impl Drop for Member {
        fn drop(&mut self) {
            self.0.machine().stop();
        }
    }

    fn member(number: u32, link: Link, gpus: &str) -> Member {
        let member = Member(Node::attach(Spec {
            name: format!("cluster{number}"),
            link: Some(link),
            ..Spec::from_env()
        }));
        member.0.install();
        member.0.run(&format!(
            "systemctl stop slurmd slurmctld
             rm -rf /var/lib/slurm/slurmctld/*
             hostname gpu0{number}
             printf '127.0.0.1 localhost\\n10.9.0.1 gpu01\\n10.9.0.2 gpu02\\n' >/etc/hosts
             ip address add 10.9.0.{number}/24 dev eth1; ip link set eth1 up
             sed -i 's/^NodeName=gpu01/NodeName=gpu0[1-2]/; s/Gres=gpu:8/Gres=gpu:4/' {SLURM_CONF}
             echo 'Name=gpu File=/dev/nvidia[{gpus}]' >{GRES_CONF}"
        ));
        member
    }

    #[test]
    fn a_job_across_two_nodes_gets_each_nodes_own_allocation() {
        // Its turn on the usual node is held, and that node stopped, so that only two ever run.
        let usual = Machine::new(Spec::from_env());
        let _turn = usual.lock();
        usual.stop();
        let port = std::net::TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let members = [
            member(1, Link::Listen(port), "0-3"),
            member(2, Link::Connect(port), "4-7"),
        ];
        let [Member(first), Member(second)] = &members;
        first.run("systemctl start slurmctld");

        for Member(node) in &members {
            node.run("systemctl start slurmd");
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
