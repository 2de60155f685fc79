//! Placeholders: allocations of root's that do nothing but keep a grant's GPUs out of the queue.
//!
//! A job is ours if it is root's, is on this node, and has a name that starts with [`PREFIX`]. An
//! id alone proves nothing, since Slurm counts from 1 again when it has lost its state.

use std::time::Duration;

use super::allocation;
use super::node::{Allocation, Node};
use super::queue::Queue;
use super::request::{Refusal, Request, minutes, word_after};
use crate::error::{Error, Result};
use crate::host::{self, journal::OrWarn, users};
use crate::policy::records::Job;
use crate::policy::world::World;
use crate::text::count;

const PREFIX: &str = "gpu-gate:";

/// The id and the name of each placeholder on this node.
pub fn all(queue: &Queue) -> Result<Vec<(String, String)>> {
    let mut jobs = queue.jobs_of(0)?;
    jobs.retain(|(_, name)| name.starts_with(PREFIX));
    Ok(jobs)
}

pub fn cancel(queue: &Queue, id: &str, name: &str) -> Result<()> {
    cancel_job(queue, id, 0, name)
}

/// Slurm itself compares the owner and the name, in case the id has come to mean another job.
fn cancel_job(queue: &Queue, id: &str, uid: u32, name: &str) -> Result<()> {
    let (user, name) = (format!("--user={uid}"), format!("--name={name}"));
    queue
        .site
        .client("scancel")
        .args(["--quiet", &user, &name, id])
        .run()
        .map(drop)
}

/// Cancels the allocation that `gpu-gate borrow` has made for a user, unless it is over.
pub fn cancel_borrowers(queue: &Queue, id: &str, uid: u32) -> Result<()> {
    // Even with --quiet, scancel fails if its filters match no job.
    let job = (id.to_owned(), super::user::JOB_NAME.to_owned());
    if !queue.jobs_of(uid)?.contains(&job) {
        return Ok(());
    }
    cancel_job(queue, id, uid, &job.1)
}

/// Starts a placeholder, and returns its record. If this fails, nothing is left queued.
pub fn start(
    queue: &Queue,
    node: &Node,
    gpus: usize,
    length: Duration,
    user: &str,
    world: &World,
) -> Result<Job> {
    // To squeue and scancel, a comma would make the name a list.
    let name = format!("{PREFIX}{}", user.replace(',', "_"));
    let site_options = &world.config.slurm.reserve_options;
    let request = Request {
        gpus,
        length,
        name: &name,
        site_options,
        may_take_whole_node: false,
    };
    let id = request.submit(queue, node.positions.len(), |options| {
        let said = queue
            .site
            .client("salloc")
            .args(["--no-shell"])
            .args(options)
            .finish()?
            .stderr;
        Ok(word_after(&said, "Granted job allocation ")
            .map(str::to_owned)
            .ok_or_else(|| Refusal::of(queue, &said)))
    })?;
    let record = record(queue, node, &id, gpus, world);
    if record.is_err() {
        cancel(queue, &id, &name).or_warn();
    }
    record
}

fn record(queue: &Queue, node: &Node, id: &str, gpus: usize, world: &World) -> Result<Job> {
    if node.facts.prolog_runs_at_allocation {
        // A step waits for the Prolog, which must not write its record after ours.
        queue
            .site
            .client("srun")
            .args(["--jobid", id, "--ntasks=1", "/bin/true"])
            .run()?;
    }
    let (positions, _) = allocation::parse(&queue.details(id)?, id, queue.node_name)?;
    if positions.len() != gpus {
        let given = count(positions.len(), "GPU");
        let asked = count(gpus, "GPU");
        return Err(Error::failed(format!(
            "Slurm gave the placeholder job {given} when it was asked for {asked}"
        ))
        .fix(
            "nothing is left queued; see reserve_options in the config, and the site's \
             job_submit plugin",
        ));
    }
    let units = node.units(&positions, &world.inventory)?;
    let allocation = Allocation {
        id: id.to_owned(),
        sluid: None,
        user: users::by_uid(0),
        positions,
    };
    // Nothing runs in it, so it needs no rule that another job with its id could come under.
    Ok(Job {
        cgroups: Vec::new(),
        numbering: None,
        ..node.job(&allocation, &units, world, false)?
    })
}

pub fn set_time_left(queue: &Queue, job: &Job, left: Duration) -> Result<()> {
    let id = &job.key.id;
    if !all(queue)?.iter().any(|(other, _)| other == id) {
        return Err(
            Error::failed(format!("Slurm no longer has the placeholder job {id}"))
                .fix("make a new grant"),
        );
    }
    let limit = format!(
        "TimeLimit={}",
        minutes(host::since_boot().saturating_sub(job.started) + left)
    );
    queue
        .site
        .client("scontrol")
        .args(["update", &format!("JobId={id}"), &limit])
        .run()
        .map(drop)
}
