//! The processes that have a GPU open, and which of them may be ended.
//!
//! The filter acts only at open, so a process keeps its GPU after its right has gone.

use std::collections::BTreeSet;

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
    pub user: Account,
    /// The process name. The owner controls it, so escape it before printing.
    pub name: String,
    pub cgroup: String,
    pub cgroup_ids: Vec<u64>,
    pub devices: BTreeSet<Device>,
}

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
}

#[derive(Clone, Debug)]
pub struct GpuProcess {
    pub process: SeenProcess,
    pub units: BTreeSet<GpuUnit>,
    /// Those of `units` that it could not open now.
    pub refused: BTreeSet<GpuUnit>,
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
        let spared = match rules.cgroup_rule(&process.cgroup).map(|rule| &rule.source) {
            Some(Source::Job(_) | Source::Tree(_) | Source::LeftTo(_)) => {
                Some(Spared::RunByScheduler)
            }
            _ if process.user.uid == 0 => Some(Spared::RunsAsRoot),
            _ => None,
        };
        Some(Self {
            process: process.clone(),
            units,
            refused,
            spared,
        })
    }

    pub fn is_reclaimable(&self) -> bool {
        !self.refused.is_empty() && self.spared.is_none()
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
