//! The UUIDs that only NVML can give.

use serde::{Deserialize, Serialize};

use super::Reading;
use crate::policy::inventory::{Instance, Inventory};
use crate::policy::rights::is_nvidia_gpu;

/// The UUIDs of the MIG slices. They are stored for the hooks, which must not wait for NVML.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SliceNames {
    /// The parent's UUID, the slice's place, and its own UUID.
    slices: Vec<(String, Instance, String)>,
}

impl SliceNames {
    /// A GPU that did not answer, or that the caller's cgroup hides, keeps the names that it had.
    pub fn update(&mut self, readings: &[Reading]) {
        self.slices
            .retain(|(gpu, ..)| readings.iter().all(|reading| reading.gpu != *gpu));
        for reading in readings {
            if let Some((instance, uuid)) = &reading.slice {
                self.slices
                    .push((reading.gpu.clone(), *instance, uuid.clone()));
            }
        }
        self.slices.sort();
    }

    pub fn apply_to(&self, inventory: &mut Inventory) {
        for gpu in &mut inventory.gpus {
            for slice in &mut gpu.slices {
                let mut names = self.slices.iter();
                let found = names.find(|(parent, place, _)| {
                    gpu.uuid.as_ref() == Some(parent) && *place == slice.instance
                });
                slice.uuid = found.map(|(_, _, uuid)| uuid.clone());
            }
        }
    }
}

/// The driver may show a GPU's own UUID only once something has opened it. Its holder cannot be the
/// first, since their grant is for that UUID, so NVML is.
pub fn are_names_missing(inventory: &Inventory) -> bool {
    inventory.gpus.iter().any(|gpu| {
        gpu.slices.iter().any(|slice| slice.uuid.is_none())
            || (gpu.uuid.is_none() && is_nvidia_gpu(gpu.device))
    })
}
