//! Slurm's GPU numbers are positions in the node's final GRES list. They are neither minors nor
//! nvidia-smi's indexes, and their order depends on gres.conf, slurm.conf and AutoDetect. So the
//! list is taken from `slurmd -G`, which works it out with Slurm's own code.

use std::collections::BTreeSet;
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

impl Position {
    /// Empty for devices that are no GPUs, which the gate leaves alone.
    pub fn units(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let mut units: Vec<GpuUnit> = self
            .0
            .iter()
            .filter_map(|&device| inventory.owner_of(device))
            .collect();
        let is_slice = self
            .0
            .iter()
            .any(|device| Some(device.major) == inventory.caps_major);
        units.retain(|unit| unit.slice.is_some() == is_slice);
        units.dedup();
        match self.0.iter().find(|&&device| is_nvidia_gpu(device)) {
            Some(device) if units.is_empty() => {
                let what = if is_slice { "a MIG slice of " } else { "" };
                Err(Error::failed(format!(
                    "Slurm hands out {what}/dev/nvidia{}, which the driver does not have",
                    device.minor
                ))
                .fix("load the driver or correct gres.conf, and restart slurmd"))
            }
            _ => Ok(units),
        }
    }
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
                    "Slurm numbers its {name} devices differently from its GPUs, so a job's GPU would be uncertain"
                ))
                .fix(format!("in gres.conf, list the {name} lines in the order of the gpu lines")));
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
            "slurmd: Gres Name={name} Type=(null) Count={count} Index=9 ID=7696487 File={files} Links=(null) Flags=HAS_FILE\n"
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
}
