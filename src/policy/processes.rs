//! The processes that have a GPU open, and which of them may be ended.
//!
//! The filter acts only at open, so a process keeps its GPU after its right has gone. Having
//! a GPU open is not using it, since CUDA and NVML open every GPU that they can.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::config::Mode;
use super::inventory::{Device, GpuUnit, MODESET};
use super::records::{Account, ProcessId};
use super::rules::{Rules, Source};
use super::verdict::Opener;
use super::world::{Switch, World};
use crate::error::{Error, Result};

/// What `/proc` showed of a process with a GPU's node open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SeenProcess {
    pub id: ProcessId,
    /// In a container that has an owner, this is the owner.
    pub user: Account,
    /// The name of the Docker container that it is in.
    pub container: Option<String>,
    /// The process name. The owner controls it, so escape it before printing.
    pub name: String,
    pub cgroup: String,
    pub cgroup_ids: Vec<u64>,
    pub devices: BTreeSet<Device>,
    /// What NVML says it has on each GPU or slice, by that one's own node. The rest is unknown.
    pub contexts: BTreeMap<Device, Context>,
}

/// `python`, or `python@web` in the container `web`.
pub fn name_program(program: &str, container: Option<&str>) -> String {
    match container {
        Some(container) => format!("{program}@{container}"),
        None => program.to_owned(),
    }
}

/// What a process has on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Context {
    Absent,
    Graphics,
    Compute,
}

/// The driver's own daemons, monitors and display servers, by their names as the kernel cuts them.
const BYSTANDERS: [&str; 14] = [
    "nvidia-persiste",
    "nv-fabricmanage",
    "nv-hostengine",
    "dcgm-exporter",
    "nvidia-smi",
    "nvtop",
    "nvitop",
    "gpustat",
    "Xorg",
    "Xwayland",
    "gnome-shell",
    "kwin_wayland",
    "kwin_x11",
    "systemd-logind",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Running,
    /// It has begun to exit. `/proc` no longer lists its files, but they may still be open.
    Exiting,
    Gone,
}

/// Why a process is never signalled, even if it has no right to its GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spared {
    RunsAsRoot,
    RunByScheduler,
    /// It has a right to another of its GPUs, and is not known to use any other.
    HoldsAnotherGpu,
}

#[derive(Clone, Debug)]
pub struct GpuProcess {
    pub process: SeenProcess,
    pub units: BTreeSet<GpuUnit>,
    /// Those of `units` that it could not open now.
    pub refused: BTreeSet<GpuUnit>,
    /// Those of `units` that it uses, or for all we know may be using.
    pub used: BTreeSet<GpuUnit>,
    pub spared: Option<Spared>,
}

impl GpuProcess {
    /// Judges each process by the rules of `world`, and leaves out those that hold no GPU in it.
    pub fn all(seen: &[SeenProcess], world: &World) -> Vec<Self> {
        if seen.is_empty() {
            return Vec::new();
        }
        let rules = Rules::of(world);
        seen.iter()
            .filter_map(|process| Self::of(process, world, &rules))
            .collect()
    }

    fn of(process: &SeenProcess, world: &World, rules: &Rules) -> Option<Self> {
        let opener = Opener {
            uid: process.user.uid,
            cgroup: process.cgroup.clone(),
            cgroup_ids: process.cgroup_ids.clone(),
        };
        let mut units = BTreeSet::new();
        let mut refused = BTreeSet::new();
        for &device in process.devices.iter().filter(|&&device| device != MODESET) {
            let Some(unit) = world.inventory.owner_of(device) else {
                continue;
            };
            units.insert(unit);
            if !rules.decide(&opener, device, world.now.since_boot).allowed {
                refused.insert(unit);
            }
        }
        if units.is_empty() {
            return None;
        }
        let mut found = Self {
            process: process.clone(),
            units,
            refused,
            used: BTreeSet::new(),
            spared: None,
        };
        found.used = found
            .units
            .iter()
            .copied()
            .filter(|&unit| found.uses(unit, world))
            .collect();
        found.spared = match rules.cgroup_rule(&process.cgroup).map(|rule| &rule.source) {
            // A run is a job that no scheduler looks after.
            Some(Source::Job(key)) if world.job(key).is_none_or(|job| job.run.is_none()) => {
                Some(Spared::RunByScheduler)
            }
            Some(Source::Tree(_) | Source::LeftTo(_)) => Some(Spared::RunByScheduler),
            _ if process.user.uid == 0 => Some(Spared::RunsAsRoot),
            _ if found.may_work_only_by_right(world) => Some(Spared::HoldsAnotherGpu),
            _ => None,
        };
        Some(found)
    }

    fn context_on(&self, unit: GpuUnit, world: &World) -> Option<Context> {
        self.process
            .contexts
            .get(&world.inventory.own_device(unit))
            .copied()
    }

    pub fn is_bystander(&self) -> bool {
        BYSTANDERS.contains(&self.process.name.as_str())
    }

    /// Whether it keeps `unit` from being empty, whatever its rights.
    pub fn occupies(&self, unit: GpuUnit, world: &World) -> bool {
        match self.context_on(unit, world) {
            Some(Context::Absent) => false,
            Some(Context::Compute) => true,
            Some(Context::Graphics) | None => !self.is_bystander(),
        }
    }

    fn uses(&self, unit: GpuUnit, world: &World) -> bool {
        if !self.refused.contains(&unit) {
            return self.occupies(unit, world);
        }
        // Anyone can choose a name, so a name excuses nothing that is refused.
        world.config.open_counts_as_use || self.context_on(unit, world) != Some(Context::Absent)
    }

    /// A slice's parent opens for the holder of any slice, and is no place to work.
    fn has_a_gpu_by_right(&self) -> bool {
        let is_rightful =
            |unit: &GpuUnit| self.refused.iter().all(|refused| !refused.overlaps(*unit));
        self.units.iter().any(is_rightful)
    }

    fn may_work_only_by_right(&self, world: &World) -> bool {
        let has_context = |unit: &GpuUnit| {
            matches!(
                self.context_on(*unit, world),
                Some(Context::Compute | Context::Graphics)
            )
        };
        !world.config.open_counts_as_use
            && !self.refused.is_empty()
            && self.has_a_gpu_by_right()
            && !self.refused.iter().any(has_context)
    }

    pub fn is_reclaimable(&self) -> bool {
        !self.refused.is_empty() && self.spared.is_none()
    }

    /// The GPUs for which it is reported or ended. One that also has a GPU by right answers only
    /// for what it uses.
    pub fn offences(&self) -> BTreeSet<GpuUnit> {
        if self.has_a_gpu_by_right() {
            self.misused().collect()
        } else {
            self.refused.clone()
        }
    }

    /// Those that it uses, or may be using, with no right.
    pub fn misused(&self) -> impl Iterator<Item = GpuUnit> {
        self.refused.intersection(&self.used).copied()
    }
}

pub fn not_set_up() -> Error {
    Error::failed("the gate is not set up on this host").fix("run `sudo gpu-gate setup`")
}

/// No process is ended for a rule that is not being enforced.
pub fn check_enforcing(world: &World) -> Result<()> {
    match world.switch {
        Switch::NotSetUp => Err(not_set_up()),
        Switch::Paused => Err(
            Error::failed("no process is ended while the gate is paused")
                .fix("run `gpu-gate resume` first"),
        ),
        Switch::On if world.config.mode == Mode::Audit => {
            Err(Error::failed("no process is ended in audit mode"))
        }
        Switch::On => Rules::of(world)
            .check_size()
            .map_err(|error| error.context("no process is ended while rules are left out")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{self, ALICE, lend};

    /// alice's program has GPUs 0 and 1 open, with these contexts. Returns the GPUs that it
    /// misuses, and whether it would be ended.
    fn judge(world: &World, contexts: [Option<Context>; 2]) -> (Vec<usize>, bool) {
        let mut process = fixtures::process(ALICE, &[0, 1]);
        for (gpu, context) in world.inventory.gpus.iter().zip(contexts) {
            process
                .contexts
                .extend(context.map(|context| (gpu.device, context)));
        }
        let found = GpuProcess::all(&[process], world).remove(0);
        (
            found.misused().map(|unit| unit.gpu.0).collect(),
            found.is_reclaimable(),
        )
    }

    const WORKS_ON_1: [Option<Context>; 2] = [Some(Context::Absent), Some(Context::Compute)];

    #[test]
    fn work_on_a_gpu_that_is_still_held_is_ended_only_if_it_is_seen_on_another_too() {
        let mut world = fixtures::world("");
        lend(&mut world, ALICE, "1");
        assert_eq!(judge(&world, WORKS_ON_1), (vec![], false));
        assert_eq!(judge(&world, [None; 2]), (vec![0], false));
        for context in [Context::Compute, Context::Graphics] {
            assert_eq!(judge(&world, [Some(context); 2]), (vec![0], true));
        }
        world.config.open_counts_as_use = true;
        assert_eq!(judge(&world, WORKS_ON_1), (vec![0], true));
    }

    #[test]
    fn a_process_with_no_right_at_all_may_be_ended_but_misuses_only_what_it_uses() {
        let world = fixtures::world("");
        assert_eq!(judge(&world, WORKS_ON_1), (vec![1], true));
        assert_eq!(judge(&world, [Some(Context::Absent); 2]), (vec![], true));
        assert_eq!(judge(&world, [None; 2]), (vec![0, 1], true));
    }

    #[test]
    fn a_right_to_another_slice_does_not_spare_work_on_one_that_has_ended() {
        let mut world = fixtures::world("");
        lend(&mut world, ALICE, "MIG-b");
        let mut process = fixtures::process(ALICE, &[3]);
        process
            .devices
            .extend(world.inventory.gpus[3].slices[0].caps);
        assert!(GpuProcess::all(&[process], &world)[0].is_reclaimable());
    }

    #[test]
    fn a_monitors_name_counts_only_where_it_has_a_right_and_no_compute_context() {
        let mut world = fixtures::world("");
        lend(&mut world, ALICE, "1,2");
        let mut process = fixtures::process(ALICE, &[0, 1, 2]);
        process.name = "nvtop".to_owned();
        process
            .contexts
            .insert(world.inventory.gpus[2].device, Context::Compute);
        let used = &GpuProcess::all(&[process], &world)[0].used;
        assert_eq!(
            used.iter().map(|unit| unit.gpu.0).collect::<Vec<_>>(),
            [0, 2]
        );
    }
}
