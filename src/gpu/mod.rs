//! Finding the GPUs, and asking NVIDIA's libraries about them. [`Discovery`] reads procfs and sysfs
//! only, and opens no device.

mod amd;
pub mod cuda;
mod driver_files;
mod nvidia;
pub mod nvml;

use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use self::driver_files::Reader;
use crate::error::{Cannot, Error, Result};
use crate::host;
use crate::policy::inventory::{Device, Inventory, PciAddress};
use crate::store::Store;

#[derive(Clone)]
pub struct Discovery<'a> {
    /// `/`, or a directory that stands in for it.
    root: PathBuf,
    with_amd: bool,
    /// What was found last time. The driver is asked only about the cards that are new since then.
    last: Inventory,
    /// Nobody else can store what they find or remember that the driver hangs, so others make do
    /// with what was found last time.
    is_root: bool,
    reader: Reader<'a>,
}

impl<'a> Discovery<'a> {
    /// With no `store`, it writes nothing even if the driver hangs.
    pub fn of_host(with_amd: bool, last: Inventory, store: Option<&'a Store>) -> Self {
        Self {
            root: "/".into(),
            with_amd,
            last,
            is_root: host::is_root(),
            reader: Reader {
                timeout: driver_files::TIMEOUT,
                store,
            },
        }
    }

    /// Only a file that is not there means that something is absent. MIG slices have no UUID yet.
    pub fn run(&self) -> Result<Inventory> {
        let mut inventory = nvidia::inventory(self)?;
        if self.with_amd {
            amd::add_gpus(self, &mut inventory)?;
        }
        Ok(inventory)
    }

    /// Call this before reading the card's files, so that an old answer never gets a new binding.
    fn card(&self, pci: PciAddress) -> Card {
        // The kernel makes this link at each bind, and does not reuse its inode number.
        let link = fs::symlink_metadata(pci_directory(&self.root, pci).join("driver"));
        let binding = link.ok().map(|link| link.ino());
        let both = binding.zip(self.last.binding_at(pci));
        Card {
            pci,
            binding,
            is_known: both.is_some_and(|(now, before)| now == before),
            is_rebound: both.is_some_and(|(now, before)| now != before),
        }
    }
}

struct Card {
    pci: PciAddress,
    binding: Option<u64>,
    /// What its driver said last time still holds.
    is_known: bool,
    /// What its driver said last time no longer holds.
    is_rebound: bool,
}

impl Card {
    fn remember_in(&self, inventory: &mut Inventory) {
        if let Some(binding) = self.binding {
            inventory.bindings.push((self.pci, binding));
        }
    }
}

/// The character device that a path leads to, through any links.
pub fn device_at(path: impl AsRef<Path>) -> Option<Device> {
    let number = fs::metadata(path)
        .ok()
        .filter(|file| file.file_type().is_char_device())?
        .rdev();
    Some(Device {
        major: rustix::fs::major(number),
        minor: rustix::fs::minor(number),
    })
}

fn unless_absent<T>(path: &Path, read: io::Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other
            .map(Some)
            .cannot(|| format!("read {}", path.display())),
    }
}

fn read_text(path: &Path) -> Result<Option<String>> {
    unless_absent(path, host::read_lossy(path))
}

fn malformed(path: &Path) -> Error {
    Error::failed(format!("{} is empty or cut short", path.display()))
}

/// The names and paths of a directory's entries, by name.
fn entries(directory: &Path) -> Result<Vec<(String, PathBuf)>> {
    let listed = fs::read_dir(directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = Vec::new();
    for entry in unless_absent(directory, listed)?.unwrap_or_default() {
        entries.push((
            entry.file_name().to_string_lossy().into_owned(),
            entry.path(),
        ));
    }
    entries.sort();
    Ok(entries)
}

fn pci_directory(root: &Path, pci: PciAddress) -> PathBuf {
    root.join(format!("sys/bus/pci/devices/{pci}"))
}

/// The DRM nodes of the device with this directory in sysfs, each with its name.
fn drm_nodes(device: &Path) -> Result<Vec<(String, Device)>> {
    let mut nodes = Vec::new();
    for (name, directory) in entries(&device.join("drm"))? {
        let path = directory.join("dev");
        if let Some(number) = read_text(&path)? {
            nodes.push((name, parse_device(&number).ok_or_else(|| malformed(&path))?));
        }
    }
    Ok(nodes)
}

fn drm_devices(device: &Path) -> Result<Vec<Device>> {
    Ok(drm_nodes(device)?
        .into_iter()
        .map(|(_, node)| node)
        .collect())
}

fn parse_device(text: &str) -> Option<Device> {
    let (major, minor) = text.trim().split_once(':')?;
    Some(Device {
        major: major.parse().ok()?,
        minor: minor.parse().ok()?,
    })
}

#[cfg(test)]
mod tests;
