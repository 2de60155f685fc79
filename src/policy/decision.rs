//! Every change to the records, as one function of the world and a command.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use self::granting::WhichGrants;
use super::borrow::round::{self, Round};
use super::borrow::{Waiter, hours, leftovers, slurm};
use super::cleanup::{self, Observation, Step};
use super::config::Config;
use super::containers::start::{self, Start};
use super::containers::{Container, Replacement};
use super::event::{Event, JobEndCause, LoggedGpu, LoggedGrant, LoggedJob, What};
use super::inventory::GpuUnit;
use super::lending::{Extension, Request};
use super::login::Login;
use super::occupancy::Occupancy;
use super::processes::{SeenProcess, check_enforcing};
use super::records::{Account, Job, JobKey, ResolvedConfig};
use super::rules::Rules;
use super::select::GpuList;
use super::world::World;
use super::{conflict, drain, expiry};
use crate::error::Result;

mod granting;

/// Whoever asks for a clean-up takes its first step. The daemon does so if they have not by then.
const TAKE_OVER_AFTER: Duration = Duration::from_secs(30);

pub enum Command<'a> {
    /// Changes nothing. The transaction still brings the kernel in line with the records.
    Sync,
    /// Acts on the time that has passed.
    Expire,
    Grant(Request),
    Extend {
        id: u64,
        extension: Extension,
        by: Account,
        /// Anyone else may extend only what they have borrowed, within their limits.
        is_admin: bool,
    },
    Lend(Round),
    /// Ties a borrowed grant to the user's own Slurm job with this id.
    BorrowFromJob(Waiter, String),
    Revoke {
        grants: WhichGrants,
        by: Account,
        reason: String,
        reclaim: bool,
    },
    /// Ends every process that has no right to its GPU.
    Reclaim {
        by: Account,
    },
    Drain {
        gpus: GpuList,
        by: Account,
        reason: String,
    },
    Undrain {
        gpus: GpuList,
        by: Account,
    },
    /// Deals with those of the processes that are in the way of these jobs.
    Conflicts(Vec<JobKey>, Vec<SeenProcess>),
    CleanUp(Observation),
    /// The placeholders of these clean-ups are no longer in the queue.
    PlaceholdersGone(Vec<u64>),
    StartJob(Job),
    /// Starts a job whose record depends on what others hold. The function must do no I/O.
    ChooseJob(&'a dyn Fn(&World) -> Result<Job>),
    EndJob(JobKey),
    ReviewJobs(JobReview),
    StartContainer(&'a Start),
    ReplaceContainers(Vec<Replacement>),
    /// Begins to follow containers, given those that exist.
    FollowContainers(Vec<Container>),
    /// Puts a config in force, with freshly resolved names.
    Reload {
        config: Config,
        resolved: ResolvedConfig,
    },
    /// Puts a config in force with the names that are stored, as early boot must.
    Start {
        config: Config,
        text: String,
        uid_min: Option<u32>,
    },
    /// Stores freshly resolved names, unless a reload or a login has come between.
    Refresh {
        before: Box<ResolvedConfig>,
        after: ResolvedConfig,
    },
    Login(Login),
    /// Stops leaving a scheduler's jobs to its own filter.
    TakeOverEnforcement(&'a str),
}

/// How the job records differ from what a scheduler says.
#[derive(Default)]
pub struct JobReview {
    /// Records of jobs that are over.
    pub finished: Vec<Job>,
    /// Jobs that hold resources here, and that no hook has reported.
    pub unrecorded: Vec<Job>,
    /// Each partial record, with the whole one that is to replace it.
    pub completed: Vec<(Job, Job)>,
}

impl Command<'_> {
    /// The config that it puts in force. The stored one then does not matter, even if it is
    /// unreadable.
    pub fn new_config(&self) -> Option<&Config> {
        match self {
            Self::Reload { config, .. } | Self::Start { config, .. } => Some(config),
            _ => None,
        }
    }

    /// Whether its records are put back if the kernel cannot be made to agree. Other commands take
    /// rights away or record facts, so their records stay and the daemon tries the kernel again.
    pub fn is_all_or_nothing(&self) -> bool {
        matches!(
            self,
            Self::Grant(_)
                | Self::Extend { .. }
                | Self::BorrowFromJob(..)
                | Self::StartJob(_)
                | Self::StartContainer(_)
                | Self::ChooseJob(_)
                | Self::Reload { .. }
        )
    }

    /// Whether it must fail if the grants cannot be stored in a place that outlasts a reboot.
    pub fn must_outlast_reboot(&self) -> bool {
        matches!(self, Self::Grant(_) | Self::Extend { .. })
    }

    pub fn has_signals_to_send(&self) -> bool {
        matches!(self, Self::CleanUp(_) | Self::Conflicts(..))
    }
}

pub struct Decision {
    /// The world with the new records.
    pub world: World,
    /// What the kernel must hold in that world.
    pub rules: Rules,
    pub events: Vec<Event>,
}

pub fn decide(before: &World, command: Command) -> Result<Decision> {
    let is_new_grant = matches!(command, Command::Grant(_));
    let mut world = before.clone();
    hours::charge(&mut world);
    let mut happened = Vec::new();
    for job in std::mem::take(&mut world.abandoned_jobs) {
        happened.push(job_end(&job, JobEndCause::Ended, &world));
    }
    happened.extend(apply(&mut world, command)?);
    hours::charge_newly_found(before, &mut world);
    leftovers::drop_repeats(&mut world);
    hours::restart_clock(&mut world);
    world
        .jobs
        .sort_by(|a, b| (a.started, &a.key).cmp(&(b.started, &b.key)));
    happened.extend(suspension_changes(before, &world));

    let rules = Rules::of(&world);
    if is_new_grant {
        rules.check_size()?;
    }
    let events = happened
        .into_iter()
        .map(|what| Event::new(what, &world.now))
        .collect();
    Ok(Decision {
        world,
        rules,
        events,
    })
}

fn apply(world: &mut World, command: Command) -> Result<Vec<What>> {
    Ok(match command {
        Command::Sync => Vec::new(),
        Command::Expire => expiry::pass_time(world),
        Command::Grant(request) => granting::grant(world, &request)?,
        Command::Extend {
            id,
            extension,
            by,
            is_admin,
        } => granting::extend(world, id, extension, by, is_admin)?,
        Command::Lend(round) => round::play(world, round)?,
        Command::BorrowFromJob(waiter, job) => vec![slurm::tie(world, waiter, &job)?],
        Command::Revoke {
            grants,
            by,
            reason,
            reclaim,
        } => granting::revoke(world, grants, &by, &reason, reclaim)?,
        Command::Reclaim { by } => {
            check_enforcing(world)?;
            cleanup::add(
                world,
                None,
                &by.to_string(),
                Step::Terminate,
                TAKE_OVER_AFTER,
            );
            Vec::new()
        }
        Command::Drain { gpus, by, reason } => vec![drain::drain(world, &gpus, by, reason)?],
        Command::Undrain { gpus, by } => vec![drain::undrain(world, &gpus, by)?],
        Command::Conflicts(jobs, seen) => conflict::resolve(world, &jobs, &seen),
        Command::CleanUp(seen) => cleanup::advance(world, &seen),
        Command::PlaceholdersGone(ids) => {
            world.cleanups.retain(|cleanup| !ids.contains(&cleanup.id));
            Vec::new()
        }
        Command::StartJob(job) => start_job(world, job),
        Command::ChooseJob(describe) => start_job(world, describe(world)?),
        Command::EndJob(key) => Vec::from_iter(end_job(world, &key, JobEndCause::Ended)),
        Command::ReviewJobs(review) => review_jobs(world, review),
        Command::StartContainer(start) => start::bind(world, start)?,
        Command::ReplaceContainers(replacements) => {
            for replacement in replacements {
                world.containers.replace(replacement);
            }
            Vec::new()
        }
        Command::FollowContainers(existing) => {
            world.containers.follow(existing);
            Vec::new()
        }
        Command::Reload { config, resolved } => {
            world.config = config;
            world.resolved = resolved;
            vec![What::Reload]
        }
        Command::Start {
            config,
            text,
            uid_min,
        } => {
            world.config = config;
            world.resolved.config = text;
            world.resolved.uid_min = uid_min;
            Vec::new()
        }
        Command::Refresh { before, after } => {
            if world.resolved == *before {
                world.resolved = after;
            }
            Vec::new()
        }
        Command::Login(login) => {
            login.record(&mut world.resolved);
            Vec::new()
        }
        Command::TakeOverEnforcement(scheduler) => {
            if let Some(tree) = world.resolved.trees.get_mut(scheduler) {
                tree.enforced_by_scheduler = None;
            }
            Vec::new()
        }
    })
}

fn job_end(job: &Job, cause: JobEndCause, world: &World) -> What {
    What::JobEnd {
        job: LoggedJob::of(job, &world.inventory),
        cause,
    }
}

fn end_job(world: &mut World, key: &JobKey, cause: JobEndCause) -> Option<What> {
    let at = world.jobs.iter().position(|job| job.key == *key)?;
    let job = world.jobs.remove(at);
    Some(job_end(&job, cause, world))
}

fn start_job(world: &mut World, job: Job) -> Vec<What> {
    let mut events = Vec::from_iter(end_job(world, &job.key, JobEndCause::Replaced));
    events.push(What::JobStart {
        job: LoggedJob::of(&job, &world.inventory),
    });
    world.jobs.push(job);
    events
}

/// The scheduler was asked without the lock, so a record that has changed since is left alone.
fn review_jobs(world: &mut World, review: JobReview) -> Vec<What> {
    let mut events = Vec::new();
    for job in review.finished {
        if world.job(&job.key) == Some(&job) {
            // No hook was due for a job that never had a step.
            let cause = if job.from_queue {
                JobEndCause::Ended
            } else {
                JobEndCause::Unreported
            };
            events.extend(end_job(world, &job.key, cause));
        }
    }
    for job in review.unrecorded {
        if world.job(&job.key).is_none() {
            events.extend(start_job(world, job));
        }
    }
    for (partial, whole) in review.completed {
        if world.job(&partial.key) == Some(&partial) {
            events.extend(start_job(world, whole));
        }
    }
    events
}

/// Each GPU of a grant that a job has taken, with that job.
fn suspensions(world: &World) -> BTreeMap<(u64, GpuUnit), &Job> {
    let occupancy = Occupancy::of(world);
    let mut suspensions = BTreeMap::new();
    for grant in world.live_grants() {
        for unit in world.inventory.resolve_all(&grant.gpus) {
            if let Some(job) = occupancy.suspended_by(grant, unit) {
                suspensions.insert((grant.id, unit), job);
            }
        }
    }
    suspensions
}

/// One event for all the GPUs that one job takes from one grant, or that come back to it.
fn suspension_changes(before: &World, after: &World) -> Vec<What> {
    if after.grants.is_empty() {
        return Vec::new();
    }
    let was: BTreeSet<_> = if before.abandoned_jobs.is_empty() {
        suspensions(before).into_keys().collect()
    } else {
        // Their holders have not heard yet that these jobs are over.
        let mut known = before.clone();
        known.jobs.append(&mut known.abandoned_jobs);
        suspensions(&known).into_keys().collect()
    };
    let is = suspensions(after);

    let mut events = Vec::new();
    for grant in after.live_grants() {
        let mut taken: BTreeMap<&JobKey, (&Job, Vec<LoggedGpu>)> = BTreeMap::new();
        let mut returned = Vec::new();
        for unit in after.inventory.resolve_all(&grant.gpus) {
            match (was.contains(&(grant.id, unit)), is.get(&(grant.id, unit))) {
                (false, Some(job)) => {
                    let (_, gpus) = taken.entry(&job.key).or_insert((job, Vec::new()));
                    gpus.push(LoggedGpu::of(unit, &after.inventory));
                }
                (true, None) => returned.push(LoggedGpu::of(unit, &after.inventory)),
                _ => {}
            }
        }
        for (job, gpus) in taken.into_values() {
            events.push(What::Suspend {
                grant: LoggedGrant::of(grant, after),
                gpus,
                job: LoggedJob::of(job, &after.inventory),
            });
        }
        if !returned.is_empty() {
            events.push(What::Unsuspend {
                grant: LoggedGrant::of(grant, after),
                gpus: returned,
            });
        }
    }
    events
}
