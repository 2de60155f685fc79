//! Who holds each GPU, and who is using it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GpuView, GrantView, JobView, advice};
use crate::filter::Filter;
use crate::gate::holders::{self, GpuProcess};
use crate::gpu::nvml::{self, Reading};
use crate::host::{self, users};
use crate::policy::config::Mode;
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::rights::is_nvidia_gpu;
use crate::policy::world::World;
use crate::store;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Enforcing,
    Audit,
    Paused,
    /// Set up and not paused, yet the filter is not attached.
    Detached,
    NotSetUp,
}

impl State {
    /// Only root can ask the kernel. Others take the records' word.
    pub fn of(world: &World) -> Self {
        if !store::ENABLED.is_set() {
            Self::NotSetUp
        } else if store::PAUSED.is_set() {
            Self::Paused
        } else if host::is_root() && !Filter::of_host().is_ok_and(|filter| filter.is_attached()) {
            Self::Detached
        } else if world.config.mode == Mode::Audit {
            Self::Audit
        } else {
            Self::Enforcing
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Enforcing => "enforcing",
            Self::Audit => "in audit mode: nothing is refused",
            Self::Paused => "PAUSED: every GPU is open to everyone until `gpu-gate resume`",
            Self::Detached => "DETACHED: every GPU is open to everyone; see `gpu-gate check`",
            Self::NotSetUp => "not set up: every GPU is open to everyone",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub host: String,
    pub state: State,
    pub daemon_running: bool,
    /// Each GPU, followed by its slices.
    pub gpus: Vec<GpuStatus>,
    pub grants: Vec<GrantView>,
    pub jobs: Vec<JobView>,
    /// Refused opens since the filter was loaded.
    pub denials_total: Option<u64>,
    /// What is missing, in words.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuStatus {
    #[serde(flatten)]
    pub gpu: GpuView,
    pub model: String,
    pub holders: Vec<HolderView>,
    pub load_percent: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    /// Absent if only the daemon could have told, and it is not running.
    pub processes: Option<Vec<ProcessView>>,
    /// Held, with no load or no process.
    pub idle: bool,
    pub used_without_right: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HolderView {
    /// `job` or `grant`.
    pub kind: String,
    pub scheduler: Option<String>,
    pub id: String,
    pub user: String,
    pub seconds_left: Option<u64>,
    pub suspended: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessView {
    pub pid: u32,
    pub uid: u32,
    pub user: String,
    pub program: String,
    pub has_right: bool,
    /// Whether `reclaim` would end it.
    pub reclaimable: bool,
}

impl Status {
    /// Asks NVML and walks `/proc`, so it is not quick.
    pub fn gather(world: &World, daemon_running: bool) -> Self {
        let mut notes = Vec::new();
        let has_nvidia = world.inventory.caps_major.is_some()
            || world
                .inventory
                .gpus
                .iter()
                .any(|gpu| gpu.device.major == crate::policy::inventory::NVIDIA_MAJOR);
        let readings = if has_nvidia && host::is_root() {
            nvml::ask(Duration::from_secs(1))
        } else {
            Ok(Vec::new())
        };
        notes.extend(
            readings
                .as_ref()
                .ok()
                .and_then(|readings| unreachable(world, readings)),
        );
        let readings = readings.unwrap_or_else(|error| {
            notes.push(format!("no load or memory: {}", error.message));
            Vec::new()
        });
        let holders = host::is_root().then(|| holders::all(world));
        let state = State::of(world);
        if !daemon_running && state != State::NotSetUp {
            notes.push(
                "the daemon is not answering; the kernel still applies every rule".to_owned(),
            );
        }
        let (grants, jobs) = (GrantView::all(world), JobView::all(world));
        notes.extend(missing(world, &grants, &jobs));
        notes.extend(advice::unconfined_jobs(world));
        for grant in world.live_grants().filter(|grant| world.is_orphaned(grant)) {
            notes.push(format!(
                "{grant} is orphaned: that account is gone or renamed; end it with `gpu-gate revoke {}`",
                grant.id
            ));
        }
        Self {
            host: host::name(),
            state,
            daemon_running,
            gpus: world
                .inventory
                .units()
                .map(|unit| GpuStatus::of(unit, world, &readings, holders.as_deref()))
                .collect(),
            grants,
            jobs,
            denials_total: Filter::of_host()
                .ok()
                .and_then(|filter| filter.denied_count()),
            notes,
        }
    }
}

/// The driver goes on listing a GPU that has fallen off the bus, so only NVML shows the loss.
fn unreachable(world: &World, readings: &[Reading]) -> Option<String> {
    let inventory = &world.inventory;
    let is_lost = |&unit: &GpuUnit| {
        let gpu = inventory.gpu(unit);
        is_nvidia_gpu(gpu.device)
            && gpu.uuid.is_some()
            && nvml::reading_of(readings, unit, inventory).is_none()
    };
    let lost: Vec<GpuUnit> = inventory.whole_gpus().filter(is_lost).collect();
    (host::is_root() && !lost.is_empty()).then(|| {
        format!(
            "NVML cannot reach {}; see `nvidia-smi` and the kernel's log",
            crate::text::gpus(lost)
        )
    })
}

fn missing(world: &World, grants: &[GrantView], jobs: &[JobView]) -> Vec<String> {
    let inventory = &world.inventory;
    let mut notes = Vec::new();
    if inventory.gpus.is_empty() {
        notes.push("no GPU was found; is the driver loaded?".to_owned());
    }
    let nameless: Vec<GpuUnit> = inventory
        .whole_gpus()
        .filter(|&unit| inventory.gpu(unit).uuid.is_none())
        .collect();
    if !nameless.is_empty() {
        notes.push(format!(
            "the driver shows no UUID yet for {}",
            crate::text::gpus(nameless)
        ));
    }
    let mut check = |holder: String, gpus: &[GpuView]| {
        notes.extend(
            gpus.iter()
                .filter(|gpu| gpu.index.is_none())
                .map(|gpu| format!("{holder} is for {}", gpu.label())),
        );
    };
    grants
        .iter()
        .for_each(|grant| check(format!("grant {}", grant.id), &grant.gpus));
    jobs.iter()
        .for_each(|job| check(format!("job {}", job.id), &job.gpus));
    for rule in &world.config.access {
        let ids = world
            .resolved
            .gpu_lists
            .get(&rule.gpus.text)
            .into_iter()
            .flatten();
        check(
            format!("the [[access]] rule at line {}", rule.line),
            &ids.map(|id| GpuView::of_id(id, inventory))
                .collect::<Vec<_>>(),
        );
    }
    notes.extend(
        store::GRANTS
            .load()
            .err()
            .into_iter()
            .chain(store::STANDING.load().err())
            .map(|error| error.message),
    );
    notes
}

impl GpuStatus {
    fn of(
        unit: GpuUnit,
        world: &World,
        readings: &[Reading],
        holders: Option<&[GpuProcess]>,
    ) -> Self {
        let inventory = &world.inventory;
        let reading = nvml::reading_of(readings, unit, inventory);
        let occupancy = Occupancy::of(world);
        let is_here = |ids: &[_]| inventory.resolve_all(ids).contains(&unit);
        let grants = world.live_grants().filter(|grant| is_here(&grant.gpus));
        let is_placeholder = |job| world.live_grants().any(|grant| grant.is_held_by(job));
        let jobs = world
            .jobs
            .iter()
            .filter(|job| is_here(&job.gpus) && !is_placeholder(job));
        let jobs = jobs.map(|job| HolderView {
            kind: "job".to_owned(),
            scheduler: Some(job.key.scheduler.clone()),
            id: job.key.id.clone(),
            user: job.user.name.clone(),
            // Slurm writes "no limit" as a year.
            seconds_left: job
                .until
                .and_then(|end| end.duration_since(world.now.utc).as_secs().try_into().ok())
                .filter(|&left| left < 300 * 86_400),
            suspended: false,
        });
        let grants = grants.map(|grant| HolderView {
            kind: "grant".to_owned(),
            scheduler: None,
            id: grant.id.to_string(),
            user: grant.user.name.clone(),
            seconds_left: Some(grant.end.seconds_left(&world.now)),
            suspended: occupancy.suspended_by(grant, unit).is_some(),
        });
        let held_by: Vec<HolderView> = jobs.chain(grants).collect();
        let processes = holders.map(|holders| {
            holders
                .iter()
                .filter(|holder| holder.units.contains(&unit))
                .map(|holder| ProcessView::of(holder, unit))
                .collect::<Vec<_>>()
        });
        let load_percent = reading.and_then(|reading| reading.load_percent);
        Self {
            gpu: GpuView::of(unit, inventory),
            model: inventory.gpu(unit).model.clone(),
            idle: !held_by.is_empty()
                && load_percent.map_or(processes.as_ref().is_some_and(Vec::is_empty), |load| {
                    load == 0
                }),
            used_without_right: processes.iter().flatten().any(|process| !process.has_right),
            holders: held_by,
            load_percent,
            memory_used_bytes: reading.and_then(|reading| reading.memory_used),
            memory_total_bytes: reading.and_then(|reading| reading.memory_total),
            processes,
        }
    }
}

impl ProcessView {
    fn of(holder: &GpuProcess, unit: GpuUnit) -> Self {
        let has_right = !holder.refused.contains(&unit);
        Self {
            pid: holder.process.id.pid,
            uid: holder.process.uid,
            user: users::by_uid(holder.process.uid).name,
            program: holder.process.name.clone(),
            has_right,
            reclaimable: !has_right && holder.is_reclaimable(),
        }
    }
}
