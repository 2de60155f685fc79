//! AMD's GPUs, from sysfs. ROCm asks the device cgroup about each GPU's render node, so gating
//! the DRM nodes gates compute too, and `/dev/kfd` can stay open.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Card, Discovery, drm_devices, drm_nodes, entries, pci_directory, read_text};
use crate::error::Result;
use crate::policy::inventory::{Device, Gpu, Inventory, PciAddress};
use crate::policy::rights::LAST_RENDER_MINOR;

/// Adds them in PCI order.
pub fn add_gpus(discovery: &Discovery, inventory: &mut Inventory) -> Result<()> {
    let mut cards = Vec::new();
    let mut to_read = Vec::new();
    for (name, _) in entries(&discovery.root.join("sys/bus/pci/drivers/amdgpu"))? {
        if let Some(pci) = PciAddress::parse(&name) {
            let card = discovery.card(pci);
            if !card.is_known {
                to_read.extend(attributes(&discovery.root, pci));
            }
            cards.push(card);
        }
    }
    cards.sort_by_key(|card| card.pci);
    let texts = discovery.reader.read(&to_read);
    for card in &cards {
        add_gpu(card, &texts, discovery, inventory)?;
    }
    add_partitions(discovery, inventory)
}

fn attributes(root: &Path, pci: PciAddress) -> [PathBuf; 2] {
    ["unique_id", "product_name"].map(|name| pci_directory(root, pci).join(name))
}

/// Adds nothing while the card has no render node.
fn add_gpu(
    card: &Card,
    texts: &BTreeMap<PathBuf, String>,
    discovery: &Discovery,
    inventory: &mut Inventory,
) -> Result<()> {
    let nodes = drm_nodes(&pci_directory(&discovery.root, card.pci))?;
    let render = nodes
        .iter()
        .find(|(name, node)| name.starts_with("renderD") && node.minor <= LAST_RENDER_MINOR);
    let Some((_, device)) = render else {
        return Ok(());
    };
    let [id, name] = attributes(&discovery.root, card.pci);
    let value = |path| Some(texts.get(path)?.trim()).filter(|value| !value.is_empty());
    // The driver makes those files after the nodes, and a card that is asleep or being reset may
    // refuse to give them. Many cards have no id at all.
    let last = discovery.last.gpu_at(card.pci);
    let uuid = match value(&id) {
        Some(id) => Some(format!("GPU-{id}")),
        None => last.and_then(|last| last.uuid.clone()),
    };
    let model = value(&name).or(last.map(|last| last.model.as_str()));
    if card.is_known || value(&id).is_some() {
        card.remember_in(inventory);
    }
    inventory.gpus.push(Gpu {
        pci: card.pci,
        uuid,
        model: model.unwrap_or("AMD GPU").to_owned(),
        device: *device,
        drm: nodes.iter().map(|(_, node)| *node).collect(),
        slices: Vec::new(),
    });
    Ok(())
}

/// A card that can be split has DRM nodes for its further partitions, under platform devices that
/// do not name it. Each goes with its card, or to nobody while the card does not use it.
fn add_partitions(discovery: &Discovery, inventory: &mut Inventory) -> Result<()> {
    let mut partitions = Vec::new();
    for (name, directory) in entries(&discovery.root.join("sys/devices/platform"))? {
        if name.starts_with("amdgpu_xcp") {
            partitions.push(drm_devices(&directory)?);
        }
    }
    if partitions.is_empty() {
        return Ok(());
    }
    let cards = cards_by_render_minor(discovery)?;
    for nodes in partitions {
        let pci = nodes.iter().find_map(|node| cards.get(&node.minor));
        match inventory.gpus.iter_mut().find(|gpu| Some(&gpu.pci) == pci) {
            Some(gpu) => gpu.drm.extend(nodes),
            None => inventory.unused_partitions.extend(nodes),
        }
    }
    Ok(())
}

/// From the topology of ROCm's kernel driver.
fn cards_by_render_minor(discovery: &Discovery) -> Result<BTreeMap<u32, PciAddress>> {
    let mut cards = BTreeMap::new();
    // The driver shows a partition only to those who may open it, and asking would be a denial.
    let mut is_complete = discovery.is_root;
    if discovery.is_root {
        for (_, directory) in entries(&discovery.root.join("sys/class/kfd/kfd/topology/nodes"))? {
            match read_text(&directory.join("properties")) {
                Ok(text) => cards.extend(parse_properties(&text.unwrap_or_default())),
                Err(_) => is_complete = false,
            }
        }
    }
    if !is_complete {
        for gpu in &discovery.last.gpus {
            if !discovery.card(gpu.pci).is_rebound {
                for Device { minor, .. } in &gpu.drm {
                    cards.entry(*minor).or_insert(gpu.pci);
                }
            }
        }
    }
    Ok(cards)
}

fn parse_properties(text: &str) -> Option<(u32, PciAddress)> {
    let number = |key: &str| -> Option<u32> {
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        value?.trim().parse().ok()
    };
    // The partition's number stands where the PCI function would.
    let location = number("location_id")?;
    let (bus, slot) = ((location >> 8) & 0xff, (location >> 3) & 0x1f);
    let pci = PciAddress::parse(&format!("{:x}:{bus:x}:{slot:x}.0", number("domain")?))?;
    Some((number("drm_render_minor")?, pci))
}
