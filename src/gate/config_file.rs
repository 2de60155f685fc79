//! Reading the config file, and checking it against this host.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use super::answers::{Absent, answer_questions};
use crate::error::{Cannot, Error, Result};
use crate::gpu;
use crate::host::users;
use crate::policy::config::{self, Config};
use crate::policy::rules::{Rules, tree_around};
use crate::policy::world::World;
use crate::text::quoted;

pub const CONFIG: &str = "/etc/gpu-gate/config.toml";

/// A config file that has been read.
pub struct Loaded {
    pub(super) text: String,
    pub config: Config,
}

impl Loaded {
    pub fn from_text(text: String) -> Result<Self> {
        Ok(Self {
            config: Config::parse(&text)?,
            text,
        })
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| {
            file.take(config::MAX_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        });
        if !read
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound && path == Path::new(CONFIG))
        {
            read.cannot(|| format!("read {}", path.display()))?;
        }
        let text = match String::from_utf8(bytes) {
            Ok(text) if text.len() > config::MAX_BYTES => {
                Err(Error::invalid("the file is larger than 1 MiB"))
            }
            Ok(text) if !text.contains('\0') => Ok(text),
            _ => Err(Error::invalid("the file is not UTF-8 text").fix("save it as UTF-8")),
        };
        text.and_then(Self::from_text)
            .map_err(|error| error.context(path.display()))
    }

    /// The host's file, which may be absent.
    pub fn from_host() -> Result<Self> {
        Self::from_file(Path::new(CONFIG))
    }

    pub fn is_in_force(&self, world: &World) -> bool {
        Config::parse(&world.resolved.config).as_ref() == Ok(&self.config)
    }

    /// The world as it would be under this config. This asks NSS and the schedulers.
    pub fn preview(&self) -> Result<World> {
        let mut world = self.apply_to(super::look());
        world.resolved.gpu_lists.clear();
        answer_questions(&mut world, Absent::IsGone)?;
        check_rules(&world).map_err(|error| error.context(CONFIG))?;
        Ok(world)
    }

    pub(super) fn apply_to(&self, mut world: World) -> World {
        world.resolved.config = self.text.clone();
        world.resolved.uid_min = users::uid_min();
        world.inventory = gpu::discover(&self.config);
        world.config = self.config.clone();
        world.subuids = users::subuids();
        world
    }
}

/// The config in force. Before a setup has ended, or after it is undone, that is the file's.
pub fn best_known() -> Config {
    if crate::store::ENABLED.is_set() {
        return super::config_in_force();
    }
    Loaded::from_host()
        .map(|loaded| loaded.config)
        .unwrap_or_default()
}

/// Refuses rules that name what this host does not have, or that the filter cannot hold.
pub(super) fn check_rules(world: &World) -> Result<()> {
    for rule in &world.config.access {
        let at = |error: Error| error.context(format!("line {}", rule.line));
        // With no driver yet, nothing can be said about the GPUs.
        if !world.inventory.gpus.is_empty() {
            rule.gpus.resolve(&world.inventory).map_err(at)?;
        }
        if let Some((pattern, name)) = rule
            .cgroups
            .iter()
            .find_map(|pattern| Some((pattern, tree_around(world, pattern)?)))
        {
            let message = format!(
                "{pattern} lies among the jobs of {}",
                world.resolved.trees[name].title
            );
            return Err(at(Error::invalid(message)
                .fix("a job gets its GPUs from its scheduler; remove the rule")));
        }
    }
    Rules::of(world).check_size()
}

/// The names in the config that NSS does not know. Their rules give nothing until it does.
pub fn unknown_names(world: &World) -> Vec<Error> {
    let mut unknown = Vec::new();
    for rule in &world.config.access {
        let users = rule
            .users
            .iter()
            .filter(|name| !world.resolved.users.contains_key(*name));
        let groups = rule
            .groups
            .iter()
            .filter(|name| !world.resolved.groups.contains_key(*name));
        let no_group = |name: &String| {
            Error::invalid(format!("there is no group {}", quoted(name)))
                .fix("use a name that `getent group NAME` finds")
        };
        let errors = users
            .filter_map(|name| users::require(name).err())
            .chain(groups.map(no_group));
        unknown.extend(errors.map(|error| error.context(format!("{CONFIG}: line {}", rule.line))));
    }
    unknown
}
