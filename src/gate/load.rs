//! Reading the world. A read that fails is an error, and never becomes a default.
//!
//! A record that was read and is damaged, or has a later format, is another matter: it gives nobody
//! a GPU, and everything else goes on.

use super::Gate;
use super::config_file::ConfigFile;
use crate::error::Result;
use crate::host::{journal::OrWarn, users};
use crate::policy::config::{Config, Mode};
use crate::policy::containers::Containers;
use crate::policy::processes::{Liveness, not_set_up};
use crate::policy::records::{Job, ResolvedConfig};
use crate::policy::world::{Switch, World};

impl Gate {
    /// The world as it is now. This takes no lock and writes nothing.
    pub fn world(&self) -> Result<World> {
        self.world_under(None)
    }

    /// With `config` instead of the stored one, if it is given.
    pub(super) fn world_under(&self, config: Option<&Config>) -> Result<World> {
        let mut world = self.load_records(config)?;
        world.inventory = self.inventory(&world.config)?;
        Ok(world)
    }

    /// All of the world but its GPUs.
    pub(super) fn load_records(&self, config: Option<&Config>) -> Result<World> {
        let mut world = self.load_without_jobs(config)?;
        self.add_jobs(&mut world, self.store.jobs()?);
        world.waiting = self
            .store
            .waiting_list()
            .load_if_valid()?
            .unwrap_or_default();
        Ok(world)
    }

    pub(super) fn load_without_jobs(&self, config: Option<&Config>) -> Result<World> {
        let mut world = self.load_config(config)?;
        world.set_grants(self.store.grants().load_if_valid()?.unwrap_or_default());
        world.containers = self.stored_containers()?;
        world.subuids = users::parse_subuids(&self.store.read_host_file("/etc/subuid")?);
        Ok(world)
    }

    /// A world with only the config in force.
    pub(super) fn load_config(&self, config: Option<&Config>) -> Result<World> {
        let switch = self.store.switch()?;
        let resolved = self.load_resolved_config(switch)?;
        let config = match config {
            Some(config) => config.clone(),
            None => Config::parse(&resolved.config).map_err(|error| {
                error
                    .context("this version of gpu-gate cannot read the config that is in force")
                    .add_hint("correct the config file, and run `gpu-gate reload`")
            })?,
        };
        Ok(World::new(self.machine.now()?, switch, config, resolved))
    }

    fn load_resolved_config(&self, switch: Switch) -> Result<ResolvedConfig> {
        match self.store.resolved_config().load_if_valid()? {
            Some(stored) => Ok(stored),
            None if switch == Switch::NotSetUp => Ok(ResolvedConfig::default()),
            // The record is lost. The config file stands in for it, since the defaults may allow
            // more.
            None => Ok(ResolvedConfig {
                config: ConfigFile::of_host(&self.store)?.text,
                uid_min: self.uid_min()?,
                ..ResolvedConfig::default()
            }),
        }
    }

    pub(super) fn uid_min(&self) -> Result<Option<u32>> {
        let mut text = self.store.read_host_file("/etc/login.defs")?;
        if text.is_empty() {
            text = self.store.read_host_file("/usr/etc/login.defs")?;
        }
        Ok(users::parse_uid_min(&text))
    }

    pub(super) fn add_jobs(&self, world: &mut World, jobs: Vec<Job>) {
        for job in jobs {
            if job
                .ends_with
                .is_some_and(|process| self.machine.liveness(process) == Liveness::Gone)
            {
                world.abandoned_jobs.push(job);
            } else {
                world.jobs.push(job);
            }
        }
    }

    /// For the few callers that must act even if a read fails. What cannot be read gives nobody a
    /// GPU. Never store anything that follows from this world, or write it over rules that are in
    /// force.
    pub fn readable_part_of_world(&self) -> Result<World> {
        let mut world = self.readable_records()?;
        world.inventory = self.inventory(&world.config).or_warn().unwrap_or_default();
        Ok(world)
    }

    pub(super) fn readable_records(&self) -> Result<World> {
        let mut world = self.config_or_strictest()?;
        if let Some(grants) = self.store.grants().load_if_valid().or_warn().flatten() {
            world.set_grants(grants);
        }
        // Where the records cannot be read, no container has a GPU.
        world.containers = self.stored_containers().or_warn().unwrap_or(Containers {
            are_followed: true,
            ..Containers::default()
        });
        self.add_jobs(&mut world, self.store.jobs().or_warn().unwrap_or_default());
        Ok(world)
    }

    /// If the config in force cannot be read, only root is exempt.
    pub(super) fn config_or_strictest(&self) -> Result<World> {
        if let Some(world) = self.load_config(None).or_warn() {
            return Ok(world);
        }
        let strictest = Config {
            allow_system_users: false,
            ..Config::default()
        };
        let resolved = self.store.resolved_config().load_if_valid().ok().flatten();
        Ok(World::new(
            self.machine.now()?,
            self.store.switch()?,
            strictest,
            resolved.unwrap_or_default(),
        ))
    }

    /// The config in force without its rules. It is quick to read however many there are.
    pub fn settings(&self) -> Result<Config> {
        match self.current_summary() {
            Some(summary) => Ok(summary.config),
            None => Ok(self.load_config(None)?.config.without_rules()),
        }
    }

    /// Whether every open is known to succeed for now.
    pub fn is_open_to_all(&self) -> bool {
        self.store.switch().is_ok_and(|switch| switch != Switch::On)
            || self
                .settings()
                .is_ok_and(|config| config.mode == Mode::Audit)
    }

    pub fn require_set_up(&self) -> Result<()> {
        if self.store.is_set_up()? {
            Ok(())
        } else {
            Err(not_set_up())
        }
    }
}
