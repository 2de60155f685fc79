//! What `CUDA_VISIBLE_DEVICES` and its kin hold.
//!
//! CUDA numbers only the GPUs that a process can open. So a number means another GPU, or none, as
//! soon as the gate starts or stops confining a job. A UUID always means the same GPU, but vLLM,
//! DeepSpeed and Ray accept only numbers.

use serde::{Deserialize, Serialize};

use super::inventory::{GpuUnit, Inventory};
use super::records::Job;

/// The config's `visible_devices`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Naming {
    #[default]
    Numbers,
    Uuids,
}

/// What the numbers in a job's variables count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Numbering {
    /// The job's own GPUs, from 0. They are right while the job is confined.
    Own,
    /// All of the host's GPUs. Confining the job would break them, so it stays unconfined.
    HostWide,
}

impl Numbering {
    /// The numbering of a job that is given the GPUs with these host-wide numbers. A job that
    /// starts while every GPU is open has to use those numbers as they are.
    pub fn of(host_wide: &[usize], is_open_to_all: bool) -> Self {
        if is_open_to_all && !are_the_first(host_wide) {
            Self::HostWide
        } else {
            Self::Own
        }
    }

    /// The numbering of a job whose variable the gate sets. `None` if it gets UUIDs, or has no GPU.
    pub fn supplied(units: &[GpuUnit], naming: Naming, is_open_to_all: bool) -> Option<Self> {
        if units.is_empty() || needs_uuids(units, naming) {
            return None;
        }
        Some(Self::of(&indexes(units), is_open_to_all))
    }
}

/// Whether these are 0, 1, 2 and so on in any order, and so are right for a confined job too.
fn are_the_first(numbers: &[usize]) -> bool {
    (0..numbers.len()).all(|number| numbers.contains(&number))
}

fn indexes(units: &[GpuUnit]) -> Vec<usize> {
    units.iter().map(|unit| unit.gpu.0).collect()
}

/// Whether to name these by UUID: the config may say so, and CUDA has no number for a MIG slice.
pub fn needs_uuids(units: &[GpuUnit], naming: Naming) -> bool {
    naming == Naming::Uuids || units.iter().any(|unit| unit.slice.is_some())
}

/// The numbers in a value like `2,3`. `None` for anything else.
pub fn parse_numbers(value: &str) -> Option<Vec<usize>> {
    value
        .split(',')
        .map(|number| number.trim().parse().ok())
        .collect()
}

pub fn is_uuid_list(value: &str) -> bool {
    value
        .split(',')
        .map(str::trim)
        .all(|name| name.starts_with("GPU-") || name.starts_with("MIG-"))
}

/// The places of `chosen` among the GPUs of the same vendor in `open`, in PCI order.
pub fn numbers(chosen: &[GpuUnit], open: &[GpuUnit], inventory: &Inventory) -> String {
    let mut places = Vec::new();
    for &unit in chosen {
        let major = inventory.gpu(unit).device.major;
        let before = open
            .iter()
            .filter(|&&other| other < unit && inventory.gpu(other).device.major == major);
        places.push(before.count());
    }
    places.sort_unstable();
    places
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// The UUIDs of `chosen`, or their numbers while the driver has not shown one of the UUIDs.
pub fn uuids(chosen: &[GpuUnit], open: &[GpuUnit], inventory: &Inventory) -> String {
    let uuids: Option<Vec<String>> = chosen.iter().map(|&unit| inventory.uuid(unit)).collect();
    match uuids {
        Some(uuids) => uuids.join(","),
        None => numbers(chosen, open, inventory),
    }
}

impl Job {
    pub fn is_unconfined(&self) -> bool {
        self.numbering == Some(Numbering::HostWide)
    }

    /// Whether its numbers come to mean other GPUs when the gate is lifted.
    pub fn is_disturbed_by_lifting(&self, inventory: &Inventory) -> bool {
        self.numbering == Some(Numbering::Own)
            && !are_the_first(&indexes(&inventory.resolve_all(&self.gpus)))
    }

    /// The `CUDA_VISIBLE_DEVICES` that names all its GPUs, for a process that starts now.
    pub fn visible_devices(&self, inventory: &Inventory, is_open_to_all: bool) -> String {
        let units = inventory.resolve_all(&self.gpus);
        let open = if is_open_to_all || self.is_unconfined() {
            inventory.whole_gpus().collect()
        } else {
            units.clone()
        };
        match self.numbering {
            Some(_) => numbers(&units, &open, inventory),
            None => uuids(&units, &open, inventory),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    /// A job whose variable we supply, with the inventory that it is in.
    fn job(gpus: &str, naming: Naming, is_open_to_all: bool) -> (Job, Inventory) {
        let mut world = world("");
        start(&mut world, "1", ALICE, gpus);
        let mut job = world.jobs.remove(0);
        job.numbering = Numbering::supplied(
            &world.inventory.resolve_all(&job.gpus),
            naming,
            is_open_to_all,
        );
        (job, world.inventory)
    }

    #[test]
    fn a_confined_job_counts_its_own_gpus_and_a_pause_disturbs_it_unless_they_are_the_first() {
        let (second, inventory) = job("2,1", Naming::Numbers, false);
        assert_eq!(second.visible_devices(&inventory, false), "0,1");
        assert_eq!(second.visible_devices(&inventory, true), "1,2");
        assert!(second.is_disturbed_by_lifting(&inventory) && !second.is_unconfined());
        assert!(
            !job("0,1", Naming::Numbers, false)
                .0
                .is_disturbed_by_lifting(&inventory)
        );
    }

    #[test]
    fn a_job_that_began_while_the_gate_was_lifted_is_confined_only_if_its_numbers_survive() {
        let (second, inventory) = job("1,2", Naming::Numbers, true);
        assert!(second.is_unconfined() && !second.is_disturbed_by_lifting(&inventory));
        assert_eq!(second.visible_devices(&inventory, false), "1,2");
        for (gpus, naming) in [
            ("1,0", Naming::Numbers),
            ("none", Naming::Numbers),
            ("1,2", Naming::Uuids),
        ] {
            assert!(!job(gpus, naming, true).0.is_unconfined(), "{gpus}");
        }
    }

    #[test]
    fn slices_go_by_uuid_and_so_does_everything_if_the_config_says_so() {
        let (sliced, inventory) = job("MIG-b", Naming::Numbers, false);
        assert_eq!(sliced.visible_devices(&inventory, false), "MIG-bbbb");
        assert_eq!(
            job("2", Naming::Uuids, false)
                .0
                .visible_devices(&inventory, true),
            inventory.gpus[2].name()
        );
    }

    #[test]
    fn each_vendors_library_counts_only_its_own_gpus() {
        let mut inventory = inventory();
        inventory.gpus[2].device.major = crate::policy::inventory::DRM_MAJOR;
        let open: Vec<GpuUnit> = inventory.whole_gpus().take(3).collect();
        assert_eq!(
            [1, 2].map(|index| numbers(&open[index..=index], &open, &inventory)),
            ["1", "0"]
        );
    }
}
