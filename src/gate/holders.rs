//! The processes that have a GPU open, and ending those that have no right to it.
//!
//! The filter acts only at open, so a process keeps its GPU after its right has gone.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::process::Signal;

use crate::error::{Error, Result};
use crate::host::process::{self, Handle, Process};
use crate::host::{self, users};
use crate::policy::config::Mode;
use crate::policy::inventory::{GpuUnit, MODESET};
use crate::policy::records::Account;
use crate::policy::rules::{Rules, Source};
use crate::policy::world::World;
use crate::store;
use crate::text::{list, printable};

#[derive(Clone, Debug)]
pub struct GpuProcess {
    pub process: Process,
    pub units: BTreeSet<GpuUnit>,
    /// Those of `units` that it could not open now.
    pub refused: BTreeSet<GpuUnit>,
    /// root's processes, and those that a scheduler runs, are never signalled.
    pub protected: bool,
}

impl GpuProcess {
    fn of(pid: u32, world: &World, rules: &Rules) -> Option<Self> {
        let open = process::open_devices(pid)
            .into_iter()
            .filter(|&device| device != MODESET && rules.needed(device).is_some());
        let held: Vec<_> = open
            .filter_map(|device| Some((device, world.inventory.owner_of(device)?)))
            .collect();
        if held.is_empty() {
            return None;
        }
        let process = Process::read(pid).ok()?;
        let caller = process.opener();
        let refused = held
            .iter()
            .filter(|(device, _)| !rules.decide(&caller, *device, world.now.since_boot).allowed);
        let scheduled = rules
            .cgroup_rule(&caller.cgroup)
            .is_some_and(|rule| !matches!(rule.source, Source::Access(_)));
        Some(Self {
            protected: process.uid == 0 || scheduled,
            refused: refused.map(|(_, unit)| *unit).collect(),
            units: held.iter().map(|(_, unit)| *unit).collect(),
            process,
        })
    }

    pub fn is_reclaimable(&self) -> bool {
        !self.refused.is_empty() && !self.protected
    }
}

/// Other users' processes are seen only by root.
pub fn all(world: &World) -> Vec<GpuProcess> {
    let rules = Rules::of(world);
    process::pids()
        .into_iter()
        .filter_map(|pid| GpuProcess::of(pid, world, &rules))
        .collect()
}

pub fn reclaimable(world: &World) -> Vec<GpuProcess> {
    all(world)
        .into_iter()
        .filter(GpuProcess::is_reclaimable)
        .collect()
}

/// The processes of one user, or of their subordinate uids, that are left on `units`.
pub fn left_by(user: &Account, units: &[GpuUnit], world: &World) -> Vec<GpuProcess> {
    if world.resolved.orphans.contains(user) {
        // What runs under that uid now is someone else's.
        return Vec::new();
    }
    // A world with no grants left has not read the ranges.
    let subuids = World {
        subuids: users::subuids(),
        ..world.clone()
    }
    .subuids_of([user]);
    let is_theirs = |uid| uid == user.uid || subuids.iter().any(|(range, _)| range.contains(&uid));
    let is_there = |holder: &GpuProcess| {
        holder
            .refused
            .iter()
            .any(|held| units.iter().any(|unit| unit.overlaps(*held)))
    };
    reclaimable(world)
        .into_iter()
        .filter(|holder| is_theirs(holder.process.uid) && is_there(holder))
        .collect()
}

/// Nothing is ended for a rule that is not being enforced.
pub fn check_enforcing(world: &World) -> Result<()> {
    super::require_enabled()?;
    if store::PAUSED.is_set() {
        Err(
            Error::failed("no process is ended while the gate is paused")
                .fix("run `gpu-gate resume` first"),
        )
    } else if world.config.mode == Mode::Audit {
        Err(Error::failed("no process is ended in audit mode"))
    } else {
        Rules::of(world)
            .check_size()
            .map_err(|error| error.context("no process is ended while rules are left out"))
    }
}

pub fn reclaim_all(by: &Account) -> Result<usize> {
    end(
        &reclaimable(&super::look()),
        &by.to_string(),
        "it has no right to the GPU",
    )
}

/// Sends SIGTERM, waits out the grace period, and sends SIGKILL. Returns how many were signalled.
pub fn end(holders: &[GpuProcess], by: &str, why: &str) -> Result<usize> {
    let world = super::look();
    check_enforcing(&world)?;
    let handles = holders
        .iter()
        .filter_map(|holder| Some((holder.process.id.pid, Handle::of(holder.process.id)?)));
    let mut targets: Vec<(u32, Handle)> = handles.collect();
    signal(&mut targets, &world, (Signal::TERM, "SIGTERM"), by, why);
    let signalled = targets.len();

    let wait = |targets: &mut Vec<(u32, Handle)>, limit| {
        let deadline = host::since_boot().saturating_add(limit);
        targets
            .retain(|(_, handle)| !handle.ends_within(deadline.saturating_sub(host::since_boot())));
    };
    wait(&mut targets, world.config.grace);
    // A new grant or a pause during the grace period saves them.
    let world = super::look();
    if check_enforcing(&world).is_ok() {
        signal(&mut targets, &world, (Signal::KILL, "SIGKILL"), by, why);
        wait(&mut targets, Duration::from_secs(10));
    }
    Ok(signalled)
}

/// Signals and keeps those that hold a GPU without a right at this moment.
fn signal(
    targets: &mut Vec<(u32, Handle)>,
    world: &World,
    (signal, name): (Signal, &str),
    by: &str,
    why: &str,
) {
    let rules = Rules::of(world);
    targets.retain(|(pid, handle)| {
        let Some(holder) = GpuProcess::of(*pid, world, &rules).filter(GpuProcess::is_reclaimable) else { return false };
        let sent = handle.signal(signal).is_ok();
        if sent {
            let (user, program) = (users::by_uid(holder.process.uid), printable(&holder.process.name));
            let gpus = list(holder.refused.iter().filter_map(|&unit| world.inventory.uuid(unit)));
            tracing::warn!(
                event = "kill", by, user = %user, uid = user.uid, gpus, reason = why, pid, signal = name,
                "sent {name} to {program} (pid {pid}) of {user} on {}: {why}", crate::text::gpus(&holder.refused)
            );
        }
        sent
    });
}
