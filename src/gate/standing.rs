//! Loading the config, and asking NSS and the schedulers the slow questions that it raises.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::Turn;
use crate::error::{Cannot, Error, Result};
use crate::host::{journal::OrWarn, users};
use crate::policy::config::{self, Config};
use crate::policy::records::{Account, Standing};
use crate::policy::rules::{Rules, tree_around};
use crate::policy::world::World;
use crate::text::quoted;
use crate::{gpu, scheduler, store};

pub const CONFIG: &str = "/etc/gpu-gate/config.toml";

/// A config file that has been read.
pub struct Loaded {
    text: String,
    pub config: Config,
}

impl Loaded {
    pub fn from_text(text: String) -> Result<Self> {
        Ok(Self { config: Config::parse(&text, &scheduler::names())?, text })
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(config::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        if !read.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound && path == Path::new(CONFIG)) {
            read.cannot(|| format!("read {}", path.display()))?;
        }
        let text = match String::from_utf8(bytes) {
            Ok(text) if text.len() > config::MAX_BYTES => Err(Error::invalid("the file is larger than 1 MiB")),
            Ok(text) if !text.contains('\0') => Ok(text),
            _ => Err(Error::invalid("the file is not UTF-8 text").fix("save it as UTF-8")),
        };
        text.and_then(Self::from_text).map_err(|error| error.within(path.display()))
    }

    /// The host's file, which may be absent.
    pub fn from_host() -> Result<Self> {
        Self::from_file(Path::new(CONFIG))
    }

    pub fn is_in_force(&self, world: &World) -> bool {
        Config::parse(&world.standing.config, &scheduler::names()).as_ref() == Ok(&self.config)
    }

    /// The world as it would be under this config. This asks NSS and the schedulers.
    pub fn preview(&self) -> Result<World> {
        let mut world = self.apply_to(super::look());
        world.standing.gpu_lists.clear();
        answer_questions(&mut world, Absent::IsGone)?;
        check_rules(&world).map_err(|error| error.within(CONFIG))?;
        Ok(world)
    }

    fn apply_to(&self, mut world: World) -> World {
        world.standing.config = self.text.clone();
        world.standing.uid_min = users::uid_min();
        world.inventory = gpu::discover(&self.config);
        world.config = self.config.clone();
        world.subuids = users::subuids();
        world
    }
}

/// Refuses rules that name what this host does not have, or that the filter cannot hold.
fn check_rules(world: &World) -> Result<()> {
    for rule in &world.config.access {
        let at = |error: Error| error.within(format!("line {}", rule.line));
        // With no driver yet, nothing can be said about the GPUs.
        if !world.inventory.gpus.is_empty() {
            rule.gpus.resolve(&world.inventory).map_err(at)?;
        }
        if let Some((pattern, name)) =
            rule.cgroups.iter().find_map(|pattern| Some((pattern, tree_around(world, pattern)?)))
        {
            let message = format!("{pattern} lies among the jobs of {}", world.standing.trees[name].title);
            return Err(at(Error::invalid(message).fix("a job gets its GPUs from its scheduler; remove the rule")));
        }
    }
    Rules::of(world).check_size()
}

/// The names in the config that NSS does not know. Their rules give nothing until it does.
pub fn unknown_names(world: &World) -> Vec<Error> {
    let mut unknown = Vec::new();
    for rule in &world.config.access {
        let users = rule.users.iter().filter(|name| !world.standing.users.contains_key(*name));
        let groups = rule.groups.iter().filter(|name| !world.standing.groups.contains_key(*name));
        let no_group = |name: &String| {
            Error::invalid(format!("there is no group {}", quoted(name)))
                .fix("use a name that `getent group NAME` finds")
        };
        let errors = users.filter_map(|name| users::require(name).err()).chain(groups.map(no_group));
        unknown.extend(errors.map(|error| error.within(format!("{CONFIG}: line {}", rule.line))));
    }
    unknown
}

/// What it means when NSS no longer knows a name. A directory that is down says "no such name" too,
/// so only a reload, which an admin asked for, believes it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Absent {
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

/// Brings `world.standing` up to date. Where NSS or a scheduler cannot answer, the old answer
/// stands. The one error is a tree that cannot be left to its scheduler: it is then gated.
fn answer_questions(world: &mut World, absent: Absent) -> Result<()> {
    gpu::nvml::learn_names(&world.inventory);
    world.inventory = gpu::discover(&world.config);
    let old = world.standing.clone();
    let World { config, standing, inventory, .. } = world;
    (standing.users, standing.groups, standing.gpu_lists) = Default::default();
    for rule in &config.access {
        for name in &rule.users {
            let user = absent.settle(users::find(name), old.users.get(name));
            standing.users.extend(user.map(|user| (name.clone(), user)));
        }
        for name in &rule.groups {
            let known = old.groups.get(name);
            let members = absent.settle(members(name, known, absent), known);
            standing.groups.extend(members.map(|members| (name.clone(), members)));
        }
        let resolve =
            || Some(rule.gpus.resolve(inventory).ok()?.into_iter().map(|unit| inventory.lasting_id(unit)).collect());
        let ids = old.gpu_lists.get(&rule.gpus.text).cloned().or_else(resolve).filter(|_| rule.gpus.is_specific());
        standing.gpu_lists.extend(ids.map(|ids| (rule.gpus.text.clone(), ids)));
    }
    scheduler::update_trees(&mut standing.trees, config, inventory)
}

/// Those that the group lists, and those known from their logins who are still in it.
fn members(group: &str, known: Option<&BTreeSet<Account>>, absent: Absent) -> Result<Option<BTreeSet<Account>>> {
    let Some((gid, listed)) = users::group(group)? else { return Ok(None) };
    let mut members = BTreeSet::new();
    for name in &listed {
        members.extend(users::find(name)?);
    }
    for user in known.into_iter().flatten() {
        if !members.contains(user) {
            match users::with_groups(&user.name)? {
                Some((user, gids)) => members.extend(gids.contains(&gid).then_some(user)),
                None => members.extend((absent == Absent::MayBeAnOutage).then(|| user.clone())),
            }
        }
    }
    Ok(Some(members))
}

/// Stores what `change` makes of the standing record, and puts it in force.
fn commit(change: impl FnOnce(&mut Standing)) -> Result<World> {
    let turn = Turn::take()?;
    let saved = store::STANDING.load_or_set_aside().and_then(|old| {
        let mut new = old.clone();
        change(&mut new);
        if new == old { Ok(()) } else { store::STANDING.save(&new) }
    });
    // Even if nothing can be stored, the gate must shut.
    let world = turn.reconcile();
    saved.and(world)
}

/// Puts the config file in force. If anything is wrong with it, the running rules stay.
pub fn reload() -> Result<World> {
    let standing = Loaded::from_host()?.preview()?.standing;
    commit(|current| *current = standing)
}

/// Shuts the gate from stored answers alone, as early boot must. A bad config file leaves the last
/// good one in force, and is returned beside the world.
pub fn start() -> Result<Option<Error>> {
    let loaded = Loaded::from_host().and_then(|loaded| {
        let world = loaded.apply_to(super::look());
        check_rules(&world).map(|()| world.standing).map_err(|error| error.within(CONFIG))
    });
    let committed = commit(|current| {
        if let Ok(standing) = &loaded {
            (current.config, current.uid_min) = (standing.config.clone(), standing.uid_min);
        }
    });
    let turn = Turn::take()?;
    match (committed, turn.correct_ends()) {
        (Ok(_), Ok(_)) => Ok(loaded.err().map(|error| error.within("the last good config stays in force"))),
        (Err(error), _) | (_, Err(error)) => turn.reconcile().map(|_| Some(error)),
    }
}

/// Takes a tree back from a scheduler whose own filter has been turned off.
pub fn gate_tree(scheduler: &str) -> Result<()> {
    tracing::warn!("{scheduler}'s own device filter is off, so the gate enforces for it");
    let take_back = |standing: &mut Standing| {
        if let Some(tree) = standing.trees.get_mut(scheduler) {
            tree.left_to_scheduler = None;
        }
    };
    commit(take_back).map(drop)
}

/// Asks the slow questions of the config in force again.
pub fn refresh() -> Result<World> {
    let mut world = super::look();
    let before = world.standing.clone();
    answer_questions(&mut world, Absent::MayBeAnOutage).or_warn();
    if Rules::of(&world).check_size().or_warn().is_none() {
        return super::reconcile();
    }
    // A reload or a login that came between has the newer answers.
    commit(|current| {
        if *current == before {
            *current = world.standing;
        }
    })
}

/// Learns which of the config's groups a user is in. Directories often do not list the members of
/// a group, and primary groups never do, so a login may be the first that we hear of one.
pub fn refresh_user(name: &str) -> Result<()> {
    let (standing, config) = super::in_force();
    let rules = &config.access;
    if rules.iter().all(|rule| rule.users.is_empty() && rule.groups.is_empty()) {
        return Ok(());
    }
    let Some((user, gids)) = users::with_groups(name)? else { return Ok(()) };
    let mut belongs = BTreeMap::new();
    for group in rules.iter().flat_map(|rule| &rule.groups) {
        belongs.extend(users::group(group)?.map(|(gid, _)| (group.clone(), gids.contains(&gid))));
    }
    let mut named = BTreeMap::new();
    for name in rules.iter().flat_map(|rule| &rule.users).filter(|name| !standing.users.contains_key(*name)) {
        named.extend(users::find(name)?.map(|user| (name.clone(), user)));
    }
    let learn = |standing: &mut Standing| {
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
        Rules::of(&World { standing: learnt, ..super::look() }).check_size()?;
        commit(learn)?;
    }
    Ok(())
}
