//! The transaction: reading the records, deciding, storing the result and writing the maps.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Gate;
use super::gpus::FoundGpus;
use crate::error::{Error, Kind, Result};
use crate::filter::{Attached, Contents};
use crate::host::journal::OrWarn;
use crate::policy::decision::{Command, Decision, decide};
use crate::policy::event::Event;
use crate::policy::records::{Job, JobKey};
use crate::policy::rules::Rules;
use crate::policy::world::{Switch, World};
use crate::store::Lock;

/// Longer than any honest wait, even behind a hundred hooks on a busy host.
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
/// Leaves room in the filter for two paths a job, and for the config's rules.
const MAX_JOBS: usize = 16_000;

/// The lock, and the GPUs that were found before it was taken.
pub(super) struct Transaction<'a> {
    gate: &'a Gate,
    gpus: Result<FoundGpus>,
    /// For the listener, which gets them after the lock is released.
    events: Vec<Event>,
    lock: Option<Lock>,
}

impl Gate {
    /// Changes the records as `command` says, and makes the kernel agree with them.
    pub fn transact(&self, command: Command) -> Result<Decision> {
        self.begin(self.gpus_for(&command), LOCK_TIMEOUT)?
            .commit(command)
    }

    pub(super) fn gpus_for(&self, command: &Command) -> Result<FoundGpus> {
        match command.new_config() {
            Some(config) => self.find_gpus(config, self.last_summary()),
            // If the config cannot be read, the commit says so. The gate may still need the GPUs to
            // shut.
            None => self.find_gpus(&self.settings().unwrap_or_default(), self.last_summary()),
        }
    }

    /// A failure to find the GPUs shows in [`Transaction::commit`], which may still have to shut
    /// the gate.
    pub(super) fn begin(
        &self,
        gpus: Result<FoundGpus>,
        timeout: Duration,
    ) -> Result<Transaction<'_>> {
        if self.store.is_set_up()? {
            // Loading is slow, so it is done before the lock. It is tried again under it.
            let _ = self.kernel.load();
        }
        let lock = Some(self.store.lock(timeout)?);
        Ok(Transaction {
            gate: self,
            gpus,
            events: Vec::new(),
            lock,
        })
    }

    /// A full disk must not stop a job or a revocation. The daemon later appends what the log
    /// lacks.
    pub(super) fn log(&self, events: &[Event]) {
        self.store.append_events(events).or_warn();
    }

    /// Writes the job records that differ between two worlds.
    pub(super) fn save_jobs(&self, before: &World, after: &World) -> Result<()> {
        let old = before.jobs.iter().chain(&before.abandoned_jobs);
        let mut old: BTreeMap<&JobKey, &Job> = old.map(|job| (&job.key, job)).collect();
        for job in &after.jobs {
            match old.remove(&job.key) {
                Some(same) if same == job => {}
                Some(_) => self.store.save_job(job)?,
                None => self.add_job(job)?,
            }
        }
        for key in old.into_keys() {
            self.store.remove_job(key)?;
        }
        Ok(())
    }

    fn add_job(&self, job: &Job) -> Result<()> {
        if job.from_queue {
            return self.store.save_job_if_absent(job);
        }
        if self.store.count_jobs()? >= MAX_JOBS {
            let message = format!("there are {MAX_JOBS} jobs on this host already");
            return Err(Error::new(Kind::LimitExceeded, message)
                .fix("see `gpu-gate jobs`, and end those that are over"));
        }
        self.store.save_job(job)
    }
}

impl Transaction<'_> {
    pub fn commit(&mut self, command: Command) -> Result<Decision> {
        let gate = self.gate;
        // The maps are read before the records. A hook without the lock writes its record before
        // its rule, so no rule is seen here without its record, and none is taken for stale.
        let present = self.read_maps()?;
        let (before, gpus) = self
            .read_world(&command)
            .inspect_err(|_| self.shut_if_open(present.as_ref()))?;

        let is_all_or_nothing = command.is_all_or_nothing();
        let must_outlast_reboot = command.must_outlast_reboot();
        let has_signals_to_send = command.has_signals_to_send();
        let decision = decide(&before, command)?;
        if let Err(error) = self.save(&before, &decision.world, must_outlast_reboot) {
            if is_all_or_nothing {
                self.roll_back(&before, &decision.world).or_warn();
            }
            return Err(error);
        }
        let Some(present) = present else {
            return Ok(decision);
        };

        let reconciled = self.reconcile(&present, &decision);
        if reconciled.is_err() && is_all_or_nothing {
            self.roll_back(&before, &decision.world).or_warn();
        } else {
            gate.log(&decision.events);
            self.events.extend_from_slice(&decision.events);
        }
        match reconciled {
            Ok(()) => _ = gate.save_summary(&decision.world, gpus).or_warn(),
            // The signals are on record as sent, so the caller must still get to send them.
            Err(error) if has_signals_to_send => tracing::warn!("{error}"),
            Err(error) => return Err(error),
        }
        Ok(decision)
    }

    /// Queues events for the listener that did not come from [`Transaction::commit`].
    pub fn announce(&mut self, events: Vec<Event>) {
        self.events.extend(events);
    }

    /// `None` before setup, when the kernel is left alone.
    fn read_maps(&self) -> Result<Option<Contents>> {
        if !self.gate.store.is_set_up()? {
            return Ok(None);
        }
        self.gate.kernel.load()?;
        self.gate.kernel.read().map(Some)
    }

    fn read_world(&self, command: &Command) -> Result<(World, FoundGpus)> {
        let mut world = self.gate.load_records(command.new_config())?;
        let gpus = self.gate.latest_gpus(self.gpus.clone()?, &world.config)?;
        world.inventory = gpus.inventory.clone();
        Ok((world, gpus))
    }

    fn save(&self, before: &World, after: &World, must_outlast_reboot: bool) -> Result<()> {
        let store = &self.gate.store;
        if after.resolved != before.resolved {
            store.resolved_config().save_anywhere(&after.resolved)?;
        }
        if after.grants != before.grants
            || after.cleanups != before.cleanups
            || after.hours != before.hours
            || after.drains != before.drains
        {
            if must_outlast_reboot {
                store.grants().save(&after.grants_to_store())?;
            } else {
                store.grants().save_anywhere(&after.grants_to_store())?;
            }
        }
        if after.containers != before.containers {
            store.containers().save_anywhere(&after.containers)?;
        }
        self.gate.save_jobs(before, after)?;
        // Last, so that a waiter leaves the list only once their grant or job is stored.
        if after.waiting != before.waiting {
            store.waiting_list().overwrite(&after.waiting)?;
        }
        Ok(())
    }

    fn reconcile(&self, present: &Contents, decision: &Decision) -> Result<()> {
        let kernel = &self.gate.kernel;
        let written = kernel.write(present, &decision.rules);
        // A pause does not wait long for the lock, so it may have come since the world was read.
        let was_paused = decision.world.switch == Switch::Paused;
        if self.gate.store.is_paused().or_warn().unwrap_or(was_paused) {
            kernel.detach()?;
        } else if written.is_ok() {
            kernel.attach()?;
        } else if kernel.attached() == Attached::Nothing {
            kernel.write_defaults(present, &decision.rules).or_warn();
            kernel.attach()?;
        }
        written
    }

    fn roll_back(&mut self, before: &World, after: &World) -> Result<()> {
        self.save(after, before, false)?;
        self.commit(Command::Sync).map(drop)
    }

    /// After a failed read, rules that are in force stay as they are. But a gate that should be
    /// shut, as at boot, is shut all the same: with the rules that it had, or else with those that
    /// can be read.
    fn shut_if_open(&self, present: Option<&Contents>) {
        let gate = self.gate;
        let Some(present) = present else { return };
        if gate.store.switch() != Ok(Switch::On) || gate.kernel.attached() != Attached::Nothing {
            return;
        }
        if present.is_blank() {
            let inventory = self
                .gpus
                .clone()
                .map(|gpus| gpus.inventory)
                .unwrap_or_default();
            if let Some(world) = gate.readable_records().or_warn() {
                let rules = Rules::of(&World { inventory, ..world });
                if gate.kernel.write(present, &rules).or_warn().is_none() {
                    gate.kernel.write_defaults(present, &rules).or_warn();
                }
            }
        }
        gate.kernel.attach().or_warn();
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        drop(self.lock.take());
        if !self.events.is_empty() {
            (self.gate.listener)(&self.events);
        }
    }
}
