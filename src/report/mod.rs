//! What the gate knows, in the shapes that `--json` and D-Bus give it.
//!
//! These fields are a public interface: add to them, and never rename or remove one.

#![forbid(unsafe_code)]

pub mod advice;
mod announce;
pub mod borrowing;
pub mod containers;
pub mod coverage;
pub mod denials;
pub mod drains;
mod events;
pub mod history;
pub mod metrics;
pub mod outcome;
pub mod services;
pub mod status;
pub mod usage;
pub mod why;

use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

pub use self::announce::announce;
pub use self::events::describe_event;
use crate::host::cgroups;
use crate::policy::event::LoggedGpu;
use crate::policy::inventory::{GpuId, GpuUnit, Index, Instance, Inventory};
use crate::policy::occupancy::Occupancy;
use crate::policy::records::{Grant, Job};
use crate::policy::time::{show_duration, show_time};
use crate::policy::world::World;
use crate::text;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuView {
    /// Absent, like `node`, for a GPU that the driver does not show.
    pub index: Option<Index>,
    pub node: Option<String>,
    pub uuid: Option<String>,
    pub pci: Option<String>,
    /// Present for a MIG slice.
    pub slice: Option<Instance>,
}

impl GpuView {
    pub fn of(unit: GpuUnit, inventory: &Inventory) -> Self {
        let gpu = inventory.gpu(unit);
        Self {
            index: Some(unit.gpu),
            node: Some(gpu.node()),
            uuid: inventory.uuid(unit),
            pci: Some(gpu.pci.to_string()),
            slice: unit.slice,
        }
    }

    fn of_id(id: &GpuId, inventory: &Inventory) -> Self {
        if let Some(unit) = inventory.resolve(id) {
            return Self::of(unit, inventory);
        }
        let mut missing = Self {
            index: None,
            node: None,
            uuid: None,
            pci: None,
            slice: id.slice,
        };
        let name = id.slice_uuid.as_ref().unwrap_or(&id.gpu).clone();
        if name.contains(':') {
            missing.pci = Some(name);
        } else {
            missing.uuid = Some(name);
        }
        missing
    }

    fn of_ids(ids: &[GpuId], inventory: &Inventory) -> Vec<Self> {
        ids.iter().map(|id| Self::of_id(id, inventory)).collect()
    }

    /// `2`, `2/1.0`, or the name of one that is missing.
    pub fn label(&self) -> String {
        match self.index {
            Some(gpu) => GpuUnit {
                gpu,
                slice: self.slice,
            }
            .to_string(),
            None => format!(
                "{} (missing)",
                self.uuid
                    .as_ref()
                    .or(self.pci.as_ref())
                    .map_or("", String::as_str)
            ),
        }
    }
}

/// `GPUs 0, 2`. One that is missing goes by its stored name.
pub fn gpus_of(grant: &Grant, world: &World) -> String {
    text::gpus(LoggedGpu::of_ids(&grant.gpus, &world.inventory))
}

/// `until 2031-03-04 17:00 CET (1h30m)`
pub fn term(end: Timestamp, seconds_left: u64) -> String {
    term_in(TimeZone::system(), end, seconds_left)
}

pub fn term_in(zone: TimeZone, end: Timestamp, seconds_left: u64) -> String {
    let left = show_duration(Duration::from_secs(seconds_left));
    format!("until {} ({left})", show_time(end, zone))
}

pub fn term_of(grant: &Grant, world: &World) -> String {
    term(
        grant.end.wall_clock_end(&world.now),
        grant.end.seconds_left(&world.now),
    )
}

fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantView {
    pub id: u64,
    pub user: String,
    pub uid: u32,
    pub gpus: Vec<GpuView>,
    /// Those of `gpus` that a job has taken for now.
    pub suspended: Vec<GpuView>,
    pub until: Timestamp,
    pub seconds_left: u64,
    pub granted_by: String,
    pub granted_at: Timestamp,
    pub reason: String,
    /// The id of the job that holds its GPUs in the queue.
    pub placeholder_job: Option<String>,
    /// Its account no longer exists, so it gives its GPUs to nobody.
    #[serde(default)]
    pub orphaned: bool,
    /// Its holder took it for themselves.
    #[serde(default)]
    pub borrowed: bool,
    /// Of the request that it was borrowed with.
    #[serde(default)]
    pub ticket: Option<u64>,
    /// The group that it was made to. Each member has a grant.
    #[serde(default)]
    pub group: Option<String>,
    /// The id that stands for all of those.
    #[serde(default)]
    pub group_grant: Option<u64>,
}

impl GrantView {
    /// The id that people see: one for all the members of a group.
    pub fn shared_id(&self) -> u64 {
        self.group_grant.unwrap_or(self.id)
    }

    pub fn of(grant: &Grant, world: &World) -> Self {
        Self::among(grant, &Occupancy::of(world), world)
    }

    fn among(grant: &Grant, occupancy: &Occupancy, world: &World) -> Self {
        let inventory = &world.inventory;
        let suspended = inventory
            .resolve_all(&grant.gpus)
            .into_iter()
            .filter(|&unit| occupancy.suspended_by(grant, unit).is_some());
        Self {
            id: grant.id,
            user: grant.user.name.clone(),
            uid: grant.user.uid,
            gpus: GpuView::of_ids(&grant.gpus, inventory),
            suspended: suspended.map(|unit| GpuView::of(unit, inventory)).collect(),
            until: whole_seconds(grant.end.wall_clock_end(&world.now)),
            seconds_left: grant.end.seconds_left(&world.now),
            granted_by: grant.granted_by.name.clone(),
            granted_at: whole_seconds(grant.granted_at),
            reason: grant.reason.clone(),
            placeholder_job: grant.placeholder.as_ref().map(|job| job.id.clone()),
            orphaned: world.is_orphaned(grant),
            borrowed: grant.borrowed.is_some(),
            ticket: grant.borrowed.as_ref().map(|borrowed| borrowed.ticket),
            group: grant.group.as_ref().map(|group| group.name.clone()),
            group_grant: grant.group.as_ref().map(|group| group.first_id),
        }
    }

    pub fn all(world: &World) -> Vec<Self> {
        let occupancy = Occupancy::of(world);
        world
            .live_grants()
            .map(|grant| Self::among(grant, &occupancy, world))
            .collect()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobView {
    pub scheduler: String,
    pub id: String,
    pub user: String,
    pub uid: u32,
    /// Absent on a hybrid cgroup host.
    pub cgroup: Option<String>,
    pub gpus: Vec<GpuView>,
    pub seconds_running: u64,
    /// It began while the gate was lifted, and may open every GPU until it ends.
    #[serde(default)]
    pub unconfined: bool,
    /// Its time limit, if that is known.
    #[serde(default)]
    pub until: Option<Timestamp>,
}

impl JobView {
    pub fn of(job: &Job, world: &World) -> Self {
        let cgroup = job
            .cgroups
            .iter()
            .find(|cgroup| cgroups::exists(cgroup.as_str()))
            .or(job.cgroups.first());
        Self {
            scheduler: job.key.scheduler.clone(),
            id: job.key.id.clone(),
            user: job.user.name.clone(),
            uid: job.user.uid,
            cgroup: cgroup.map(ToString::to_string),
            gpus: GpuView::of_ids(&job.gpus, &world.inventory),
            seconds_running: world.now.since_boot.saturating_sub(job.started).as_secs(),
            unconfined: job.is_unconfined(),
            until: job.until.map(whole_seconds),
        }
    }

    pub fn all(world: &World) -> Vec<Self> {
        world.jobs.iter().map(|job| Self::of(job, world)).collect()
    }
}
