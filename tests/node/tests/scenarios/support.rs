//! What several subjects' scenarios share.

use gpu_gate_node::{Guard, Node, opened};
use serde_json::Value;

pub const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
pub const GRES_CONF: &str = "/etc/slurm/gres.conf";
pub const CONFIG: &str = "/etc/gpu-gate/config.toml";

/// Prints what a process can open, and the GPUs that CUDA would look for.
pub const REPORT: &str = "gpu-probe; echo visible=$CUDA_VISIBLE_DEVICES";

pub fn without_pam_systemd(node: &Node) -> Guard<'_> {
    node.edit("/etc/pam.d/common-session", "/pam_systemd.so/d")
}

/// The array that `gpu-gate NAME --json` prints.
#[track_caller]
pub fn listing(node: &Node, name: &str) -> Vec<Value> {
    let listing = node.json(&format!("gpu-gate {name} --json"));
    listing.as_array().expect("a listing is an array").clone()
}

/// The driver's UUID for each GPU, in the order of their minors.
pub fn uuids(node: &Node) -> Vec<String> {
    let sorted = node.run(
        "awk '/^GPU UUID/ { uuid = $3 } /^Device Minor/ { print $3, uuid }' \
         /proc/driver/nvidia/gpus/*/information | sort -n",
    );
    let uuids = sorted.lines().filter_map(|line| line.split_once(' '));
    uuids.map(|(_, uuid)| uuid.into()).collect()
}

/// The minors that a [`REPORT`] opened, once it is sure that CUDA would find just those.
#[track_caller]
pub fn opened_and_visible(report: &str, uuids: &[String]) -> Vec<u32> {
    let minors = opened(report);
    let (_, visible) = report.split_once("visible=").expect("a whole report");
    let mut visible: Vec<_> = visible.trim().split(',').collect();
    visible.sort_unstable();
    let mut expected: Vec<_> = minors.iter().map(|&m| &uuids[m as usize]).collect();
    expected.sort_unstable();
    assert_eq!(visible, expected, "in:\n{report}");
    minors
}
