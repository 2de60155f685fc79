//! NVIDIA's own nvidia-smi and NVML, over the simulated driver.

use gpu_gate_node::{Node, Shell};
use serde_json::{Value, json};

use crate::hardware::{gpus_in, restore_driver_later, status, switch};
use crate::support::*;

/// The minors that both of nvidia-smi's listings show, in its order.
#[track_caller]
fn listed(shell: &mut Shell, uuids: &[String]) -> Vec<u32> {
    let [short, long] = ["nvidia-smi -L", "nvidia-smi -q | grep UUID || true"].map(|command| {
        let printed = shell.run(command);
        let minor = |line: &str| uuids.iter().position(|uuid| line.contains(uuid));
        printed
            .lines()
            .filter_map(minor)
            .map(|minor| minor as u32)
            .collect::<Vec<_>>()
    });
    assert_eq!(short, long);
    short
}

fn denials(node: &Node) -> (Value, Vec<Value>) {
    (
        status(node)["denials_total"].clone(),
        listing(node, "denials"),
    )
}

#[test]
fn nvidia_smi_lists_only_what_its_caller_holds_and_a_holders_adds_no_denial() {
    let node = Node::shared();
    if !node.has_nvidia_software() {
        return;
    }
    let uuids = uuids(&node);
    let mut alice = node.user("alice").shell();
    let at_first = denials(&node);
    assert_eq!(alice.run("nvidia-smi -L"), "No devices found.");
    let refused = denials(&node);
    assert!(refused.0 != at_first.0 && refused.1 != at_first.1);

    let _grant = node.grant("alice", "4", "1h");
    assert_eq!(listed(&mut alice, &uuids), [6]);
    assert_has(&alice.run("nvidia-smi -L"), &["GPU 0: "]);
    if node.has_slurm() {
        let mut job = node.user("bob").srun("--gres=gpu:2").shell();
        assert_eq!(listed(&mut job, &uuids), [0, 1]);
    }
    assert_eq!(denials(&node), refused);
    assert!(status(&node)["holder_denials_total"].as_u64() > Some(0));
}

mod long {
    use super::*;

    #[test]
    fn nvidia_smi_lists_every_gpu_before_setup_and_none_after_it() {
        let node = installed_only();
        if !node.has_nvidia_software() {
            return;
        }
        let uuids = uuids(&node);
        let mut alice = node.user("alice").shell();
        assert_eq!(listed(&mut alice, &uuids), PCI_ORDER);
        node.gate();
        assert_eq!(listed(&mut alice, &uuids), [0; 0]);
    }

    #[test]
    fn the_daemon_gets_names_figures_and_processes_from_nvml_though_no_node_has_been_made() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _kill = node.defer("pkill -x gpu-probe; while pgrep -x gpu-probe; do sleep 0.1; done");
        let daemons_status = || {
            node.json(
                "busctl -j call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1 StatusJson",
            )["data"][0]
                .as_str()
                .unwrap()
                .parse::<Value>()
                .unwrap()
        };
        node.run("gpu-sim reload uuids=omitted; gpu-sim remove-nodes; udevadm settle; gpu-sim usage 3 40 2048");
        let second = gpus_in(&daemons_status())[1].clone();
        assert_eq!(
            [
                &second["uuid"],
                &second["load_percent"],
                &second["memory_used_bytes"]
            ],
            [&json!(uuids(&node)[3]), &json!(40), &json!(2048_u64 << 20)]
        );

        // The nodes are there now, so this time NVML runs inside the sandbox.
        let pid = start_probe(
            &mut node.user("root").shell(),
            "--compute /dev/nvidia3 /dev/nvidia2",
        );
        let now = daemons_status();
        for (gpu, open_only) in gpus_in(&now).iter().zip([true, false]) {
            let process = &gpu["processes"][0];
            assert_eq!(
                (process["pid"].to_string(), &process["open_only"]),
                (pid.clone(), &open_only.into())
            );
        }
    }

    #[test]
    fn a_slice_gets_its_name_though_its_nodes_have_not_been_made() {
        let node = Node::shared();
        let _slices = node.change("gpu-sim mig 1:1:0; rm -r /dev/nvidia-caps", "gpu-sim mig");
        let uuid = node.run("cat /run/gpu-sim/slices/1:1:0");
        assert_has(&node.run("gpu-gate status"), &[&uuid]);
    }

    #[test]
    fn the_stand_in_for_nvml_answers_as_the_real_one_does() {
        let node = Node::shared();
        if !node.has_nvidia_software() {
            return;
        }
        let _library = node.defer("gpu-sim nvml default");
        let answer_of_both = |prefix: &str| {
            let [real, ours] = ["real", "stand-in"].map(|library| {
                node.json(&format!("gpu-sim nvml {library}; {prefix} gpu-gate nvml"))
            });
            assert_eq!(real, ours, "for `{prefix}`");
            real["Ok"].as_array().cloned()
        };
        let count = |prefix| answer_of_both(prefix).map(|readings| readings.len());
        let _usage = node.change("gpu-sim usage 2 97 40960", "gpu-sim usage");
        let _kill = node.defer("pkill -x gpu-probe");
        let mut root = node.user("root").shell();
        let computes = start_probe(&mut root, "--compute /dev/nvidia2 /dev/nvidia3");
        let draws = start_probe(&mut root, "--graphics /dev/nvidia2");
        let readings = answer_of_both("").unwrap();
        assert_eq!(
            readings[0]["contexts"],
            json!({ computes: "Compute", draws: "Graphics" })
        );
        assert_eq!(
            (&readings[0]["load_percent"], &readings[1]["contexts"]),
            (&97.into(), &json!({}))
        );

        let _grant = node.grant("alice", "0,5", "1h");
        assert_eq!(count("setpriv --reuid=alice"), Some(2));
        assert_eq!(count("setpriv --reuid=bob"), Some(0));
        let _off = switch(&node, "persistence", "0");
        let _lost = switch(&node, "lost", "6");
        assert_eq!(count(""), Some(7));
        let no_nodes =
            "unshare -m sh -c 'mount -t tmpfs dev /dev; exec \"$@\"' sh setpriv --reuid=alice";
        assert_eq!(count(no_nodes), None);
    }

    #[test]
    fn status_warns_that_nvidia_smis_indexes_shift_when_a_gpu_does_not_start() {
        let node = Node::shared();
        let _lost = switch(&node, "lost", "3");
        assert_has(
            &node.run("gpu-gate status"),
            &["cannot reach GPU 1", "its indexes differ from these"],
        );
        if node.has_nvidia_software() {
            assert_has(
                &node.run("nvidia-smi -L"),
                &[&format!("GPU 1: Simulated GPU (UUID: {})", uuids(&node)[0])],
            );
        }
    }
}
