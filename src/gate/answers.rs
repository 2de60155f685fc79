//! The slow questions that a config raises, put to NSS, NVML and the schedulers.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::host::{journal::OrWarn, users};
use crate::policy::records::Account;
use crate::policy::world::World;
use crate::{gpu, scheduler};

/// What it means when NSS no longer knows a name. A directory that is down says "no such name" too,
/// so only a reload, which an admin asked for, believes it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Absent {
    IsGone,
    MayBeAnOutage,
}

impl Absent {
    fn settle<T: Clone>(self, answer: Result<Option<T>>, known: Option<&T>) -> Option<T> {
        match answer.or_warn() {
            Some(found) if found.is_some() || self == Self::IsGone => found,
            _ => known.cloned(),
        }
    }
}

/// Brings `world.resolved` up to date. Where NSS or a scheduler cannot answer, the old answer
/// stands. The one error is a tree that cannot be left to its scheduler: it is then gated.
pub fn answer_questions(world: &mut World, absent: Absent) -> Result<()> {
    gpu::nvml::learn_names(&world.inventory);
    world.inventory = gpu::discover(&world.config);
    super::accounts::review(world, absent);
    let old = world.resolved.clone();
    let World {
        config,
        resolved: standing,
        inventory,
        ..
    } = world;
    (standing.users, standing.groups, standing.gpu_lists) = Default::default();
    for rule in &config.access {
        for name in &rule.users {
            let found = users::find(name);
            let is_unknown = matches!(found, Ok(None));
            let user = absent
                .settle(found, old.users.get(name))
                .filter(|user| !is_unknown || !is_replaced(user));
            standing.users.extend(user.map(|user| (name.clone(), user)));
        }
        for name in &rule.groups {
            let known = old.groups.get(name);
            let members = absent.settle(members(name, known, absent), known);
            standing
                .groups
                .extend(members.map(|members| (name.clone(), members)));
        }
        let resolve = || {
            Some(
                rule.gpus
                    .resolve(inventory)
                    .ok()?
                    .into_iter()
                    .map(|unit| inventory.id_with_slice_uuid(unit))
                    .collect(),
            )
        };
        let ids = old
            .gpu_lists
            .get(&rule.gpus.text)
            .cloned()
            .or_else(resolve)
            .filter(|_| rule.gpus.is_specific());
        standing
            .gpu_lists
            .extend(ids.map(|ids| (rule.gpus.text.clone(), ids)));
    }
    scheduler::update_trees(&mut standing.trees, config, inventory)
}

/// Whether the uid of an account that NSS no longer knows has been given to someone else.
fn is_replaced(user: &Account) -> bool {
    users::presence(user) == Ok(users::Presence::Replaced)
}

/// Those that the group lists, and those known from their logins who are still in it.
fn members(
    group: &str,
    known: Option<&BTreeSet<Account>>,
    absent: Absent,
) -> Result<Option<BTreeSet<Account>>> {
    let Some((gid, listed)) = users::group(group)? else {
        return Ok(None);
    };
    let mut members = BTreeSet::new();
    for name in &listed {
        members.extend(users::find(name)?);
    }
    for user in known.into_iter().flatten() {
        if !members.contains(user) {
            match users::with_groups(&user.name)? {
                Some((user, gids)) => members.extend(gids.contains(&gid).then_some(user)),
                None if absent == Absent::MayBeAnOutage && !is_replaced(user) => {
                    _ = members.insert(user.clone())
                }
                None => {}
            }
        }
    }
    Ok(Some(members))
}
