//! NVIDIA's GPUs and MIG slices, from the driver's files in procfs.

use std::path::{Path, PathBuf};

use super::{Card, Discovery, drm_devices, entries, malformed, pci_directory, read_text};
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

fn caps_major(root: &Path) -> Result<Option<u32>> {
    let path = root.join("proc/devices");
    let devices = read_text(&path)?.unwrap_or_default();
    if !devices.starts_with("Character devices") {
        return Err(malformed(&path));
    }
    Ok(devices
        .lines()
        .find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok()))
}

/// One GPU that cannot be read must not cost the others. It stays as it was, unless the driver may
/// have renumbered it since; or else it is listed as unidentified.
pub fn inventory(discovery: &Discovery) -> Result<Inventory> {
    let Discovery { root, last, .. } = discovery;
    let mut inventory = Inventory {
        caps_major: caps_major(root)?,
        ..Inventory::default()
    };
    let mut cards = Vec::new();
    let mut to_read = Vec::new();
    for (name, directory) in entries(&root.join("proc/driver/nvidia/gpus"))? {
        let Some(pci) = PciAddress::parse(&name) else {
            continue;
        };
        let card = discovery.card(pci);
        let path = directory.join("information");
        let lacks_uuid = last.gpu_at(pci).is_some_and(|gpu| gpu.uuid.is_none());
        if !card.is_known || (lacks_uuid && discovery.is_root) {
            to_read.push(path.clone());
        }
        cards.push((card, path));
    }
    let texts = discovery.reader.read(&to_read);

    let mut unreadable = Vec::new();
    for (card, path) in cards {
        let described = match texts.get(&path) {
            Some(text) => parse_information(card.pci, text, &path),
            None if card.is_known => Ok(last.gpu_at(card.pci).cloned()),
            // It has just gone.
            None if !path.exists() => continue,
            None => Err(malformed(&path)),
        };
        match described.and_then(|gpu| add_with_nodes(gpu, root, &mut inventory)) {
            Ok(()) => card.remember_in(&mut inventory),
            Err(error) => {
                tracing::warn!("{error}");
                unreadable.push(card);
            }
        }
    }
    add_unreadable(&unreadable, discovery, &mut inventory)?;
    inventory.gpus.sort_by_key(|gpu| gpu.pci);
    inventory.bindings.sort();
    Ok(inventory)
}

fn add_unreadable(cards: &[Card], discovery: &Discovery, inventory: &mut Inventory) -> Result<()> {
    let is_same = is_same_numbering(&discovery.last, inventory);
    for card in cards {
        match discovery.last.gpu_at(card.pci) {
            Some(known) if is_same && !card.is_rebound => {
                inventory.gpus.push(known.clone());
                if card.is_known {
                    card.remember_in(inventory);
                }
            }
            _ => {
                let nodes = drm_devices(&pci_directory(&discovery.root, card.pci))?;
                inventory.unidentified.push((card.pci, nodes));
            }
        }
    }
    Ok(())
}

fn is_same_numbering(last: &Inventory, now: &Inventory) -> bool {
    let has_moved = |gpu: &Gpu| {
        last.gpus
            .iter()
            .any(|old| (old.pci == gpu.pci) != (old.device == gpu.device))
    };
    last.caps_major == now.caps_major && !now.gpus.iter().any(has_moved)
}

/// The GPU without its DRM nodes and slices. `None` for one that the driver is told to leave alone.
fn parse_information(pci: PciAddress, text: &str, path: &Path) -> Result<Option<Gpu>> {
    let device = Device {
        major: NVIDIA_MAJOR,
        minor: number(text, "Device Minor", path)?,
    };
    // nvidia-smi gives an excluded GPU no index.
    if !is_nvidia_gpu(device) || field(text, "GPU Excluded") == Some("Yes") {
        return Ok(None);
    }
    // Before it knows the UUID, the driver prints question marks or leaves the line out.
    let uuid =
        field(text, "GPU UUID").filter(|uuid| uuid.starts_with("GPU-") && !uuid.contains('?'));
    Ok(Some(Gpu {
        pci,
        uuid: uuid.map(str::to_owned),
        model: field(text, "Model").unwrap_or("unknown").to_owned(),
        device,
        drm: Vec::new(),
        slices: Vec::new(),
    }))
}

/// DRM nodes and slices come and go while the driver stays bound, and their files never block.
fn add_with_nodes(gpu: Option<Gpu>, root: &Path, inventory: &mut Inventory) -> Result<()> {
    let Some(mut gpu) = gpu else {
        return Ok(());
    };
    gpu.drm = drm_devices(&pci_directory(root, gpu.pci))?;
    gpu.slices = match inventory.caps_major {
        Some(major) => slices(root, gpu.device.minor, major)?,
        None => Vec::new(),
    };
    inventory.gpus.push(gpu);
    Ok(())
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
