//! Putting a config in force, and keeping its names resolved.

use super::Gate;
use super::config_file::ConfigFile;
use super::resolve::OnMissing;
use super::transaction::LOCK_TIMEOUT;
use crate::error::{Error, Result};
use crate::filter::Attached;
use crate::host::journal::OrWarn;
use crate::policy::borrow;
use crate::policy::config::Config;
use crate::policy::decision::Command;
use crate::policy::processes::not_set_up;
use crate::policy::rules::{Rules, tree_around};
use crate::policy::world::World;
use crate::store::CONFIG;

impl Gate {
    /// The world as it would be under a config. This asks NSS, NVML and the schedulers, and changes
    /// no record.
    pub fn preview(&self, file: &ConfigFile) -> Result<World> {
        let mut world = self.world_with(file)?;
        self.ask_for_names(&mut world.inventory, &world.config);
        world.resolved.gpu_lists.clear();
        self.resolve_names(&mut world, OnMissing::Drop)?;
        self.find_trees(&mut world)?;
        check_rules(&world)?;
        Ok(world)
    }

    fn world_with(&self, file: &ConfigFile) -> Result<World> {
        let mut world = self.world_under(Some(&file.config))?;
        world.resolved.config = file.text.clone();
        world.resolved.uid_min = self.uid_min()?;
        Ok(world)
    }

    fn find_trees(&self, world: &mut World) -> Result<()> {
        let schedulers = self.machine.schedulers(&world.config);
        crate::scheduler::update_trees(
            &schedulers,
            &mut world.resolved.trees,
            &world.config,
            &world.inventory,
        )
    }

    /// Puts the config file in force. If anything is wrong with it, the running rules stay.
    pub fn reload(&self) -> Result<World> {
        let file = ConfigFile::of_host(&self.store)?;
        self.learn_gpu_names(&file.config)?;
        let World {
            config, resolved, ..
        } = self.preview(&file)?;
        Ok(self.transact(Command::Reload { config, resolved })?.world)
    }

    /// Shuts the gate with the names that are stored, as early boot must. It fails only if the gate
    /// is left open. Any other fault, such as a bad config file, is returned as a warning.
    pub fn start(&self) -> Result<Option<Error>> {
        let enabled = self.store.enable_if_image_is();
        if self.store.is_set_up() == Ok(false) {
            enabled?;
            return Err(not_set_up());
        }
        self.store.remove_spills_of_earlier_boots().or_warn();
        self.set_damaged_records_aside().or_warn();
        let Err(fault) = self.start_with_config_file() else {
            return Ok(None);
        };
        match self.transact(Command::Sync) {
            Ok(_) => Ok(Some(fault.context("the last good config stays in force"))),
            Err(error)
                if self.kernel.attached() == Attached::ThisVersion || self.store.is_paused()? =>
            {
                Ok(Some(error))
            }
            Err(error) => Err(error),
        }
    }

    fn set_damaged_records_aside(&self) -> Result<()> {
        let _lock = self.store.lock(LOCK_TIMEOUT)?;
        let grants = self.store.grants().set_aside_if_damaged();
        self.store
            .resolved_config()
            .set_aside_if_damaged()
            .and(grants)
    }

    fn start_with_config_file(&self) -> Result<()> {
        let file = ConfigFile::of_host(&self.store)?;
        let world = self.world_with(&file)?;
        check_rules(&world)?;
        let command = Command::Start {
            config: file.config,
            text: file.text,
            uid_min: world.resolved.uid_min,
        };
        let resolved = self.transact(command)?.world.resolved;
        // With no record the file stood in for it, so the transaction saw no change to store.
        let _lock = self.store.lock(LOCK_TIMEOUT)?;
        if self.store.resolved_config().stamp()?.is_none() {
            self.store.resolved_config().save_anywhere(&resolved)?;
        }
        Ok(())
    }

    /// Resolves the names of the config in force again.
    pub fn refresh(&self) -> Result<()> {
        self.learn_gpu_names(&self.settings()?)?;
        let mut world = self.world()?;
        let before = world.resolved.clone();
        self.resolve_names(&mut world, OnMissing::KeepCached)?;
        self.find_trees(&mut world).or_warn();
        if world.resolved == before && self.knows_gpus(&world.inventory) {
            return Ok(());
        }
        // Too many user entries must not keep the names from changing, or nobody could leave a
        // group.
        let rules = Rules::of(&world);
        rules.check_cgroup_count()?;
        rules.check_size().or_warn();
        let command = Command::Refresh {
            before: Box::new(before),
            after: world.resolved,
        };
        self.transact(command).map(drop)
    }

    /// The config in force. Before a setup has ended or after it is undone, that is the file's.
    /// Undo must go on whatever is broken, so the defaults stand in for one that cannot be read.
    pub fn config_for_undo(&self) -> Config {
        let from_file = || ConfigFile::of_host(&self.store).map(|file| file.config);
        let config = match self.store.is_set_up() {
            Ok(true) => self.settings().or_else(|_| from_file()),
            _ => from_file(),
        };
        config.unwrap_or_default()
    }

    pub fn world_for_undo(&self) -> Result<World> {
        Ok(World {
            config: self.config_for_undo(),
            ..self.readable_part_of_world()?
        })
    }
}

/// Refuses rules that name what this host does not have, or that the filter cannot hold.
fn check_rules(world: &World) -> Result<()> {
    for rule in world.config.scopes() {
        let at_rule = |error: Error| error.context(format!("{CONFIG}: line {}", rule.line));
        // With no driver yet, nothing can be said about the GPUs.
        if !world.inventory.gpus.is_empty() {
            rule.gpus.resolve(&world.inventory).map_err(at_rule)?;
        }
        for pattern in &rule.cgroups {
            if let Some(name) = tree_around(world, pattern) {
                let message = format!(
                    "{pattern} lies among the jobs of {}",
                    world.resolved.trees[name].title
                );
                let fix = "a job gets its GPUs from its scheduler; remove the rule";
                return Err(at_rule(Error::invalid(message).fix(fix)));
            }
        }
    }
    borrow::pool::check(world).map_err(|error| error.context(CONFIG))?;
    Rules::of(world)
        .check_size()
        .map_err(|error| error.context(CONFIG))
}
