//! Changing the node's simulated hardware, and probing nodes other than `/dev/nvidiaN`.

use gpu_gate_node::{Guard, Node, Shell, opened};
use serde_json::Value;

use crate::support::{GRES_CONF, SLURM_CONF};

const PARAMETERS: &str = "/sys/module/nvidia/parameters";

/// Runs `gpu-sim ARGUMENTS`, and waits until udev has seen to what followed.
pub fn simulate(node: &Node, arguments: &str) {
    node.run(&format!("gpu-sim {arguments}; udevadm settle"));
}

/// Brings back the usual driver when dropped.
pub fn restore_driver_later(node: &Node) -> Guard<'_> {
    node.defer("gpu-sim reload; udevadm settle")
}

/// Loads `nvidia-drm` or `amdgpu` until the guard is dropped.
pub fn load_module<'a>(node: &'a Node, name: &str) -> Guard<'a> {
    node.change(
        &format!("modprobe {name}; udevadm settle"),
        &format!("rmmod {name}; udevadm settle"),
    )
}

/// Has the stand-in NVML act out a `mismatch` or a `hang`. A reload of the driver ends that.
pub fn break_nvml<'a>(node: &'a Node, fault: &str) -> Guard<'a> {
    node.change(
        &format!("gpu-sim nvml stand-in; echo {fault} >/run/gpu-sim/nvml"),
        "rm /run/gpu-sim/nvml; gpu-sim nvml default",
    )
}

/// Sets one of the simulated driver's switches until the guard is dropped.
pub fn switch<'a>(node: &'a Node, name: &str, value: &str) -> Guard<'a> {
    let before = parameter(node, name);
    let path = format!("{PARAMETERS}/{name}");
    node.change(
        &format!("echo {value} >{path}"),
        &format!("echo {before} >{path}"),
    )
}

pub fn parameter(node: &Node, name: &str) -> String {
    node.run(&format!("cat {PARAMETERS}/{name}"))
}

/// Ends the child that asks NVML, and drops its last answer, which would outlast the test.
pub fn forget_nvml_later(node: &Node) -> Guard<'_> {
    node.defer("pkill -KILL -x gpu-gate-nvml || true; flock /run/gpu-gate/nvml.lock rm -f /run/gpu-gate/nvml.json")
}

/// Runs Slurm with these `count` GPUs until the guards are dropped.
pub fn give_slurm<'a>(node: &'a Node, gres_conf: &str, count: u32) -> [Guard<'a>; 3] {
    let restart = node.restart_slurm_later();
    let gres = node.write(GRES_CONF, &format!("{gres_conf}\n"));
    let conf = node.edit(SLURM_CONF, &format!("s/Gres=gpu:8/Gres=gpu:{count}/"));
    node.restart_slurm();
    [conf, gres, restart]
}

/// The file names of those `paths` that open. Any error but the filter's panics.
#[track_caller]
pub fn reachable(shell: &mut Shell, paths: &str) -> Vec<String> {
    let report = shell.run(&format!("gpu-probe {paths}"));
    opened(&report);
    let open = report
        .lines()
        .filter_map(|line| line.strip_suffix(": open")?.rsplit('/').next());
    open.map(Into::into).collect()
}

pub fn status(node: &Node) -> Value {
    node.json("gpu-gate status --json")
}

pub fn gpus_in(status: &Value) -> &[Value] {
    status["gpus"].as_array().expect("status lists the GPUs")
}

pub fn notes(node: &Node) -> String {
    status(node)["notes"].to_string()
}
