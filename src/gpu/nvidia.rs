//! NVIDIA's GPUs and MIG slices, from the driver's files in procfs.

use std::fs;
use std::path::Path;

use super::{drm_nodes, entries};
use crate::policy::inventory::{Device, Gpu, Instance, MigSlice, NVIDIA_MAJOR, PciAddress};
use crate::policy::rights::is_nvidia_gpu;

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

pub fn caps_major(root: &Path) -> Option<u32> {
    let devices = fs::read_to_string(root.join("proc/devices")).ok()?;
    devices
        .lines()
        .find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok())
}

/// In PCI order.
pub fn gpus(root: &Path, caps_major: Option<u32>) -> Vec<Gpu> {
    let read = |(name, directory): (String, std::path::PathBuf)| {
        let pci = PciAddress::parse(&name)?;
        let text = fs::read_to_string(directory.join("information")).ok()?;
        let device = Device {
            major: NVIDIA_MAJOR,
            minor: field(&text, "Device Minor")?.parse().ok()?,
        };
        // nvidia-smi gives an excluded GPU no index.
        (is_nvidia_gpu(device) && field(&text, "GPU Excluded") != Some("Yes")).then(|| Gpu {
            pci,
            // Before it knows the UUID, the driver prints question marks or leaves the line out.
            uuid: field(&text, "GPU UUID")
                .filter(|uuid| uuid.starts_with("GPU-") && !uuid.contains('?'))
                .map(str::to_owned),
            model: field(&text, "Model").unwrap_or("unknown").to_owned(),
            device,
            drm: drm_nodes(root, pci)
                .into_iter()
                .map(|(_, node)| node)
                .collect(),
            slices: caps_major
                .map(|major| slices(root, device.minor, major))
                .unwrap_or_default(),
        })
    };
    let mut gpus: Vec<Gpu> = entries(root.join("proc/driver/nvidia/gpus"))
        .filter_map(read)
        .collect();
    gpus.sort_by_key(|gpu| gpu.pci);
    gpus
}

fn slices(root: &Path, gpu_minor: u32, major: u32) -> Vec<MigSlice> {
    // Each `giN` or `ciN` below a directory, with its capability node.
    let instances = |directory, prefix: &'static str| {
        entries(directory).filter_map(move |(name, path)| {
            let number: u32 = name.strip_prefix(prefix)?.parse().ok()?;
            let minor = field(
                &fs::read_to_string(path.join("access")).ok()?,
                "DeviceFileMinor",
            )?
            .parse()
            .ok()?;
            Some((number, Device { major, minor }, path))
        })
    };
    let mut slices = Vec::new();
    for (gi, gi_cap, path) in instances(
        root.join(format!(
            "proc/driver/nvidia/capabilities/gpu{gpu_minor}/mig"
        )),
        "gi",
    ) {
        for (ci, ci_cap, _) in instances(path, "ci") {
            slices.push(MigSlice {
                instance: Instance { gi, ci },
                uuid: None,
                caps: [gi_cap, ci_cap],
            });
        }
    }
    slices.sort_by_key(|slice| slice.instance);
    slices
}
