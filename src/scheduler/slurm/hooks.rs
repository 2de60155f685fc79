//! The programs that Slurm runs.

use std::env;
use std::ffi::OsString;

use rustix::fs::{Access, access};

use super::NAME;
use super::node::Node;
use crate::error::{Error, Result};
use crate::host::{self, journal::OrWarn, output::say};
use crate::policy::inventory::{Inventory, Unit};
use crate::policy::records::{Account, Job, JobKey};
use crate::policy::select::GpuList;
use crate::policy::world::World;
use crate::scheduler::Hook;
use crate::{gate, store};

pub static ALL: [Hook; 3] = [
    Hook { name: "slurm-prolog", run: prolog },
    Hook { name: "slurm-epilog", run: epilog },
    Hook { name: "slurm-task-prolog", run: task_prolog },
];

/// The slurm.conf key of each of [`ALL`].
pub const KEYS: [&str; 3] = ["Prolog", "Epilog", "TaskProlog"];

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn required(name: &str) -> Result<String> {
    variable(name).ok_or_else(|| Error::invalid(format!("{name} is not set")).fix("only slurmd runs this hook"))
}

/// Runs as root, in an environment that slurmd builds from nothing.
fn prolog(_: Vec<OsString>) -> Result<()> {
    if !store::keeps_jobs() {
        return Ok(());
    }
    host::require_root()?;
    let key = JobKey::new(NAME, &required("SLURM_JOB_ID")?);
    let world = gate::surroundings();
    let started = job(&key.id, &world).and_then(|job| gate::jobs::start(&job));
    if started.is_err() {
        // An earlier run under this id may have left a rule.
        gate::jobs::end(&key);
    }
    // Failing drains the node, which is worth it only if the job would lack its GPUs.
    if started.is_err() && variable("SLURM_JOB_GPUS").is_some() && store::ENABLED.is_set() && !gate::is_lifted() {
        return started;
    }
    started.or_warn();
    Ok(())
}

fn job(id: &str, world: &World) -> Result<Job> {
    let (node, inventory) = (Node::current()?, &world.inventory);
    if !node.constrains_devices && world.standing.trees.get(NAME).is_some_and(|tree| tree.left_to_scheduler.is_some()) {
        gate::standing::gate_tree(NAME).or_warn();
    }
    let uid = required("SLURM_JOB_UID")?;
    let user = Account {
        name: variable("SLURM_JOB_USER").unwrap_or_else(|| uid.clone()),
        uid: uid.parse().map_err(|_| Error::invalid("SLURM_JOB_UID is not a number"))?,
    };
    let units = match variable("CUDA_VISIBLE_DEVICES").and_then(|names| by_uuid(&names, inventory)) {
        Some(units) => units,
        None => node.units(&variable("SLURM_JOB_GPUS").unwrap_or_default(), inventory)?,
    };
    let until = variable("SLURM_JOB_END_TIME").and_then(|time| jiff::Timestamp::from_second(time.parse().ok()?).ok());
    Ok(Job { until, ..node.job(id, variable("SLURM_JOB_SLUID").as_deref(), user, &units, inventory)? })
}

fn by_uuid(names: &str, inventory: &Inventory) -> Option<Vec<Unit>> {
    let all_uuids = names.split(',').all(|name| name.starts_with("GPU-") || name.starts_with("MIG-"));
    GpuList::parse(names).ok().filter(|_| all_uuids)?.resolve(inventory).ok()
}

fn epilog(_: Vec<OsString>) -> Result<()> {
    if let Some(id) = variable("SLURM_JOB_ID").filter(|_| host::is_root()) {
        gate::jobs::end(&JobKey::new(NAME, &id));
    }
    Ok(())
}

/// Runs as the user, in the task's cgroup. It decides nothing, and so may believe what it is told.
///
/// Libraries number only the GPUs that they can open. Without `ConstrainDevices` Slurm's numbers
/// are node-wide, and point at nothing once the other GPUs are hidden.
fn task_prolog(_: Vec<OsString>) -> Result<()> {
    const BY_NUMBER: [&str; 2] = ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];
    if variable("CUDA_VISIBLE_DEVICES").or_else(|| BY_NUMBER.into_iter().find_map(variable)).is_none()
        || !store::ENABLED.is_set()
    {
        return Ok(());
    }
    let Some(node) = Node::last_known() else { return Ok(()) };
    let inventory = gate::surroundings().inventory;
    let listed: Vec<Option<Unit>> =
        node.positions.iter().map(|position| position.units(&inventory).ok()?.first().copied()).collect();
    let may_open = |&unit: &Unit| access(inventory.own_node(unit), Access::EXISTS) != Err(rustix::io::Errno::PERM);
    let open: Vec<Unit> = listed.iter().flatten().copied().filter(may_open).collect();
    let numbered = if node.constrains_devices { open.iter().copied().map(Some).collect() } else { listed };

    if let Some(chosen) = variable("CUDA_VISIBLE_DEVICES").and_then(|numbers| chosen(&numbers, &numbered)) {
        say(format!("export CUDA_VISIBLE_DEVICES={}", inventory.visible_devices(&chosen, &open)));
    }
    for name in BY_NUMBER.into_iter().filter(|_| !node.constrains_devices) {
        if let Some(chosen) = variable(name).and_then(|numbers| chosen(&numbers, &numbered)) {
            say(format!("export {name}={}", Inventory::ordinals(&chosen, &open)));
        }
    }
    Ok(())
}

/// What a list of numbers picks, or `None` if it is anything else and is best left alone.
fn chosen(numbers: &str, numbered: &[Option<Unit>]) -> Option<Vec<Unit>> {
    numbers.split(',').map(|number| *numbered.get(number.parse::<usize>().ok()?)?).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::inventory;

    #[test]
    fn the_prologs_uuids_are_used_and_its_numbers_are_not_taken_for_indexes() {
        let inventory = inventory();
        let uuid = inventory.gpus[2].name();
        assert_eq!(by_uuid(&format!("{uuid},MIG-bbbb"), &inventory).map(crate::text::list).unwrap(), "2, 3/2.0");
        assert_eq!(by_uuid("0,1", &inventory), None);
    }
}
