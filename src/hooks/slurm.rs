//! The programs that Slurm runs as root.

use std::env;
use std::path::PathBuf;

use super::{empty_gpus_for, fail_only_if_gpus_are_lost};
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::host::{self, journal::OrWarn};
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::{Account, Job, JobKey};
use crate::policy::select::GpuList;
use crate::policy::visible::{is_uuid_list, parse_numbers};
use crate::scheduler::slurm::node::{Allocation, Node};
use crate::scheduler::slurm::queue::Queue;
use crate::scheduler::slurm::site::Site;
use crate::scheduler::slurm::{NAME, allocation};

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn required(name: &str) -> Result<String> {
    variable(name).ok_or_else(|| {
        Error::invalid(format!("{name} is not set")).fix("only slurmd runs this hook")
    })
}

/// Runs as root, in an environment that slurmd builds from nothing.
pub fn prolog(gate: &'static Gate) -> Result<()> {
    if gate.store.hooks_are_active() == Ok(false) {
        return Ok(());
    }
    host::require_root()?;
    let key = JobKey::new(NAME, &required("SLURM_JOB_ID")?);
    // A step that root starts in a placeholder must not make it another job, which would end its
    // grant.
    if variable("SLURM_JOB_UID").as_deref() == Some("0") && gate.is_placeholder(&key) == Ok(true) {
        return Ok(());
    }
    let started = start(gate, &key.id).map(|job| empty_gpus_for(gate, &job));
    if started.is_err() {
        // An earlier run under this id may have left a rule.
        gate.end_job(&key);
    }
    fail_only_if_gpus_are_lost(gate, variable("SLURM_JOB_GPUS").is_some(), started)
}

fn start(gate: &Gate, id: &str) -> Result<Job> {
    let conf_path = variable("SLURM_CONF").map(PathBuf::from);
    let node = Node::current(conf_path.as_deref())?;
    if !node.constrains_devices {
        gate.take_over_enforcement(NAME).or_warn();
    }
    let uid = required("SLURM_JOB_UID")?;
    let user = Account {
        name: variable("SLURM_JOB_USER").unwrap_or_else(|| uid.clone()),
        uid: uid
            .parse()
            .map_err(|_| Error::invalid("SLURM_JOB_UID is not a number"))?,
    };
    let mut positions = match variable("SLURM_JOB_GPUS") {
        Some(list) => parse_numbers(&list)
            .ok_or_else(|| Error::invalid("SLURM_JOB_GPUS is not a list of numbers"))?,
        None => Vec::new(),
    };
    let mut names = variable("CUDA_VISIBLE_DEVICES");
    let mut is_partial = false;
    if may_have_more(&node, &positions) {
        let site = Site::find(conf_path.as_deref())?;
        // A controller that is down must not drain the node. The daemon asks it again.
        let details = Queue {
            site: &site,
            node_name: &node.facts.name,
        }
        .details(id)
        .or_warn();
        is_partial = details.is_none();
        // A job's owner can make the text unreadable. That costs them GPUs, and must not drain it
        // either.
        if let Some(details) = details
            && let Some((all, _)) = allocation::parse(&details, id, &node.facts.name).or_warn()
            && all != positions
        {
            positions = all;
            names = None;
        }
    }
    let allocation = Allocation {
        id: id.to_owned(),
        sluid: variable("SLURM_JOB_SLUID"),
        user,
        positions,
    };
    let until = variable("SLURM_JOB_END_TIME")
        .and_then(|time| jiff::Timestamp::from_second(time.parse().ok()?).ok());
    gate.start_job(&|world| {
        let units = match names
            .as_ref()
            .and_then(|names| by_uuid(names, &world.inventory))
        {
            Some(units) => units,
            None => node.units(&allocation.positions, &world.inventory)?,
        };
        Ok(Job {
            until,
            is_partial,
            ..node.job(&allocation, &units, world, world.is_open_to_all())?
        })
    })
}

/// Whether the Prolog's variables may name only a part of the job's GPUs. Slurm overwrites them for
/// each kind of GPU. And under `RunInJob`, some versions leave them out on all but a job's first
/// node.
fn may_have_more(node: &Node, positions: &[usize]) -> bool {
    let spans_nodes = variable("SLURM_JOB_NUM_NODES").is_some_and(|count| count != "1");
    (node.facts.has_several_kinds && !positions.is_empty())
        || (node.facts.prolog_runs_in_job && spans_nodes)
}

fn by_uuid(names: &str, inventory: &Inventory) -> Option<Vec<GpuUnit>> {
    if !is_uuid_list(names) {
        return None;
    }
    GpuList::parse(names).ok()?.resolve(inventory).ok()
}

pub fn epilog(gate: &Gate) -> Result<()> {
    if host::is_root()
        && let Some(id) = variable("SLURM_JOB_ID")
    {
        let key = JobKey::new(NAME, &id);
        gate.end_job(&key);
        // A failure here would drain the node.
        gate.stop_containers_of(&key).or_warn();
        gate.clear_gpus_borrowed_from(&key).or_warn();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::inventory;

    #[test]
    fn the_prologs_uuids_are_used_and_its_numbers_are_not_taken_for_indexes() {
        let inventory = inventory();
        let uuid = inventory.gpus[2].name();
        assert_eq!(
            by_uuid(&format!("{uuid},MIG-bbbb"), &inventory)
                .map(crate::text::list)
                .unwrap(),
            "2, 3/2.0"
        );
        assert_eq!(by_uuid("0,1", &inventory), None);
    }
}
