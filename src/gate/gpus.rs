//! Finding the GPUs and their names. It calls the driver, so it never runs under the lock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Gate;
use super::summary::Summary;
use crate::error::{Error, Result};
use crate::gpu::nvml::{self, Reading, SliceNames};
use crate::policy::config::Config;
use crate::policy::inventory::Inventory;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FoundGpus {
    pub inventory: Inventory,
    with_amd: bool,
    /// When the search began, since boot.
    started: Duration,
}

impl Gate {
    /// If the driver cannot be read, the last transaction's GPUs stand.
    pub(super) fn find_gpus(&self, config: &Config, last: Option<Summary>) -> Result<FoundGpus> {
        let with_amd = config.gate_amd_gpus;
        let last = last
            .map(|summary| summary.gpus)
            .filter(|last| last.with_amd == with_amd);
        let started = self.machine.now()?.since_boot;
        let known = last.as_ref().map(|last| last.inventory.clone());
        let mut found = match (self.machine.discover(with_amd, known), last) {
            (Ok(inventory), _) => FoundGpus {
                inventory,
                with_amd,
                started,
            },
            (Err(error), Some(last)) => {
                tracing::warn!("{error}; using the GPUs that were found before");
                last
            }
            (Err(error), None) => return Err(error),
        };
        self.name_slices(&mut found.inventory)?;
        Ok(found)
    }

    /// Under the lock, chooses between the GPUs that were found before it and those of a
    /// transaction that came between. Older ones could undo that transaction's work after a reload
    /// of the driver.
    pub(super) fn latest_gpus(&self, found: FoundGpus, config: &Config) -> Result<FoundGpus> {
        let candidates = self
            .last_summary()
            .map(|summary| summary.gpus)
            .into_iter()
            .chain([found]);
        let fitting = candidates.filter(|gpus| gpus.with_amd == config.gate_amd_gpus);
        let Some(mut latest) = fitting.max_by_key(|gpus| gpus.started) else {
            return Err(Error::failed("gate_amd_gpus has just changed").fix("try again"));
        };
        self.name_slices(&mut latest.inventory)?;
        Ok(latest)
    }

    fn slice_names(&self) -> Result<SliceNames> {
        Ok(self
            .store
            .slice_names()
            .load_if_valid()?
            .unwrap_or_default())
    }

    fn name_slices(&self, inventory: &mut Inventory) -> Result<()> {
        if inventory.gpus.iter().any(|gpu| !gpu.slices.is_empty()) {
            self.slice_names()?.apply_to(inventory);
        }
        Ok(())
    }

    pub fn inventory(&self, config: &Config) -> Result<Inventory> {
        Ok(self.find_gpus(config, self.last_summary())?.inventory)
    }

    /// Whether the kernel's rules were written for these very GPUs.
    pub fn knows_gpus(&self, inventory: &Inventory) -> bool {
        self.last_summary()
            .is_some_and(|summary| summary.gpus.inventory == *inventory)
    }

    /// Asks NVML, and completes `inventory` with the UUIDs that only it can give. Writes nothing.
    pub fn ask_nvml(
        &self,
        inventory: &mut Inventory,
        config: &Config,
        max_age: Duration,
    ) -> Result<Vec<Reading>> {
        let readings = self.machine.ask_nvml(inventory, max_age)?;
        if inventory.gpus.iter().any(|gpu| gpu.uuid.is_none()) {
            // NVML has opened them, so the driver may show their UUIDs now.
            *inventory = self.inventory(config)?;
        }
        let mut names = self.slice_names()?;
        names.update(&readings);
        names.apply_to(inventory);
        Ok(readings)
    }

    /// Stores the slices' UUIDs for later transactions, and returns the GPUs. If NVML fails, what
    /// was known stands.
    pub fn learn_gpu_names(&self, config: &Config) -> Result<Inventory> {
        let mut inventory = self.inventory(config)?;
        if nvml::is_needed_for_names(&inventory)
            && let Ok(readings) = self.ask_nvml(&mut inventory, config, Duration::ZERO)
        {
            let known = self.slice_names()?;
            let mut names = known.clone();
            names.update(&readings);
            if names != known {
                self.store.slice_names().overwrite(&names)?;
            }
        }
        Ok(inventory)
    }
}
