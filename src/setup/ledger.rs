//! The record of what `setup` has changed, and undoing it in an order that drains no node.

use serde::{Deserialize, Serialize};

use super::change::Undo;
use crate::error::{Error, Result};
use crate::scheduler;
use crate::store::Stored;

pub const LEDGER: Stored<Ledger> = Stored::at("/var/lib/gpu-gate/setup.json");

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// A scheduler's name, or another part of the setup.
    pub part: String,
    pub undo: Vec<Undo>,
}

/// In the order in which the changes were made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    pub entries: Vec<Entry>,
}

impl Ledger {
    pub fn load() -> Result<Self> {
        let mut ledger = LEDGER.load()?;
        // Only the package and `make install` bring the module. They then also own the files that a
        // binary alone had installed.
        if super::pam::module_is_installed() {
            ledger.entries.retain(|entry| entry.part != super::plan::FILES);
        }
        Ok(ledger)
    }
}

/// Undoes entries, last first. A scheduler rereads its configuration before any file that it may
/// still run is removed. Returns the failures of other programs, which stop nothing.
pub fn undo(entries: &[Entry]) -> Result<Vec<Error>> {
    let mut warnings = Vec::new();
    let steps = || entries.iter().rev().flat_map(|entry| &entry.undo);
    for step in steps().filter(|step| !matches!(step, Undo::Remove(_))) {
        match (step.run(), step) {
            (Err(error), Undo::Run(_)) => warnings.push(error),
            (outcome, _) => outcome?,
        }
    }
    for scheduler in scheduler::in_use().filter(|scheduler| entries.iter().any(|entry| entry.part == scheduler.name()))
    {
        scheduler.reload()?;
    }
    steps().filter(|step| matches!(step, Undo::Remove(_))).try_for_each(Undo::run)?;
    Ok(warnings)
}
