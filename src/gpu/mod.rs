//! Finding the GPUs. This reads procfs and sysfs only, and opens no device.

mod amd;
mod nvidia;
pub mod nvml;

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::policy::config::Config;
use crate::policy::inventory::{Device, Inventory, PciAddress};

pub fn discover(config: &Config) -> Inventory {
    let mut inventory = discover_under(Path::new("/"), config);
    nvml::name_slices(&mut inventory);
    inventory
}

fn discover_under(root: &Path, config: &Config) -> Inventory {
    let caps_major = nvidia::caps_major(root);
    let mut gpus = nvidia::gpus(root, caps_major);
    if config.gate_amd_gpus {
        gpus.extend(amd::gpus(root));
    }
    Inventory { gpus, caps_major }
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

/// The names and paths of a directory's entries, in no order.
fn entries(directory: PathBuf) -> impl Iterator<Item = (String, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| {
        (
            entry.file_name().to_string_lossy().into_owned(),
            entry.path(),
        )
    })
}

fn pci_directory(root: &Path, pci: PciAddress) -> PathBuf {
    root.join(format!("sys/bus/pci/devices/{pci}"))
}

/// A card's own DRM nodes, each with its name.
fn drm_nodes(root: &Path, pci: PciAddress) -> Vec<(String, Device)> {
    let node = |(name, path): (String, PathBuf)| {
        let number = fs::read_to_string(path.join("dev")).ok()?;
        let (major, minor) = number.trim().split_once(':')?;
        Some((
            name,
            Device {
                major: major.parse().ok()?,
                minor: minor.parse().ok()?,
            },
        ))
    };
    let mut nodes: Vec<_> = entries(pci_directory(root, pci).join("drm"))
        .filter_map(node)
        .collect();
    nodes.sort();
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::inventory::Instance;

    fn host(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        root
    }

    #[test]
    fn nvidia_gpus_come_in_pci_order_with_their_nodes_and_slices() {
        let root = host(&[
            (
                "proc/devices",
                "Character devices:\n195 nvidia\n195 nvidiactl\n239 nvidia-caps-imex-channels\n240 nvidia-caps\n",
            ),
            (
                "proc/driver/nvidia/gpus/0000:af:00.0/information",
                "Model: \t\t L40\nGPU UUID: \t GPU-????????-????\nDevice Minor: \t 0\n",
            ),
            (
                "proc/driver/nvidia/gpus/0000:3b:00.0/information",
                "Model: \t\t A100\nGPU UUID: \t GPU-7c1e\nDevice Minor: \t 2\n",
            ),
            (
                "proc/driver/nvidia/gpus/0000:01:00.0/information",
                "Model: \t\t T4\nDevice Minor: \t 1\nGPU Excluded:\t Yes\n",
            ),
            (
                "proc/driver/nvidia/capabilities/gpu2/mig/gi1/access",
                "DeviceFileMinor: 282\nDeviceFileMode: 292\n",
            ),
            (
                "proc/driver/nvidia/capabilities/gpu2/mig/gi1/ci0/access",
                "DeviceFileMinor: 283\n",
            ),
            (
                "sys/bus/pci/devices/0000:3b:00.0/drm/renderD129/dev",
                "226:129\n",
            ),
        ]);
        let Inventory { gpus, caps_major } = discover_under(root.path(), &Config::default());
        let found: Vec<_> = gpus
            .iter()
            .map(|gpu| (gpu.model.as_str(), gpu.name(), gpu.device.minor))
            .collect();
        assert_eq!(
            found,
            [
                ("A100", "GPU-7c1e".into(), 2),
                ("L40", "0000:af:00.0".into(), 0)
            ]
        );
        assert_eq!((caps_major, gpus[0].drm[0].minor), (Some(240), 129));
        let slice = &gpus[0].slices[0];
        assert_eq!(
            (slice.instance, slice.caps.map(|cap| cap.minor)),
            (Instance { gi: 1, ci: 0 }, [282, 283])
        );
    }

    #[test]
    fn amd_gpus_count_only_if_the_config_says_so() {
        let root = host(&[
            ("sys/bus/pci/drivers/amdgpu/0000:c1:00.0/x", ""),
            (
                "sys/bus/pci/devices/0000:c1:00.0/unique_id",
                "a1b2c3d4e5f60718\n",
            ),
            ("sys/bus/pci/devices/0000:c1:00.0/drm/card1/dev", "226:1\n"),
            (
                "sys/bus/pci/devices/0000:c1:00.0/drm/renderD128/dev",
                "226:128\n",
            ),
        ]);
        assert_eq!(discover_under(root.path(), &Config::default()).gpus, []);
        let gpus = discover_under(
            root.path(),
            &Config {
                gate_amd_gpus: true,
                ..Config::default()
            },
        )
        .gpus;
        assert_eq!(
            (gpus[0].node(), gpus[0].name(), gpus[0].drm.len()),
            (
                "/dev/dri/renderD128".into(),
                "GPU-a1b2c3d4e5f60718".into(),
                2
            )
        );
    }
}
