//! The TaskProlog. It runs as the user, in the task's cgroup. It decides nothing, and so may
//! believe what it is told.
//!
//! Libraries number only the GPUs that they can open. Without `ConstrainDevices` Slurm's numbers
//! are node-wide, and point at nothing once the other GPUs are hidden.

use rustix::fs::{Access, access};

use super::slurm::variable;
use super::{CUDA, numbers_from_zero};
use crate::error::Result;
use crate::gate::Gate;
use crate::host::output::{print_error, print_line};
use crate::policy::config::Mode;
use crate::policy::inventory::{GpuId, GpuUnit, Inventory};
use crate::policy::records::{Job, JobKey};
use crate::policy::select::GpuList;
use crate::policy::visible::{self, Naming, Numbering};
use crate::policy::world::Switch;
use crate::scheduler::slurm::{NAME, node::Node};

/// The variables that name a task's GPUs. Only CUDA's takes UUIDs.
const VARIABLES: [&str; 3] = [CUDA, "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"];

/// Slurm fails a task whose TaskProlog does, which is worse than leaving its variables alone.
pub fn run(gate: &Gate) -> Result<()> {
    if let Err(error) = print_corrections(gate) {
        print_error(error.context("cannot correct CUDA_VISIBLE_DEVICES"));
    }
    Ok(())
}

fn print_corrections(gate: &Gate) -> Result<()> {
    let names_no_gpu = VARIABLES.iter().all(|name| variable(name).is_none());
    if names_no_gpu || gate.store.switch()? != Switch::On {
        return Ok(());
    }
    let config = gate.settings()?;
    if config.mode == Mode::Audit {
        return Ok(());
    }
    let naming = config.naming();
    let job = match variable("SLURM_JOB_ID") {
        Some(id) => gate.store.job(&JobKey::new(NAME, &id))?,
        None => None,
    };
    if naming == Naming::Numbers
        && let Some(corrections) = job
            .as_ref()
            .and_then(|job| for_the_whole_job(job, &variable))
    {
        for (name, value) in corrections {
            print_line(format!("export {name}={value}"));
        }
        return Ok(());
    }
    let Some(node) = Node::last_known() else {
        return Ok(());
    };
    if node.constrains_devices && naming == Naming::Numbers {
        return Ok(());
    }
    let inventory = &gate.inventory(&config)?;
    let listed: Vec<Option<GpuUnit>> = node
        .positions
        .iter()
        .map(|position| node.units_at(position, inventory).ok()?.first().copied())
        .collect();
    let may_open = |&unit: &GpuUnit| {
        access(inventory.own_node(unit), Access::EXISTS) != Err(rustix::io::Errno::PERM)
    };
    let open: Vec<GpuUnit> = listed.iter().flatten().copied().filter(may_open).collect();
    if open.len() == listed.iter().flatten().count() && job.is_some_and(|job| job.is_unconfined()) {
        return Ok(());
    }
    let numbered = if node.constrains_devices {
        open.iter().copied().map(Some).collect()
    } else {
        listed
    };
    let task = Task {
        numbered,
        open,
        inventory,
    };
    for (name, value) in task.corrections(&variable, naming) {
        if name == CUDA || !node.constrains_devices {
            print_line(format!("export {name}={value}"));
        }
    }
    Ok(())
}

/// The usual task has all of its job's GPUs, which then count from 0. It is spared the search for
/// the host's GPUs, which is a good part of this hook's cost. `None` for any other task.
fn for_the_whole_job(
    job: &Job,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Option<Vec<(&'static str, String)>> {
    let allocated = variable("SLURM_STEP_GPUS").or_else(|| variable("SLURM_JOB_GPUS"))?;
    // Each vendor's library counts only its own.
    let is_all_nvidia = job.gpus.iter().all(GpuId::is_nvidias);
    if job.numbering != Some(Numbering::Own)
        || !is_all_nvidia
        || allocated.split(',').count() != job.gpus.len()
    {
        return None;
    }
    let own = numbers_from_zero(job.gpus.len());
    let mut corrections = Vec::new();
    for name in VARIABLES {
        match variable(name) {
            Some(value) if value == allocated => corrections.push((name, own.clone())),
            Some(_) => return None,
            None => {}
        }
    }
    Some(corrections)
}

struct Task<'a> {
    /// What each of Slurm's numbers stands for.
    numbered: Vec<Option<GpuUnit>>,
    open: Vec<GpuUnit>,
    inventory: &'a Inventory,
}

impl Task<'_> {
    /// The variables that must change, with their new values.
    fn corrections(
        &self,
        variable: &dyn Fn(&str) -> Option<String>,
        naming: Naming,
    ) -> Vec<(&'static str, String)> {
        let mut corrections = Vec::new();
        for name in VARIABLES {
            let Some(old) = variable(name).filter(|old| !visible::is_uuid_list(old)) else {
                continue;
            };
            let Some(chosen) = self.chosen_by(&old) else {
                continue;
            };
            let by_uuid = name == CUDA && visible::needs_uuids(&chosen, naming);
            let new = if by_uuid {
                visible::uuids(&chosen, &self.open, self.inventory)
            } else {
                visible::numbers(&chosen, &self.open, self.inventory)
            };
            // By default CUDA counts the fastest GPU first, which matters once numbers pick among
            // them.
            if name == CUDA
                && !by_uuid
                && chosen.len() < self.open.len()
                && variable("CUDA_DEVICE_ORDER").is_none()
            {
                corrections.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()));
            }
            if new != old {
                corrections.push((name, new));
            }
        }
        corrections
    }

    /// `None` if the value is not Slurm's choice among the job's GPUs, and so is best left alone.
    fn chosen_by(&self, value: &str) -> Option<Vec<GpuUnit>> {
        let unit_of = |item: &str| match item.parse::<usize>() {
            Ok(number) => *self.numbered.get(number)?,
            // Beside numbers, Slurm gives UUIDs for the slices that it has detected.
            Err(_) if visible::is_uuid_list(item) => GpuList::parse(item)
                .ok()?
                .resolve(self.inventory)
                .ok()?
                .pop(),
            Err(_) => None,
        };
        value
            .split(',')
            .map(|item| unit_of(item).filter(|unit| self.open.contains(unit)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{self, ALICE, inventory};

    /// For a job that has GPUs 0 and 2 and a slice, where Slurm lists GPUs 2, 1 and 0, and then the
    /// slices.
    fn corrected(environment: &[(&str, &str)], naming: Naming) -> String {
        let inventory = inventory();
        let units = |names| GpuList::parse(names).unwrap().resolve(&inventory).unwrap();
        let numbered = units("2,1,0,MIG-a,MIG-b").into_iter().map(Some).collect();
        let task = Task {
            numbered,
            open: units("2,0,MIG-b"),
            inventory: &inventory,
        };
        let variable = |name: &str| {
            environment
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        };
        let corrections = task.corrections(&variable, naming);
        corrections
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn a_task_keeps_its_choice_among_the_gpus_that_it_can_open() {
        let numbers = |value| {
            corrected(
                &[(CUDA, value), ("CUDA_DEVICE_ORDER", "x")],
                Naming::Numbers,
            )
        };
        assert_eq!(
            ["0,2", "0", "2"].map(numbers),
            ["0,1", "1", "0"].map(|value| format!("{CUDA}={value}"))
        );
        assert_eq!(
            corrected(&[(CUDA, "2")], Naming::Numbers),
            format!("CUDA_DEVICE_ORDER=PCI_BUS_ID {CUDA}=0")
        );
    }

    #[test]
    fn slices_get_uuids_and_variables_that_take_none_get_numbers() {
        let uuid = inventory().gpus[0].name();
        assert_eq!(
            corrected(&[(CUDA, "4")], Naming::Numbers),
            format!("{CUDA}=MIG-bbbb")
        );
        assert_eq!(
            corrected(&[(CUDA, "2,MIG-bbbb")], Naming::Numbers),
            format!("{CUDA}={uuid},MIG-bbbb")
        );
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

    #[test]
    fn only_a_task_with_all_of_its_jobs_gpus_takes_the_short_way() {
        let mut world = fixtures::world("");
        fixtures::start(&mut world, "1", ALICE, "1,2");
        let short_way = |numbering, step: &str, task: &str| {
            let job = Job {
                numbering: Some(numbering),
                ..world.jobs[0].clone()
            };
            let variable = |name: &str| match name {
                "SLURM_STEP_GPUS" => Some(step.to_owned()),
                CUDA => Some(task.to_owned()),
                _ => None,
            };
            for_the_whole_job(&job, &variable)
        };
        assert_eq!(
            short_way(Numbering::Own, "4,5", "4,5"),
            Some(vec![(CUDA, "0,1".to_owned())])
        );
        assert_eq!(short_way(Numbering::Own, "4,5", "5"), None);
        assert_eq!(short_way(Numbering::Own, "5", "5"), None);
        assert_eq!(short_way(Numbering::HostWide, "4,5", "4,5"), None);
    }
}
