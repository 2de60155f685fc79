//! Slurm's GPU numbers are positions in the node's final GRES list. They are neither minors nor
//! nvidia-smi's indexes, and their order depends on gres.conf, slurm.conf and AutoDetect. So the
//! list is taken from `slurmd -G`, which works it out with Slurm's own code.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::hostlist;
use super::site::{Site, lines_for};
use crate::error::{Error, Result};
use crate::gpu;
use crate::policy::inventory::{Device, GpuUnit, Inventory};
use crate::policy::rights::is_nvidia_gpu;
use crate::text::{printable, shorten};

/// The devices at one position: a GPU, or the nodes of one `MultipleFiles` line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(Vec<Device>);

/// The kernel gives out majors from here up when a driver loads, so they can change on a reload.
const FIRST_DYNAMIC_MAJOR: u32 = 234;
/// Lower minors are the driver's own capabilities, or those of nvidia-uvm.
const FIRST_SLICE_MINOR: u32 = 3;

impl Position {
    /// The GPUs or MIG slices here, for a position that has just been listed.
    pub fn units(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        self.units_as_of(None, inventory)
    }

    /// The GPUs or MIG slices here. Devices that are no GPUs give none: the gate leaves them alone.
    ///
    /// `listed_caps_major` is the major that MIG capability nodes had when this position was
    /// listed, if that is known. The driver may have been reloaded with another since.
    pub fn units_as_of(
        &self,
        listed_caps_major: Option<u32>,
        inventory: &Inventory,
    ) -> Result<Vec<GpuUnit>> {
        let caps_major = listed_caps_major
            .or_else(|| self.apparent_caps_major())
            .or(inventory.caps_major);
        let is_slice = self.0.iter().any(|device| Some(device.major) == caps_major);

        let mut units = Vec::new();
        for mut device in self.0.iter().copied() {
            if Some(device.major) == caps_major {
                let Some(major_now) = inventory.caps_major else {
                    continue;
                };
                device.major = major_now;
            }
            // A slice's position also lists its GPU's node, which must not give the whole GPU.
            if let Some(unit) = inventory.owner_of(device)
                && unit.slice.is_some() == is_slice
            {
                units.push(unit);
            }
        }
        units.dedup();

        if units.is_empty()
            && let Some(gpu) = self.nvidia_gpu()
        {
            let what = if is_slice { "a MIG slice of " } else { "" };
            return Err(Error::failed(format!(
                "Slurm hands out {what}/dev/nvidia{}, which the driver does not have",
                gpu.minor
            ))
            .fix("load the driver or correct gres.conf, and restart slurmd"));
        }
        Ok(units)
    }

    fn nvidia_gpu(&self) -> Option<Device> {
        self.0.iter().copied().find(|&device| is_nvidia_gpu(device))
    }

    /// Recognises a slice by its shape: an NVIDIA GPU, and two nodes that share a dynamic major.
    /// This serves the cache of an earlier release, which does not store the capability major.
    fn apparent_caps_major(&self) -> Option<u32> {
        self.nvidia_gpu()?;
        let mut seen = BTreeSet::new();
        for device in &self.0 {
            let could_be_capability =
                device.major >= FIRST_DYNAMIC_MAJOR && device.minor >= FIRST_SLICE_MINOR;
            if could_be_capability && !seen.insert(device.major) {
                return Some(device.major);
            }
        }
        None
    }
}

/// Whether a path leads to a node like `/dev/nvidia-caps/nvidia-cap147`.
fn is_capability_node(path: &str) -> bool {
    fs::canonicalize(path).is_ok_and(|path| {
        path.parent()
            .is_some_and(|directory| directory.ends_with("nvidia-caps"))
    })
}

/// What `slurmd -G` says of this node's GPUs.
pub struct Listing {
    /// The files at each position.
    pub files: Vec<Vec<String>>,
    /// Whether they are of several types, or are also handed out in shares.
    pub has_several_kinds: bool,
    /// Whether Slurm sets any variable like `CUDA_VISIBLE_DEVICES` to numbers for whole GPUs.
    pub sets_numbers: bool,
}

impl Listing {
    pub fn ask(site: &Site, node_name: &str) -> Result<Self> {
        let finished = site.slurmd_query(node_name).args(["-G"]).finish()?;
        if !finished.success {
            let said = finished
                .stderr
                .lines()
                .rfind(|line| !line.trim().is_empty())
                .unwrap_or_default();
            let said = shorten(&printable(said), 300);
            return Err(
                Error::failed(format!("`slurmd -G` cannot list this node's GPUs: {said}"))
                    .fix("correct Slurm's files until that command works"),
            );
        }
        Self::parse(&(finished.stderr + &finished.stdout))
    }

    pub fn parse(printed: &str) -> Result<Self> {
        let files = files_of("gpu", printed)?;
        let types: BTreeSet<_> = lines_of("gpu", printed)
            .map(|line| field(line, "Type="))
            .collect();
        let mut has_several_kinds = types.len() > 1;
        // The Prolog does not say whether a number counts GPUs or shares, so the lists must be one.
        for name in ["shard", "mps"] {
            let shared = files_of(name, printed)?;
            if !files.starts_with(&shared) {
                return Err(Error::failed(format!(
                    "Slurm numbers its {name} devices differently from its GPUs, so a job's GPU \
                     would be uncertain"
                ))
                .fix(format!(
                    "in gres.conf, list the {name} lines in the order of the gpu lines"
                )));
            }
            has_several_kinds |= !shared.is_empty();
        }
        let flags: Vec<&str> = lines_of("gpu", printed)
            .flat_map(|line| field(line, "Flags=").unwrap_or_default().split(','))
            .collect();
        // Older versions print no flags.
        let sets_variables = flags
            .iter()
            .any(|flag| flag.is_empty() || flag.starts_with("ENV_"));
        let sets_numbers = sets_variables && !flags.contains(&"UUID");
        Ok(Self {
            files,
            has_several_kinds,
            sets_numbers,
        })
    }

    /// The major that the listed MIG capability nodes have now, if any are listed.
    pub fn caps_major(&self) -> Option<u32> {
        let node = self
            .files
            .iter()
            .flatten()
            .find(|file| is_capability_node(file))?;
        Some(gpu::device_at(node)?.major)
    }

    pub fn positions(&self) -> Result<Vec<Position>> {
        if let Some(missing) = self
            .files
            .iter()
            .flatten()
            .find(|file| !Path::new(file).exists())
        {
            return Err(
                Error::failed(format!("Slurm hands out {missing}, which does not exist"))
                    .fix("load the driver or correct gres.conf"),
            );
        }
        Ok(self
            .files
            .iter()
            .map(|files| Position(files.iter().filter_map(gpu::device_at).collect()))
            .collect())
    }
}

/// Whether Slurm finds this node's GPUs through a vendor's library or driver.
pub fn is_autodetected(site: &Site, node_name: &str) -> Result<bool> {
    let gres_conf = site.conf_beside("gres.conf")?;
    // A line for this node wins over the line for all.
    let line = lines_for(&gres_conf, "AutoDetect", node_name)
        .max_by_key(|line| line.get("NodeName").is_some());
    Ok(line
        .and_then(|line| line.get("AutoDetect"))
        .is_some_and(|value| !value.eq_ignore_ascii_case("off")))
}

/// The lines of one resource that have a device file.
fn lines_of<'a>(name: &str, printed: &'a str) -> impl Iterator<Item = &'a str> {
    let start = format!("Gres Name={name} ");
    let lines = printed
        .lines()
        .filter_map(move |line| line.split_once(&start))
        .map(|(_, rest)| rest);
    lines.filter(|line| field(line, "File=").is_some_and(|files| files != "(null)"))
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split_whitespace()
        .find_map(|field| field.strip_prefix(key))
}

fn files_of(name: &str, printed: &str) -> Result<Vec<Vec<String>>> {
    let mut positions = Vec::new();
    for line in lines_of(name, printed) {
        let files = hostlist::expand(field(line, "File=").unwrap_or_default())?;
        let count = field(line, "Count=").and_then(|count| count.parse::<usize>().ok());
        if name != "gpu" || count == Some(1) {
            positions.push(files);
        } else if count == Some(files.len()) {
            positions.extend(files.into_iter().map(|file| vec![file]));
        } else {
            return Err(Error::failed(format!(
                "Slurm's count does not match its files in: {}",
                printable(line)
            ))
            .fix("correct gres.conf"));
        }
    }
    Ok(positions)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{CAPS_MAJOR, inventory};

    fn line(name: &str, count: u32, files: &str) -> String {
        format!(
            "slurmd: Gres Name={name} Type=(null) Count={count} Index=9 ID=7696487 File={files} \
             Links=(null) Flags=HAS_FILE\n"
        )
    }

    fn files(printed: &str) -> Result<Vec<Vec<String>>> {
        Listing::parse(printed).map(|listing| listing.files)
    }

    #[test]
    fn types_and_shares_are_kinds_and_flags_say_what_the_variables_hold() {
        let gpu = line("gpu", 1, "/dev/nvidia0");
        let kinds = |more: String| {
            Listing::parse(&(gpu.clone() + &more))
                .unwrap()
                .has_several_kinds
        };
        assert!(!kinds(line("gpu", 1, "/dev/nvidia1")) && !kinds(line("scratch", 1, "/dev/x")));
        assert!(kinds(
            line("gpu", 1, "/dev/nvidia1").replace("Type=(null)", "Type=t4")
        ));
        assert!(kinds(line("shard", 4, "/dev/nvidia0")));
        let sets_numbers = |flags| {
            Listing::parse(&gpu.replace("HAS_FILE", flags))
                .unwrap()
                .sets_numbers
        };
        assert_eq!(
            ["HAS_FILE,ENV_NVML", "HAS_FILE", "ENV_NVML,UUID"].map(sets_numbers),
            [true, false, false]
        );
    }

    #[test]
    fn positions_follow_the_lines_and_not_their_index() {
        // As AutoDetect=nvml prints them: one line a GPU, in PCI order.
        let detected: String = [2, 3, 0, 1]
            .map(|minor| line("gpu", 1, &format!("/dev/nvidia{minor}")))
            .concat();
        assert_eq!(
            files(&detected).unwrap().concat(),
            [
                "/dev/nvidia2",
                "/dev/nvidia3",
                "/dev/nvidia0",
                "/dev/nvidia1"
            ]
        );
        let mixed = line("gpu", 2, "/dev/a[1,3]")
            + &line("gpu", 1, "/dev/b,/dev/c")
            + &line("scratch", 9, "/dev/x");
        assert_eq!(
            files(&mixed).unwrap(),
            [vec!["/dev/a1"], vec!["/dev/a3"], vec!["/dev/b", "/dev/c"]]
        );
    }

    #[test]
    fn a_list_that_leaves_room_for_doubt_is_refused() {
        let gpus = line("gpu", 2, "/dev/nvidia[2-3]");
        assert!(
            files(
                &(gpus.clone()
                    + &line("shard", 0, "/dev/nvidia2")
                    + &line("shard", 6, "/dev/nvidia3"))
            )
            .is_ok()
        );
        assert!(files(&(gpus + &line("shard", 6, "/dev/nvidia3"))).is_err());
        assert!(files(&line("gpu", 3, "/dev/nvidia[2-3]")).is_err());
    }

    #[test]
    fn a_slice_that_is_gone_is_not_taken_for_its_whole_gpu() {
        let units = |devices: &[(u32, u32)]| {
            let position = Position(
                devices
                    .iter()
                    .map(|&(major, minor)| Device { major, minor })
                    .collect(),
            );
            position.units(&inventory()).map(crate::text::list)
        };
        assert_eq!(units(&[(195, 1), (226, 131)]).unwrap(), "3");
        assert_eq!(
            units(&[(195, 1), (CAPS_MAJOR, 147), (CAPS_MAJOR, 148)]).unwrap(),
            "3/1.0"
        );
        assert_eq!(units(&[(1, 3)]).unwrap(), "none");
        assert!(
            units(&[(195, 1), (CAPS_MAJOR, 165), (CAPS_MAJOR, 166)]).is_err()
                && units(&[(195, 9)]).is_err()
        );
    }

    /// What a position gives today, if it was listed when the capability major was `listed`.
    fn units_as_of(listed: Option<u32>, devices: &[(u32, u32)], now: &Inventory) -> Result<String> {
        let devices = devices
            .iter()
            .map(|&(major, minor)| Device { major, minor });
        Position(devices.collect())
            .units_as_of(listed, now)
            .map(crate::text::list)
    }

    #[test]
    fn a_slice_that_was_listed_before_a_driver_reload_is_still_that_slice() {
        const OLD: u32 = CAPS_MAJOR + 2;
        let slice = [(195, 1), (OLD, 147), (OLD, 148)];
        let removed_slice = [(195, 1), (OLD, 165), (OLD, 166)];
        let without_caps = Inventory {
            caps_major: None,
            ..inventory()
        };
        // An earlier release did not store the major.
        for listed in [Some(OLD), None] {
            assert_eq!(units_as_of(listed, &slice, &inventory()).unwrap(), "3/1.0");
            assert!(units_as_of(listed, &removed_slice, &inventory()).is_err());
            assert!(units_as_of(listed, &slice, &without_caps).is_err());
        }
    }

    #[test]
    fn other_nodes_beside_a_whole_gpu_do_not_make_it_a_slice() {
        let with_uvm_and_infiniband = [(195, 1), (509, 0), (509, 1), (231, 192), (231, 193)];
        assert_eq!(
            units_as_of(None, &with_uvm_and_infiniband, &inventory()).unwrap(),
            "3"
        );
        // The capabilities have since taken the major that nvidia-uvm had.
        let with_uvm = [(195, 1), (CAPS_MAJOR, 0)];
        assert_eq!(
            units_as_of(Some(CAPS_MAJOR + 2), &with_uvm, &inventory()).unwrap(),
            "3"
        );
    }
}
