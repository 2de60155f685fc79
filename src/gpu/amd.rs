//! AMD's GPUs, from sysfs. ROCm asks the device cgroup about each GPU's render node, so gating
//! the DRM nodes gates compute too, and `/dev/kfd` can stay open.

use std::path::Path;

use super::{drm_nodes, entries, pci_directory, read_text};
use crate::error::Result;
use crate::policy::inventory::{Gpu, Inventory, PciAddress};
use crate::policy::rights::LAST_RENDER_MINOR;

/// In PCI order.
pub fn gpus(root: &Path, last: Option<&Inventory>) -> Result<Vec<Gpu>> {
    let mut gpus = Vec::new();
    for (name, _) in entries(&root.join("sys/bus/pci/drivers/amdgpu"))? {
        if let Some(pci) = PciAddress::parse(&name) {
            gpus.extend(gpu(root, pci, last)?);
        }
    }
    gpus.sort_by_key(|gpu| gpu.pci);
    Ok(gpus)
}

/// `None` while it has no render node.
fn gpu(root: &Path, pci: PciAddress, last: Option<&Inventory>) -> Result<Option<Gpu>> {
    let nodes = drm_nodes(root, pci)?;
    let render = nodes
        .iter()
        .find(|(name, node)| name.starts_with("renderD") && node.minor <= LAST_RENDER_MINOR);
    let Some((_, device)) = render else {
        return Ok(None);
    };
    // A card that is asleep or being reset may refuse to give these.
    let uuid = match attribute(root, pci, "unique_id") {
        Ok(id) => id.map(|id| format!("GPU-{id}")),
        Err(_) => last.and_then(|last| last.gpu_at(pci)?.uuid.clone()),
    };
    let model = attribute(root, pci, "product_name").unwrap_or(None);
    Ok(Some(Gpu {
        pci,
        uuid,
        model: model.unwrap_or_else(|| "AMD GPU".to_owned()),
        device: *device,
        drm: nodes.iter().map(|(_, node)| *node).collect(),
        slices: Vec::new(),
    }))
}

fn attribute(root: &Path, pci: PciAddress, name: &str) -> Result<Option<String>> {
    let value = read_text(&pci_directory(root, pci).join(name))?.unwrap_or_default();
    Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty()))
}
