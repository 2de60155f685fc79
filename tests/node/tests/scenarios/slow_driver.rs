//! A driver that hangs, says nothing or is slow to start holds up no job and no login.

mod long {
    use gpu_gate_node::{NONE, Node, wait_for};

    use crate::hardware::*;
    use crate::support::*;

    /// A CPU job, a login, `status`, `why` and an admin's commands all come to an end.
    #[track_caller]
    fn assert_host_goes_on(node: &Node) {
        if node.has_slurm() {
            assert_eq!(node.user("bob").srun("").opens(), NONE);
        }
        assert_has(&node.user("bob").terminal("echo in$?side"), &["in0side"]);
        assert_has(
            &node.user("bob").run("gpu-gate status; gpu-gate why"),
            &["enforcing", "may open no GPU"],
        );
        node.run("gpu-gate sync; systemctl reload gpu-gate");
    }

    #[test]
    fn while_the_drivers_files_hang_or_are_empty_nothing_reads_them_and_no_right_moves() {
        let node = Node::shared();
        let _forget = forget_nvml_later(&node);
        let _drm = load_module(&node, "nvidia-drm");
        let _grant = node.grant("alice", "0", "1h");
        let mut alice = node.user("alice").shell();
        let drm = reachable(&mut alice, "/dev/dri/render*");
        assert_eq!(drm.len(), 1);
        for fault in ["hang", "empty"] {
            let _fault = switch(&node, "information", fault);
            let reads = parameter(&node, "information_reads");
            assert_host_goes_on(&node);
            if node.has_slurm() {
                assert_eq!(node.user("bob").srun("--gres=gpu:2").opens(), [0, 1]);
            }
            let _other = node.grant("carol", "7", "1h");
            assert_eq!(node.user("carol").opens(), [5]);
            assert_eq!(alice.opens(), [2]);
            assert_eq!(reachable(&mut alice, "/dev/dri/render*"), drm);
            assert_eq!(gpus_in(&status(&node)).len(), 8);
            assert_eq!(parameter(&node, "information_reads"), reads);
        }
    }

    #[test]
    fn a_driver_that_hangs_from_its_load_gets_few_readers_and_hands_nobody_the_wrong_gpu() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _forget = forget_nvml_later(&node);
        let _grant = node.grant("alice", "0", "1h");
        let mut alice = node.user("alice").shell();
        let _thaw = node.defer("echo normal >/sys/module/nvidia/parameters/information");
        simulate(&node, "reload information=hang minors=7,6,5,4,3,2,1,0");
        assert_eq!(alice.opens(), NONE);
        let stuck = parameter(&node, "information_waiters");
        assert_ne!(stuck, "0");
        assert_host_goes_on(&node);
        assert_has(&notes(&node), &["the driver does not say what the GPU at"]);
        assert_eq!(parameter(&node, "information_waiters"), stuck);

        node.run("echo normal >/sys/module/nvidia/parameters/information");
        wait_for("the grant to come back", || {
            status(&node);
            alice.opens() == [7]
        });
    }

    #[test]
    fn an_nvml_that_takes_half_a_minute_has_one_child_whose_figures_arrive_and_check_says_why() {
        let node = Node::shared();
        let _forget = forget_nvml_later(&node);
        assert!(!node.run("gpu-gate check").contains("persistence"));
        let _usage = node.change("gpu-sim usage 2 40 2048", "gpu-sim usage");
        let _off = switch(&node, "persistence", "0");
        let _slow = switch(&node, "start_ms", "3750");
        let _watch = node.change(
            "systemd-run --unit=census -p StandardOutput=truncate:/tmp/census \
                 sh -c 'while sleep 0.5; do pgrep -x gpu-gate-nvml | xargs; done'",
            "systemctl stop census",
        );
        let advice = "turn persistence mode on";
        assert_has(&node.run("gpu-gate check"), &["no answer in 5 s", advice]);
        let mut alice = node.user("alice").shell();
        wait_for("the figures", || {
            alice.run("gpu-gate status; gpu-gate metrics");
            gpus_in(&status(&node))[0]["load_percent"] == 40
        });
        assert_has(&alice.run("gpu-gate status"), &["40%", "NVML is slow"]);
        let children = node.run("sort -u /tmp/census | grep .");
        assert!(children.parse::<u32>().is_ok(), "{children}");

        node.run("echo 0 >/sys/module/nvidia/parameters/start_ms");
        assert_has(
            &node.run("gpu-gate check"),
            &["persistence mode is off for GPUs 0,", advice],
        );
    }
}
