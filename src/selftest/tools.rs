//! The four ways of looking for GPUs. Each look is a new process, since CUDA keeps its first answer
//! and any of them may hang.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Error, Result};
use crate::gpu::{cuda, nvml::library};
use crate::host::command::{Attempt, Finished, Program};
use crate::host::process;
use crate::policy::inventory::{Inventory, PciAddress};

/// A system account, so that a gate on this host lets it pass. The trial's rules exempt only root.
pub const UID: u32 = 1;
/// Without persistence mode, starting eight GPUs can take half a minute.
const TIMEOUT: Duration = Duration::from_secs(120);
/// These say where the driver's programs and libraries are.
const INHERITED: [&str; 2] = ["PATH", "LD_LIBRARY_PATH"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tool {
    Open,
    Nvml,
    NvidiaSmi,
    Cuda,
}

impl Tool {
    pub const ALL: [Self; 4] = [Self::Open, Self::Nvml, Self::NvidiaSmi, Self::Cuda];
}

impl Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Open => "open",
            Self::Nvml => "nvml",
            Self::NvidiaSmi => "nvidia-smi",
            Self::Cuda => "cuda",
        })
    }
}

/// A GPU, with as much as the tool says of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seen {
    pub name: String,
    pub pci: Option<PciAddress>,
    pub minor: Option<u32>,
}

impl Seen {
    fn named(name: String) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }
}

/// In the tool's own order, or why it is not installed or did not start.
pub type Listing = Result<Vec<Seen>, String>;

#[derive(Serialize, Deserialize)]
pub struct Look {
    tool: Tool,
    /// Each GPU's name and node.
    gpus: Vec<(String, String)>,
    /// With this, the process moves there and becomes [`UID`].
    cgroup: Option<PathBuf>,
}

impl Look {
    pub fn new(tool: Tool, inventory: &Inventory, cgroup: Option<&Path>) -> Self {
        Self {
            tool,
            gpus: inventory
                .gpus
                .iter()
                .map(|gpu| (gpu.name(), gpu.node()))
                .collect(),
            cgroup: cgroup.map(Path::to_owned),
        }
    }

    /// An error means that the child crashed or hung.
    pub fn in_child(&self, variables: &[(&str, &str)]) -> Result<Listing> {
        let look = serde_json::to_string(self).cannot(|| "encode the question")?;
        let child = run_child(&["selftest-look", &look], variables)?;
        match answer_of(&child) {
            // The child has become nvidia-smi, so what it printed is not JSON.
            Err(_) if self.tool == Tool::NvidiaSmi => Ok(read_nvidia_smi(&child)),
            answer => answer,
        }
    }

    /// The child's work.
    pub fn here(&self) -> Result<Listing> {
        if let Some(cgroup) = &self.cgroup {
            fs::write(cgroup.join("cgroup.procs"), "0").cannot(|| "enter the scratch cgroup")?;
            self.drop_privileges()?;
        }
        // After the change of user, which would undo it.
        process::end_with_parent()?;
        Ok(match self.tool {
            Tool::Open => Ok(self.by_open()),
            Tool::Nvml => by_nvml().map_err(library::describe),
            Tool::NvidiaSmi => Err(become_nvidia_smi()),
            Tool::Cuda => cuda::list().map(|uuids| uuids.into_iter().map(Seen::named).collect()),
        })
    }

    /// Some sites keep the nodes for one group, so the process joins that.
    fn drop_privileges(&self) -> Result<()> {
        let nodes = self
            .gpus
            .iter()
            .filter_map(|(_, node)| fs::metadata(node).ok());
        let groups: Vec<Gid> = nodes
            .map(|node| node.gid())
            .filter(|&gid| gid != 0)
            .map(Gid::from_raw)
            .collect();
        let describe = || format!("become uid {UID}");
        setgroups(&groups).cannot(describe)?;
        setgid(Gid::from_raw(UID)).cannot(describe)?;
        setuid(Uid::from_raw(UID)).cannot(describe)?;
        // Or else its own files in /proc would stay root's.
        set_dumpable_behavior(DumpableBehavior::Dumpable).cannot(describe)
    }

    fn by_open(&self) -> Vec<Seen> {
        let opened = self
            .gpus
            .iter()
            .filter(|(_, node)| File::open(node).is_ok());
        opened.map(|(name, _)| Seen::named(name.clone())).collect()
    }
}

/// Runs one of this program's hidden commands.
pub fn run_child(arguments: &[&str], variables: &[(&str, &str)]) -> Result<Finished> {
    let mut program = Program::new("/proc/self/exe")
        .args(arguments)
        .timeout(TIMEOUT);
    for name in INHERITED {
        if let Some(value) = std::env::var_os(name) {
            program = program.env(name, value);
        }
    }
    for (name, value) in variables {
        program = program.env(name, value);
    }
    match program.attempt()? {
        Attempt::Finished(child) => Ok(child),
        Attempt::TimedOut { .. } => Err(Error::failed(format!(
            "no answer in {} s",
            TIMEOUT.as_secs()
        ))),
    }
}

pub fn answer_of<T: DeserializeOwned>(child: &Finished) -> Result<T> {
    if child.success {
        return serde_json::from_str(&child.stdout).cannot(|| "read its answer");
    }
    let complaint = child.complaint();
    if complaint.is_empty() {
        return Err(Error::failed("it crashed"));
    }
    Err(Error::failed(complaint))
}

fn by_nvml() -> Result<Vec<Seen>, NvmlError> {
    let nvml = Nvml::init()?;
    let mut all = Vec::new();
    for device in library::devices(&nvml)? {
        all.push(Seen {
            name: device.uuid()?,
            pci: device
                .pci_info()
                .ok()
                .and_then(|info| PciAddress::parse(&info.bus_id)),
            minor: device.minor_number().ok(),
        });
    }
    Ok(all)
}

/// Returns only if it cannot.
fn become_nvidia_smi() -> String {
    let error = Command::new("nvidia-smi")
        .args(["--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"])
        .exec();
    format!("cannot run nvidia-smi from PATH: {error}")
}

fn read_nvidia_smi(finished: &Finished) -> Listing {
    let mut all = Vec::new();
    for (uuid, pci) in finished
        .stdout
        .lines()
        .filter_map(|line| line.split_once(", "))
    {
        if uuid.starts_with("GPU-") {
            all.push(Seen {
                pci: PciAddress::parse(pci),
                ..Seen::named(uuid.to_owned())
            });
        }
    }
    if all.is_empty() && !finished.success && !finished.stdout.starts_with("No devices") {
        return Err(finished.complaint());
    }
    Ok(all)
}
