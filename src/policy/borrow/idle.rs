//! Borrowed GPUs that do no work.
//!
//! One reading of the load covers at most a second, so only a long, unbroken row of them counts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Hold;
use crate::policy::cleanup::{self, Step};
use crate::policy::config::IdleConfig;
use crate::policy::event::{IdleAction, LoggedGpu, LoggedGrant, What};
use crate::policy::inventory::{GpuId, GpuUnit};
use crate::policy::processes::check_enforcing;
use crate::policy::records::Account;
use crate::policy::world::World;

/// Only `status` needs the samples of a host with no `[idle]`.
const SLOW_PERIOD: Duration = Duration::from_secs(60);
const PERIOD: Duration = Duration::from_secs(15);
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// After a longer gap between two samples, nothing is known of the time between.
const LONGEST_GAP: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Inactivity {
    /// No program has the GPU open, so releasing it loses nothing.
    Unused,
    /// A program has it open, and there is no load.
    Idle,
}

/// One reading of one GPU. A GPU with MIG slices has no load to read, and so has none.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub load_percent: u32,
    pub memory_used: u64,
    pub has_program: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// Since boot.
    sampled_at: Duration,
    gpus: Vec<Quiet>,
    /// The holds whose users have been warned of their present spell.
    warned: Vec<(u64, Inactivity)>,
}

/// A GPU that has had no load in its last samples.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Quiet {
    ticket: u64,
    gpu: GpuId,
    idle_since: Duration,
    unused_since: Option<Duration>,
    memory_used: u64,
}

/// A hold of which no GPU has done any work for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spell {
    pub ticket: u64,
    pub state: Inactivity,
    pub length: Duration,
    /// Its holder is to be warned. Otherwise they have been, and the hold may be ended.
    pub is_warning: bool,
}

pub fn period(config: IdleConfig) -> Duration {
    let shortest = [
        config.release_unused_after,
        config.warn_after,
        config.end_after,
    ]
    .into_iter()
    .flatten()
    .min();
    shortest.map_or(SLOW_PERIOD, |shortest| {
        (shortest / 4).clamp(SHORTEST_PERIOD, PERIOD)
    })
}

impl Activity {
    /// Returns what there is to do. `at` is when the samples were taken.
    pub fn update(
        &mut self,
        samples: &BTreeMap<GpuUnit, Sample>,
        at: Duration,
        world: &World,
    ) -> Vec<Spell> {
        if at <= self.sampled_at {
            return Vec::new();
        }
        let mut before = std::mem::take(&mut self.gpus);
        if at > self.sampled_at + LONGEST_GAP {
            before.clear();
        }
        self.sampled_at = at;
        for hold in Hold::all(world) {
            for (gpu, unit) in hold
                .gpus()
                .iter()
                .filter_map(|id| Some((id, world.inventory.resolve(id)?)))
            {
                let Some(sample) = samples.get(&unit).filter(|sample| sample.load_percent == 0)
                else {
                    continue;
                };
                // A model that is loading has no load, but its memory grows.
                let earlier = before.iter().find(|quiet| {
                    quiet.ticket == hold.ticket()
                        && quiet.gpu == *gpu
                        && quiet.memory_used == sample.memory_used
                });
                let unused_since = earlier.and_then(|quiet| quiet.unused_since).unwrap_or(at);
                self.gpus.push(Quiet {
                    ticket: hold.ticket(),
                    gpu: gpu.clone(),
                    idle_since: earlier.map_or(at, |quiet| quiet.idle_since),
                    unused_since: (!sample.has_program).then_some(unused_since),
                    memory_used: sample.memory_used,
                });
            }
        }
        let was_warned = std::mem::take(&mut self.warned);
        Hold::all(world)
            .filter_map(|hold| self.spell_of(hold, &was_warned, world.config.idle))
            .collect()
    }

    /// A hold is always warned first, in a sample of its own.
    fn spell_of(
        &mut self,
        hold: Hold,
        was_warned: &[(u64, Inactivity)],
        config: IdleConfig,
    ) -> Option<Spell> {
        let ticket = hold.ticket();
        // A run has a program even before that opens a GPU.
        let may_release = matches!(hold, Hold::Grant(..)) && config.release_unused_after.is_some();
        let (state, warn_after, end_after) =
            if may_release && self.length_of(hold, Inactivity::Unused).is_some() {
                (Inactivity::Unused, None, config.release_unused_after)
            } else {
                (Inactivity::Idle, config.warn_after, config.end_after)
            };
        let length = self.length_of(hold, state)?;
        let warn_after = match (warn_after, end_after) {
            (Some(warn), Some(end)) if warn < end => warn,
            (_, Some(end)) => end / 2,
            (warn, None) => warn?,
        };
        if length < warn_after {
            return None;
        }
        self.warned.push((ticket, state));
        let is_warning = !was_warned.contains(&(ticket, state));
        let is_due = is_warning || end_after.is_some_and(|after| length >= after);
        is_due.then_some(Spell {
            ticket,
            state,
            length,
            is_warning,
        })
    }

    /// For how long every one of its GPUs has been in this state.
    fn length_of(&self, hold: Hold, state: Inactivity) -> Option<Duration> {
        let mut since = Duration::ZERO;
        for gpu in hold.gpus() {
            let quiet = self.quiet(hold.ticket(), gpu)?;
            since = since.max(match state {
                Inactivity::Idle => quiet.idle_since,
                Inactivity::Unused => quiet.unused_since?,
            });
        }
        Some(self.sampled_at - since)
    }

    fn quiet(&self, ticket: u64, gpu: &GpuId) -> Option<&Quiet> {
        self.gpus
            .iter()
            .find(|quiet| quiet.ticket == ticket && quiet.gpu == *gpu)
    }

    /// For how long each borrowed GPU has been seen to do no work.
    pub fn idle_times(&self, world: &World) -> BTreeMap<GpuUnit, Duration> {
        let mut times = BTreeMap::new();
        if world.now.since_boot > self.sampled_at + LONGEST_GAP {
            return times;
        }
        for hold in Hold::all(world) {
            for gpu in hold.gpus() {
                if let (Some(quiet), Some(unit)) =
                    (self.quiet(hold.ticket(), gpu), world.inventory.resolve(gpu))
                {
                    times.insert(unit, self.sampled_at - quiet.idle_since);
                }
            }
        }
        times
    }
}

/// At most one idle hold is ended at a time, since that may be all that the waiters need.
pub(super) fn act(
    world: &mut World,
    spells: &[Spell],
    wanted_by: &BTreeMap<GpuUnit, BTreeSet<u32>>,
) -> Vec<What> {
    let mut events = Vec::new();
    let mut may_end_work =
        spells.iter().any(|spell| !spell.is_warning) && check_enforcing(world).is_ok();
    for spell in spells {
        let Some(hold) = Hold::all(world).find(|hold| hold.ticket() == spell.ticket) else {
            continue;
        };
        if !spell.is_warning && spell.state == Inactivity::Idle {
            let mut waiting = hold
                .units(world)
                .into_iter()
                .filter_map(|unit| wanted_by.get(&unit))
                .flatten();
            let is_stopping = matches!(hold, Hold::Run(_, run) if run.is_stopping);
            if !may_end_work || is_stopping || waiting.all(|&uid| uid == hold.user().uid) {
                continue;
            }
            may_end_work = false;
        }
        events.push(What::Idle {
            hold: hold.to_string(),
            user: hold.user().clone(),
            gpus: LoggedGpu::of_ids(hold.gpus(), &world.inventory),
            state: spell.state,
            seconds: spell.length.as_secs(),
            action: if spell.is_warning {
                IdleAction::Warned
            } else {
                IdleAction::Ended
            },
        });
        if !spell.is_warning {
            events.extend(end(world, spell));
        }
    }
    events
}

fn end(world: &mut World, spell: &Spell) -> Option<What> {
    for run in world.jobs.iter_mut().filter_map(|job| job.run.as_mut()) {
        run.is_stopping |= run.ticket == spell.ticket;
    }
    let at = world.grants.iter().position(|grant| {
        grant
            .borrowed
            .as_ref()
            .is_some_and(|borrowed| borrowed.ticket == spell.ticket)
    })?;
    let grant = world.grants.remove(at);
    let (step, reason) = match spell.state {
        Inactivity::Unused => (cleanup::first_step(&grant, false), "it was not used"),
        Inactivity::Idle => (Step::Terminate, "it was idle while someone waited"),
    };
    let event = What::Revoke {
        grant: LoggedGrant::of(&grant, world),
        by: Account {
            uid: 0,
            name: "gpu-gate".to_owned(),
        },
        reason: reason.to_owned(),
    };
    cleanup::add(world, Some(grant), "gpu-gate", step, Duration::ZERO);
    Some(event)
}
