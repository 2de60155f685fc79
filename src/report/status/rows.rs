//! The status of one GPU or slice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{GpuStatus, HolderView, ProcessView, Usage, stuck_processes};
use crate::gpu::nvml::Reading;
use crate::policy::drain;
use crate::policy::event::LoggedProcess;
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::processes::{GpuProcess, name_program};
use crate::policy::records::{Job, JobKey};
use crate::policy::world::World;
use crate::report::GpuView;
use crate::report::drains::DrainView;

/// Slurm writes "no limit" as a year.
const LONGEST_TIME_LIMIT: u64 = 300 * 86_400;

/// What the rows of all the GPUs are made from.
pub(super) struct Sources<'a> {
    world: &'a World,
    usage: &'a Usage,
    occupancy: Occupancy<'a>,
    /// Each is shown as its grant.
    placeholders: BTreeSet<&'a JobKey>,
    stuck: Vec<&'a LoggedProcess>,
    idle_times: BTreeMap<GpuUnit, Duration>,
}

impl<'a> Sources<'a> {
    pub(super) fn of(
        world: &'a World,
        usage: &'a Usage,
        idle_times: BTreeMap<GpuUnit, Duration>,
    ) -> Self {
        Self {
            world,
            usage,
            occupancy: Occupancy::of(world),
            placeholders: world
                .live_grants()
                .filter_map(|grant| grant.placeholder.as_ref())
                .collect(),
            stuck: stuck_processes(world),
            idle_times,
        }
    }

    pub(super) fn gpu(&self, unit: GpuUnit) -> GpuStatus {
        let inventory = &self.world.inventory;
        let answer = self.usage.nvml.as_ref();
        let reading = answer.and_then(|answer| answer.reading_of(unit, inventory));
        let load_percent = reading.and_then(|reading| reading.load_percent);
        let holders = self.holders(unit);
        let processes = self.processes(unit);
        let all = || processes.iter().flatten();
        let has_no_work = match load_percent {
            Some(load) => load == 0,
            None => processes.is_some() && all().all(|process| process.open_only),
        };
        let has_load = load_percent.is_some_and(|load| load > 0);
        let idle_seconds = if has_load {
            None
        } else {
            self.idle_times.get(&unit).map(Duration::as_secs)
        };
        GpuStatus {
            gpu: GpuView::of(unit, inventory),
            model: inventory.gpu(unit).model.clone(),
            idle: !holders.is_empty() && has_no_work,
            idle_seconds,
            in_use: all().any(|process| !process.open_only)
                || has_load
                || reading.is_some_and(Reading::has_compute_context),
            used_without_right: all().any(|process| !process.has_right && !process.open_only),
            open_without_right: all().any(|process| !process.has_right),
            unreachable: answer.is_some_and(|answer| answer.is_unreachable(unit, inventory)),
            drained: drain::of(unit, self.world).map(DrainView::of),
            holders,
            load_percent,
            memory_used_bytes: reading.and_then(|reading| reading.memory_used),
            memory_total_bytes: reading.and_then(|reading| reading.memory_total),
            processes,
        }
    }

    /// Those of exactly this GPU or slice.
    fn holders(&self, unit: GpuUnit) -> Vec<HolderView> {
        let world = self.world;
        let mut holders = Vec::new();
        for job in self.occupancy.jobs_on(unit) {
            if world.inventory.resolve_all(&job.gpus).contains(&unit)
                && !self.placeholders.contains(&job.key)
            {
                holders.push(HolderView {
                    kind: "job".to_owned(),
                    scheduler: Some(job.key.scheduler.clone()),
                    id: job.key.id.clone(),
                    user: job.user.name.clone(),
                    seconds_left: seconds_left(job, world),
                    suspended: false,
                    group: None,
                    group_grant: None,
                });
            }
        }
        for grant in self.occupancy.grants_on(unit) {
            if world.inventory.resolve_all(&grant.gpus).contains(&unit) {
                holders.push(HolderView {
                    kind: "grant".to_owned(),
                    scheduler: None,
                    id: grant.id.to_string(),
                    user: grant.user.name.clone(),
                    seconds_left: Some(grant.end.seconds_left(&world.now)),
                    suspended: self.occupancy.suspended_by(grant, unit).is_some(),
                    group: grant.group.as_ref().map(|group| group.name.clone()),
                    group_grant: grant.group.as_ref().map(|group| group.first_id),
                });
            }
        }
        holders
    }

    fn processes(&self, unit: GpuUnit) -> Option<Vec<ProcessView>> {
        let mut views = Vec::new();
        for found in self.usage.processes.as_ref()? {
            let is_stuck = self.stuck.iter().any(|stuck| stuck.id == found.process.id);
            if found.units.contains(&unit) && !is_stuck {
                views.push(ProcessView::of(found, unit));
            }
        }
        for stuck in &self.stuck {
            if stuck
                .gpus
                .iter()
                .any(|gpu| self.world.inventory.resolve(&gpu.id) == Some(unit))
            {
                views.push(ProcessView::of_stuck(stuck));
            }
        }
        Some(views)
    }
}

fn seconds_left(job: &Job, world: &World) -> Option<u64> {
    if let Some(run) = &job.run {
        return Some(run.end.seconds_left(&world.now));
    }
    let left = job.until?.duration_since(world.now.utc).as_secs();
    u64::try_from(left)
        .ok()
        .filter(|&left| left < LONGEST_TIME_LIMIT)
}

impl ProcessView {
    pub fn name(&self) -> String {
        name_program(&self.program, self.container.as_deref())
    }

    fn of(found: &GpuProcess, unit: GpuUnit) -> Self {
        let has_right = !found.refused.contains(&unit);
        Self {
            pid: found.process.id.pid,
            uid: found.process.user.uid,
            user: found.process.user.name.clone(),
            program: found.process.name.clone(),
            container: found.process.container.clone(),
            has_right,
            open_only: !found.used.contains(&unit),
            reclaimable: !has_right && found.is_reclaimable(),
            spared: if has_right { None } else { found.spared },
            stuck: false,
        }
    }

    fn of_stuck(process: &LoggedProcess) -> Self {
        Self {
            pid: process.id.pid,
            uid: process.user.uid,
            user: process.user.name.clone(),
            program: process.program.clone(),
            container: process.container.clone(),
            has_right: false,
            open_only: false,
            reclaimable: false,
            spared: None,
            stuck: true,
        }
    }
}
