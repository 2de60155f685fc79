//! What the daemon answers to a change, so that its caller need not read the records as well.

use serde::{Deserialize, Serialize};

use super::status::State;
use super::{GpuView, GrantView};
use crate::gate::{CleanupReport, Gate, Granted};
use crate::policy::event::LoggedProcess;
use crate::policy::inventory::Inventory;
use crate::policy::occupancy::Occupancy;
use crate::policy::processes::{GpuProcess, name_program};
use crate::policy::records::Grant;
use crate::policy::world::World;
use crate::scheduler;
use crate::text::{self, list, printable};

#[derive(Serialize, Deserialize)]
pub struct GrantOutcome {
    pub grant: GrantView,
    /// What the admin should know, in sentences.
    pub notes: Vec<String>,
}

impl GrantOutcome {
    pub fn of_extension(granted: &Granted) -> Self {
        Self {
            grant: GrantView::of(&granted.grant, &granted.world),
            notes: Vec::new(),
        }
    }

    pub fn of_grant(granted: &Granted, gate: &Gate) -> Self {
        let Granted {
            grant,
            world,
            processes,
        } = granted;
        let mut notes = Vec::new();
        if grant.group.is_some() {
            let grants = world.grants.iter();
            let members = grants.filter(|other| other.shared_id() == grant.shared_id());
            let members = list(members.map(|member| &member.user));
            notes.push(format!("That is {members}."));
        }
        if let Some(job) = &grant.placeholder {
            notes.push(format!("Job {} keeps other jobs away until then.", job.id));
            notes.extend(suspended_by_placeholder(grant, world));
        } else if !world.resolved.trees.is_empty()
            && gate
                .store
                .is_first_time(&format!("reserve-advice.{}", grant.granted_by.uid))
        {
            notes.push(reserve_advice(world));
        }
        let state = State::of(world);
        if state != State::Enforcing {
            notes.push(format!("The gate is {}.", state.describe()));
        }
        let lent = world.inventory.resolve_all(&grant.gpus);
        for found in GpuProcess::all(processes, world) {
            if found.refused.iter().any(|unit| lent.contains(unit)) {
                let process = LoggedProcess::of(&found, &world.inventory);
                notes.push(format!(
                    "{process} still has it open with no right: see `gpu-gate reclaim`."
                ));
            }
        }
        Self {
            grant: GrantView::of(grant, world),
            notes,
        }
    }
}

fn reserve_advice(world: &World) -> String {
    let trees = &world.resolved.trees;
    let mut schedulers = trees
        .keys()
        .filter_map(|name| scheduler::named(name, &world.config));
    let can_reserve = schedulers.any(|scheduler| scheduler.controller().is_some());
    let remedy = if can_reserve {
        " To prevent that, use --count with --reserve."
    } else {
        ""
    };
    format!(
        "{} does not know of grants. If it gives one of these GPUs to a job, the job wins while \
         it runs.{remedy}",
        list(trees.values().map(|tree| &tree.title))
    )
}

fn suspended_by_placeholder(grant: &Grant, world: &World) -> Vec<String> {
    let occupancy = Occupancy::of(world);
    let mut notes = Vec::new();
    for other in world.live_grants() {
        let mut units = world.inventory.resolve_all(&other.gpus);
        units.retain(|&unit| {
            occupancy
                .suspended_by(other, unit)
                .is_some_and(|job| grant.is_held_by(job))
        });
        if !units.is_empty() {
            notes.push(format!("That suspends {other} on {}.", text::gpus(units)));
        }
    }
    notes
}

#[derive(Serialize, Deserialize)]
pub struct RevokedGrant {
    pub id: u64,
    pub user: String,
    pub uid: u32,
    pub gpus: Vec<GpuView>,
    #[serde(default)]
    pub group: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct AffectedProcess {
    pub pid: u32,
    pub uid: u32,
    pub user: String,
    pub program: String,
    #[serde(default)]
    pub container: Option<String>,
    pub gpus: Vec<GpuView>,
}

impl AffectedProcess {
    fn all(processes: &[LoggedProcess], inventory: &Inventory) -> Vec<Self> {
        let mut all = Vec::new();
        for process in processes {
            all.push(Self {
                pid: process.id.pid,
                uid: process.user.uid,
                user: process.user.name.clone(),
                program: process.program.clone(),
                container: process.container.clone(),
                gpus: process
                    .gpus
                    .iter()
                    .map(|gpu| GpuView::of_id(&gpu.id, inventory))
                    .collect(),
            });
        }
        all
    }
}

/// `python (pid 812) of alice on GPU 2`
impl std::fmt::Display for AffectedProcess {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let gpus = text::gpus(self.gpus.iter().map(GpuView::label));
        write!(
            f,
            "{} (pid {}) of {} on {gpus}",
            printable(&name_program(&self.program, self.container.as_deref())),
            self.pid,
            printable(&self.user)
        )
    }
}

/// Of a revocation or a reclaim.
#[derive(Serialize, Deserialize)]
pub struct CleanupOutcome {
    pub revoked: Vec<RevokedGrant>,
    /// How many processes were signalled.
    pub signalled: usize,
    /// Those of them that are gone.
    pub ended: Vec<AffectedProcess>,
    /// Those that not even SIGKILL has ended.
    pub survivors: Vec<AffectedProcess>,
    /// Those that still have a GPU open, and were not to be signalled.
    pub left: Vec<AffectedProcess>,
    /// Why the processes could not be dealt with. The daemon goes on trying.
    pub failure: Option<String>,
    pub notes: Vec<String>,
}

impl CleanupOutcome {
    pub fn of(report: &CleanupReport, gate: &Gate) -> Self {
        let inventory = &report.world.inventory;
        let mut revoked = Vec::new();
        let mut notes = Vec::new();
        for grant in &report.revoked {
            revoked.push(RevokedGrant {
                id: grant.id,
                group: grant.group.as_ref().map(|group| group.name.clone()),
                user: grant.user.name.clone(),
                uid: grant.user.uid,
                gpus: grant
                    .gpus
                    .iter()
                    .map(|gpu| GpuView::of_id(&gpu.id, inventory))
                    .collect(),
            });
            let Some(key) = &grant.placeholder else {
                continue;
            };
            let is_queued = report
                .world
                .cleanups
                .iter()
                .any(|cleanup| cleanup.placeholder() == Some(key));
            if is_queued && report.survivors.is_empty() {
                notes.push(format!(
                    "Slurm does not answer, so job {} holds the GPUs until it does.",
                    key.id
                ));
            } else if is_queued {
                notes.push(format!(
                    "Job {} holds the GPUs until they are empty.",
                    key.id
                ));
            }
        }
        if !revoked.is_empty() && gate.has_unsaved_records() == Ok(true) {
            notes.push(
                "The disk is full or read-only, so this is stored only in /run for now. A reboot \
                 before that is corrected would undo it."
                    .to_owned(),
            );
        }
        Self {
            revoked,
            signalled: report.signalled.len(),
            ended: AffectedProcess::all(&report.ended, inventory),
            survivors: AffectedProcess::all(&report.survivors, inventory),
            left: AffectedProcess::all(&report.left, inventory),
            failure: report.failure.as_ref().map(ToString::to_string),
            notes,
        }
    }
}
