//! `gpu-gate selftest`, on the simulated GPUs.

mod long {
    use gpu_gate_node::{ALL, Node};
    use serde_json::Value;

    use crate::hardware::{restore_driver_later, simulate, switch};
    use crate::support::*;

    /// The real CUDA driver finds no GPU on the node, so a stand-in lies outside the usual path.
    const WITH_CUDA: &str = "LD_LIBRARY_PATH=/usr/local/lib/cuda-stand-in";
    const TRACES: &str = "find /sys/fs/cgroup /sys/fs/bpf /run /var/lib /tmp -maxdepth 5 -name 'gpu-gate*' 2>/dev/null | sort; pgrep -fa 'exe selftes[t]' || true";

    /// The names of the steps with this outcome.
    fn steps(report: &Value, outcome: &str) -> Vec<String> {
        let all = report["steps"].as_array().unwrap().iter();
        let found = all.filter(|step| step["outcome"] == outcome);
        found
            .map(|step| step["step"].as_str().unwrap().to_owned())
            .collect()
    }

    #[test]
    fn a_lone_binary_confirms_the_filter_with_every_tool_and_leaves_nothing() {
        let node = installed_only();
        let _copy = node.change(
            "install -D -m 700 /usr/bin/gpu-gate /root/lone/binary",
            "rm -r /root/lone",
        );
        let before = (node.run(SNAPSHOT), node.run(TRACES));
        // With no BPF file system, no systemd in sight, and nvidia-smi in a place of its own.
        let report = node.json(&format!(
            "cp /usr/bin/nvidia-smi /tmp/ || true
             unshare -mn sh -ec 'umount -l /sys/fs/bpf; mount -t tmpfs run /run
                 PATH=/tmp:/nowhere {WITH_CUDA} exec /root/lone/binary selftest --json'
             rm -f /tmp/nvidia-smi"
        ));
        assert_eq!(report["verdict"], "confirmed", "{report:#}");
        let mut skipped = steps(&report, "skipped");
        if !node.has_nvidia_software() {
            skipped.retain(|step| !step.ends_with("nvidia-smi"));
        }
        assert_eq!(skipped, [""; 0], "{report:#}");
        assert_has(
            &report["steps"].to_string(),
            &[
                "agrees on 8 of 8 GPUs",
                "finds GPUs 1, 7",
                "0 is GPU 1 and 1 is GPU 7",
                "expired/cuda",
            ],
        );
        assert_eq!(report["kernel_version"], node.run("uname -r"));
        assert_eq!(
            report["driver_version"],
            node.run("cat /sys/module/nvidia/version")
        );
        assert!(report["steps"][1]["milliseconds"].is_u64());
        assert_eq!((node.run(SNAPSHOT), node.run(TRACES)), before);
        assert_eq!(node.user("alice").opens(), ALL);
    }

    #[test]
    fn on_a_gated_host_it_passes_skips_a_cuda_that_finds_nothing_and_adds_no_denial() {
        let node = Node::shared();
        let denials = listing(&node, "denials");
        assert_has(
            &node.run("gpu-gate selftest"),
            &[
                "passed expired/nvml finds no GPU",
                "skipped granted/cuda",
                "skipped numbering",
                "0 failed",
            ],
        );
        assert_eq!(listing(&node, "denials"), denials);
    }

    #[test]
    fn a_cuda_that_numbers_its_gpus_in_another_way_fails_it() {
        let node = Node::shared();
        let _reversed = node.write("/run/gpu-sim/cuda-reversed", "");
        let run = node.try_run(&format!("{WITH_CUDA} gpu-gate selftest --json"));
        let report: Value = run.stdout.parse().unwrap();
        assert_eq!(
            (run.status, steps(&report, "failed")),
            (1, vec!["numbering".to_owned()])
        );
    }

    #[test]
    fn it_claims_only_what_it_could_try() {
        let node = Node::shared();
        let verdict = |prefix: &str| {
            node.json(&format!("{prefix} gpu-gate selftest --json"))["verdict"].clone()
        };
        assert_eq!(verdict("setpriv --reuid=daemon"), "filter_not_tested");
        assert_eq!(
            verdict("setpriv --bounding-set=-bpf,-sys_admin"),
            "filter_not_tested"
        );
        {
            let _empty = switch(&node, "information", "empty");
            assert_has(
                &node.try_run("gpu-gate selftest").stdout,
                &["FAILED discovery"],
            );
        }
        {
            let _lost = switch(&node, "lost", "3");
            assert_has(
                &node.try_run("gpu-gate selftest").stdout,
                &["FAILED nvml it does not list GPU 1"],
            );
        }
        let _driver = restore_driver_later(&node);
        simulate(&node, "reload gpus=1");
        let report = node.json(&format!("{WITH_CUDA} gpu-gate selftest --json"));
        assert_eq!(report["verdict"], "confirmed");
        assert!(steps(&report, "skipped").contains(&"numbering".to_owned()));
        simulate(&node, "unload");
        assert_eq!(verdict(""), "nothing_tested");
        assert_has(
            &node.run("gpu-gate selftest"),
            &["0 passed", "Nothing was tested."],
        );
    }

    #[test]
    fn it_cleans_up_whatever_signal_ends_it() {
        let node = Node::shared();
        let before = node.run(TRACES);
        {
            let _hung = crate::hardware::break_nvml(&node, "hang");
            node.run("gpu-gate selftest >/dev/null 2>&1 & until pgrep -P $! -f selftest-look; do sleep 0.1; done
                      until ls -l /proc/$(pgrep -P $! -f selftest-look)/fd | grep nvidiactl; do sleep 0.1; done; kill $!");
            gpu_gate_node::wait_for("root's child to go", || node.run(TRACES) == before);
        }
        for signal in ["INT", "KILL"] {
            // The slow start keeps a process in the scratch cgroup when the signal comes.
            let _off = switch(&node, "persistence", "0");
            let _slow = switch(&node, "start_ms", "0");
            let ended = node.run(&format!(
                "set -m; gpu-gate selftest >/dev/null 2>&1 &
                 scratch=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/gpu-gate-selftest-$!
                 until [[ -d $scratch ]]; do kill -0 $!; sleep 0.05; done
                 echo 60000 >/sys/module/nvidia/parameters/start_ms
                 until grep -q . $scratch/cgroup.procs; do kill -0 $!; sleep 0.05; done
                 kill -{signal} -- -$!; wait $! || echo $?"
            ));
            assert_eq!(ended, if signal == "INT" { "130" } else { "137" });
            gpu_gate_node::wait_for("every trace to go", || node.run(TRACES) == before);
        }
    }
}
