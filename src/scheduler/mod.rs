//! The schedulers. An adapter says how to wire in its hooks, and turns what its scheduler says into
//! job records. It never calls the gate: the programs in `hooks` do that.
//!
//! To add one, write its module, put it in [`all`] and [`hooks`], and give it a table in
//! `policy/config/file.rs`.

#![forbid(unsafe_code)]

pub mod htcondor;
pub mod pbs;
pub mod slurm;
mod test_job;
mod trees;

use std::fs;
use std::path::Path;
use std::time::Duration;

pub use self::trees::update_trees;
use crate::error::{Error, Result};
use crate::host::cgroups;
use crate::host::process::Process;
use crate::policy::cgroup::{Pattern, unit_of, unit_path};
use crate::policy::config::Config;
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::{Job, Tree};
use crate::policy::world::World;
use crate::wiring::Change;

/// Holds a link to the binary for each hook. The path is the same on every node of a cluster.
pub const HOOK_DIRECTORY: &str = "/usr/libexec/gpu-gate";

/// A name under which a scheduler runs our binary. `hooks` has the program for each.
#[derive(PartialEq, Eq)]
pub struct Hook {
    pub name: &'static str,
}

impl Hook {
    pub fn path(&self) -> String {
        format!("{HOOK_DIRECTORY}/{}", self.name)
    }
}

/// Works out a job's record from what the other jobs hold.
pub type DescribeJob<'a> = &'a dyn Fn(&World) -> Result<Job>;
/// Starts a job under the gate's lock. An adapter is given this, and never calls the gate itself.
pub type StartJob<'a> = &'a dyn Fn(DescribeJob) -> Result<Job>;

/// What it takes for a scheduler to run our hooks, and what its admin should know.
#[derive(Default)]
pub struct Wiring {
    /// Every change that is wanted, whether or not it is in place already.
    pub changes: Vec<Change>,
    /// A fault that harms jobs until `changes` are made.
    pub fault: Option<Error>,
    /// Something harmless that is no longer needed. Jobs work as it is, and `changes` take it out.
    pub spare: Option<Error>,
    /// Warnings that both `setup` and `check` show.
    pub warnings: Vec<Error>,
    /// Suggestions that only `setup` shows, since nothing is wrong.
    pub advice: Vec<String>,
}

/// The state of a scheduler's own device filter.
pub enum OwnFilter {
    /// It is on, and manages these GPUs.
    On(Vec<GpuUnit>),
    /// It is known to be off. The error says how to turn it on.
    Off(Error),
}

pub trait Scheduler {
    /// Its name in records and in the config.
    fn name(&self) -> &'static str;

    /// Its name in messages.
    fn title(&self) -> &'static str;

    fn hooks(&self) -> &'static [Hook];

    /// Whether it runs jobs on this host, or is set to at boot.
    fn is_in_use(&self) -> bool;

    /// Where it starts its jobs.
    fn tree(&self) -> Result<Tree>;

    /// The GPUs that it may give to jobs.
    fn gpus(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        Ok(inventory.whole_gpus().collect())
    }

    /// What an admin does there to keep its jobs off a GPU.
    fn drain_advice(&self) -> &'static str;

    /// Whether its own device filter is on. An error means that it cannot say at present.
    fn own_filter(&self, inventory: &Inventory) -> Result<OwnFilter>;

    /// Works out how to wire in our hooks, and changes nothing. Where its jobs cannot be gated with
    /// certainty, the error says what the admin must change.
    fn wiring(&self, config: &Config, inventory: &Inventory) -> Result<Wiring>;

    /// As [`Scheduler::wiring`], from the files of an image alone. `None` if the image does not have
    /// this scheduler.
    fn image_wiring(&self, _config: &Config) -> Result<Option<Wiring>> {
        Ok(None)
    }

    /// Whether it starts jobs through Docker, outside the cgroups that it shows us.
    fn runs_docker_jobs(&self) -> bool {
        false
    }

    /// Fails if [`Scheduler::reload`] would fail. It changes nothing.
    fn check_reload(&self) -> Result<()> {
        Ok(())
    }

    /// Whether [`Scheduler::reload`] will make it reread its configuration. The preview says so.
    fn rereads_on_reload(&self) -> bool {
        true
    }

    /// Makes it reread its configuration, and returns once no job can start under the old one.
    fn reload(&self) -> Result<()>;

    /// Fails if [`Scheduler::running_jobs`] would fail. It changes nothing.
    fn check_running_jobs(&self, inventory: &Inventory) -> Result<()>;

    /// The jobs that run here now, for those that began before the hooks were in place.
    fn running_jobs(&self, world: &World, start: StartJob) -> Result<Vec<Job>>;

    /// Those of its jobs that it confirms to be over, though no end hook said so. A scheduler with
    /// a [`Controller`] answers that in its review.
    fn finished(&self, _jobs: Vec<Job>) -> Result<Vec<Job>> {
        Ok(Vec::new())
    }

    /// Runs a program in a job with one GPU on this host, and returns what it printed.
    fn run_test_job(&self, program: &[&str]) -> Result<String>;

    /// What the admin must still take out before our hooks may be deleted.
    fn leftovers(&self) -> Option<Error> {
        None
    }

    /// For schedulers with no root hook: the job that an unprivileged caller is part of, found
    /// from nothing that its owner can write.
    fn job_of(&self, _caller: &Process, _world: &World) -> Result<Option<Job>> {
        Ok(None)
    }

    fn controller(&self) -> Option<&dyn Controller> {
        None
    }
}

/// A queue that can be asked what it has allocated here, and can hold GPUs for a grant.
pub trait Controller {
    /// `world` must have been read before the call, so that no record in it is newer than the
    /// answer.
    fn review(&self, world: &World) -> Result<Review>;

    fn pace(&self) -> Pace;

    /// Starts a job that does nothing but keep GPUs out of the queue, and returns its record. If it
    /// fails, nothing is left queued.
    fn start_placeholder(
        &self,
        gpus: usize,
        length: Duration,
        for_user: &str,
        world: &World,
    ) -> Result<Job>;

    fn set_time_left(&self, placeholder: &Job, left: Duration) -> Result<()>;

    fn cancel_placeholder(&self, id: &str, name: &str) -> Result<()>;

    /// Cancels the job that `gpu-gate borrow` made for this user, if it still has this id.
    fn cancel_borrowers_job(&self, id: &str, uid: u32) -> Result<()>;
}

/// How the records differ from the queue.
#[derive(Default)]
pub struct Review {
    /// Records of jobs that are over.
    pub finished: Vec<Job>,
    /// Jobs that hold resources here, and that no hook has reported.
    pub unrecorded: Vec<Job>,
    /// Each partial record, with the whole one that is to replace it.
    pub completed: Vec<(Job, Job)>,
    /// The id and the name of each placeholder of ours on this node.
    pub placeholders: Vec<(String, String)>,
}

/// How often a [`Controller`] should be asked for a review.
pub struct Pace {
    /// The time between two reviews, which is longer on a larger cluster.
    pub pause: Duration,
    /// Whether a job can hold GPUs for a while before any hook runs.
    pub hooks_miss_allocations: bool,
}

/// The unit of a scheduler's daemon, or the one that it will have. One that was started by hand has
/// none, since it shares its unit with what is not the scheduler's.
fn unit_tree(daemon: Option<Process>, name: &str) -> Result<Option<Pattern>> {
    let path = match daemon {
        Some(daemon) if unit_of(&daemon.cgroup).contains(name) => unit_path(&daemon.cgroup),
        Some(_) => return Ok(None),
        None => format!("system.slice/{name}.service"),
    };
    Pattern::parse(&path).map(Some)
}

/// Whether one of a job's cgroups still exists.
fn has_cgroup(job: &Job) -> bool {
    job.cgroups
        .iter()
        .any(|cgroup| cgroups::exists(cgroup.as_str()))
}

pub fn all(config: &Config) -> Vec<Box<dyn Scheduler>> {
    vec![
        Box::new(slurm::Slurm(config.slurm.clone())),
        Box::new(htcondor::HtCondor),
        Box::new(pbs::Pbs),
    ]
}

pub fn named(name: &str, config: &Config) -> Option<Box<dyn Scheduler>> {
    all(config)
        .into_iter()
        .find(|scheduler| scheduler.name() == name)
}

pub fn in_use(config: &Config) -> Vec<Box<dyn Scheduler>> {
    all(config)
        .into_iter()
        .filter(|scheduler| scheduler.is_in_use())
        .collect()
}

pub fn hooks() -> impl Iterator<Item = &'static Hook> {
    slurm::hooks::ALL
        .iter()
        .chain([&htcondor::HOOK, &pbs::HOOK])
}

/// The hook that running `path` starts. A site may link to one under any name, as from a
/// `prolog.d`.
pub fn hook_at(path: &Path) -> Option<&'static Hook> {
    // The kernel's own limit.
    const MAX_LINKS: usize = 40;
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        if let Some(hook) = hooks().find(|hook| path.ends_with(hook.name)) {
            return Some(hook);
        }
        let target = fs::read_link(&path).ok()?;
        path = path.parent()?.join(target);
    }
    None
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_hook_is_known_through_links_of_any_name() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        let links = [
            ("slurm-epilog", "gpu-gate"),
            ("ours", "slurm-epilog"),
            ("10-gate", "./ours"),
            ("circle", "circle"),
        ];
        for (name, target) in links {
            symlink(target, at(name)).unwrap();
        }
        assert_eq!(hook_at(&at("10-gate")).unwrap().name, "slurm-epilog");
        assert!(hook_at(&at("gpu-gate")).is_none());
        assert!(hook_at(&at("circle")).is_none());
    }

    #[test]
    fn the_config_has_a_table_for_each_scheduler() {
        for scheduler in all(&Config::default()) {
            let name = scheduler.name();
            let config = Config::parse(&format!("[{name}]\nenforced_by = 'scheduler'")).unwrap();
            assert_eq!(config.enforced_by_scheduler, [name.to_owned()].into());
        }
    }
}
