//! Slurm. The root Prolog writes a job's record, the Epilog removes it, and the TaskProlog
//! corrects the variables that name its GPUs.

mod conf;
mod gres;
mod hooks;
mod hostlist;
mod node;
mod queue;
mod site;
mod wiring;

#[cfg(test)]
mod tests;

use std::time::Duration;

use self::node::Node;
use self::site::Site;
use super::{Hook, Placeholders, Scheduler};
use crate::error::{Error, Result};
use crate::host::{self, cgroups, systemd};
use crate::policy::cgroup::Pattern;
use crate::policy::config::Config;
use crate::policy::inventory::{Inventory, Unit};
use crate::policy::records::{Job, Tree};
use crate::setup::Change;

const NAME: &str = "slurm";
const TITLE: &str = "Slurm";

pub struct Slurm;

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn title(&self) -> &'static str {
        TITLE
    }

    fn hooks(&self) -> &'static [Hook] {
        &hooks::ALL
    }

    fn is_in_use(&self) -> bool {
        Node::cached().is_some() || Site::find().is_ok_and(|site| site.slurmd.is_some() || site.starts_at_boot())
    }

    fn tree(&self) -> Result<Tree> {
        let cgroup = match Node::current() {
            // There the jobs are in v1 trees, and stay in slurmd's own unit in this one.
            Ok(node) if cgroups::is_hybrid() => {
                Some(Pattern::parse(&host::process::Process::read(node.slurmd.pid)?.cgroup)?)
            }
            Ok(node) => node.scope,
            Err(_) if site::running_slurmd().is_none() => None,
            Err(error) => return Err(error),
        };
        Ok(Tree {
            title: TITLE.to_owned(),
            queue_command: "srun --gres=gpu:1 --pty bash".to_owned(),
            cgroup,
            exempt_uid: 0,
            left_to_scheduler: None,
        })
    }

    fn own_filter(&self, inventory: &Inventory) -> Result<Vec<Unit>> {
        let (constrains, positions) = match Node::current() {
            Ok(node) => (node.constrains_devices, node.positions),
            Err(_) => Site::find().and_then(|site| Ok((site.constrains_devices()?, gres::ask(&site)?)))?,
        };
        if !constrains {
            return Err(Error::invalid("Slurm's own device filter is off")
                .fix("set ConstrainDevices=yes in cgroup.conf and task/cgroup in TaskPlugin, and restart slurmd"));
        }
        Ok(positions.iter().map(|position| position.units(inventory)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn wiring(&self, config: &Config, inventory: &Inventory) -> Result<Vec<Change>> {
        wiring::changes(&Site::find()?, config, inventory)
    }

    fn reload(&self) -> Result<()> {
        let site = Site::find()?;
        let Some(old) = &site.slurmd else { return Ok(()) };
        // A restart leaves jobs running, and unlike `scontrol reconfigure` is over when it returns.
        let unit = crate::policy::cgroup::unit_of(&old.cgroup);
        let is_service = unit.starts_with("slurmd") && unit.ends_with(".service");
        if is_service {
            systemd::systemctl(&["reset-failed", unit])?;
            systemd::systemctl(&["restart", unit])?;
        }
        site.wait_for_slurmd(|_| true)?;
        if !is_service || site.is_alone(&site.conf()?) {
            let before = site::running_slurmd().map(|slurmd| slurmd.id);
            // With the controller down, it reads the file when it starts.
            let reconfigured = site.client("scontrol").args(["reconfigure"]).run();
            if reconfigured.is_ok() && site.version()? >= (23, 11) {
                site.wait_for_slurmd(|slurmd| Some(slurmd.id) != before)?;
            } else if !is_service {
                reconfigured?;
            }
        }
        Ok(())
    }

    fn running_jobs(&self, inventory: &Inventory) -> Result<Vec<Job>> {
        let site = Site::find()?;
        if site.slurmd.is_none() { Ok(Vec::new()) } else { queue::running_jobs(&site, &Node::current()?, inventory) }
    }

    fn finished(&self, mut jobs: Vec<Job>) -> Result<Vec<Job>> {
        // A job has no cgroup between its steps either, so this only spares the controller a question.
        jobs.retain(|job| !job.cgroups.iter().any(|cgroup| cgroups::exists(cgroup.as_str())));
        if !jobs.is_empty() {
            let live = queue::job_ids(&Site::find()?)?;
            jobs.retain(|job| !live.contains(&job.key.id));
        }
        Ok(jobs)
    }

    fn run_trial(&self, program: &[&str]) -> Result<String> {
        let site = Site::find()?;
        let options = queue::request_options(&site, 1, Duration::from_secs(120), "gpu-gate-check")?;
        site.client("srun").args(options).args(program).run()
    }

    fn leftovers(&self) -> Option<Error> {
        wiring::leftovers(&Site::find().ok()?)
    }

    fn placeholders(&self) -> Option<&dyn Placeholders> {
        Some(self)
    }
}
