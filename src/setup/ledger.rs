//! The record of what `setup` has changed, and undoing it in an order that drains no node.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::scheduler::Scheduler;
use crate::store::Store;
use crate::wiring::{Change, Undo};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// A scheduler's name, or another part of the setup.
    pub part: String,
    pub undo: Vec<Undo>,
}

impl Entry {
    pub fn without_steps(part: &str) -> Self {
        Self {
            part: part.to_owned(),
            undo: Vec::new(),
        }
    }

    /// Whether it is of this part, and of none of the changes that the part wants now.
    pub fn is_obsolete(&self, part: &str, wanted: &[Change]) -> bool {
        self.part == part && wanted.iter().all(|change| change.undo() != self.undo)
    }
}

/// An entry for each change that setup has made, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub entries: Vec<Entry>,
}

impl Ledger {
    pub fn save(&self, store: &Store) -> Result<()> {
        store.setup_ledger()?.save(self)
    }

    pub fn load(store: &Store) -> Result<Self> {
        let mut ledger: Self = store.setup_ledger()?.load()?;
        // Only the package and `make install` bring the module. They then also own the files that a
        // binary alone had installed.
        if super::pam::module_is_installed() {
            ledger.entries.retain(|entry| entry.part != super::FILES);
        }
        Ok(ledger)
    }
}

/// Those of `schedulers` that some of `entries` belong to.
fn owners<'a>(
    entries: &'a [Entry],
    schedulers: &'a [Box<dyn Scheduler>],
) -> impl Iterator<Item = &'a dyn Scheduler> {
    schedulers
        .iter()
        .map(Box::as_ref)
        .filter(|scheduler| entries.iter().any(|entry| entry.part == scheduler.name()))
}

/// The preview's step for a scheduler's reload. It is empty if the reload will do nothing.
pub fn reload_shown(scheduler: &dyn Scheduler) -> String {
    if !scheduler.rereads_on_reload() {
        return String::new();
    }
    format!(
        "have {} reread its configuration, by a restart if need be; running jobs go on\n",
        scheduler.title()
    )
}

/// The steps of `entries`, last entry first, split into those that come before the schedulers
/// reload and those that come after.
fn steps_around_reload(entries: &[Entry]) -> (Vec<&Undo>, Vec<&Undo>) {
    let steps = entries.iter().rev().flat_map(|entry| &entry.undo);
    steps.partition(|step| !matches!(step, Undo::Remove(_)))
}

/// The steps that [`undo`] will take, in its order.
pub fn undo_shown(entries: &[Entry], schedulers: &[Box<dyn Scheduler>]) -> Result<Vec<String>> {
    let (edits, removals) = steps_around_reload(entries);
    let mut shown = Vec::new();
    for step in edits {
        shown.push(step.shown()?);
    }
    for scheduler in owners(entries, schedulers) {
        shown.push(reload_shown(scheduler));
    }
    for step in removals {
        shown.push(step.shown()?);
    }
    Ok(shown)
}

/// Undoes entries, last first. `schedulers` are those in use. Each rereads its configuration before
/// any file that it may still run is removed. Returns the failures of other programs, which stop
/// nothing.
pub fn undo(entries: &[Entry], schedulers: &[Box<dyn Scheduler>]) -> Result<Vec<Error>> {
    let (edits, removals) = steps_around_reload(entries);
    let mut warnings = Vec::new();
    for step in edits {
        match step.run() {
            Ok(()) => {}
            Err(error) if matches!(step, Undo::Run(_)) => warnings.push(error),
            Err(error) => return Err(error),
        }
    }
    for scheduler in owners(entries, schedulers) {
        scheduler.reload()?;
    }
    for step in removals {
        step.run()?;
    }
    Ok(warnings)
}
