//! Everything that the rules follow from, and who holds what in it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::config::{Access, Config};
use super::inventory::{Inventory, Unit};
use super::records::{Account, Grant, Job, JobKey, Standing};
use super::time::Now;

const DEFAULT_UID_MIN: u32 = 1000;

/// A line of `/etc/subuid`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subuids {
    /// A name or a uid.
    pub owner: String,
    pub range: RangeInclusive<u32>,
}

#[derive(Clone, Debug)]
pub struct World {
    pub now: Now,
    pub config: Config,
    pub standing: Standing,
    pub inventory: Inventory,
    pub subuids: Vec<Subuids>,
    /// Those that have ended stay until the daemon has seen to them.
    pub grants: Vec<Grant>,
    /// Oldest first.
    pub jobs: Vec<Job>,
}

impl World {
    /// Uids below this may open every GPU outside jobs and cgroup rules.
    pub fn first_regular_uid(&self) -> u32 {
        if self.config.allow_system_users { self.standing.uid_min.unwrap_or(DEFAULT_UID_MIN).max(1) } else { 1 }
    }

    pub fn job(&self, key: &JobKey) -> Option<&Job> {
        self.jobs.iter().find(|job| job.key == *key)
    }

    pub fn is_live(&self, grant: &Grant) -> bool {
        !grant.end.left(&self.now).is_zero() && grant.placeholder.as_ref().is_none_or(|key| self.job(key).is_some())
    }

    pub fn live_grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| self.is_live(grant))
    }

    fn includes(&self, ids: &[super::inventory::GpuId], unit: Unit) -> bool {
        ids.iter().filter_map(|id| self.inventory.resolve(id)).any(|held| held.overlaps(unit))
    }

    /// The jobs that hold any part of `unit`.
    pub fn jobs_on(&self, unit: Unit) -> impl Iterator<Item = &Job> {
        self.jobs.iter().filter(move |job| self.includes(&job.gpus, unit))
    }

    /// The live grants of any part of `unit`, suspended or not.
    pub fn grants_on(&self, unit: Unit) -> impl Iterator<Item = &Grant> {
        self.live_grants().filter(move |grant| self.includes(&grant.gpus, unit))
    }

    /// The job that has taken `unit` from `grant` for as long as it runs.
    pub fn suspended_by(&self, grant: &Grant, unit: Unit) -> Option<&Job> {
        self.jobs_on(unit)
            .find(|job| grant.placeholder.as_ref() != Some(&job.key) && !grant.shares_with.contains(&job.key))
    }

    /// Whole GPUs that no job and no grant holds a part of.
    pub fn free_gpus(&self) -> Vec<Unit> {
        let free = |&unit: &Unit| self.jobs_on(unit).next().is_none() && self.grants_on(unit).next().is_none();
        self.inventory.whole_gpus().filter(free).collect()
    }

    pub fn access_units(&self, rule: &Access) -> Vec<Unit> {
        match self.standing.gpu_lists.get(&rule.gpus.text) {
            Some(ids) => self.inventory.resolve_all(ids),
            None => rule.gpus.resolve_present(&self.inventory),
        }
    }

    pub fn access_accounts(&self, rule: &Access) -> BTreeSet<&Account> {
        let users = rule.users.iter().filter_map(|name| self.standing.users.get(name));
        let members = rule.groups.iter().filter_map(|name| self.standing.groups.get(name)).flatten();
        users.chain(members).collect()
    }
}
