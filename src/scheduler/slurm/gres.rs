//! Slurm's GPU numbers are positions in the node's final GRES list. They are neither minors nor
//! nvidia-smi's indexes, and their order depends on gres.conf, slurm.conf and AutoDetect. So the
//! list is taken from `slurmd -G`, which works it out with Slurm's own code.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::hostlist;
use super::site::Site;
use crate::error::{Error, Result};
use crate::gpu;
use crate::policy::inventory::{Device, Inventory, Unit};
use crate::policy::rights::is_nvidia_gpu;
use crate::text::{printable, shorten};

/// The devices at one position: a GPU, or the nodes of one `MultipleFiles` line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position(Vec<Device>);

impl Position {
    /// Empty for devices that are no GPUs, which the gate leaves alone.
    pub fn units(&self, inventory: &Inventory) -> Result<Vec<Unit>> {
        let mut units: Vec<Unit> = self.0.iter().filter_map(|&device| inventory.owner_of(device)).collect();
        let is_slice = self.0.iter().any(|device| Some(device.major) == inventory.caps_major);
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

pub fn ask(site: &Site) -> Result<Vec<Position>> {
    let finished = site.slurmd_query().args(["-G"]).finish()?;
    if !finished.success {
        let said = finished.stderr.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
        return Err(Error::failed(format!(
            "`slurmd -G` cannot list this node's GPUs: {}",
            shorten(&printable(said), 300)
        )));
    }
    let positions = files(&(finished.stderr + &finished.stdout))?;
    if let Some(missing) = positions.iter().flatten().find(|file| !Path::new(file).exists()) {
        return Err(Error::failed(format!("Slurm hands out {missing}, which does not exist"))
            .fix("load the driver or correct gres.conf"));
    }
    Ok(positions.iter().map(|files| Position(files.iter().filter_map(gpu::device_at).collect())).collect())
}

/// The files at each position.
pub(super) fn files(printed: &str) -> Result<Vec<Vec<String>>> {
    let gpus = files_of("gpu", printed)?;
    // The Prolog does not say whether a number counts GPUs or shares, so the lists must be one.
    for name in ["shard", "mps"] {
        let shared = files_of(name, printed)?;
        if !gpus.starts_with(&shared) {
            return Err(Error::failed(format!(
                "Slurm numbers its {name} devices differently from its GPUs, so a job's GPU would be uncertain"
            ))
            .fix(format!("in gres.conf, list the {name} lines in the order of the gpu lines")));
        }
    }
    Ok(gpus)
}

fn files_of(name: &str, printed: &str) -> Result<Vec<Vec<String>>> {
    let mut positions = Vec::new();
    for line in printed.lines().filter_map(|line| line.split_once(&format!("Gres Name={name} "))).map(|(_, line)| line)
    {
        let field = |key| line.split_whitespace().find_map(|field: &str| field.strip_prefix(key));
        let Some(files) = field("File=").filter(|files| *files != "(null)") else { continue };
        let files = hostlist::expand(files)?;
        let count = field("Count=").and_then(|count| count.parse::<usize>().ok());
        if name != "gpu" || count == Some(1) {
            positions.push(files);
        } else if count == Some(files.len()) {
            positions.extend(files.into_iter().map(|file| vec![file]));
        } else {
            return Err(Error::failed(format!("Slurm's count does not match its files in: {}", printable(line)))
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

    #[test]
    fn positions_follow_the_lines_and_not_their_index() {
        // As AutoDetect=nvml prints them: one line a GPU, in PCI order.
        let detected: String = [2, 3, 0, 1].map(|minor| line("gpu", 1, &format!("/dev/nvidia{minor}"))).concat();
        assert_eq!(
            files(&detected).unwrap().concat(),
            ["/dev/nvidia2", "/dev/nvidia3", "/dev/nvidia0", "/dev/nvidia1"]
        );
        let mixed = line("gpu", 2, "/dev/a[1,3]") + &line("gpu", 1, "/dev/b,/dev/c") + &line("scratch", 9, "/dev/x");
        assert_eq!(files(&mixed).unwrap(), [vec!["/dev/a1"], vec!["/dev/a3"], vec!["/dev/b", "/dev/c"]]);
    }

    #[test]
    fn a_list_that_leaves_room_for_doubt_is_refused() {
        let gpus = line("gpu", 2, "/dev/nvidia[2-3]");
        assert!(files(&(gpus.clone() + &line("shard", 0, "/dev/nvidia2") + &line("shard", 6, "/dev/nvidia3"))).is_ok());
        assert!(files(&(gpus + &line("shard", 6, "/dev/nvidia3"))).is_err());
        assert!(files(&line("gpu", 3, "/dev/nvidia[2-3]")).is_err());
    }

    #[test]
    fn a_slice_that_is_gone_is_not_taken_for_its_whole_gpu() {
        let units = |devices: &[(u32, u32)]| {
            let position = Position(devices.iter().map(|&(major, minor)| Device { major, minor }).collect());
            position.units(&inventory()).map(crate::text::list)
        };
        assert_eq!(units(&[(195, 1), (226, 131)]).unwrap(), "3");
        assert_eq!(units(&[(195, 1), (CAPS_MAJOR, 147), (CAPS_MAJOR, 148)]).unwrap(), "3/1.0");
        assert_eq!(units(&[(1, 3)]).unwrap(), "none");
        assert!(units(&[(195, 1), (CAPS_MAJOR, 165), (CAPS_MAJOR, 166)]).is_err() && units(&[(195, 9)]).is_err());
    }
}
