//! Which GPUs the waiting list could hand out.

use std::collections::{BTreeMap, BTreeSet};

use super::leftovers;
use crate::policy::cleanup::Step;
use crate::policy::drain;
use crate::policy::inventory::{GpuId, GpuUnit};
use crate::policy::occupancy::Occupancy;
use crate::policy::processes::{GpuProcess, SeenProcess};
use crate::policy::records::Job;
use crate::policy::world::World;

/// What was seen of the GPUs just before a decision.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub processes: Vec<SeenProcess>,
    pub unreachable: Vec<GpuId>,
    /// The pids with a compute context on each GPU. Not all of them need be among `processes`.
    pub computing: Vec<(GpuId, u32)>,
}

impl Survey {
    /// The pids that keep each whole GPU from being empty.
    pub fn occupants(&self, world: &World) -> BTreeMap<GpuUnit, BTreeSet<u32>> {
        let mut occupants: BTreeMap<GpuUnit, BTreeSet<u32>> = BTreeMap::new();
        let mut add = |unit: GpuUnit, pid| {
            occupants
                .entry(GpuUnit::whole(unit.gpu))
                .or_default()
                .insert(pid)
        };
        for found in GpuProcess::all(&self.processes, world) {
            for &unit in found
                .units
                .iter()
                .filter(|&&unit| found.occupies(unit, world))
            {
                add(unit, found.process.id.pid);
            }
        }
        for (id, pid) in &self.computing {
            if let Some(unit) = world.inventory.resolve(id) {
                add(unit, *pid);
            }
        }
        occupants
    }
}

/// In the order in which a waiter prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Empty,
    /// Its hold is over or is being ended, and its processes are being dealt with.
    Emptying,
    /// Its last borrower's processes are still on it, and may be ended. This is their clean-up.
    Lingering(u64),
    Held,
    /// It is unreachable, drained, or in use by something that nobody will end.
    Blocked,
}

pub struct Supply {
    pub states: BTreeMap<GpuUnit, State>,
    /// The uid of the last borrower of each GPU, if they still have it open.
    pub kept_open_by: BTreeMap<GpuUnit, u32>,
}

impl Supply {
    /// Without a survey, no GPU is known to be empty.
    pub fn of(world: &World, survey: Option<&Survey>) -> Self {
        let occupancy = Occupancy::of(world);
        let mut occupants = survey
            .map(|survey| survey.occupants(world))
            .unwrap_or_default();
        let unreachable = world
            .inventory
            .resolve_all(survey.map_or(&[], |survey| &survey.unreachable));
        let mut supply = Self {
            states: BTreeMap::new(),
            kept_open_by: BTreeMap::new(),
        };
        let mut lingering = BTreeMap::new();
        for left in leftovers::all(world) {
            let Step::Linger { processes, may_end } = &left.cleanup.step else {
                continue;
            };
            for &unit in &left.units {
                supply.kept_open_by.insert(unit, left.grant.user.uid);
                if *may_end {
                    lingering.insert(unit, left.cleanup.id);
                    let pids = occupants.entry(unit).or_default();
                    pids.retain(|pid| processes.iter().all(|process| process.id.pid != *pid));
                }
            }
        }
        let emptying = emptying(world);
        for unit in world.inventory.whole_gpus() {
            let is_stopping = |job: &Job| job.run.as_ref().is_some_and(|run| run.is_stopping);
            let is_held = occupancy.grants_on(unit).next().is_some()
                || occupancy.jobs_on(unit).any(|job| !is_stopping(job));
            let state = if unreachable.contains(&unit) || drain::of(unit, world).is_some() {
                State::Blocked
            } else if is_held {
                State::Held
            } else if survey.is_none()
                || emptying.contains(&unit)
                || occupancy.jobs_on(unit).next().is_some()
            {
                State::Emptying
            } else if occupants.get(&unit).is_some_and(|pids| !pids.is_empty()) {
                State::Blocked
            } else if let Some(&cleanup) = lingering.get(&unit) {
                State::Lingering(cleanup)
            } else {
                State::Empty
            };
            supply.states.insert(unit, state);
        }
        supply
    }
}

/// The GPUs of the grants that have ended, until their clean-ups have done what they can.
fn emptying(world: &World) -> BTreeSet<GpuUnit> {
    let now = &world.now;
    let over = world
        .grants
        .iter()
        .filter(|grant| grant.end.is_from_this_boot(now) && !world.is_live(grant));
    let cleanups = world.cleanups.iter().filter(|cleanup| {
        cleanup.due.is_from_this_boot(now)
            && !matches!(cleanup.step, Step::Linger { .. } | Step::CancelPlaceholder)
    });
    let grants = over.chain(cleanups.filter_map(|cleanup| cleanup.grant.as_ref()));
    let units = grants.flat_map(|grant| world.inventory.resolve_all(&grant.gpus));
    units.map(|unit| GpuUnit::whole(unit.gpu)).collect()
}
