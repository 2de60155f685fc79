//! NVIDIA's GPUs and MIG slices, from the driver's files in procfs.

use std::path::{Path, PathBuf};

use super::{drm_nodes, entries, malformed, read_text};
use crate::error::Result;
use crate::policy::inventory::{
    Device, Gpu, Instance, Inventory, MigSlice, NVIDIA_MAJOR, PciAddress,
};
use crate::policy::rights::is_nvidia_gpu;

fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

fn number(text: &str, key: &str, path: &Path) -> Result<u32> {
    field(text, key)
        .and_then(|value| value.parse().ok())
        .ok_or_else(|| malformed(path))
}

pub fn caps_major(root: &Path) -> Result<Option<u32>> {
    let path = root.join("proc/devices");
    let devices = read_text(&path)?.unwrap_or_default();
    if !devices.starts_with("Character devices") {
        return Err(malformed(&path));
    }
    Ok(devices
        .lines()
        .find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok()))
}

/// One GPU that cannot be read must not cost the others. It stays as it is in `last`, unless the
/// driver has renumbered the GPUs since; or else it is listed as unidentified.
pub fn inventory(root: &Path, last: Option<&Inventory>) -> Result<Inventory> {
    let mut inventory = Inventory {
        caps_major: caps_major(root)?,
        ..Inventory::default()
    };
    let mut unreadable = Vec::new();
    for (name, directory) in entries(&root.join("proc/driver/nvidia/gpus"))? {
        let Some(pci) = PciAddress::parse(&name) else {
            continue;
        };
        match gpu(root, pci, &directory, inventory.caps_major) {
            Ok(gpu) => inventory.gpus.extend(gpu),
            Err(error) => {
                tracing::warn!("{error}");
                unreadable.push(pci);
            }
        }
    }
    let last = last.filter(|last| is_same_numbering(last, &inventory));
    for pci in unreadable {
        if let Some(known) = last.and_then(|last| last.gpu_at(pci)) {
            inventory.gpus.push(known.clone());
        } else {
            let nodes = drm_nodes(root, pci)?.into_iter().map(|(_, node)| node);
            inventory.unidentified.push((pci, nodes.collect()));
        }
    }
    inventory.gpus.sort_by_key(|gpu| gpu.pci);
    Ok(inventory)
}

fn is_same_numbering(last: &Inventory, now: &Inventory) -> bool {
    let has_moved = |gpu: &Gpu| {
        last.gpus
            .iter()
            .any(|old| (old.pci == gpu.pci) != (old.device == gpu.device))
    };
    last.caps_major == now.caps_major && !now.gpus.iter().any(has_moved)
}

/// `None` for one that has just gone, or that the driver is told to leave alone.
fn gpu(
    root: &Path,
    pci: PciAddress,
    directory: &Path,
    caps_major: Option<u32>,
) -> Result<Option<Gpu>> {
    let path = directory.join("information");
    let Some(text) = read_text(&path)? else {
        return Ok(None);
    };
    let device = Device {
        major: NVIDIA_MAJOR,
        minor: number(&text, "Device Minor", &path)?,
    };
    // nvidia-smi gives an excluded GPU no index.
    if !is_nvidia_gpu(device) || field(&text, "GPU Excluded") == Some("Yes") {
        return Ok(None);
    }
    // Before it knows the UUID, the driver prints question marks or leaves the line out.
    let uuid =
        field(&text, "GPU UUID").filter(|uuid| uuid.starts_with("GPU-") && !uuid.contains('?'));
    Ok(Some(Gpu {
        pci,
        uuid: uuid.map(str::to_owned),
        model: field(&text, "Model").unwrap_or("unknown").to_owned(),
        device,
        drm: drm_nodes(root, pci)?
            .into_iter()
            .map(|(_, node)| node)
            .collect(),
        slices: match caps_major {
            Some(major) => slices(root, device.minor, major)?,
            None => Vec::new(),
        },
    }))
}

fn slices(root: &Path, gpu_minor: u32, major: u32) -> Result<Vec<MigSlice>> {
    let top = root.join(format!(
        "proc/driver/nvidia/capabilities/gpu{gpu_minor}/mig"
    ));
    let mut slices = Vec::new();
    for (gi, gi_cap, directory) in instances(&top, "gi", major)? {
        for (ci, ci_cap, _) in instances(&directory, "ci", major)? {
            slices.push(MigSlice {
                instance: Instance { gi, ci },
                uuid: None,
                caps: [gi_cap, ci_cap],
            });
        }
    }
    slices.sort_by_key(|slice| slice.instance);
    Ok(slices)
}

/// Each `giN` or `ciN` below a directory: its number, its capability node and its own directory.
fn instances(parent: &Path, prefix: &str, major: u32) -> Result<Vec<(u32, Device, PathBuf)>> {
    let mut instances = Vec::new();
    for (name, directory) in entries(parent)? {
        let Some(id) = name.strip_prefix(prefix).and_then(|id| id.parse().ok()) else {
            continue;
        };
        let path = directory.join("access");
        if let Some(text) = read_text(&path)? {
            let minor = number(&text, "DeviceFileMinor", &path)?;
            instances.push((id, Device { major, minor }, directory));
        }
    }
    Ok(instances)
}
