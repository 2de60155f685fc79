//! Everything that the rules follow from, and who holds what in it.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use super::borrow::{WaitingList, hours::Hours};
use super::cleanup::Cleanup;
use super::config::{Access, BorrowRule, Config, Mode};
use super::containers::{Container, Containers};
use super::drain::Drain;
use super::inventory::{GpuUnit, Inventory};
use super::records::{Account, Grant, Grants, Job, JobKey, ResolvedConfig};
use super::subuids::{self, Subuids};
use super::system_users::{SystemUsers, covers_greeters};
use super::time::Now;
use super::verdict::Opener;

/// No uid from here up is a system user's. Hardening guides raise `UID_MIN` on hosts that have
/// people below the new value already.
const HIGHEST_UID_MIN: u32 = 1000;

/// What `setup`, `pause` and `resume` have made of the gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    NotSetUp,
    Paused,
    On,
}

#[derive(Clone, Debug)]
pub struct World {
    pub now: Now,
    pub switch: Switch,
    pub config: Config,
    pub resolved: ResolvedConfig,
    pub inventory: Inventory,
    pub subuids: Vec<Subuids>,
    /// A grant whose time is up stays here until the daemon has expired it.
    pub grants: Vec<Grant>,
    pub last_grant_id: u64,
    pub cleanups: Vec<Cleanup>,
    pub last_cleanup_id: u64,
    pub hours: Hours,
    pub drains: Vec<Drain>,
    pub containers: Containers,
    pub waiting: WaitingList,
    /// Oldest first.
    pub jobs: Vec<Job>,
    /// Records of jobs whose process is gone. They give nothing, and the next decision drops them.
    pub abandoned_jobs: Vec<Job>,
}

impl World {
    /// A world with no GPUs, grants or jobs yet.
    pub fn new(now: Now, switch: Switch, config: Config, resolved: ResolvedConfig) -> Self {
        Self {
            now,
            switch,
            config,
            resolved,
            inventory: Inventory::default(),
            subuids: Vec::new(),
            grants: Vec::new(),
            last_grant_id: 0,
            cleanups: Vec::new(),
            last_cleanup_id: 0,
            hours: Hours::default(),
            drains: Vec::new(),
            containers: Containers::default(),
            waiting: WaitingList::default(),
            jobs: Vec::new(),
            abandoned_jobs: Vec::new(),
        }
    }

    pub fn set_grants(&mut self, stored: Grants) {
        self.grants = stored.grants;
        self.last_grant_id = stored.last_id;
        self.cleanups = stored.cleanups;
        self.last_cleanup_id = stored.last_cleanup_id;
        self.hours = stored.hours;
        self.drains = stored.drains;
    }

    pub fn grants_to_store(&self) -> Grants {
        Grants {
            last_id: self.last_grant_id,
            grants: self.grants.clone(),
            last_cleanup_id: self.last_cleanup_id,
            cleanups: self.cleanups.clone(),
            hours: self.hours.clone(),
            drains: self.drains.clone(),
        }
    }

    /// Whether every open succeeds for now. No hook should then stop a job or change its variables.
    pub fn is_open_to_all(&self) -> bool {
        self.switch != Switch::On || self.config.mode == Mode::Audit
    }

    pub fn system_users(&self) -> SystemUsers {
        if !self.config.allow_system_users {
            return SystemUsers::ONLY_ROOT;
        }
        let uid_min = self.resolved.uid_min.unwrap_or(HIGHEST_UID_MIN);
        SystemUsers {
            first_regular_uid: uid_min.clamp(1, HIGHEST_UID_MIN),
            has_greeters: self.resolved.among_greeters.is_empty()
                && !self.subuids.iter().any(covers_greeters),
        }
    }

    pub fn job(&self, key: &JobKey) -> Option<&Job> {
        self.jobs.iter().find(|job| job.key == *key)
    }

    /// The job that a process is in, whoever enforces for it.
    pub fn job_around(&self, process: &Opener) -> Option<&Job> {
        let depth_in = |job: &Job| {
            let path = job
                .cgroups
                .iter()
                .find(|path| path.matches(&process.cgroup))?;
            let id = process.cgroup_ids.get(path.depth() - 1);
            let is_replaced = job.cgroup_id.is_some_and(|own| id != Some(&own));
            (!is_replaced).then_some(path.depth())
        };
        let around = self
            .jobs
            .iter()
            .filter_map(|job| Some((depth_in(job)?, job)));
        around.max_by_key(|(depth, _)| *depth).map(|(_, job)| job)
    }

    pub fn follows_containers(&self) -> bool {
        self.config.follow_caller && self.containers.are_followed
    }

    /// The container that a cgroup lies in, if containers are followed.
    pub fn container_around(&self, cgroup: &str) -> Option<&Container> {
        if !self.follows_containers() {
            return None;
        }
        self.containers.around(cgroup)
    }

    /// The [`Grant::shared_id`] that `id` names, even if the first member has left that grant.
    pub fn shared_id_of(&self, id: u64) -> Option<u64> {
        let mut grants = self.grants.iter();
        let named = grants.find(|grant| grant.answers_to(id));
        named.map(Grant::shared_id)
    }

    pub fn is_live(&self, grant: &Grant) -> bool {
        !grant.end.has_passed(&self.now) && !self.has_lost_its_placeholder(grant)
    }

    pub fn has_lost_its_placeholder(&self, grant: &Grant) -> bool {
        grant.placeholder.is_some() && !self.jobs.iter().any(|job| grant.is_held_by(job))
    }

    /// An orphaned grant still holds its GPUs, but gives them to nobody.
    pub fn is_orphaned(&self, grant: &Grant) -> bool {
        self.resolved.orphans.contains(&grant.user)
    }

    /// The live grants that give GPUs to this uid.
    pub fn grants_to(&self, uid: u32) -> impl Iterator<Item = &Grant> {
        self.live_grants()
            .filter(move |grant| grant.user.uid == uid && !self.is_orphaned(grant))
    }

    /// The subordinate uids that have the rights of one of `users`, each range with that user's
    /// uid.
    pub fn subuids_of<'a>(
        &self,
        users: impl IntoIterator<Item = &'a Account>,
    ) -> Vec<(RangeInclusive<u32>, u32)> {
        let real_uids = self
            .resolved
            .among_subuids
            .iter()
            .map(|account| account.uid)
            .collect();
        subuids::ranges_of(users, &self.subuids, &real_uids)
    }

    pub fn live_grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| self.is_live(grant))
    }

    pub fn access_units(&self, rule: &Access) -> Vec<GpuUnit> {
        match self.resolved.gpu_lists.get(&rule.gpus.text) {
            Some(ids) => self.inventory.resolve_all(ids),
            None => rule.gpus.resolve_present(&self.inventory),
        }
    }

    pub fn access_includes(&self, rule: &Access, uid: u32) -> bool {
        let mut users = rule
            .users
            .iter()
            .filter_map(|name| self.resolved.users.get(name));
        users.any(|user| user.uid == uid)
            || rule
                .groups
                .iter()
                .any(|group| self.resolved.member_with_uid(group, uid).is_some())
    }

    pub fn borrow_rules_of(&self, uid: u32) -> impl Iterator<Item = &BorrowRule> {
        let rules = self.config.borrow.iter();
        rules.filter(move |rule| rule.is_for_everyone() || self.access_includes(&rule.scope, uid))
    }

    pub fn access_accounts(&self, rule: &Access) -> BTreeSet<&Account> {
        let users = rule
            .users
            .iter()
            .filter_map(|name| self.resolved.users.get(name));
        let members = rule
            .groups
            .iter()
            .filter_map(|name| self.resolved.groups.get(name))
            .flatten();
        users.chain(members).collect()
    }
}
