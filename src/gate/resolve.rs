//! Looking up what the names in the config and the grants stand for.

use std::collections::{BTreeMap, BTreeSet};

use super::Gate;
use crate::error::{Error, Kind, Result};
use crate::host::directory::{Directory, Group, LocalFirst, Presence, parse_passwd};
use crate::host::{journal::OrWarn, users};
use crate::policy::records::Account;
use crate::policy::subuids::lines_covering;
use crate::policy::system_users::is_person_among_greeters;
use crate::policy::world::World;
use crate::store::CONFIG;
use crate::text::quoted;

/// What to do with a name that NSS no longer knows. A directory that is down says "no such name"
/// too, so only a reload, which an admin asked for, believes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnMissing {
    Drop,
    KeepCached,
}

impl Gate {
    /// Brings `world.resolved` up to date. Where NSS cannot answer, the cached answer stands.
    pub(super) fn resolve_names(&self, world: &mut World, on_missing: OnMissing) -> Result<()> {
        let passwd = self.store.read_host_file("/etc/passwd")?;
        let group = self.store.read_host_file("/etc/group")?;
        let nsswitch = self.store.read_host_file("/etc/nsswitch.conf")?;
        let directory = LocalFirst::new(&nsswitch, &passwd, &group, self.machine.directory());
        let resolver = Resolver {
            directory: &directory,
            on_missing,
        };
        resolver.find_orphans(world);
        let local: Vec<Account> = parse_passwd(&passwd)
            .into_iter()
            .map(|user| user.account)
            .collect();
        resolver.find_people_among_greeters(world, &local);
        resolver.find_accounts_among_subuids(world, local);
        resolver.resolve_users(world);
        resolver.resolve_groups(world);
        resolve_gpu_lists(world);
        Ok(())
    }

    /// A group's members, in the order of their uids: those that it lists, the local accounts that
    /// have it as their primary group, and those that have been seen in it at a login.
    pub fn members_of(&self, name: &str) -> Result<BTreeSet<Account>> {
        let resolver = Resolver {
            directory: self.machine.directory(),
            on_missing: OnMissing::Drop,
        };
        let resolved = self.store.resolved_config().load_if_valid()?;
        let known = resolved.and_then(|mut resolved| resolved.groups.remove(name));
        let Some((gid, mut members)) = resolver.group(name, known.as_ref())? else {
            let message = format!("there is no group {}", quoted(name));
            return Err(Error::new(Kind::UnknownUser, message)
                .fix("use a name that `getent group NAME` finds"));
        };
        let local = parse_passwd(&self.store.read_host_file("/etc/passwd")?).into_iter();
        members.extend(
            local
                .filter(|user| user.primary_gid == gid)
                .map(|user| user.account),
        );
        Ok(members)
    }

    /// The names in the config that NSS does not know. Their rules give nothing until it does.
    pub fn unknown_names(&self, world: &World) -> Vec<Error> {
        // Each suggestion searches the local accounts, and a directory that is down fails every
        // name.
        const MAX_NAMED: usize = 20;
        let mut unknown = Vec::new();
        for rule in world.config.scopes() {
            let at_rule = format!("{CONFIG}: line {}", rule.line);
            for name in rule
                .users
                .iter()
                .filter(|name| !world.resolved.users.contains_key(*name))
            {
                if unknown.len() < MAX_NAMED
                    && let Err(error) = users::require(name)
                {
                    unknown.push(error.context(&at_rule));
                }
            }
            for name in rule
                .groups
                .iter()
                .filter(|name| !world.resolved.groups.contains_key(*name))
            {
                let error = Error::invalid(format!("there is no group {}", quoted(name)));
                unknown.push(
                    error
                        .fix("use a name that `getent group NAME` finds")
                        .context(&at_rule),
                );
            }
        }
        unknown.truncate(MAX_NAMED);
        unknown
    }
}

struct Resolver<'a> {
    directory: &'a dyn Directory,
    on_missing: OnMissing,
}

impl Resolver<'_> {
    /// `None` if NSS cannot say.
    fn is_gone(&self, account: &Account) -> Option<bool> {
        match self.directory.presence(account).or_warn()? {
            Presence::Present => Some(false),
            Presence::Replaced => Some(true),
            Presence::Unknown if self.on_missing == OnMissing::Drop => Some(true),
            Presence::Unknown => None,
        }
    }

    /// Whether a cached account stays, though NSS no longer knows its name.
    fn keeps_missing(&self, account: &Account) -> bool {
        self.on_missing == OnMissing::KeepCached
            && self.directory.presence(account) != Ok(Presence::Replaced)
    }

    fn find_orphans(&self, world: &mut World) {
        let holders: BTreeSet<&Account> = world.grants.iter().map(|grant| &grant.user).collect();
        let old = std::mem::take(&mut world.resolved.orphans);
        for holder in holders {
            if self.is_gone(holder).unwrap_or_else(|| old.contains(holder)) {
                world.resolved.orphans.insert(holder.clone());
            }
        }
    }

    fn find_people_among_greeters(&self, world: &mut World, local: &[Account]) {
        let people = &mut world.resolved.among_greeters;
        people.retain(|account| self.is_gone(account) != Some(true));
        people.extend(
            local
                .iter()
                .filter(|account| is_person_among_greeters(account))
                .cloned(),
        );
    }

    fn find_accounts_among_subuids(&self, world: &mut World, local: Vec<Account>) {
        let resolved = &mut world.resolved;
        resolved
            .among_subuids
            .retain(|account| self.is_gone(account) != Some(true));
        let holders = world.grants.iter().map(|grant| grant.user.clone());
        resolved.among_subuids.extend(
            local
                .into_iter()
                .chain(holders.filter(|user| !resolved.orphans.contains(user))),
        );
        let covered = lines_covering(&resolved.among_subuids, &world.subuids);
        resolved.among_subuids = covered
            .into_iter()
            .map(|(account, _)| account.clone())
            .collect();
    }

    fn resolve_users(&self, world: &mut World) {
        let names: BTreeSet<&String> = world.config.scopes().flat_map(|rule| &rule.users).collect();
        let mut cached = std::mem::take(&mut world.resolved.users);
        for name in names {
            let account = match self.directory.user(name).or_warn() {
                Some(Some(user)) => Some(user.account),
                Some(None) => cached
                    .remove(name)
                    .filter(|account| self.keeps_missing(account)),
                None => cached.remove(name),
            };
            if let Some(account) = account {
                world.resolved.users.insert(name.clone(), account);
            }
        }
    }

    fn resolve_groups(&self, world: &mut World) {
        let names: BTreeSet<&String> = world
            .config
            .scopes()
            .flat_map(|rule| &rule.groups)
            .collect();
        let resolved = &mut world.resolved;
        let mut cached = std::mem::take(&mut resolved.groups);
        let cached_ids = std::mem::take(&mut resolved.group_ids);
        for name in names {
            let known = cached.remove(name);
            let (gid, members) = match self.group(name, known.as_ref()).or_warn() {
                Some(Some((gid, members))) => (Some(gid), Some(members)),
                Some(None) if self.on_missing == OnMissing::Drop => continue,
                _ => (cached_ids.get(name).copied(), known),
            };
            if let Some(gid) = gid {
                resolved.group_ids.insert(name.clone(), gid);
            }
            if let Some(members) = members {
                resolved.groups.insert(name.clone(), members);
            }
        }
    }

    /// A group's id and its members: those that it lists, and those known from their logins who are
    /// still in it.
    fn group(
        &self,
        name: &str,
        known: Option<&BTreeSet<Account>>,
    ) -> Result<Option<(u32, BTreeSet<Account>)>> {
        let Some(Group {
            gid,
            members: listed,
        }) = self.directory.group(name)?
        else {
            return Ok(None);
        };
        let mut members = BTreeSet::new();
        for name in &listed {
            members.extend(self.directory.user(name)?.map(|user| user.account));
        }
        for account in known.into_iter().flatten() {
            if members.contains(account) {
                continue;
            }
            match self.directory.user(&account.name)? {
                Some(user)
                    if user.primary_gid == gid || self.directory.gids_of(&user)?.contains(&gid) =>
                {
                    members.insert(user.account);
                }
                None if self.keeps_missing(account) => {
                    members.insert(account.clone());
                }
                _ => {}
            }
        }
        Ok(Some((gid, members)))
    }
}

/// A list that has been resolved keeps its GPUs until the next reload.
fn resolve_gpu_lists(world: &mut World) {
    let inventory = &world.inventory;
    let mut lists = BTreeMap::new();
    for gpus in world
        .config
        .scopes()
        .map(|rule| &rule.gpus)
        .filter(|gpus| gpus.is_specific())
    {
        if let Some(ids) = world.resolved.gpu_lists.get(&gpus.text) {
            lists.insert(gpus.text.clone(), ids.clone());
        } else if let Ok(units) = gpus.resolve(inventory) {
            lists.insert(
                gpus.text.clone(),
                units
                    .into_iter()
                    .map(|unit| inventory.id_with_slice_uuid(unit))
                    .collect(),
            );
        }
    }
    world.resolved.gpu_lists = lists;
}
