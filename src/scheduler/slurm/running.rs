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
use crate::scheduler::{Review, has_cgroup};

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
    let mut allocations = Vec::new();
    for row in queue.rows()? {
        if let Some(allocation) = allocation(queue, &row)? {
            allocations.push(allocation);
        }
    }
    Ok(allocations)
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
    for job in &world.jobs {
        if job.key.scheduler == NAME && is_finished(job, &rows, &review, world) {
            review.finished.push(job.clone());
        }
    }
    let Some(node) = node else {
        return Ok(review);
    };
    for row in &rows {
        if is_placeholder(&row.id, &review) {
            continue;
        }
        let old = world
            .job(&JobKey::new(NAME, &row.id))
            .filter(|record| !review.finished.contains(record));
        if old.is_some_and(|old| !old.is_partial) {
            continue;
        }
        // One job that cannot be read must not hide the others.
        let Some(job) = record_of(queue, node, row, world).or_warn().flatten() else {
            continue;
        };
        match old {
            None => review.unrecorded.push(Job {
                from_queue: true,
                numbering: None,
                ..job
            }),
            Some(partial) => {
                let whole = Job {
                    gpus: job.gpus,
                    is_partial: false,
                    ..partial.clone()
                };
                review.completed.push((partial.clone(), whole));
            }
        }
    }
    Ok(review)
}

fn is_placeholder(id: &str, review: &Review) -> bool {
    review.placeholders.iter().any(|(other, _)| other == id)
}

/// Whether the queue shows that a recorded job is over.
fn is_finished(job: &Job, rows: &[Row], review: &Review, world: &World) -> bool {
    let id = &job.key.id;
    let id_is_reused = rows
        .iter()
        .any(|row| row.id == *id && row.uid != job.user.uid);
    let holds_a_grant = world
        .grants
        .iter()
        .any(|grant| grant.is_held_by(job) && grant.borrowed.is_none());
    if id_is_reused || (holds_a_grant && !is_placeholder(id, review)) {
        return true;
    }
    let is_queued = rows.iter().any(|row| row.id == *id);
    // Slurm may have given up on a job whose processes it cannot kill.
    !is_queued && !has_cgroup(job)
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
