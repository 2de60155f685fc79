//! What an admin is told of a drain.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{GpuView, whole_seconds};
use crate::policy::decision::Decision;
use crate::policy::drain::Drain;
use crate::policy::event::{LoggedGpu, What};
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::records::Grant;
use crate::policy::world::World;
use crate::scheduler;
use crate::text::{self, list};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrainView {
    pub by: String,
    pub at: Timestamp,
    pub reason: String,
}

impl DrainView {
    pub fn of(drain: &Drain) -> Self {
        Self {
            by: drain.by.name.clone(),
            at: whole_seconds(drain.at),
            reason: drain.reason.clone(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct DrainOutcome {
    /// Those that were drained or undrained.
    pub gpus: Vec<GpuView>,
    pub notes: Vec<String>,
}

impl DrainOutcome {
    pub fn of(decision: &Decision) -> Self {
        let world = &decision.world;
        let mut outcome = Self {
            gpus: Vec::new(),
            notes: Vec::new(),
        };
        let view = |gpu: &LoggedGpu| GpuView::of_id(&gpu.id, &world.inventory);
        for event in &decision.events {
            if let What::Drain { gpus, .. } | What::Undrain { gpus, .. } = &event.what {
                outcome.gpus.extend(gpus.iter().map(view));
            }
            if let What::Drain { gpus, .. } = &event.what {
                let ids: Vec<_> = gpus.iter().map(|gpu| gpu.id.clone()).collect();
                let units = world.inventory.resolve_all(&ids);
                outcome.notes.extend(who_still_gets(&units, world));
                outcome.notes.extend(advice_for_schedulers(&units, world));
            }
        }
        outcome
    }
}

fn who_still_gets(units: &[GpuUnit], world: &World) -> Vec<String> {
    let occupancy = Occupancy::of(world);
    let mut notes = Vec::new();
    for &unit in units {
        let jobs = occupancy.jobs_on(unit).map(ToString::to_string);
        let grants = occupancy.grants_on(unit).map(Grant::shared_name);
        let mut holders: Vec<String> = jobs.chain(grants).collect();
        holders.dedup();
        if !holders.is_empty() {
            notes.push(format!(
                "GPU {unit} stays with {} until the end.",
                list(holders)
            ));
        }
    }
    for rule in &world.config.access {
        let mut given = world.access_units(rule);
        given.retain(|given| units.iter().any(|unit| unit.overlaps(*given)));
        if !given.is_empty() {
            notes.push(format!(
                "The [[access]] rule at line {} still gives {}.",
                rule.line,
                text::gpus(given)
            ));
        }
    }
    notes
}

/// The schedulers are asked which GPUs they have. One that does not say may have any.
pub fn advice_for_schedulers(units: &[GpuUnit], world: &World) -> Vec<String> {
    let mut notes = Vec::new();
    for name in world.resolved.trees.keys() {
        let Some(scheduler) = scheduler::named(name, &world.config) else {
            continue;
        };
        let mut managed = units.to_vec();
        if let Ok(own) = scheduler.gpus(&world.inventory) {
            managed.retain(|unit| own.iter().any(|other| other.overlaps(*unit)));
        }
        if !managed.is_empty() {
            notes.push(format!(
                "{} may still pick {} for any of its jobs. To stop that, {}.",
                scheduler.title(),
                text::gpus(managed),
                scheduler.drain_advice()
            ));
        }
    }
    notes
}
