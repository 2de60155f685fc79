//! The TaskProlog. It runs as the user, in the task's cgroup. It decides nothing, and so may believe
//! what it is told.
//!
//! Libraries number only the GPUs that they can open. Without `ConstrainDevices` Slurm's numbers are
//! node-wide, and point at nothing once the other GPUs are hidden.

use std::ffi::OsString;

use rustix::fs::{Access, access};

use super::NAME;
use super::hooks::variable;
use super::node::Node;
use crate::error::Result;
use crate::host::output::say;
use crate::policy::inventory::{Inventory, Unit};
use crate::policy::records::JobKey;
use crate::policy::select::GpuList;
use crate::policy::visible::{self, Naming};
use crate::{gate, store};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// These take no UUIDs.
const BY_NUMBER: [&str; 2] = ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

pub fn run(_: Vec<OsString>) -> Result<()> {
    if [CUDA].into_iter().chain(BY_NUMBER).all(|name| variable(name).is_none()) || !store::ENABLED.is_set() {
        return Ok(());
    }
    let Some(node) = Node::last_known() else { return Ok(()) };
    let world = gate::surroundings();
    let (inventory, naming) = (&world.inventory, world.config.naming());
    if gate::is_lifted(&world.config) || (node.constrains_devices && naming == Naming::Numbers) {
        return Ok(());
    }
    let listed: Vec<Option<Unit>> =
        node.positions.iter().map(|position| position.units(inventory).ok()?.first().copied()).collect();
    let may_open = |&unit: &Unit| access(inventory.own_node(unit), Access::EXISTS) != Err(rustix::io::Errno::PERM);
    let open: Vec<Unit> = listed.iter().flatten().copied().filter(may_open).collect();
    if open.len() == listed.iter().flatten().count() && is_unconfined() {
        return Ok(());
    }
    let numbered = if node.constrains_devices { open.iter().copied().map(Some).collect() } else { listed };
    let task = Task { numbered, open, inventory };
    for (name, value) in task.corrections(&variable, naming) {
        if name == CUDA || !node.constrains_devices {
            say(format!("export {name}={value}"));
        }
    }
    Ok(())
}

fn is_unconfined() -> bool {
    let job = variable("SLURM_JOB_ID").and_then(|id| store::jobs::load(&JobKey::new(NAME, &id)));
    job.is_some_and(|job| job.is_unconfined())
}

struct Task<'a> {
    /// What each of Slurm's numbers stands for.
    numbered: Vec<Option<Unit>>,
    open: Vec<Unit>,
    inventory: &'a Inventory,
}

impl Task<'_> {
    /// The variables that must change, with their new values.
    fn corrections(&self, variable: &dyn Fn(&str) -> Option<String>, naming: Naming) -> Vec<(&'static str, String)> {
        let mut corrections = Vec::new();
        for name in [CUDA].into_iter().chain(BY_NUMBER) {
            let Some(old) = variable(name).filter(|old| !visible::is_uuid_list(old)) else { continue };
            let Some(chosen) = self.chosen_by(&old) else { continue };
            let by_uuid = name == CUDA && visible::needs_uuids(&chosen, naming);
            let new = match by_uuid {
                true => visible::uuids(&chosen, &self.open, self.inventory),
                false => visible::numbers(&chosen, &self.open, self.inventory),
            };
            // By default CUDA counts the fastest GPU first, which matters once numbers pick among them.
            if name == CUDA && !by_uuid && chosen.len() < self.open.len() && variable("CUDA_DEVICE_ORDER").is_none() {
                corrections.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()));
            }
            if new != old {
                corrections.push((name, new));
            }
        }
        corrections
    }

    /// `None` if the value is not Slurm's choice among the job's GPUs, and so is best left alone.
    fn chosen_by(&self, value: &str) -> Option<Vec<Unit>> {
        let unit_of = |item: &str| match item.parse::<usize>() {
            Ok(number) => *self.numbered.get(number)?,
            // Beside numbers, Slurm gives UUIDs for the slices that it has detected.
            Err(_) if visible::is_uuid_list(item) => GpuList::parse(item).ok()?.resolve(self.inventory).ok()?.pop(),
            Err(_) => None,
        };
        value.split(',').map(|item| unit_of(item).filter(|unit| self.open.contains(unit))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::inventory;

    /// For a job that has GPUs 0 and 2 and a slice, where Slurm lists GPUs 2, 1 and 0, and then the slices.
    fn corrected(environment: &[(&str, &str)], naming: Naming) -> String {
        let inventory = inventory();
        let units = |names| GpuList::parse(names).unwrap().resolve(&inventory).unwrap();
        let numbered = units("2,1,0,MIG-a,MIG-b").into_iter().map(Some).collect();
        let task = Task { numbered, open: units("2,0,MIG-b"), inventory: &inventory };
        let variable =
            |name: &str| environment.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        let corrections = task.corrections(&variable, naming);
        corrections.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_task_keeps_its_choice_among_the_gpus_that_it_can_open() {
        let numbers = |value| corrected(&[(CUDA, value), ("CUDA_DEVICE_ORDER", "x")], Naming::Numbers);
        assert_eq!(["0,2", "0", "2"].map(numbers), ["0,1", "1", "0"].map(|value| format!("{CUDA}={value}")));
        assert_eq!(corrected(&[(CUDA, "2")], Naming::Numbers), format!("CUDA_DEVICE_ORDER=PCI_BUS_ID {CUDA}=0"));
    }

    #[test]
    fn slices_get_uuids_and_variables_that_take_none_get_numbers() {
        let uuid = inventory().gpus[0].name();
        assert_eq!(corrected(&[(CUDA, "4")], Naming::Numbers), format!("{CUDA}=MIG-bbbb"));
        assert_eq!(corrected(&[(CUDA, "2,MIG-bbbb")], Naming::Numbers), format!("{CUDA}={uuid},MIG-bbbb"));
        assert_eq!(
            corrected(&[(CUDA, "2"), ("GPU_DEVICE_ORDINAL", "2")], Naming::Uuids),
            format!("{CUDA}={uuid} GPU_DEVICE_ORDINAL=0")
        );
    }

    #[test]
    fn any_other_value_is_left_alone() {
        for value in ["MIG-bbbb", "NoDevFiles", "1", "0,1", "9", "-1"] {
            assert_eq!(corrected(&[(CUDA, value)], Naming::Numbers), "", "{value}");
        }
    }
}
