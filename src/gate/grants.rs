//! Making, extending and revoking grants. Each is stored before it is acknowledged.

use super::{CleanupReport, Gate};
use crate::error::{Error, Result};
use crate::gpu::nvml::{Question, Reading};
use crate::host::descriptors::{Budget, Search};
use crate::host::{self, journal::OrWarn};
use crate::policy::config::Config;
use crate::policy::decision::{Command, WhichGrants};
use crate::policy::inventory::{GpuId, Inventory};
use crate::policy::lending::{self, Condition, Extension, Request, Wanted};
use crate::policy::processes::SeenProcess;
use crate::policy::records::{Account, Grant};
use crate::policy::world::World;

/// A grant looks for processes only to choose well and to warn, so it looks briefly.
const BUDGET: Budget = Budget {
    per_process: 256,
    per_user: 1024,
    in_all: 8192,
};

pub struct Granted {
    pub grant: Grant,
    pub world: World,
    /// Some of the processes that had a GPU open just before.
    pub processes: Vec<SeenProcess>,
}

impl Granted {
    pub(super) fn of(id: u64, world: World, processes: Vec<SeenProcess>) -> Result<Self> {
        let mut grants = world.grants.iter();
        let grant = grants.find(|grant| grant.answers_to(id));
        let grant = grant.cloned().ok_or_else(|| lending::unknown_grant(id))?;
        Ok(Self {
            grant,
            world,
            processes,
        })
    }
}

impl Gate {
    pub fn grant(&self, mut request: Request) -> Result<Granted> {
        // The user may have the uid of someone who was deleted, or be someone who has come back.
        for user in request.users() {
            self.note_login(&user.name).or_warn();
        }
        let config = self.settings()?;
        let inventory = self.learn_gpu_names(&config)?;
        let search = Search {
            devices: inventory.all_nodes(),
            is_wanted_user: None,
            budget: BUDGET,
            containers: &self.followed_containers(&config)?,
        };
        let processes = self
            .machine
            .find_processes(&search)
            .or_warn()
            .unwrap_or_default()
            .processes;
        if let Wanted::AnyFree(_) = request.wanted {
            request.conditions = self.conditions(inventory, &config, &processes);
        }
        let count = request.users().count() as u64;
        let world = self.transact(Command::Grant(request))?.world;
        Granted::of(world.last_grant_id + 1 - count, world, processes)
    }

    fn conditions(
        &self,
        mut inventory: Inventory,
        config: &Config,
        processes: &[SeenProcess],
    ) -> Vec<(GpuId, Condition)> {
        let answer = self.ask_nvml(&mut inventory, config, Question::FRESH).ok();
        let mut conditions = Vec::new();
        for unit in inventory.whole_gpus() {
            let answer = answer.as_ref();
            let condition = if answer.is_some_and(|answer| answer.is_unreachable(unit, &inventory))
            {
                Condition::Unreachable
            } else {
                let device = inventory.gpu(unit).device;
                let reading = answer.and_then(|answer| answer.reading_of(unit, &inventory));
                Condition::Reachable {
                    has_load: reading.is_some_and(Reading::shows_work),
                    processes: processes
                        .iter()
                        .filter(|seen| seen.devices.contains(&device))
                        .count(),
                }
            };
            conditions.push((inventory.id(unit), condition));
        }
        conditions
    }

    /// Has a scheduler hold `count` GPUs, and grants those that it picks.
    pub fn reserve(&self, mut request: Request, count: usize) -> Result<Granted> {
        let world = self.world()?;
        lending::check_terms(&request, &world)?;
        let Some(queue) = self.queue(&world.config) else {
            return Err(Error::invalid("GPUs can be reserved only where Slurm runs")
                .fix("leave out --reserve"));
        };
        let reserving = host::lock(&self.reserving);
        let job = queue.controller().start_placeholder(
            count,
            request.length,
            &request.recipient(),
            &world,
        )?;
        request.wanted = Wanted::HeldBy(job.key.clone());
        let granted = self
            .start_job(&|_| Ok(job.clone()))
            .and_then(|_| self.grant(request));
        if granted.is_err() {
            self.cancel_unwanted_placeholders(&world, &reserving)
                .or_warn();
        }
        granted
    }

    /// For a user who is no admin.
    pub fn extend_own(&self, id: u64, extension: Extension, by: Account) -> Result<Granted> {
        self.note_login(&by.name).or_warn();
        let command = Command::Extend {
            id,
            extension,
            by,
            is_admin: false,
        };
        Granted::of(id, self.transact(command)?.world, Vec::new())
    }

    pub fn extend(&self, id: u64, extension: Extension, by: Account) -> Result<Granted> {
        let stored = self.store.grants().load()?.grants;
        if stored
            .iter()
            .filter(|grant| grant.answers_to(id))
            .any(|grant| grant.placeholder.is_some())
        {
            self.extend_placeholder(id, extension)?;
        }
        let world = self
            .transact(Command::Extend {
                id,
                extension,
                by,
                is_admin: true,
            })?
            .world;
        Granted::of(id, world, Vec::new())
    }

    fn extend_placeholder(&self, id: u64, extension: Extension) -> Result<()> {
        let world = self.world()?;
        let longer = lending::extend(id, extension, &world)?;
        let job = world
            .jobs
            .iter()
            .find(|job| longer.is_held_by(job))
            .ok_or_else(|| lending::unknown_grant(id))?;
        let Some(queue) = self.queue(&world.config) else {
            return Err(Error::failed(
                "Slurm is not running, so the placeholder job cannot be extended",
            ));
        };
        queue
            .controller()
            .set_time_left(job, longer.end.left(&world.now))
    }

    /// All of the grants end at once. With `reclaim`, this may then take the whole grace period.
    pub fn revoke(
        &self,
        grants: WhichGrants,
        by: Account,
        reason: String,
        reclaim: bool,
    ) -> Result<CleanupReport> {
        let decision = self.transact(Command::Revoke {
            grants,
            by,
            reason,
            reclaim,
        })?;
        let mut report = self.finish_cleanups(decision);
        if report
            .revoked
            .iter()
            .any(|grant| grant.placeholder.is_some())
        {
            // If the scheduler does not answer, the cleanup stays stored and the daemon tries
            // again.
            self.cancel_unwanted_placeholders(&report.world, &host::lock(&self.reserving))
                .or_warn();
            if let Some(stored) = self.store.grants().load().or_warn() {
                report.world.set_grants(stored);
            }
        }
        Ok(report)
    }

    /// Ends every process that has no right to its GPU. This may take the whole grace period.
    pub fn reclaim(&self, by: Account) -> Result<CleanupReport> {
        let decision = self.transact(Command::Reclaim { by })?;
        Ok(self.finish_cleanups(decision))
    }
}
