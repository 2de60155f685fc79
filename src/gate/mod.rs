//! The one path from an event to the kernel: change a record, work out the rules, write the maps.
//! Boot, reload, recovery, the daemon and the hooks all take it.

#![forbid(unsafe_code)]

mod accounts;
mod answers;
pub mod config_file;
pub mod grants;
pub mod holders;
pub mod jobs;
pub mod queue;
pub mod standing;

use std::time::Duration;

use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::gpu;
use crate::host::{self, journal::OrWarn, process};
use crate::policy::config::{Config, Mode};
use crate::policy::inventory::Inventory;
use crate::policy::records::{Grants, Job, ResolvedConfig};
use crate::policy::rules::Rules;
use crate::policy::world::{Switch, World};
use crate::store::{self, Lock};

/// Longer than any honest wait, even behind a hundred hooks on a busy host.
const PATIENCE: Duration = Duration::from_secs(30);

/// The world as it is now. Whatever cannot be read gives nobody a GPU.
pub fn look() -> World {
    let grants = store::GRANTS.load().unwrap_or_default();
    with_holders(surroundings(), grants, store::jobs::load_all())
}

/// As [`look`], for the daemon's watch over grants, which every job's start and end wakes. While there
/// is no grant it needs no GPUs, and finding them is most of the work.
pub fn look_after_grants() -> World {
    let grants = store::GRANTS.load().unwrap_or_default();
    let world = match grants.grants.is_empty() {
        true => around(standing::in_force(), |_| Inventory::default()),
        false => surroundings(),
    };
    with_holders(world, grants, store::jobs::load_all())
}

/// As [`look`], but fails where the read of a record does, as for want of memory or descriptors.
fn look_closely(find_gpus: impl FnOnce(&Config) -> Inventory) -> Result<World> {
    let world = around(
        standing::or_from_file(store::STANDING.load_if_sound()?),
        find_gpus,
    );
    Ok(with_holders(
        world,
        store::GRANTS.load_if_sound()?.unwrap_or_default(),
        store::jobs::read_all()?,
    ))
}

/// The world without its grants and jobs, which is quick to read however many there are.
pub fn surroundings() -> World {
    around(standing::in_force(), gpu::discover)
}

fn around(standing: ResolvedConfig, find_gpus: impl FnOnce(&Config) -> Inventory) -> World {
    let config = standing::config_of(&standing);
    World {
        now: host::now(),
        switch: if !store::ENABLED.is_set() {
            Switch::NotSetUp
        } else if store::PAUSED.is_set() {
            Switch::Paused
        } else {
            Switch::On
        },
        inventory: find_gpus(&config),
        config,
        resolved: standing,
        subuids: Vec::new(),
        grants: Vec::new(),
        jobs: Vec::new(),
    }
}

fn with_holders(mut world: World, grants: Grants, jobs: Vec<Job>) -> World {
    (world.grants, world.jobs) = (grants.grants, jobs);
    world.jobs.retain(|job| !has_lost_its_process(job));
    if !world.grants.is_empty() || !world.config.access.is_empty() || world.config.share_job_gpus {
        world.subuids = host::users::subuids();
    }
    world
}

pub fn config_in_force() -> Config {
    standing::config_of(&standing::in_force())
}

/// Whether every open succeeds for now. No hook should then stop a job or change its variables.
pub fn is_open_to_all(config: &Config) -> bool {
    config.mode == Mode::Audit || store::PAUSED.is_set() || !store::ENABLED.is_set()
}

fn has_lost_its_process(job: &Job) -> bool {
    job.ends_with.is_some_and(process::has_ended)
}

/// The lock, and the right to write the maps that comes with it.
pub struct Turn {
    _lock: Lock,
}

impl Turn {
    pub fn take() -> Result<Self> {
        Self::take_within(PATIENCE)
    }

    fn take_within(patience: Duration) -> Result<Self> {
        if store::ENABLED.is_set() {
            // Loading is slow, so it is done before the lock. A failure shows in `reconcile`.
            let _ = Filter::of_host().and_then(|filter| filter.load());
        }
        Ok(Self {
            _lock: Lock::take(patience)?,
        })
    }

    /// Makes the kernel agree with the records, and returns the world that they describe.
    pub fn reconcile(&self) -> Result<World> {
        self.reconcile_with(gpu::discover)
    }

    /// `find_gpus` may give those found earlier in this turn. Older ones could undo a later turn's work.
    fn reconcile_with(&self, find_gpus: impl FnOnce(&Config) -> Inventory) -> Result<World> {
        if !store::ENABLED.is_set() {
            return Ok(look());
        }
        let filter = Filter::of_host()?;
        filter.load()?;
        let mut maps = filter.maps()?;
        // The maps are read before the records. A hook without the lock writes its record before
        // its rule, so no rule is seen here without its record, and none is taken for stale.
        let present = maps.read()?;
        // A failed read or write must take no rule away, yet a gate that is open must shut.
        let world = look_closely(find_gpus).or_else(|error| {
            if filter.is_attached() {
                Err(error)
            } else {
                Ok(look())
            }
        })?;
        let rules = Rules::of(&world);
        let written = maps.write(&present, &rules);
        if store::PAUSED.is_set() {
            filter.detach()?;
        } else if written.is_ok() {
            filter.attach()?;
        } else if !filter.is_attached() {
            maps.write_defaults(&present, &rules).or_warn();
            filter.attach()?;
        }
        written.map(|()| world)
    }

    /// Changes the grants on disk and then in the kernel. If `change` or either write fails, the
    /// old state stands.
    pub fn change_grants<T>(
        &self,
        change: impl FnOnce(&mut Grants, &World) -> Result<T>,
    ) -> Result<(T, World)> {
        let old = store::GRANTS.load_or_set_aside()?.unwrap_or_default();
        let mut new = old.clone();
        let outcome = change(&mut new, &look())?;
        if new == old {
            return Ok((outcome, self.reconcile()?));
        }
        store::GRANTS.save(&new)?;
        let world = self.reconcile().inspect_err(|_| {
            store::GRANTS
                .save(&old)
                .and_then(|()| self.reconcile())
                .or_warn();
        })?;
        Ok((outcome, world))
    }

    /// Stores the grants' ends afresh if a reboot or a step of the wall clock has outdated them.
    pub fn rebase_deadlines(&self) -> Result<()> {
        let correct = |grants: &mut Grants, world: &World| {
            grants.rebase_deadlines(&world.now);
            Ok(())
        };
        self.change_grants(correct).map(drop)
    }
}

pub fn reconcile() -> Result<World> {
    Turn::take()?.reconcile()
}

/// Does nothing if the lock is taken: its holder is about to reconcile anyway.
pub fn reconcile_if_free() -> Result<Option<World>> {
    Turn::take_within(Duration::ZERO)
        .ok()
        .map(|turn| turn.reconcile())
        .transpose()
}

pub fn require_enabled() -> Result<()> {
    let fix = "run `sudo gpu-gate setup`";
    store::ENABLED
        .is_set()
        .then_some(())
        .ok_or_else(|| Error::failed("the gate is not set up on this host").fix(fix))
}

/// Lifts the filter. This is the way out when all else is stuck, so it does not insist on the lock.
pub fn pause() -> Result<()> {
    require_enabled()?;
    store::PAUSED.set(true)?;
    let _lock = Lock::take(Duration::from_secs(2));
    Filter::of_host()?.detach()
}

pub fn resume() -> Result<()> {
    require_enabled()?;
    let turn = Turn::take()?;
    store::PAUSED.set(false)?;
    turn.reconcile().map(drop)
}
