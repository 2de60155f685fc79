//! Which jobs and grants hold each GPU. It is worked out once, so that a question about one GPU
//! does not cost a search of every job.

use super::drain;
use super::inventory::{GpuId, GpuUnit};
use super::records::{Grant, Job};
use super::world::World;

/// For each GPU's index, the holders of that GPU or of a slice of it, oldest first.
struct ByGpu<'a, T>(Vec<Vec<(GpuUnit, &'a T)>>);

impl<'a, T> ByGpu<'a, T> {
    fn new(world: &World, holders: impl Iterator<Item = (&'a T, &'a Vec<GpuId>)>) -> Self {
        let mut by_gpu = vec![Vec::new(); world.inventory.gpus.len()];
        for (holder, ids) in holders {
            for unit in world.inventory.resolve_all(ids) {
                by_gpu[unit.gpu.0].push((unit, holder));
            }
        }
        Self(by_gpu)
    }

    fn on(&self, unit: GpuUnit) -> impl Iterator<Item = &'a T> {
        let mut last: Option<&T> = None;
        self.0[unit.gpu.0]
            .iter()
            .filter_map(move |&(held, holder)| {
                // One that holds several slices of the GPU is listed once.
                let is_repeated = last.is_some_and(|last| std::ptr::eq(last, holder));
                if is_repeated || !held.overlaps(unit) {
                    return None;
                }
                last = Some(holder);
                Some(holder)
            })
    }
}

pub struct Occupancy<'a> {
    world: &'a World,
    jobs: ByGpu<'a, Job>,
    grants: ByGpu<'a, Grant>,
}

impl<'a> Occupancy<'a> {
    pub fn of(world: &'a World) -> Self {
        Self {
            world,
            jobs: ByGpu::new(world, world.jobs.iter().map(|job| (job, &job.gpus))),
            grants: ByGpu::new(world, world.live_grants().map(|grant| (grant, &grant.gpus))),
        }
    }

    /// The jobs that hold any part of `unit`.
    pub fn jobs_on(&self, unit: GpuUnit) -> impl Iterator<Item = &'a Job> {
        self.jobs.on(unit)
    }

    /// The live grants of any part of `unit`, suspended or not.
    pub fn grants_on(&self, unit: GpuUnit) -> impl Iterator<Item = &'a Grant> {
        self.grants.on(unit)
    }

    /// The job that has taken `unit` from `grant` for as long as it runs.
    pub fn suspended_by(&self, grant: &Grant, unit: GpuUnit) -> Option<&'a Job> {
        self.jobs_on(unit)
            .find(|job| !grant.is_held_by(job) && !grant.shares_with.contains(&job.key))
    }

    /// Whole GPUs that are not drained, and of which no job and no grant holds a part.
    pub fn free_gpus(&self) -> Vec<GpuUnit> {
        let gpus = self.world.inventory.whole_gpus();
        gpus.filter(|&unit| {
            self.jobs_on(unit).next().is_none()
                && self.grants_on(unit).next().is_none()
                && drain::of(unit, self.world).is_none()
        })
        .collect()
    }
}
