//! The changes that a setup has yet to make, making them, and taking them back if one fails.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::ledger::{self, Entry, Ledger};
use super::{ADDITIONS, AUDIT};
use crate::error::{Error, Result};
use crate::host::output::print_error;
use crate::scheduler::Scheduler;
use crate::store::{CONFIG, Store};
use crate::wiring::{Change, Undo};

/// The changes that one part of the setup wants, such as `pam` or a scheduler.
pub struct Part {
    name: &'static str,
    wanted: Vec<Change>,
}

impl Part {
    pub fn new(name: &'static str, wanted: impl IntoIterator<Item = Change>) -> Self {
        let wanted = wanted.into_iter().collect();
        Self { name, wanted }
    }
}

/// A change that is not in place yet.
struct Pending {
    part: &'static str,
    change: Change,
    /// Its step in the preview.
    shown: String,
}

pub struct Steps {
    pending: Vec<Pending>,
    /// Earlier changes that are no longer wanted.
    obsolete: Vec<Entry>,
    /// As it was before these steps.
    pub ledger: Ledger,
}

impl Steps {
    pub fn new(ledger: Ledger, parts: Vec<Part>) -> Result<Self> {
        Ok(Self {
            obsolete: obsolete_entries(&ledger, &parts)?,
            pending: pending_changes(parts)?,
            ledger,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.obsolete.is_empty()
    }

    pub fn pending(&self) -> impl Iterator<Item = &Change> {
        self.pending.iter().map(|pending| &pending.change)
    }

    /// Whether a part has a change pending.
    pub fn changes(&self, name: &str) -> bool {
        self.pending.iter().any(|pending| pending.part == name)
    }

    /// The steps for the preview. `schedulers` are those in use.
    pub fn shown(&self, schedulers: &[Box<dyn Scheduler>]) -> Result<Vec<String>> {
        let mut steps = Vec::new();
        for pending in &self.pending {
            steps.push(pending.shown.clone());
        }
        steps.extend(ledger::undo_shown(&self.obsolete, schedulers)?);
        Ok(steps)
    }

    /// Each change enters `ledger`, and is saved, before it is made.
    pub fn make(
        &self,
        ledger: &mut Ledger,
        store: &Store,
        schedulers: &[Box<dyn Scheduler>],
    ) -> Result<()> {
        for Pending { part, change, .. } in &self.pending {
            let entry = Entry {
                part: (*part).to_owned(),
                undo: change.undo(),
            };
            if *part != ADDITIONS && !ledger.entries.contains(&entry) {
                ledger.entries.push(entry);
                ledger.save(store)?;
            }
            change.make()?;
        }
        for warning in ledger::undo(&self.obsolete, schedulers)? {
            print_error(warning);
        }
        ledger
            .entries
            .retain(|entry| !self.obsolete.contains(entry));
        ledger.save(store)
    }

    /// The changes that would put each file that these steps touch back as it is now.
    pub fn backups(&self) -> Vec<Change> {
        let mut paths = Vec::new();
        for pending in &self.pending {
            paths.extend(pending.change.path());
        }
        for entry in &self.obsolete {
            paths.extend(entry.undo.iter().filter_map(Undo::path));
        }
        let mut backups: Vec<Change> = paths.into_iter().flat_map(backups_of).collect();
        if self.changes(ADDITIONS) {
            let config = Path::new(CONFIG);
            if config.exists() {
                backups.extend(backups_of(config));
            } else {
                // An empty config means what no config does.
                backups.push(Change::file(config, "", 0o644));
            }
        }
        backups
    }

    /// Puts the files back, and returns the entries that are still to be undone. `reached` is the
    /// ledger as [`Steps::make`] left it.
    pub fn restore(&self, backups: &[Change], reached: &Ledger) -> Result<Vec<Entry>> {
        for backup in backups {
            if backup.pending()?.is_some() {
                backup.make()?;
            }
        }
        let mut added = reached.entries.clone();
        added.retain(|entry| !self.ledger.entries.contains(entry));
        Ok(added)
    }

    /// An entry with no steps for each part that these steps touch. Undoing one has its scheduler
    /// reread its files.
    pub fn touched_parts(&self) -> Vec<Entry> {
        let pending = self.pending.iter().map(|pending| pending.part);
        let obsolete = self.obsolete.iter().map(|entry| entry.part.as_str());
        pending.chain(obsolete).map(Entry::without_steps).collect()
    }
}

/// Adds to a setup's error how rolling it back went.
pub fn with_rollback(error: Error, rollback: Result<()>) -> Error {
    error.add_hint(match rollback {
        Ok(()) => "everything that setup had changed is as it was".to_owned(),
        Err(second) => format!(
            "rolling back failed too ({}); run `gpu-gate setup --undo`",
            second.message
        ),
    })
}

/// The earlier changes that no part wants any more.
fn obsolete_entries(ledger: &Ledger, parts: &[Part]) -> Result<Vec<Entry>> {
    let mut entries = ledger.entries.clone();
    // A config that was copied from another host can have the audit block, but no ledger entry.
    let audit_block = Entry {
        part: AUDIT.to_owned(),
        undo: vec![Undo::Unedit(CONFIG.into())],
    };
    if !entries.contains(&audit_block) && !audit_block.undo[0].shown()?.is_empty() {
        entries.push(audit_block);
    }
    entries.retain(|entry| {
        parts
            .iter()
            .any(|part| entry.is_obsolete(part.name, &part.wanted))
    });
    Ok(entries)
}

fn pending_changes(parts: Vec<Part>) -> Result<Vec<Pending>> {
    let mut pending = Vec::new();
    for Part { name: part, wanted } in parts {
        for change in wanted {
            if let Some(shown) = change.pending()? {
                pending.push(Pending {
                    part,
                    change,
                    shown,
                });
            }
        }
    }
    Ok(pending)
}

/// The changes that make a path what it is now: a link, and the file that it leads to.
fn backups_of(path: &Path) -> Vec<Change> {
    let mut backups = Vec::new();
    if let Ok(target) = fs::read_link(path) {
        let path = path.to_owned();
        backups.push(Change::Link { path, target });
    }
    if let Ok(file) = fs::canonicalize(path)
        && let Ok(content) = fs::read(&file)
        && let Ok(metadata) = fs::metadata(&file)
    {
        backups.push(Change::file(file, content, metadata.permissions().mode()));
    }
    backups
}
