//! What the gate does for a login: learning about the account, and gathering what its notice needs.
//!
//! A login waits for this. So the daemon keeps the config and the grants in memory until their
//! files change, and nothing here asks the driver.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::Gate;
use super::summary::Stamps;
use crate::error::Result;
use crate::host;
use crate::host::directory::{Directory, Presence, User};
use crate::policy::cgroup::{is_login_unit, unit_of};
use crate::policy::decision::Command;
use crate::policy::login::Login;
use crate::policy::records::{Account, ResolvedConfig};
use crate::policy::subuids::line_covering;
use crate::policy::world::World;
use crate::store::Stamp;

/// The world without its jobs and GPUs, and the stamps of the files that it was read from.
pub(super) type Cache = Mutex<Option<((Stamps, Option<Stamp>), Arc<World>)>>;

impl Gate {
    fn cached_records(&self) -> Result<Arc<World>> {
        // The stamps are taken first, so that a change during the read outdates the cache.
        let stamps = (
            self.stamps()?,
            self.store.stamp(&self.store.path("/etc/subuid"))?,
        );
        let mut cache = host::lock(&self.login_cache);
        if let Some((cached_stamps, world)) = &*cache
            && *cached_stamps == stamps
        {
            return Ok(world.clone());
        }
        let world = Arc::new(self.load_without_jobs(None)?);
        *cache = Some((stamps, world.clone()));
        Ok(world)
    }

    /// Learns who a uid is, and which of the config's groups they are in. `None` for an unknown
    /// name.
    pub fn note_login(&self, name: &str) -> Result<Option<Account>> {
        let directory = self.machine.directory();
        let Some(user) = directory.user(name)? else {
            return Ok(None);
        };
        let world = self.cached_records()?;
        let login = Login {
            predecessors: predecessors(&user.account, &world, directory)?,
            is_among_subuids: line_covering(&user.account, &world.subuids).is_some(),
            memberships: changed_memberships(&user, &world, directory)?,
            found_users: newly_found_users(&world, directory)?,
            user: user.account.clone(),
        };
        if login.is_news(&world.resolved) {
            self.transact(Command::Login(login))?;
        }
        Ok(Some(user.account))
    }

    /// The world as far as it concerns one user's login in `cgroup`.
    pub fn world_of_login(&self, user: &Account, cgroup: &str) -> Result<World> {
        let all = self.cached_records()?;
        let mut config = all.config.without_rules();
        let mut resolved = ResolvedConfig {
            uid_min: all.resolved.uid_min,
            trees: all.resolved.trees.clone(),
            orphans: all.resolved.orphans.clone(),
            among_greeters: all.resolved.among_greeters.clone(),
            ..ResolvedConfig::default()
        };
        for rule in all
            .config
            .access
            .iter()
            .filter(|rule| all.access_includes(rule, user.uid))
        {
            config.access.push(crate::policy::config::Access {
                users: vec![user.name.clone()],
                groups: Vec::new(),
                ..rule.clone()
            });
            resolved.users.insert(user.name.clone(), user.clone());
            if let Some(ids) = all.resolved.gpu_lists.get(&rule.gpus.text) {
                resolved
                    .gpu_lists
                    .insert(rule.gpus.text.clone(), ids.clone());
            }
        }
        for rule in all.borrow_rules_of(user.uid) {
            let mut own = rule.clone();
            own.scope.users.clear();
            own.scope.groups.clear();
            config.borrow.push(own);
        }
        let mut world = World::new(self.machine.now()?, self.store.switch()?, config, resolved);
        world.inventory = self
            .last_summary()
            .map(|summary| summary.gpus.inventory)
            .unwrap_or_default();
        world.grants = all
            .grants
            .iter()
            .filter(|grant| grant.user.uid == user.uid)
            .cloned()
            .collect();

        let is_in_no_job = cgroup.starts_with("/user.slice/") || is_login_unit(unit_of(cgroup));
        let mut jobs = Vec::new();
        if is_in_no_job && !world.config.share_job_gpus {
            for placeholder in world
                .grants
                .iter()
                .filter_map(|grant| grant.placeholder.as_ref())
            {
                jobs.extend(self.store.job(placeholder)?);
            }
        } else {
            jobs = self.store.jobs()?;
        }
        self.add_jobs(&mut world, jobs);
        Ok(world)
    }
}

fn predecessors(user: &Account, world: &World, directory: &dyn Directory) -> Result<Vec<Account>> {
    let holders = world.grants.iter().map(|grant| &grant.user);
    let others = holders
        .chain(world.resolved.users.values())
        .filter(|other| other.uid == user.uid && other.name != user.name);
    let mut predecessors = Vec::new();
    for other in BTreeSet::from_iter(others) {
        // A directory may know one person by several names.
        if directory.presence(other)? != Presence::Present {
            predecessors.push(other.clone());
        }
    }
    Ok(predecessors)
}

fn changed_memberships(
    user: &User,
    world: &World,
    directory: &dyn Directory,
) -> Result<BTreeMap<String, (u32, bool)>> {
    let mut changed = BTreeMap::new();
    let mut groups = world
        .config
        .scopes()
        .flat_map(|rule| &rule.groups)
        .peekable();
    if groups.peek().is_none() {
        return Ok(changed);
    }
    let gids = directory.gids_of(user)?;
    for name in groups {
        let recorded = world.resolved.member_with_uid(name, user.account.uid);
        let is_as_recorded = |gid: u32| recorded == gids.contains(&gid).then_some(&user.account);
        let cached_gid = world.resolved.group_ids.get(name).copied();
        // A cached gid may be another group's by now, so it is looked up before any change.
        if !cached_gid.is_some_and(is_as_recorded)
            && let Some(group) = directory.group(name)?
            && (cached_gid != Some(group.gid) || !is_as_recorded(group.gid))
        {
            changed.insert(name.clone(), (group.gid, gids.contains(&group.gid)));
        }
    }
    Ok(changed)
}

fn newly_found_users(
    world: &World,
    directory: &dyn Directory,
) -> Result<BTreeMap<String, Account>> {
    let mut found = BTreeMap::new();
    for name in world.config.scopes().flat_map(|rule| &rule.users) {
        if !world.resolved.users.contains_key(name)
            && let Some(user) = directory.user(name)?
        {
            found.insert(name.clone(), user.account);
        }
    }
    Ok(found)
}
