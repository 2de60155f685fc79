//! Slurm. The root Prolog writes a job's record, and the Epilog removes it. Where Slurm's own
//! device filter is off, the TaskProlog corrects the variables that name the job's GPUs.

pub mod allocation;
mod conf;
mod containers;
mod edits;
mod gres;
pub mod hooks;
mod hostlist;
mod image;
mod leftovers;
pub mod node;
mod placeholder;
pub mod queue;
mod reload;
mod request;
mod requirements;
mod running;
mod scripts;
pub mod site;
mod slurmd;
pub mod user;
mod version;
mod wiring;

#[cfg(test)]
mod tests;

use std::time::Duration;

use self::node::Node;
use self::queue::Queue;
use self::request::{Refusal, Request};
use self::site::Site;
use self::slurmd::Slurmd;
use super::{Controller, Hook, OwnFilter, Pace, Review, Scheduler, StartJob, Wiring};
use crate::error::{Error, Result};
use crate::host::{self, cgroups, systemd};
use crate::policy::cgroup::Pattern;
use crate::policy::config::{Config, SlurmConfig};
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::{Job, Tree};
use crate::policy::world::World;

pub const NAME: &str = crate::policy::borrow::pool::SLURM;
const TITLE: &str = "Slurm";
/// The `PrologFlags` that have the Prolog run when a job is allocated, and not at its first step.
const PROLOG_AT_ALLOCATION: [&str; 6] = [
    "Alloc",
    "Contain",
    "X11",
    "NoHold",
    "RunInJob",
    "ForceRequeueOnFail",
];

pub struct Slurm(pub SlurmConfig);

impl Slurm {
    fn site(&self) -> Result<Site> {
        Site::find(self.0.conf.as_deref())
    }

    fn node(&self) -> Result<Node> {
        Node::current(self.0.conf.as_deref())
    }

    fn with_queue<T>(&self, work: impl FnOnce(&Queue) -> Result<T>) -> Result<T> {
        let site = self.site()?;
        // A slurmd that has been stopped may have had a name that the files do not show.
        let known = if site.slurmd.is_some() {
            Node::cached()
        } else {
            Node::last_known()
        };
        let node_name = match known.map(|node| node.facts.name) {
            Some(name) if !name.is_empty() => name,
            _ => site.name_and_version()?.0,
        };
        work(&Queue {
            site: &site,
            node_name: &node_name,
        })
    }
}

fn filter_is_off() -> OwnFilter {
    OwnFilter::Off(Error::invalid("Slurm's own device filter is off").fix(
        "set ConstrainDevices=yes in cgroup.conf and task/cgroup in TaskPlugin, \
         and restart slurmd",
    ))
}

impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn drain_advice(&self) -> &'static str {
        "drain the node with `scontrol update NodeName=NODE State=DRAIN Reason=TEXT`, or take the GPU out of gres.conf and lower the node's Gres"
    }

    fn title(&self) -> &'static str {
        TITLE
    }

    fn hooks(&self) -> &'static [Hook] {
        &hooks::ALL
    }

    /// A running slurmd counts, even if it cannot be asked. A stopped one counts if it has a
    /// slurm.conf, and either starts at boot or has run under the gate since this boot.
    fn is_in_use(&self) -> bool {
        if Node::cached().is_some() || Slurmd::find().is_some() {
            return true;
        }
        let is_expected = systemd::is_enabled("slurmd.service") || Node::last_known().is_some();
        is_expected && self.site().is_ok()
    }

    fn tree(&self) -> Result<Tree> {
        let cgroup = match self.node() {
            // On a hybrid host jobs get v1 cgroups. In the v2 tree they stay in slurmd's unit.
            Ok(node) if cgroups::is_hybrid() => Some(Pattern::parse(
                &host::process::Process::read(node.slurmd.pid)?.cgroup,
            )?),
            Ok(node) => node.scope,
            Err(_) if Slurmd::find().is_none() => None,
            Err(error) => return Err(error),
        };
        Ok(Tree {
            title: TITLE.to_owned(),
            queue_command: "srun --gres=gpu:1 --pty bash".to_owned(),
            cgroup,
            exempt_uid: 0,
            enforced_by_scheduler: None,
            gpus: None,
        })
    }

    fn gpus(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let mut units = Vec::new();
        if let Ok(node) = self.node() {
            for position in &node.positions {
                units.extend(node.units_at(position, inventory)?);
            }
            return Ok(units);
        }
        // slurmd cannot be asked, so its files are read.
        let site = self.site()?;
        let (node_name, _) = site.name_and_version()?;
        for position in &gres::Listing::ask(&site, &node_name)?.positions()? {
            units.extend(position.units(inventory)?);
        }
        Ok(units)
    }

    fn own_filter(&self, inventory: &Inventory) -> Result<OwnFilter> {
        let is_on = match self.node() {
            Ok(node) => node.constrains_devices,
            Err(_) => {
                let site = self.site()?;
                site.constrains_devices(&site.conf()?)?
            }
        };
        if !is_on {
            return Ok(filter_is_off());
        }
        self.gpus(inventory).map(OwnFilter::On)
    }

    fn wiring(&self, config: &Config, inventory: &Inventory) -> Result<Wiring> {
        wiring::plan(&self.site()?, config, inventory)
    }

    fn image_wiring(&self, config: &Config) -> Result<Option<Wiring>> {
        image::wiring(config)
    }

    fn check_reload(&self) -> Result<()> {
        reload::check(&self.site()?)
    }

    fn rereads_on_reload(&self) -> bool {
        Slurmd::find().is_some_and(|slurmd| !slurmd.options.is_future_node)
    }

    fn reload(&self) -> Result<()> {
        reload::reload(&self.site()?)
    }

    fn check_running_jobs(&self, _inventory: &Inventory) -> Result<()> {
        match Slurmd::find() {
            Some(_) => self.with_queue(running::allocations).map(drop),
            None => running::check_none_without_slurmd(),
        }
    }

    fn running_jobs(&self, world: &World, _start: StartJob) -> Result<Vec<Job>> {
        if Slurmd::find().is_none() {
            return Ok(Vec::new());
        }
        let node = self.node()?;
        let allocations = self.with_queue(running::allocations)?;
        allocations
            .iter()
            .map(|allocation| running::adopt(&node, allocation, world))
            .collect()
    }

    fn run_test_job(&self, program: &[&str]) -> Result<String> {
        let request = Request {
            gpus: 1,
            length: Duration::from_secs(60),
            name: "gpu-gate-check",
            site_options: &self.0.reserve_options,
            may_take_whole_node: true,
        };
        self.with_queue(|queue| {
            request.submit(queue, 1, |options| {
                let srun = queue.site.client("srun").timeout(Duration::from_secs(180));
                let job = srun.args(options).args(program).finish()?;
                if job.success {
                    Ok(Ok(job.stdout))
                } else if job.stderr.contains("Unable to allocate resources") {
                    Ok(Err(Refusal::of(queue, &job.stderr)))
                } else {
                    Err(
                        Error::failed(format!("the job failed: {}", job.complaint()))
                            .fix("see slurmd's log"),
                    )
                }
            })
        })
    }

    fn leftovers(&self) -> Option<Error> {
        leftovers::find(&self.site().ok()?)
    }

    fn controller(&self) -> Option<&dyn Controller> {
        Some(self)
    }
}

impl Controller for Slurm {
    fn review(&self, world: &World) -> Result<Review> {
        let node = self.node().ok();
        self.with_queue(|queue| running::review(queue, node.as_ref(), world))
    }

    fn pace(&self) -> Pace {
        let cluster_size = Node::last_known().map_or(1, |node| node.facts.cluster_size);
        let hooks_see_all = Node::cached().is_some_and(|node| node.facts.prolog_runs_at_allocation);
        Pace {
            pause: running::pause(cluster_size),
            hooks_miss_allocations: !hooks_see_all,
        }
    }

    fn start_placeholder(
        &self,
        gpus: usize,
        length: Duration,
        for_user: &str,
        world: &World,
    ) -> Result<Job> {
        let node = self.node()?;
        self.with_queue(|queue| placeholder::start(queue, &node, gpus, length, for_user, world))
    }

    fn set_time_left(&self, placeholder: &Job, left: Duration) -> Result<()> {
        self.with_queue(|queue| placeholder::set_time_left(queue, placeholder, left))
    }

    fn cancel_placeholder(&self, id: &str, name: &str) -> Result<()> {
        self.with_queue(|queue| placeholder::cancel(queue, id, name))
    }

    fn cancel_borrowers_job(&self, id: &str, uid: u32) -> Result<()> {
        self.with_queue(|queue| placeholder::cancel_borrowers(queue, id, uid))
    }
}
