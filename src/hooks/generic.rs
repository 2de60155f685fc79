//! Any other scheduler, through `gpu-gate job start` and `job end`.

use std::os::unix::fs::MetadataExt;

use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::host::{cgroups, users};
use crate::policy::cgroup::{Pattern, is_service};
use crate::policy::records::{Job, JobKey};
use crate::policy::rules::tree_around;
use crate::policy::select::GpuList;
use crate::policy::visible::{Naming, Numbering};
use crate::policy::world::World;
use crate::text::quoted;

pub fn key(scheduler: &str, id: &str) -> Result<JobKey> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    if !(1..=32).contains(&scheduler.len()) || !scheduler.chars().all(is_word) {
        return Err(
            Error::invalid(format!("{} cannot name a scheduler", quoted(scheduler)))
                .fix("use up to 32 letters, digits, - and _"),
        );
    }
    if !(1..=64).contains(&id.len()) || id.contains(char::is_control) {
        return Err(
            Error::invalid(format!("{} cannot be a job's id", quoted(id)))
                .fix("use 1 to 64 printable characters"),
        );
    }
    Ok(JobKey::new(&scheduler.to_ascii_lowercase(), id))
}

/// Returns the job's `CUDA_VISIBLE_DEVICES`.
pub fn start(
    gate: &'static Gate,
    key: &JobKey,
    user: &str,
    cgroup: &str,
    gpus: &str,
) -> Result<String> {
    let user = users::require(user)?;
    let cgroup = job_cgroup(cgroup)?;
    let gpus = GpuList::parse(gpus)?;
    let inventory = gate.learn_gpu_names(&gate.settings()?)?;
    let job = gate.choose_job(&|world| {
        check_no_overlap(key, &cgroup, world)?;
        let known = crate::scheduler::named(&key.scheduler, &world.config);
        let title = known.map_or(key.scheduler.as_str(), |known| known.title());
        let units = gpus.resolve(&world.inventory)?;
        let naming = world.config.visible_devices.unwrap_or(Naming::Uuids);
        Ok(Job {
            cgroups: vec![cgroup.clone()],
            gpus: units.iter().map(|&unit| world.inventory.id(unit)).collect(),
            numbering: Numbering::supplied(&units, naming, world.is_open_to_all()),
            is_manual: true,
            ..Job::new(key.clone(), title, user.clone(), world.now.since_boot)
        })
    })?;
    super::empty_gpus_for(gate, &job);
    Ok(job.visible_devices(&inventory, gate.is_open_to_all()))
}

fn check_no_overlap(key: &JobKey, cgroup: &Pattern, world: &World) -> Result<()> {
    let refuse = |why: String| {
        Error::invalid(format!("the cgroup {cgroup} {why}"))
            .fix("give each job a cgroup of its own")
    };
    for other in world.jobs.iter().filter(|job| job.key != *key) {
        if other
            .cgroups
            .iter()
            .any(|path| path.contains(cgroup) || cgroup.contains(path))
        {
            return Err(refuse(format!("overlaps that of {other}")));
        }
    }
    let mut tops = world
        .resolved
        .trees
        .values()
        .filter_map(|tree| tree.cgroup.as_ref());
    if tops.any(|top| cgroup.contains(top))
        || tree_around(world, cgroup).is_some_and(|name| name != key.scheduler)
    {
        return Err(refuse("belongs to another scheduler".to_owned()));
    }
    Ok(())
}

/// Refuses a path whose rule would reach processes that are not the job's.
fn job_cgroup(text: &str) -> Result<Pattern> {
    let cgroup = Pattern::parse(text)?;
    let refuse = |why: &str| {
        Error::invalid(format!("the cgroup {} {why}", quoted(text)))
            .fix("name a cgroup that root makes for this job alone, like system.slice/job-7.scope")
    };
    let top = cgroup.as_str().split('/').next().unwrap_or_default();
    let is_shared_unit = cgroup.as_str().ends_with(".service") && !is_service(cgroup.as_str());
    if !top.ends_with(".slice") && !cgroups::exists(top) {
        Err(refuse("is outside the cgroup tree"))
    } else if cgroup.is_wildcard()
        || is_shared_unit
        || ["system.slice", "machine.slice", "init.scope"].contains(&cgroup.as_str())
    {
        Err(refuse("holds more than one job"))
    } else if top == "user.slice"
        || cgroups::along(cgroup.as_str()).any(|directory| directory.uid() != 0)
    {
        Err(refuse("lies in a tree that a user owns"))
    } else {
        Ok(cgroup)
    }
}
