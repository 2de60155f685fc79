//! CUDA and NVML open every GPU that they can, so having one open is not using it.

mod long {
    use gpu_gate_node::{Node, wait_for};

    use crate::hardware::{break_nvml, gpus_in, status};
    use crate::support::*;

    const KILL: &str = "pkill -KILL -x gpu-probe || true";
    /// Each has GPUs 0 and 1 open.
    const WORKS_ON_0: &str = "--compute /dev/nvidia2 /dev/nvidia3";
    const WORKS_ON_1: &str = "--compute /dev/nvidia3 /dev/nvidia2";

    #[test]
    fn the_end_of_one_grant_ends_the_work_on_its_gpu_and_spares_that_on_another() {
        let node = Node::shared();
        let _kill = node.defer(KILL);
        let terminate = "[grants]\non_expiry = 'terminate'\n";
        let _config = configure(&node, terminate);
        let mut alice = node.user("alice").shell();
        let _lasting = node.grant("alice", "1", "1h");
        let ending = node.grant("alice", "0", "1h");
        let [ended, spared] = [WORKS_ON_0, WORKS_ON_1].map(|work| start_probe(&mut alice, work));
        node.run(&format!("gpu-gate revoke {}", ending.id));
        let _short = node.grant("alice", "0", "2s");
        wait_for("the work on GPU 0 to end", || !is_alive(&node, &ended));

        assert_has(
            &node.run("gpu-gate reclaim --yes"),
            &[&format!(
                "(pid {spared}) of alice on GPU 0 has no right, but is spared, since it does no work there"
            )],
        );
        let shown = node.run("gpu-gate status");
        assert_has(shown.lines().nth(2).unwrap(), &["free", "(!alice:"]);
        let metric = |name: &str| {
            node.run(&format!(
                "gpu-gate metrics | awk '/^gpu_gate_gpu_{name}.gpu=\"0\"/ {{ print $2 }}'"
            ))
        };
        assert_eq!(
            ["used_without_right", "open_without_right"].map(metric),
            ["0", "1"]
        );
        {
            let _broken = break_nvml(&node, "mismatch");
            assert_has(
                &node.run("gpu-gate reclaim --yes"),
                &["NVML does not say which it uses"],
            );
            assert_eq!(gpus_in(&status(&node))[0]["used_without_right"], true);
        }
        assert!(is_alive(&node, &spared));

        let _strict = configure(&node, &format!("{terminate}open_counts_as_use = true\n"));
        assert_eq!(gpus_in(&status(&node))[0]["used_without_right"], true);
        node.run("gpu-gate reclaim --yes");
        assert!(!is_alive(&node, &spared));
    }

    #[test]
    fn the_preview_and_the_alert_name_only_the_gpu_that_an_old_program_uses() {
        let node = installed_only();
        let _kill = node.defer(KILL);
        let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
        let training = start_probe(&mut alice, "--compute /dev/nvidia3 /dev/nvidia[0-7]");
        let monitor = start_probe(&mut bob, "--hold /dev/nvidia[0-7]");
        assert_has(
            &node.run("gpu-gate setup --dry-run"),
            &[
                &format!("(pid {training}) of alice, on GPU 1."),
                "users = [\"alice\"] gpus = \"1\"",
                &format!("(pid {monitor}) of bob, with GPUs open but none in use"),
            ],
        );
        node.run("test ! -e /run/gpu-gate/nvml.json");

        node.gate();
        let alerts = || {
            let now = status(&node);
            let raised = gpus_in(&now)
                .iter()
                .filter(|gpu| gpu["used_without_right"] == true);
            raised
                .map(|gpu| gpu["index"].to_string())
                .collect::<Vec<_>>()
        };
        assert_eq!(alerts(), ["1"]);
        let _grant = node.grant("alice", "1", "1h");
        assert_eq!(alerts(), [""; 0]);
        node.run("gpu-gate reclaim --yes");
        assert_eq!(
            [&training, &monitor].map(|pid| is_alive(&node, pid)),
            [true, false]
        );
    }
}
