//! Starting and ending jobs. Neither needs the daemon, nor waits long for one that is stuck.

use std::time::Duration;

use super::Turn;
use crate::error::{Error, Kind, Result};
use crate::filter::Filter;
use crate::host::journal::OrWarn;
use crate::policy::records::{Job, JobKey};
use crate::policy::rules::CgroupRule;
use crate::policy::world::World;
use crate::store;

const HOOK_PATIENCE: Duration = Duration::from_secs(2);
/// Longer, since two that choose at once without the lock could choose the same GPU, yet well
/// within the time that a scheduler gives its hook.
const CHOOSING_PATIENCE: Duration = Duration::from_secs(15);
/// Leaves room in the filter for two paths a job, and for the config's rules.
const MAX_JOBS: usize = 16_000;

/// Puts a job's rule in place, replacing any earlier one of that job. Fails only if the job has
/// GPUs and would not get them.
pub fn start(job: &Job) -> Result<()> {
    start_described(|_| Ok(job.clone()))
}

/// As [`start`], for a record that depends on the host's GPUs, which are then found only once.
/// `describe` runs under the lock, and sees no grants or jobs.
pub fn start_described(describe: impl FnOnce(&World) -> Result<Job>) -> Result<()> {
    let turn = Turn::take_within(HOOK_PATIENCE);
    let world = super::surroundings();
    let job = &describe(&world)?;
    // The turn ends in here, since `end` takes another.
    let started = save(job).and_then(move |()| {
        turn.and_then(|turn| turn.reconcile_with(|_| world.inventory))
            .map(drop)
            .or_else(|error| {
                if error.kind == Kind::LimitExceeded {
                    return Err(error);
                }
                tracing::warn!("{error}; writing only the rule of {job}");
                write_alone(job)
            })
    });
    match started {
        Err(error) if !job.gpus.is_empty() => {
            end(&job.key);
            Err(error.context(format!("cannot give {job} its GPUs")))
        }
        other => {
            other.or_warn();
            Ok(())
        }
    }
}

/// Starts a job that must be checked against, or chosen among, what others hold at that moment.
pub fn start_with(decide: impl FnOnce(&World) -> Result<Job>) -> Result<Job> {
    let Ok(turn) = Turn::take_within(CHOOSING_PATIENCE) else {
        // The holder is stuck, and so decides nothing meanwhile.
        let job = decide(&super::look())?;
        return start(&job).map(|()| job);
    };
    let job = decide(&super::look())?;
    save(&job)?;
    turn.reconcile()
        .inspect_err(|_| drop(store::jobs::remove(&job.key)))?;
    Ok(job)
}

fn save(job: &Job) -> Result<()> {
    if store::jobs::count() >= MAX_JOBS && store::jobs::load(&job.key).is_none() {
        let message = format!("there are {MAX_JOBS} jobs on this host already");
        return Err(Error::new(Kind::LimitExceeded, message)
            .fix("see `gpu-gate jobs`, and end those that are over"));
    }
    store::jobs::save(job)
}

fn write_alone(job: &Job) -> Result<()> {
    let filter = Filter::of_host()?;
    // Midway through an upgrade the kernel does not read our maps, and only a whole turn mends that.
    if filter.is_other_version_attached() {
        return super::reconcile().map(drop);
    }
    filter
        .maps()?
        .insert_job_rules(&CgroupRule::of_job(job, &super::surroundings()))
}

/// Removes a job's rule, and returns whether it had one. It never fails: a rule that is left
/// behind matches nothing, and goes with the next change.
pub fn end(key: &JobKey) -> bool {
    let Some(job) = store::jobs::load(key) else {
        return false;
    };
    store::jobs::remove(key).or_warn();
    let remove_job_rules = || Filter::of_host()?.maps()?.remove_job_rules(&job.cgroups);
    let ended = Turn::take_within(HOOK_PATIENCE).and_then(|turn| {
        if affects_no_other_rule(&job) && remove_job_rules().is_ok() {
            return Ok(());
        }
        turn.reconcile().map(drop)
    });
    if ended.or_warn().is_none() {
        remove_job_rules().or_warn();
    }
    true
}

/// A job can suspend a grant, lend its GPUs to its owner's logins, or stand in for an `[[access]]` rule.
fn affects_no_other_rule(job: &Job) -> bool {
    let config = super::config_in_force();
    let mut configured = config.access.iter().flat_map(|rule| &rule.cgroups);
    !config.share_job_gpus
        && !configured.any(|cgroup| job.cgroups.contains(cgroup))
        && store::GRANTS
            .load()
            .is_ok_and(|stored| stored.grants.is_empty())
}

/// Ends jobs that were found to be over, unless they have ended or started again since. Returns those ended.
pub fn end_unchanged(mut over: Vec<Job>) -> Result<Vec<Job>> {
    if !over.is_empty() {
        let turn = Turn::take()?;
        over.retain(|job| store::jobs::load(&job.key).as_ref() == Some(job));
        over.iter()
            .try_for_each(|job| store::jobs::remove(&job.key))?;
        turn.reconcile()?;
    }
    Ok(over)
}

/// Replaces each old record with its new one, unless the job has ended or started again since.
pub fn replace_unchanged(changes: &[(Job, Job)]) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let turn = Turn::take()?;
    for (old, new) in changes {
        if store::jobs::load(&old.key).as_ref() == Some(old) {
            store::jobs::save(new)?;
        }
    }
    turn.reconcile().map(drop)
}

/// Whether this job holds the GPUs of a reserved grant.
pub fn is_placeholder(key: &JobKey) -> bool {
    let Some(job) = store::jobs::load(key) else {
        return false;
    };
    store::GRANTS
        .load()
        .is_ok_and(|stored| stored.grants.iter().any(|grant| grant.is_held_by(&job)))
}

/// The records of jobs whose process is gone. They count for nothing, but take up room.
pub fn abandoned() -> Vec<Job> {
    store::jobs::load_all()
        .into_iter()
        .filter(super::has_lost_its_process)
        .collect()
}
