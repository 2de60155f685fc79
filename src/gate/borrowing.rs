//! Looking at the GPUs for `policy::borrow`, and having it decide.

use std::collections::{BTreeMap, BTreeSet};

use super::{Gate, Granted};
use crate::error::Result;
use crate::gpu::nvml::{Answer, Question};
use crate::host::descriptors::Budget;
use crate::host::journal::OrWarn;
use crate::policy::borrow::idle::{Sample, Spell};
use crate::policy::borrow::pool::Pool;
use crate::policy::borrow::round::{self, Newcomer, Round};
use crate::policy::borrow::{Hold, Survey, Waiter};
use crate::policy::cleanup::{Cleanup, Step};
use crate::policy::decision::Command;
use crate::policy::event::Event;
use crate::policy::occupancy::Occupancy;
use crate::policy::processes::{Context, GpuProcess, Liveness, SeenProcess};
use crate::policy::records::{Grant, Job, JobKey, ProcessId};
use crate::policy::world::World;

pub struct Lending<'a> {
    pub newcomer: Option<Newcomer>,
    /// The tickets of waiters who have given up.
    pub withdrawn: BTreeSet<u64>,
    pub is_run_finished: &'a dyn Fn(&Job) -> bool,
    pub is_sample_due: bool,
}

pub struct Lent {
    pub world: World,
    pub events: Vec<Event>,
    /// The processes on GPUs that nobody holds. A waiter may start when one of them ends.
    pub squatters: Vec<ProcessId>,
}

impl Gate {
    /// Ends the runs that are over, and serves whoever can be served.
    pub fn lend(&self, lending: Lending) -> Result<Lent> {
        let mut world = self.world()?;
        if world.cleanups.iter().any(Cleanup::is_borrowed) {
            world = self.advance_due_cleanups(world)?;
        }
        let mut round = Round {
            gone: lending.withdrawn,
            newcomer: lending.newcomer,
            ..Round::default()
        };
        for job in &world.jobs {
            if let Some(run) = &job.run
                && (lending.is_run_finished)(job)
            {
                round.finished_runs.insert(run.ticket);
            }
        }
        for waiter in &world.waiting.waiters {
            if self.machine.liveness(waiter.requester.process) != Liveness::Running {
                round.gone.insert(waiter.ticket);
            }
        }
        if lending.is_sample_due {
            round.idle = self.sample(&world).or_warn().unwrap_or_default();
        }
        let has_demand = round.newcomer.is_some() || !world.waiting.waiters.is_empty();
        if !round.finished_runs.is_empty() || (has_demand && has_unheld_gpu(&world)) {
            round.survey = Some(self.survey(&world, has_demand)?);
        }
        if !has_demand
            && round.survey.is_none()
            && round.idle.is_empty()
            && !has_own_business(&world)
        {
            return Ok(Lent {
                world,
                events: Vec::new(),
                squatters: Vec::new(),
            });
        }

        let survey = round.survey.clone();
        let decision = self.transact(Command::Lend(round))?;
        let mut world = decision.world;
        if world
            .cleanups
            .iter()
            .any(|cleanup| cleanup.is_borrowed() && !cleanup.has_looked())
        {
            // The daemon's upkeep tries again if this fails.
            world = self
                .advance_due_cleanups(world.clone())
                .or_warn()
                .unwrap_or(world);
        }
        Ok(Lent {
            squatters: survey
                .map(|survey| squatters(&survey, &world))
                .unwrap_or_default(),
            events: decision.events,
            world,
        })
    }

    fn look_at_gpus(
        &self,
        world: &World,
        asks_nvml: bool,
    ) -> Result<(Vec<SeenProcess>, Option<Answer>)> {
        let inventory = &world.inventory;
        let mut answer = None;
        if asks_nvml && inventory.has_nvidia_driver() {
            answer = self
                .machine
                .ask_nvml(&self.store, inventory, Question::FRESH)
                .ok();
        }
        let mut processes = self
            .find_processes(world, None, Budget::FOR_REPORTS)?
            .processes;
        if let Some(answer) = &answer {
            answer.add_contexts(&mut processes, inventory);
        }
        Ok((processes, answer))
    }

    fn survey(&self, world: &World, asks_nvml: bool) -> Result<Survey> {
        let inventory = &world.inventory;
        let (processes, answer) = self.look_at_gpus(world, asks_nvml)?;
        let mut survey = Survey {
            processes,
            ..Survey::default()
        };
        let Some(answer) = answer else {
            return Ok(survey);
        };
        // An older answer would name processes that have ended since.
        let is_fresh = answer.asked_at >= world.now.since_boot;
        for unit in inventory.units() {
            if answer.is_unreachable(unit, inventory) {
                survey.unreachable.push(inventory.id(unit));
            }
            let contexts = answer
                .reading_of(unit, inventory)
                .and_then(|reading| reading.contexts.as_ref());
            for (&pid, &context) in contexts.into_iter().flatten() {
                if is_fresh && context == Context::Compute {
                    survey.computing.push((inventory.id(unit), pid));
                }
            }
        }
        Ok(survey)
    }

    /// Reads the load of the borrowed GPUs, and stores for how long each has had none.
    fn sample(&self, world: &World) -> Result<Vec<Spell>> {
        if Hold::all(world).next().is_none() {
            return Ok(Vec::new());
        }
        let (processes, answer) = self.look_at_gpus(world, true)?;
        let processes = GpuProcess::all(&processes, world);
        let mut samples = BTreeMap::new();
        for unit in world.inventory.whole_gpus() {
            let reading = answer
                .as_ref()
                .and_then(|answer| answer.reading_of(unit, &world.inventory));
            if let Some(reading) = reading
                && let (Some(load_percent), Some(memory_used)) =
                    (reading.load_percent, reading.memory_used)
                && world.inventory.gpu(unit).slices.is_empty()
            {
                let has_program = reading.has_compute_context()
                    || processes
                        .iter()
                        .any(|found| found.units.contains(&unit) && !found.is_bystander());
                samples.insert(
                    unit,
                    Sample {
                        load_percent,
                        memory_used,
                        has_program,
                    },
                );
            }
        }
        let at = answer.map_or(world.now.since_boot, |answer| answer.asked_at);
        let mut activity = self.store.activity().load_if_valid()?.unwrap_or_default();
        let spells = activity.update(&samples, at, world);
        self.store.activity().overwrite(&activity)?;
        Ok(spells)
    }

    pub fn borrow_from_job(&self, waiter: Waiter, job: String) -> Result<Granted> {
        let world = self.transact(Command::BorrowFromJob(waiter, job))?.world;
        Granted::of(world.last_grant_id, world, Vec::new())
    }

    /// For the end hook of a job that a borrowed grant was tied to. It returns once the borrower's
    /// processes have left the GPUs, so that the next job finds them empty.
    pub fn clear_gpus_borrowed_from(&self, job: &JobKey) -> Result<()> {
        let is_tied =
            |grant: &Grant| grant.borrowed.is_some() && grant.placeholder.as_ref() == Some(job);
        if self
            .current_summary()
            .is_some_and(|summary| !summary.has_tied_grants)
        {
            return Ok(());
        }
        let stored = self.store.grants().load_if_valid()?.unwrap_or_default();
        let cleanups = stored
            .cleanups
            .iter()
            .filter(|cleanup| cleanup.step != Step::CancelPlaceholder);
        if !stored
            .grants
            .iter()
            .chain(cleanups.filter_map(|cleanup| cleanup.grant.as_ref()))
            .any(is_tied)
        {
            return Ok(());
        }
        let decision = self.transact(Command::Expire)?;
        let report = self.follow_cleanups(decision, |cleanup| {
            cleanup.grant.as_ref().is_some_and(is_tied)
        });
        match report.failure {
            Some(failure) => Err(failure),
            None => Ok(()),
        }
    }
}

fn has_unheld_gpu(world: &World) -> bool {
    let free = Occupancy::of(world).free_gpus();
    world.config.borrow.iter().any(|rule| {
        Pool::of(rule, world)
            .own
            .iter()
            .any(|unit| free.contains(unit))
    })
}

/// Whether a round may have something to do though nobody asks for a GPU.
fn has_own_business(world: &World) -> bool {
    world
        .cleanups
        .iter()
        .any(|cleanup| matches!(cleanup.step, Step::Linger { may_end: true, .. }))
        || world
            .jobs
            .iter()
            .any(|job| round::time_to_warning(job, world).is_some_and(|time| time.is_zero()))
}

fn squatters(survey: &Survey, world: &World) -> Vec<ProcessId> {
    let occupants = survey.occupants(world);
    let free = Occupancy::of(world).free_gpus();
    let pids: BTreeSet<u32> = free
        .iter()
        .filter_map(|unit| occupants.get(unit))
        .flatten()
        .copied()
        .collect();
    let ids = survey.processes.iter().map(|process| process.id);
    ids.filter(|id| pids.contains(&id.pid)).collect()
}
