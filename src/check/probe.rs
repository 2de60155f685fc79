//! Really opening each GPU, from wherever `check` has put this process.

use std::fs::OpenOptions;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::gate;
use crate::host::{cgroups, process::Process};
use crate::policy::inventory::GpuUnit;
use crate::policy::rules::Rules;

/// GPUs are named as `CUDA_VISIBLE_DEVICES` names them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Probe {
    pub opened: Vec<String>,
    /// With EPERM, which is how a device filter refuses.
    pub refused: Vec<String>,
    /// What the rules allow here.
    pub allowed: Vec<String>,
    /// The GPUs of the job that this process is in, if it has a record.
    pub allocated: Option<Vec<String>>,
    pub visible: Option<String>,
}

impl Probe {
    pub fn run() -> Result<Self> {
        let world = gate::look();
        let (inventory, rules) = (&world.inventory, Rules::of(&world));
        let opener = Process::read(std::process::id())?.opener();
        let name = |unit: GpuUnit| inventory.uuid(unit).unwrap_or_else(|| unit.to_string());
        let mut probe = Self {
            visible: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
            ..Self::default()
        };
        // A partitioned GPU is used through its slices.
        for unit in inventory
            .units()
            .filter(|&unit| unit.slice.is_some() || inventory.gpu(unit).slices.is_empty())
        {
            match OpenOptions::new().read(true).open(inventory.own_node(unit)) {
                Ok(_) => probe.opened.push(name(unit)),
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                    probe.refused.push(name(unit))
                }
                Err(_) => {}
            }
            probe.allowed.extend(
                rules
                    .decide_unit(&opener, unit, inventory, world.now.since_boot)
                    .allowed
                    .then(|| name(unit)),
            );
        }
        let mut reported = world.jobs.iter().filter(|job| !job.from_queue);
        let job = if cgroups::is_hybrid() {
            // There jobs have no cgroup in our tree, and the newest is the test job.
            reported.next_back()
        } else {
            reported.rfind(|job| {
                job.cgroups
                    .iter()
                    .any(|cgroup| cgroup.matches(&opener.cgroup))
            })
        };
        probe.allocated = job.map(|job| {
            inventory
                .resolve_all(&job.gpus)
                .into_iter()
                .map(name)
                .collect()
        });
        Ok(probe)
    }
}
