//! Records for jobs that no Prolog has reported: those that began before setup, and allocations
//! that have had no step yet.

use std::time::Duration;

use super::node::{Allocation, Node};
use super::queue::{Queue, Row};
use super::{NAME, placeholder};
use crate::error::{Error, Result};
use crate::filter::support::has_device_filter;
use crate::host::{cgroups, journal::OrWarn, users};
use crate::policy::records::{Job, JobKey};
use crate::policy::world::World;
use crate::scheduler::Review;

/// With this, all the nodes of a cluster together ask the controller about once a second.
const PAUSE_PER_NODE: Duration = Duration::from_secs(1);
const SHORTEST_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);

fn allocation(queue: &Queue, row: &Row) -> Result<Option<Allocation>> {
    if row.is_in_transit {
        Ok(None)
    } else {
        queue.allocation(row, users::by_uid(row.uid))
    }
}

/// What each job on the node was given.
pub fn allocations(queue: &Queue) -> Result<Vec<Allocation>> {
    queue
        .rows()?
        .iter()
        .filter_map(|row| allocation(queue, row).transpose())
        .collect()
}

/// The record of a job that began while nothing confined it, except perhaps Slurm.
pub fn adopt(node: &Node, allocation: &Allocation, world: &World) -> Result<Job> {
    let units = node.units(&allocation.positions, &world.inventory)?;
    let mut job = node.job(allocation, &units, world, true)?;
    // ConstrainDevices may have been set since the job began.
    let cgroup = job
        .cgroups
        .iter()
        .find(|cgroup| cgroups::exists(cgroup.as_str()));
    if node.constrains_devices
        && cgroup.is_some_and(|cgroup| !has_device_filter(&cgroups::directory(cgroup.as_str())))
    {
        job.numbering = node.numbering(allocation, &units, world.config.naming(), true);
    }
    Ok(job)
}

/// Fails if jobs go on here with no slurmd, since they could not be given their rules.
pub fn check_none_without_slurmd() -> Result<()> {
    let jobs = super::conf::matching(&cgroups::directory("*.slice/*slurmstepd.scope/*/step_*"));
    if jobs.is_empty() {
        return Ok(());
    }
    Err(Error::failed(
        "Slurm's jobs are running here while slurmd is stopped, so they would lose their GPUs",
    )
    .fix("start slurmd"))
}

/// Compares the records in `world` with the queue. `node` is absent while slurmd is stopped.
pub fn review(queue: &Queue, node: Option<&Node>, world: &World) -> Result<Review> {
    let rows = queue.rows()?;
    let mut review = Review::default();
    if rows.iter().any(|row| row.uid == 0) {
        review.placeholders = placeholder::all(queue)?;
    }
    let is_placeholder = |id: &str| review.placeholders.iter().any(|(other, _)| other == id);
    let mut finished = Vec::new();
    for job in world.jobs.iter().filter(|job| job.key.scheduler == NAME) {
        let is_queued = rows
            .iter()
            .any(|row| row.id == job.key.id && row.uid == job.user.uid);
        let is_false_placeholder =
            world.grants.iter().any(|grant| grant.is_held_by(job)) && !is_placeholder(&job.key.id);
        // Slurm may have given up on a job whose processes it cannot kill.
        let has_processes = job
            .cgroups
            .iter()
            .any(|cgroup| cgroups::exists(cgroup.as_str()));
        let id_is_reused = rows
            .iter()
            .any(|row| row.id == job.key.id && row.uid != job.user.uid);
        if id_is_reused || is_false_placeholder || (!is_queued && !has_processes) {
            finished.push(job.clone());
        }
    }
    let (mut unrecorded, mut completed) = (Vec::new(), Vec::new());
    for row in rows.iter().filter(|row| !is_placeholder(&row.id)) {
        let Some(node) = node else { break };
        // One job that cannot be read must not hide the others.
        let read = || record_of(queue, node, row, world).or_warn().flatten();
        match world
            .job(&JobKey::new(NAME, &row.id))
            .filter(|record| !finished.contains(record))
        {
            None => unrecorded.extend(read().map(|job| Job {
                from_queue: true,
                numbering: None,
                ..job
            })),
            Some(old) if old.is_partial => {
                let whole = |job: Job| Job {
                    gpus: job.gpus,
                    is_partial: false,
                    ..old.clone()
                };
                completed.extend(read().map(|job| (old.clone(), whole(job))));
            }
            Some(_) => {}
        }
    }
    Ok(Review {
        finished,
        unrecorded,
        completed,
        ..review
    })
}

fn record_of(queue: &Queue, node: &Node, row: &Row, world: &World) -> Result<Option<Job>> {
    let Some(allocation) = allocation(queue, row)? else {
        return Ok(None);
    };
    let units = node.units(&allocation.positions, &world.inventory)?;
    node.job(&allocation, &units, world, false).map(Some)
}

/// How long to leave the controller alone between two reviews.
pub fn pause(cluster_size: usize) -> Duration {
    (PAUSE_PER_NODE * u32::try_from(cluster_size).unwrap_or(u32::MAX))
        .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_of_a_large_cluster_ask_less_often() {
        assert_eq!(
            [1, 60, 600, 100_000].map(|nodes| pause(nodes).as_secs()),
            [60, 60, 600, 1800]
        );
    }
}
