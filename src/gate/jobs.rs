//! Starting and ending jobs. Neither needs the daemon, nor waits long for one that is stuck.
//!
//! Most jobs change no rule but their own. For those, the same decision is made in a world that
//! holds only that job, and only its rule is written. That is also what a hook falls back on if it
//! cannot have the lock or read the other records.

use std::time::Duration;

use super::Gate;
use super::gpus::FoundGpus;
use super::summary::Summary;
use crate::error::{Error, Kind, Result};
use crate::filter::Attached;
use crate::host::journal::OrWarn;
use crate::policy::decision::{Command, decide};
use crate::policy::event::{Event, What};
use crate::policy::records::{Job, JobKey, ResolvedConfig};
use crate::policy::rules::CgroupRule;
use crate::policy::world::{Switch, World};
use crate::scheduler::DescribeJob;

const HOOK_LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer, since two that choose at once without the lock could choose the same GPU, yet well
/// within the time that a scheduler gives its hook.
const CHOOSING_LOCK_TIMEOUT: Duration = Duration::from_secs(15);

/// One job's record before and after.
struct JobChange<'a> {
    key: &'a JobKey,
    old: Option<Job>,
    new: Option<&'a Job>,
}

impl JobChange<'_> {
    fn command(&self) -> Command<'static> {
        match self.new {
            Some(job) => Command::StartJob(job.clone()),
            None => Command::EndJob(self.key.clone()),
        }
    }
}

impl Gate {
    /// A world with the settings and the GPUs, but no `[[access]]` rule, grant or job.
    pub fn world_for_hooks(&self) -> Result<World> {
        Ok(self.world_and_gpus()?.0)
    }

    fn world_and_gpus(&self) -> Result<(World, FoundGpus)> {
        let summary = self.last_summary();
        let mut world = self.settings_world(summary.as_ref())?;
        let gpus = self.find_gpus(&world.config, summary)?;
        world.inventory = gpus.inventory.clone();
        Ok((world, gpus))
    }

    fn settings_world(&self, summary: Option<&Summary>) -> Result<World> {
        let Some(summary) = summary.filter(|summary| self.is_current(summary)) else {
            let mut world = self.config_or_strictest()?;
            world.config = world.config.without_rules();
            return Ok(world);
        };
        let resolved = ResolvedConfig {
            trees: summary.trees.clone(),
            ..ResolvedConfig::default()
        };
        Ok(World::new(
            self.machine.now()?,
            self.store.switch()?,
            summary.config.clone(),
            resolved,
        ))
    }

    /// Puts a job's rule in place, replacing any earlier one of that job. `describe` is given
    /// [`Gate::world_for_hooks`]. If this fails, the job has no rule.
    pub fn start_job(&self, describe: DescribeJob) -> Result<Job> {
        let (world, gpus) = self.world_and_gpus()?;
        let job = describe(&world)?;
        // A record that cannot be read is replaced all the same.
        let old = self.store.job(&job.key).or_warn().flatten();
        let change = JobChange {
            key: &job.key,
            old,
            new: Some(&job),
        };
        if let Err(error) = self.change_job(&change, world, Ok(gpus)) {
            self.end_job(&job.key);
            return Err(error.context(format!("cannot give {job} its GPUs")));
        }
        Ok(job)
    }

    /// Starts a job that must be checked against, or chosen among, what others hold at that moment.
    pub fn choose_job(&self, describe: DescribeJob) -> Result<Job> {
        let command = Command::ChooseJob(describe);
        let Ok(mut transaction) = self.begin(self.gpus_for(&command), CHOOSING_LOCK_TIMEOUT) else {
            // The lock's holder is stuck, and so decides nothing meanwhile.
            let job = describe(&self.world()?)?;
            return self.start_job(&|_| Ok(job.clone()));
        };
        let decision = transaction.commit(command)?;
        let started = decision.events.iter().find_map(|event| match &event.what {
            What::JobStart { job } => decision.world.job(&job.key),
            _ => None,
        });
        started
            .cloned()
            .ok_or_else(|| Error::failed("the job was not started"))
    }

    /// Removes a job's rule, and returns whether it had one. It never fails: a rule that is left
    /// behind matches nothing, and goes with the next transaction.
    pub fn end_job(&self, key: &JobKey) -> bool {
        let Some(old) = self.store.job(key).or_warn().flatten() else {
            return false;
        };
        let change = JobChange {
            key,
            old: Some(old),
            new: None,
        };
        let summary = self.last_summary();
        let ended = self.settings_world(summary.as_ref()).and_then(|mut world| {
            // An end gives nothing, so it need not ask the driver.
            let gpus = match summary {
                Some(summary) => Ok(summary.gpus),
                None => self.find_gpus(&world.config, None),
            };
            if let Ok(gpus) = &gpus {
                world.inventory = gpus.inventory.clone();
            }
            self.change_job(&change, world, gpus)
        });
        ended.or_warn();
        true
    }

    fn change_job(
        &self,
        change: &JobChange,
        mut world: World,
        gpus: Result<FoundGpus>,
    ) -> Result<()> {
        let error = match self.change_job_under_lock(change, &world, gpus) {
            Ok(()) => return Ok(()),
            Err(error) if error.kind == Kind::LimitExceeded && change.new.is_some() => {
                return Err(error);
            }
            Err(error) => error,
        };
        if change.new.is_some() && self.kernel.attached() == Attached::OtherVersion {
            // Only a whole transaction makes the kernel read this version's maps.
            return self.transact(change.command()).map(drop);
        }
        tracing::warn!(
            "{error}; changing only the rule of job {}",
            crate::text::printable(&change.key.id)
        );
        // A grant's holder must hear of its suspension now: no later decision will see it begin.
        if let Some(grants) = self.store.grants().load_if_valid().or_warn().flatten() {
            world.set_grants(grants);
        }
        let events = self.change_only_this_job(change, world)?;
        // The daemon looks for this when it reads the events.
        self.store.set_needs_upkeep(true).or_warn();
        self.log(&events);
        (self.listener)(&events);
        Ok(())
    }

    fn change_job_under_lock(
        &self,
        change: &JobChange,
        world: &World,
        gpus: Result<FoundGpus>,
    ) -> Result<()> {
        let mut transaction = self.begin(gpus, HOOK_LOCK_TIMEOUT)?;
        if self.affects_no_other_rule(change, world) {
            let events = self.change_only_this_job(change, world.clone())?;
            self.log(&events);
            transaction.announce(events);
            return Ok(());
        }
        transaction.commit(change.command()).map(drop)
    }

    /// Whether the kernel agrees with the records, and would do so again with only this job's rule
    /// changed.
    fn affects_no_other_rule(&self, change: &JobChange, world: &World) -> bool {
        let Some(summary) = self.current_summary() else {
            return false;
        };
        if summary.gpus.inventory != world.inventory
            || summary.trees != world.resolved.trees
            || summary.config.share_job_gpus
            || (summary.config.follow_caller && self.may_have_containers(change.key))
            || self.kernel.attached() != Attached::ThisVersion
        {
            return false;
        }
        let tree = summary
            .trees
            .get(&change.key.scheduler)
            .and_then(|tree| tree.cgroup.as_ref());
        for job in change.old.iter().chain(change.new) {
            let units = world.inventory.resolve_all(&job.gpus);
            let may_suspend_a_grant = units.iter().any(|unit| summary.lent.contains(&unit.gpu));
            // Elsewhere its path may be that of an [[access]] rule.
            let is_inside_tree = job
                .cgroups
                .iter()
                .all(|path| tree.is_some_and(|top| top.contains(path) && top != path));
            // Such a scheduler reuses its paths, so another job's record may have the same one.
            let may_share_its_path = job.cgroup_id.is_some();
            if may_suspend_a_grant || !is_inside_tree || may_share_its_path {
                return false;
            }
        }
        true
    }

    fn change_only_this_job(&self, change: &JobChange, mut world: World) -> Result<Vec<Event>> {
        world.jobs.extend(change.old.clone());
        let decision = decide(&world, change.command())?;
        self.save_jobs(&world, &decision.world)?;
        if world.switch == Switch::NotSetUp {
            return Ok(Vec::new());
        }
        let rules = change
            .new
            .map(|job| CgroupRule::of_job(job, &world))
            .unwrap_or_default();
        if !rules.is_empty() {
            self.kernel.insert_job_rules(&rules)?;
        }
        let mut stale = change
            .old
            .as_ref()
            .map(|old| old.cgroups.clone())
            .unwrap_or_default();
        stale.retain(|path| rules.iter().all(|rule| rule.pattern != *path));
        if !stale.is_empty() {
            self.kernel.remove_job_rules(&stale)?;
        }
        Ok(decision.events)
    }

    /// Whether this job holds the GPUs of a reserved grant.
    pub fn is_placeholder(&self, key: &JobKey) -> Result<bool> {
        let Some(job) = self.store.job(key)? else {
            return Ok(false);
        };
        let stored = self.store.grants().load_if_valid()?.unwrap_or_default();
        Ok(stored.grants.iter().any(|grant| grant.is_held_by(&job)))
    }

    /// Enforces for a scheduler whose own filter was relied on, and has been turned off.
    pub fn take_over_enforcement(&self, scheduler: &str) -> Result<()> {
        let world = self.settings_world(self.last_summary().as_ref())?;
        let tree = world.resolved.trees.get(scheduler);
        if tree.is_some_and(|tree| tree.enforced_by_scheduler.is_some()) {
            tracing::warn!("{scheduler}'s own device filter is off, so the gate enforces for it");
            self.transact(Command::TakeOverEnforcement(scheduler))?;
        }
        Ok(())
    }
}
