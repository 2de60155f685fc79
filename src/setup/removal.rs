//! `setup --undo`.

use super::ledger::{self, Entry, Ledger};
use super::{FILES, Preview, UNITS};
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::gate::Gate;
use crate::host::journal::OrWarn;
use crate::host::systemd::systemctl;
use crate::host::users;
use crate::policy::config::Config;
use crate::policy::world::World;
use crate::report::{advice, containers};
use crate::scheduler::{self, Scheduler};
use crate::store::Store;

/// Stops the daemon and takes the filter out of the kernel.
pub(super) fn switch_off(store: &Store) -> Result<()> {
    store.disable()?;
    // The units may not be installed, or systemd not running.
    let _ = systemctl(&["stop", UNITS[0], UNITS[1]]);
    let _ = systemctl(&["disable", "--no-reload", "--now", "gpu-gate-metrics.timer"]);
    let _lock = store.lock(std::time::Duration::from_secs(5));
    if let Ok(filter) = Filter::of_host() {
        filter.unload()?;
    }
    Ok(())
}

/// Fails if a scheduler runs our hooks through lines that `setup --undo` will not take out.
pub fn check_unwired(gate: &Gate, config: &Config) -> Result<()> {
    let ledger = Ledger::load(&gate.store)?;
    for scheduler in scheduler::in_use(config) {
        let is_ours_to_undo = ledger
            .entries
            .iter()
            .any(|entry| entry.part == scheduler.name());
        if !is_ours_to_undo && let Some(leftover) = scheduler.leftovers() {
            return Err(leftover);
        }
    }
    Ok(())
}

/// What `setup --undo` will do.
pub struct Removal {
    ledger: Ledger,
    world: World,
    schedulers: Vec<Box<dyn Scheduler>>,
    is_needed: bool,
}

impl Removal {
    pub fn make(gate: &Gate) -> Result<Self> {
        let ledger = Ledger::load(&gate.store).map_err(|error| {
            error.fix(
                "`gpu-gate pause` opens every GPU; our lines in other files stand \
                 between BEGIN and END gpu-gate",
            )
        })?;
        let is_attached = Filter::of_host().is_ok_and(|filter| filter.is_attached());
        let is_needed = !ledger.entries.is_empty()
            || gate.store.is_set_up()?
            || gate.store.is_enabled_in_image()?
            || is_attached;
        let world = gate.world_for_undo()?;
        Ok(Self {
            ledger,
            schedulers: scheduler::in_use(&world.config),
            world,
            is_needed,
        })
    }

    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.world.is_open_to_all() {
            notes.extend(advice::disturbed_jobs(&self.world));
        }
        notes.extend(containers::widened(&self.world));
        notes.extend(containers::using_the_proxy(&self.world));
        notes
    }

    pub fn preview(&self) -> Result<Preview> {
        if !self.is_needed {
            return Ok(Preview::default());
        }
        let mut steps = vec![format!(
            "stop {}, detach the filter, and cancel any placeholder jobs",
            UNITS[1]
        )];
        steps.extend(ledger::undo_shown(&self.ledger.entries, &self.schedulers)?);
        Ok(Preview::new(steps, self.notes()))
    }

    /// Undoes the setup. Returns the failures that did not stop it.
    pub fn apply(&self, gate: &Gate) -> Result<Vec<Error>> {
        gate.store.disable_in_image().map_err(|error| {
            error.fix(
                "`gpu-gate pause` opens every GPU; to undo the setup, run \
                 `gpu-gate setup --root DIR --undo` on this node's image",
            )
        })?;
        switch_off(&gate.store)?;
        let mut warnings = Vec::new();
        if let Err(error) = super::placeholders::cancel(gate, &self.world) {
            warnings.push(error);
        }
        // The hooks must stay for as long as lines that the admin added run them.
        let (files, others): (Vec<Entry>, Vec<Entry>) = self
            .ledger
            .entries
            .iter()
            .cloned()
            .partition(|entry| entry.part == FILES);
        warnings.extend(ledger::undo(&others, &self.schedulers)?);
        if !files.is_empty() {
            Ledger {
                entries: files.clone(),
            }
            .save(&gate.store)?;
            check_unwired(gate, &self.world.config)?;
            ledger::undo(&files, &[])?;
        }
        systemctl(&["daemon-reload"]).or_warn();
        tracing::info!(event = "undo", by = %users::operator(), "the gate's setup is undone");
        gate.store.forget_setup()?;
        Ok(warnings)
    }
}
