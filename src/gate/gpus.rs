//! Finding the GPUs and their names. It calls the driver, so it never runs under the lock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Gate;
use super::summary::Summary;
use crate::error::{Error, Result};
use crate::gpu::nvml::{self, Answer, Question, SliceNames};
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
        let last = last.map(|summary| summary.gpus);
        let known = last
            .as_ref()
            .map(|last| last.inventory.clone())
            .unwrap_or_default();
        let last = last.filter(|last| last.with_amd == with_amd);
        let started = self.machine.now()?.since_boot;
        let mut found = match (self.machine.discover(&self.store, with_amd, known), last) {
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
        if inventory.has_slices() {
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

    /// Asks NVML, and completes `inventory` with the UUIDs that only it can give.
    pub fn ask_nvml(
        &self,
        inventory: &mut Inventory,
        config: &Config,
        question: Question,
    ) -> Result<Answer> {
        let answer = self.machine.ask_nvml(&self.store, inventory, question)?;
        if inventory.gpus.iter().any(|gpu| gpu.uuid.is_none()) {
            // NVML has opened them, so the driver may show their UUIDs now.
            *inventory = self.inventory(config)?;
        }
        let mut names = self.slice_names()?;
        names.update(&answer.readings);
        names.apply_to(inventory);
        Ok(answer)
    }

    /// As [`Gate::ask_nvml`], but starts NVML only if a name is missing or the slices have changed.
    /// If NVML fails, the names that were known stand.
    pub(super) fn ask_for_names(
        &self,
        inventory: &mut Inventory,
        config: &Config,
    ) -> Option<Answer> {
        let max_age = if nvml::are_names_missing(inventory) {
            Duration::ZERO
        } else if inventory.has_slices() {
            Duration::MAX
        } else {
            return None;
        };
        let question = Question {
            max_age,
            ..Question::FRESH
        };
        self.ask_nvml(inventory, config, question).ok()
    }

    /// Stores the slices' UUIDs for later transactions, and returns the GPUs.
    pub fn learn_gpu_names(&self, config: &Config) -> Result<Inventory> {
        let mut inventory = self.inventory(config)?;
        if let Some(answer) = self.ask_for_names(&mut inventory, config) {
            let known = self.slice_names()?;
            let mut names = known.clone();
            names.update(&answer.readings);
            if names != known {
                self.store.slice_names().overwrite(&names)?;
            }
        }
        Ok(inventory)
    }
}
