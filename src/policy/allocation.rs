//! Picking a job's GPUs, for a scheduler that hands out only a count.

use super::drain;
use super::inventory::GpuUnit;
use super::occupancy::Occupancy;
use super::records::JobKey;
use super::world::World;

/// What counts as one GPU each: a partitioned GPU is used through its slices.
pub fn allocatable(world: &World) -> impl Iterator<Item = GpuUnit> {
    world
        .inventory
        .units()
        .filter(|&unit| unit.slice.is_some() || world.inventory.gpu(unit).slices.is_empty())
}

/// Adds GPUs that no other job has to `chosen`, until there are `count`. It prefers free GPUs
/// to granted ones, and takes drained ones last.
pub fn pick(key: &JobKey, mut chosen: Vec<GpuUnit>, count: usize, world: &World) -> Vec<GpuUnit> {
    let occupancy = Occupancy::of(world);
    let is_free = |unit: &GpuUnit| {
        !chosen.contains(unit) && occupancy.jobs_on(*unit).all(|job| job.key == *key)
    };
    let mut free: Vec<GpuUnit> = allocatable(world).filter(is_free).collect();
    free.sort_by_key(|&unit| {
        let is_lent = occupancy.grants_on(unit).next().is_some();
        (drain::of(unit, world).is_some(), is_lent)
    });
    free.truncate(count.saturating_sub(chosen.len()));
    chosen.extend(free);
    chosen.sort();
    chosen
}
