//! Really opening each GPU, from wherever `check` has put this process.

use std::fs::File;
use std::{io, thread};

use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Result};
use crate::gate::Gate;
use crate::host::{cgroups, process::Process};
use crate::policy::allocation::allocatable;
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

/// All at once, since a GPU may be slow to start and the right that `check` lends is short-lived.
fn open_all(nodes: &[String]) -> Vec<io::Result<File>> {
    thread::scope(|scope| {
        let threads: Vec<_> = nodes
            .iter()
            .map(|node| scope.spawn(move || File::open(node)))
            .collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|_| Err(io::Error::other("a thread has failed"))))
            .collect()
    })
}

impl Probe {
    /// Finds the probe's answer in what a job printed. A site's own hooks may print too.
    pub fn parse(printed: &str) -> Result<Self> {
        let answer = printed.lines().rfind(|line| line.starts_with('{'));
        serde_json::from_str(answer.unwrap_or_default()).cannot(|| "read the probe's answer")
    }

    pub fn run(gate: &Gate) -> Result<Self> {
        let world = gate.readable_part_of_world()?;
        let inventory = &world.inventory;
        let rules = Rules::of(&world);
        let opener = Process::read(std::process::id())?.opener();
        let name = |unit: GpuUnit| inventory.uuid(unit).unwrap_or_else(|| unit.to_string());
        let mut probe = Self {
            visible: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
            ..Self::default()
        };
        let units: Vec<GpuUnit> = allocatable(&world).collect();
        let nodes: Vec<String> = units.iter().map(|&unit| inventory.own_node(unit)).collect();
        for (unit, opened) in units.into_iter().zip(open_all(&nodes)) {
            match opened {
                Ok(_) => probe.opened.push(name(unit)),
                Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                    probe.refused.push(name(unit))
                }
                Err(_) => {}
            }
            if rules
                .decide_unit(&opener, unit, inventory, world.now.since_boot)
                .allowed
            {
                probe.allowed.push(name(unit));
            }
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
