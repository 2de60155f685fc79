//! Finding the GPUs. This reads procfs and sysfs only, and opens no device.

mod amd;
mod nvidia;
pub mod nvml;

use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, io, thread};

use crate::error::{Cannot, Error, Result};
use crate::policy::inventory::{Device, Inventory, PciAddress};

/// NVIDIA's files in procfs call into the driver, which may hang.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Discovery {
    /// `/`, or a directory that stands in for it.
    pub root: PathBuf,
    pub with_amd: bool,
    /// What was found last time. A GPU whose files cannot be read now stays as it was.
    pub last: Option<Inventory>,
}

impl Discovery {
    pub fn of_host(with_amd: bool, last: Option<Inventory>) -> Self {
        Self {
            root: "/".into(),
            with_amd,
            last,
        }
    }

    /// Only a file that is not there means that something is absent. MIG slices have no UUID yet.
    pub fn run(self) -> Result<Inventory> {
        static STUCK_THREADS: AtomicUsize = AtomicUsize::new(0);
        self.run_within(TIMEOUT, &STUCK_THREADS)
    }

    fn run_within(
        self,
        timeout: Duration,
        stuck_threads: &'static AtomicUsize,
    ) -> Result<Inventory> {
        let hung = || Error::failed("the GPU driver does not answer").fix("see the kernel's log");
        if stuck_threads.load(Ordering::SeqCst) > 0 {
            return Err(hung());
        }
        let (sender, receiver) = mpsc::channel();
        let reader = thread::Builder::new()
            .spawn(move || sender.send(self.read()))
            .cannot(|| "start a thread")?;
        if let Ok(found) = receiver.recv_timeout(timeout) {
            return found;
        }
        stuck_threads.fetch_add(1, Ordering::SeqCst);
        thread::spawn(move || {
            let _ = reader.join();
            stuck_threads.fetch_sub(1, Ordering::SeqCst);
        });
        Err(hung())
    }

    fn read(&self) -> Result<Inventory> {
        let mut inventory = nvidia::inventory(&self.root, self.last.as_ref())?;
        if self.with_amd {
            inventory
                .gpus
                .extend(amd::gpus(&self.root, self.last.as_ref())?);
        }
        Ok(inventory)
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
    unless_absent(path, crate::host::read_lossy(path))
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

/// A card's own DRM nodes, each with its name.
fn drm_nodes(root: &Path, pci: PciAddress) -> Result<Vec<(String, Device)>> {
    let mut nodes = Vec::new();
    for (name, directory) in entries(&pci_directory(root, pci).join("drm"))? {
        let path = directory.join("dev");
        if let Some(number) = read_text(&path)? {
            nodes.push((name, parse_device(&number).ok_or_else(|| malformed(&path))?));
        }
    }
    Ok(nodes)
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
