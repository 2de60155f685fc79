//! `setup --undo`.

use std::fs;

use super::change::Undo;
use super::ledger::{self, Entry, LEDGER, Ledger};
use super::plan::{FILES, UNITS};
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::host::journal::OrWarn;
use crate::host::systemd::systemctl;
use crate::{gate, scheduler, store};

/// Stops the daemon and takes the filter out of the kernel.
pub(super) fn switch_off() -> Result<()> {
    store::ENABLED.set(false)?;
    // The units may not be installed, or systemd not running.
    let _ = systemctl(&["stop", UNITS[0], UNITS[1]]);
    let _ = systemctl(&["disable", "--no-reload", "--now", "gpu-gate-metrics.timer"]);
    let _lock = store::Lock::take(std::time::Duration::from_secs(5));
    Filter::of_host().map_or(Ok(()), |filter| filter.unload())
}

/// Drops what only a working gate can keep true. Grants and past denials stay.
pub(super) fn forget() -> Result<()> {
    let _ = fs::remove_dir_all(store::RUNTIME);
    store::remove(store::STANDING.path())?;
    store::remove(LEDGER.path())?;
    let _ = fs::remove_dir(store::STATE);
    Ok(())
}

/// What `setup --undo` will do.
pub struct Removal(Ledger);

impl Removal {
    /// `None` if there is nothing to undo.
    pub fn make() -> Result<Option<Self>> {
        let ledger = Ledger::load().map_err(|error| {
            error
                .fix("`gpu-gate pause` lifts the filter; our lines in other files stand between BEGIN and END gpu-gate")
        })?;
        let is_attached = Filter::of_host().is_ok_and(|filter| filter.is_attached());
        Ok((!ledger.entries.is_empty() || store::ENABLED.is_set() || is_attached).then_some(Self(ledger)))
    }

    pub fn shown(&self) -> Result<String> {
        let steps = self.0.entries.iter().rev().flat_map(|entry| &entry.undo).map(Undo::shown);
        let reloads = ledger::schedulers_of(&self.0.entries).map(ledger::reload_shown).map(Ok);
        let rest = steps.chain(reloads).collect::<Result<String>>()?;
        Ok(format!("stop {}, detach the filter, and cancel any placeholder jobs\n{rest}", UNITS[1]))
    }

    /// Returns what went wrong without stopping it.
    pub fn apply(&self) -> Result<Vec<Error>> {
        switch_off()?;
        let mut warnings: Vec<Error> = gate::grants::release_placeholders().err().into_iter().collect();
        // The hooks must stay for as long as lines that the admin added run them.
        let (files, others): (Vec<Entry>, Vec<Entry>) =
            self.0.entries.iter().cloned().partition(|entry| entry.part == FILES);
        warnings.extend(ledger::undo(&others)?);
        if !files.is_empty() {
            LEDGER.save(&Ledger { entries: files.clone() })?;
            scheduler::check_unwired()?;
            ledger::undo(&files)?;
        }
        systemctl(&["daemon-reload"]).or_warn();
        tracing::info!(event = "undo", by = %crate::host::users::operator(), "the gate's setup is undone");
        forget().map(|()| warnings)
    }
}
