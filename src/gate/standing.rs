//! The standing record: the config in force with its answers, and putting a new one in force.

use std::collections::BTreeMap;

use super::Turn;
use super::accounts::Sighting;
use super::answers::{Absent, answer_questions};
use super::config_file::{CONFIG, Loaded, check_rules};
use crate::error::{Error, Result};
use crate::host::{journal::OrWarn, users};
use crate::policy::config::Config;
use crate::policy::records::{Account, ResolvedConfig};
use crate::policy::rules::Rules;
use crate::policy::world::World;
use crate::store;

pub(super) fn in_force() -> ResolvedConfig {
    or_from_file(store::STANDING.load_if_sound().ok().flatten())
}

/// Where the record is lost, the config file stands in for it, since the defaults may allow more.
pub(super) fn or_from_file(stored: Option<ResolvedConfig>) -> ResolvedConfig {
    let from_file = || {
        let config = Loaded::from_host()
            .ok()
            .filter(|_| store::ENABLED.is_set())?
            .text;
        Some(ResolvedConfig {
            config,
            uid_min: users::uid_min(),
            ..ResolvedConfig::default()
        })
    };
    stored.or_else(from_file).unwrap_or_default()
}

pub(super) fn config_of(standing: &ResolvedConfig) -> Config {
    Config::parse(&standing.config).unwrap_or_default()
}

/// Stores what `change` makes of the standing record, and puts it in force.
fn commit(change: impl FnOnce(&mut ResolvedConfig)) -> Result<World> {
    let turn = Turn::take()?;
    let saved = store::STANDING.load_or_set_aside().and_then(|old| {
        let mut new = or_from_file(old.clone());
        change(&mut new);
        if new == old.unwrap_or_default() {
            Ok(())
        } else {
            store::STANDING.save(&new)
        }
    });
    // Even if nothing can be stored, the gate must shut.
    let world = turn.reconcile();
    saved.and(world)
}

/// Puts the config file in force. If anything is wrong with it, the running rules stay.
pub fn reload() -> Result<World> {
    let standing = Loaded::from_host()?.preview()?.resolved;
    let mut before = None;
    let committed = commit(|current| before = Some(std::mem::replace(current, standing)));
    if let (Err(_), Some(before)) = (&committed, before) {
        commit(|current| *current = before).or_warn();
    }
    committed
}

/// Shuts the gate from stored answers alone, as early boot must. A bad config file leaves the last
/// good one in force, and is returned beside the world.
pub fn start() -> Result<Option<Error>> {
    store::spill::remove_those_of_earlier_boots().or_warn();
    let loaded = Loaded::from_host().and_then(|loaded| {
        let world = loaded.apply_to(super::look());
        check_rules(&world)
            .map(|()| world.resolved)
            .map_err(|error| error.context(CONFIG))
    });
    let committed = commit(|current| {
        if let Ok(standing) = &loaded {
            (current.config, current.uid_min) = (standing.config.clone(), standing.uid_min);
        }
    });
    let turn = Turn::take()?;
    match (committed, turn.rebase_deadlines()) {
        (Ok(_), Ok(_)) => Ok(loaded
            .err()
            .map(|error| error.context("the last good config stays in force"))),
        (Err(error), _) | (_, Err(error)) => turn.reconcile().map(|_| Some(error)),
    }
}

/// Takes a tree back, if it was left to a scheduler whose own filter has been turned off.
pub fn gate_tree(scheduler: &str) -> Result<()> {
    if in_force()
        .trees
        .get(scheduler)
        .is_none_or(|tree| tree.enforced_by_scheduler.is_none())
    {
        return Ok(());
    }
    tracing::warn!("{scheduler}'s own device filter is off, so the gate enforces for it");
    let take_back = |standing: &mut ResolvedConfig| {
        if let Some(tree) = standing.trees.get_mut(scheduler) {
            tree.enforced_by_scheduler = None;
        }
    };
    commit(take_back).map(drop)
}

/// Asks the slow questions of the config in force again.
pub fn refresh() -> Result<World> {
    let mut world = super::look();
    let before = world.resolved.clone();
    answer_questions(&mut world, Absent::MayBeAnOutage).or_warn();
    let rules = Rules::of(&world);
    // Too many user entries must not keep the answers from changing, or nobody could leave a group.
    if rules.check_size().or_warn().is_none() && rules.check_cgroup_count().is_err() {
        return super::reconcile();
    }
    // A reload or a login that came between has the newer answers.
    commit(|current| {
        if *current == before {
            *current = world.resolved;
        }
    })
}

/// Learns who a uid is, and which of the config's groups they are in. Directories often list neither
/// their users nor a group's members, so a login may be the first that we hear of one.
pub fn refresh_user(name: &str) -> Result<()> {
    let standing = in_force();
    let config = config_of(&standing);
    let rules = &config.access;
    let Some(user) = users::find(name)? else {
        return Ok(());
    };
    let holders: Vec<Account> = store::GRANTS
        .load()
        .unwrap_or_default()
        .grants
        .into_iter()
        .map(|grant| grant.user)
        .collect();
    let sighting = Sighting::of(&user, &holders, &standing, &users::subuids())?;
    let has_groups = rules.iter().any(|rule| !rule.groups.is_empty());
    let gids = if has_groups {
        users::with_groups(name)?
            .map(|(_, gids)| gids)
            .unwrap_or_default()
    } else {
        Vec::new()
    };
    let mut belongs = BTreeMap::new();
    for group in rules.iter().flat_map(|rule| &rule.groups) {
        belongs.extend(users::group(group)?.map(|(gid, _)| (group.clone(), gids.contains(&gid))));
    }
    let mut named = BTreeMap::new();
    for name in rules
        .iter()
        .flat_map(|rule| &rule.users)
        .filter(|name| !standing.users.contains_key(*name))
    {
        named.extend(users::find(name)?.map(|user| (name.clone(), user)));
    }
    let learn = |standing: &mut ResolvedConfig| {
        sighting.record(standing);
        standing.users.extend(named.clone());
        for (group, &is_member) in &belongs {
            let members = standing.groups.entry(group.clone()).or_default();
            members.retain(|member| member.uid != user.uid);
            members.extend(is_member.then(|| user.clone()));
        }
    };
    let mut learnt = standing.clone();
    learn(&mut learnt);
    if learnt != standing {
        commit(learn)?;
    }
    Ok(())
}
