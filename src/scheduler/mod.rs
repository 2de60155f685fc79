//! The schedulers. An adapter wires its hooks and produces job records; it holds no policy.
//!
//! To add one, write its module and put it in [`ALL`].

#![forbid(unsafe_code)]

pub mod generic;
mod htcondor;
mod pbs;
mod slurm;
mod trial;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use crate::error::{Error, Kind, Result};
use crate::host::journal::OrWarn;
use crate::host::process::Process;
use crate::policy::cgroup::{Pattern, unit_of, unit_path};
use crate::policy::config::Config;
use crate::policy::inventory::{Inventory, Unit};
use crate::policy::records::{Job, Tree};
use crate::setup::Change;

pub static ALL: &[&dyn Scheduler] = &[&slurm::Slurm, &htcondor::HtCondor, &pbs::Pbs];

/// Holds a link to the binary for each hook. The path is the same on every node of a cluster.
pub const HOOK_DIRECTORY: &str = "/usr/libexec/gpu-gate";

/// What the binary does when it is run under this name.
pub struct Hook {
    pub name: &'static str,
    pub run: fn(Vec<OsString>) -> Result<()>,
}

impl Hook {
    pub fn path(&self) -> String {
        format!("{HOOK_DIRECTORY}/{}", self.name)
    }
}

pub trait Scheduler: Sync {
    /// Its name in records and in the config.
    fn name(&self) -> &'static str;

    /// Its name in messages.
    fn title(&self) -> &'static str;

    fn hooks(&self) -> &'static [Hook];

    /// Whether it runs jobs on this host, or is set to at boot.
    fn is_in_use(&self) -> bool;

    /// Where it starts its jobs.
    fn tree(&self) -> Result<Tree>;

    /// The GPUs that its own device filter manages, or why jobs cannot be left to that filter. The
    /// error is of the kind `InvalidArgument` if the filter is known to be off.
    fn own_filter(&self, inventory: &Inventory) -> Result<Vec<Unit>>;

    /// All that makes it run our hooks, whether or not it is in place already. Looks only. Where
    /// its jobs cannot be gated with certainty, the error says what the admin must change.
    fn wiring(&self, config: &Config, inventory: &Inventory) -> Result<Vec<Change>>;

    /// Returns once no job can start under the configuration from before.
    fn reload(&self) -> Result<()>;

    /// The jobs that run here now, for those that began before the hooks were in place.
    fn running_jobs(&self, inventory: &Inventory) -> Result<Vec<Job>>;

    /// Those of its jobs that it confirms to be over, though no end hook said so.
    fn finished(&self, jobs: Vec<Job>) -> Result<Vec<Job>>;

    /// Runs a program in a job with one GPU on this host, and returns what it printed.
    fn run_trial(&self, program: &[&str]) -> Result<String>;

    /// What the admin must still take out before our hooks may be deleted.
    fn leftovers(&self) -> Option<Error> {
        None
    }

    /// For schedulers with no root hook: the job that an unprivileged caller is part of, found
    /// from nothing that its owner can write.
    fn job_of(&self, _caller: &Process, _inventory: &Inventory) -> Result<Option<Job>> {
        Ok(None)
    }

    fn placeholders(&self) -> Option<&dyn Placeholders> {
        None
    }
}

/// Jobs that do nothing but keep GPUs out of the queue.
pub trait Placeholders {
    /// Returns the job's id once its record exists. If it fails, nothing is left queued.
    fn start(&self, gpus: usize, length: Duration, for_user: &str) -> Result<String>;

    fn set_time_left(&self, id: &str, left: Duration) -> Result<()>;

    fn cancel(&self, id: &str) -> Result<()>;
}

/// The unit of a scheduler's daemon, or the one that it will have. One that was started by hand has
/// none, since it shares its unit with what is not the scheduler's.
fn unit_tree(daemon: Option<Process>, name: &str) -> Result<Option<Pattern>> {
    let path = match daemon {
        Some(daemon) => unit_of(&daemon.cgroup).contains(name).then(|| unit_path(&daemon.cgroup)),
        None => Some(format!("system.slice/{name}.service")),
    };
    path.as_deref().map(Pattern::parse).transpose()
}

pub fn names() -> Vec<&'static str> {
    ALL.iter().map(|scheduler| scheduler.name()).collect()
}

pub fn named(name: &str) -> Option<&'static dyn Scheduler> {
    ALL.iter().copied().find(|scheduler| scheduler.name() == name)
}

pub fn in_use() -> impl Iterator<Item = &'static dyn Scheduler> {
    ALL.iter().copied().filter(|scheduler| scheduler.is_in_use())
}

pub fn hooks() -> impl Iterator<Item = &'static Hook> {
    ALL.iter().flat_map(|scheduler| scheduler.hooks())
}

/// Asks each scheduler where its jobs are. A tree that cannot be left to its scheduler, as the
/// config wants, is gated, and that is the error.
pub fn update_trees(trees: &mut BTreeMap<String, Tree>, config: &Config, inventory: &Inventory) -> Result<()> {
    let mut outcome = Ok(());
    for scheduler in ALL {
        let name = scheduler.name();
        let old = trees.remove(name);
        if !scheduler.is_in_use() {
            // Its jobs may outlive its daemon.
            let has_cgroup =
                |tree: &Tree| tree.cgroup.as_ref().is_some_and(|top| crate::host::cgroups::exists(top.as_str()));
            let kept = old.filter(has_cgroup).map(|tree| Tree { left_to_scheduler: None, ..tree });
            trees.extend(kept.map(|tree| (name.to_owned(), tree)));
            continue;
        }
        let Some(mut tree) = scheduler.tree().or_warn().or(old.clone()) else { continue };
        let (old_cgroup, old_gpus) = old.map(|old| (old.cgroup, old.left_to_scheduler)).unwrap_or_default();
        tree.cgroup = tree.cgroup.or(old_cgroup);
        tree.left_to_scheduler = None;
        if config.left_to_scheduler.contains(name) {
            match scheduler.own_filter(inventory) {
                Ok(units) => tree.left_to_scheduler = Some(units.into_iter().map(|unit| inventory.id(unit)).collect()),
                // It could not say, as while the driver is away.
                Err(error) if error.kind != Kind::InvalidArgument && old_gpus.is_some() => {
                    tree.left_to_scheduler = old_gpus
                }
                Err(error) => outcome = Err(error.within(format!("[{name}] cannot have enforced_by = \"scheduler\""))),
            }
        }
        trees.insert(name.to_owned(), tree);
    }
    outcome
}

/// Fails if a scheduler runs our hooks through lines that `setup --undo` will not take out.
pub fn check_unwired() -> Result<()> {
    let ledger = crate::setup::ledger::Ledger::load()?;
    let is_ours_to_undo = |name| ledger.entries.iter().any(|entry| entry.part == name);
    in_use()
        .filter(|scheduler| !is_ours_to_undo(scheduler.name()))
        .find_map(|scheduler| scheduler.leftovers())
        .map_or(Ok(()), Err)
}
