//! Finding the processes that have a GPU open, and what they do with it.

use std::collections::BTreeSet;

use super::Gate;
use crate::error::{Error, Result};
use crate::gpu::nvml::{Answer, Question};
use crate::host::descriptors::{Budget, Found, Search};
use crate::policy::processes::{GpuProcess, SeenProcess};
use crate::policy::world::World;

impl Gate {
    /// Those that have a GPU open. `world` need have only the settings and the GPUs.
    pub(super) fn find_processes(
        &self,
        world: &World,
        is_wanted_user: Option<&dyn Fn(u32) -> bool>,
        budget: Budget,
    ) -> Result<Found> {
        self.machine.find_processes(&Search {
            devices: world.inventory.all_nodes(),
            is_wanted_user,
            budget,
            containers: &self.followed_containers(&world.config)?,
        })
    }

    /// Also returns the uids of any that the budget left unexamined.
    pub fn gpu_processes(
        &self,
        world: &World,
        budget: Budget,
        answer: Option<&Answer>,
    ) -> Result<(Vec<GpuProcess>, BTreeSet<u32>)> {
        let mut found = self.find_processes(world, None, budget)?;
        if let Some(answer) = answer {
            answer.add_contexts(&mut found.processes, &world.inventory);
        }
        Ok((
            GpuProcess::all(&found.processes, world),
            found.skipped_users,
        ))
    }

    pub fn all_gpu_processes(
        &self,
        world: &World,
        answer: Option<&Answer>,
    ) -> Result<Vec<GpuProcess>> {
        Ok(self.gpu_processes(world, Budget::UNLIMITED, answer)?.0)
    }

    /// As [`Gate::all_gpu_processes`], and asks NVML itself if there are any.
    pub fn preview_gpu_processes(&self, world: &World) -> Result<Vec<GpuProcess>> {
        let found = self.all_gpu_processes(world, None)?;
        let mut seen: Vec<SeenProcess> = found.into_iter().map(|found| found.process).collect();
        if !seen.is_empty()
            && let Ok(answer) = self.ask_for_contexts(world, Question::THOROUGH)
        {
            answer.add_contexts(&mut seen, &world.inventory);
        }
        Ok(GpuProcess::all(&seen, world))
    }

    pub(super) fn ask_for_contexts(&self, world: &World, question: Question) -> Result<Answer> {
        if !world.inventory.has_nvidia_driver() {
            return Err(Error::failed("this host has no NVIDIA driver"));
        }
        self.machine
            .ask_nvml(&self.store, &world.inventory, question)
    }
}
