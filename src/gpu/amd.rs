//! AMD's GPUs, from sysfs. ROCm asks the device cgroup about each GPU's render node, so gating
//! the DRM nodes gates compute too, and `/dev/kfd` can stay open.

use std::fs;
use std::path::Path;

use super::{drm_nodes, entries, pci_directory};
use crate::policy::inventory::{Gpu, PciAddress};
use crate::policy::rights::LAST_RENDER_MINOR;

/// In PCI order.
pub fn gpus(root: &Path) -> Vec<Gpu> {
    let read = |pci| {
        let attribute = |name| {
            let value = fs::read_to_string(pci_directory(root, pci).join(name)).ok()?;
            Some(value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let nodes = drm_nodes(root, pci);
        let (_, device) = nodes
            .iter()
            .find(|(name, node)| name.starts_with("renderD") && node.minor <= LAST_RENDER_MINOR)?;
        Some(Gpu {
            pci,
            uuid: attribute("unique_id").map(|id| format!("GPU-{id}")),
            model: attribute("product_name").unwrap_or_else(|| "AMD GPU".to_owned()),
            device: *device,
            drm: nodes.iter().map(|(_, node)| *node).collect(),
            slices: Vec::new(),
        })
    };
    let bound = entries(root.join("sys/bus/pci/drivers/amdgpu"))
        .filter_map(|(name, _)| PciAddress::parse(&name));
    let mut gpus: Vec<Gpu> = bound.filter_map(read).collect();
    gpus.sort_by_key(|gpu| gpu.pci);
    gpus
}
