//! Keeping the records in step with a scheduler's queue, and cancelling placeholder jobs.
//!
//! Every placeholder of ours in the queue that no grant or unfinished cleanup needs is cancelled.
//! That also covers one whose grant was never stored, as after a crash.

use std::collections::BTreeSet;
use std::sync::MutexGuard;

use super::Gate;
use crate::error::Result;
use crate::host::journal::OrWarn;
use crate::policy::cleanup::Step;
use crate::policy::config::Config;
use crate::policy::decision::{Command, JobReview};
use crate::policy::records::{Job, JobKey};
use crate::policy::world::World;
use crate::scheduler::{Controller, Pace, Scheduler};

/// A scheduler that is in use here and has a controller.
pub(super) struct Queue(Box<dyn Scheduler>);

impl Queue {
    pub fn controller(&self) -> &dyn Controller {
        self.0
            .controller()
            .expect("only a scheduler with a controller is made a Queue")
    }
}

/// Proof that no placeholder is being made.
type Reserving<'a> = MutexGuard<'a, ()>;

impl Gate {
    pub(super) fn queue(&self, config: &Config) -> Option<Queue> {
        let mut schedulers = self.machine.schedulers(config).into_iter();
        schedulers
            .find(|scheduler| scheduler.controller().is_some() && scheduler.is_in_use())
            .map(Queue)
    }

    /// `None` if there is no queue to ask.
    pub fn queue_pace(&self, config: &Config) -> Option<Pace> {
        Some(self.queue(config)?.controller().pace())
    }

    /// Returns whether all is settled. It is not while a placeholder has yet to be judged, or if a
    /// job was found that no hook had reported: it may have ended before its record was written.
    pub fn review_queue(&self) -> Result<bool> {
        let Some(queue) = self.queue(&self.settings()?) else {
            self.forget_placeholders_of_removed_scheduler()?;
            return Ok(true);
        };
        let world = self.world()?;
        // A placeholder that is being made has no grant yet.
        let reserving = self.reserving.try_lock().ok();
        let review = queue.controller().review(&world)?;
        let is_settled =
            review.unrecorded.is_empty() && (reserving.is_some() || review.placeholders.is_empty());
        let cancelled = match reserving {
            Some(reserving) => self.cancel_among(&review.placeholders, &queue, &reserving),
            None => Ok(()),
        };
        self.apply_review(JobReview {
            finished: review.finished,
            unrecorded: review.unrecorded,
            completed: review.completed,
        })?;
        cancelled?;
        Ok(is_settled)
    }

    /// Drops the records of jobs whose end hook never ran, for the schedulers that have no queue to
    /// review.
    pub fn drop_finished_jobs(&self) -> Result<()> {
        let jobs = self.store.jobs()?;
        let mut review = JobReview::default();
        for scheduler in self.machine.schedulers(&self.settings()?) {
            let own: Vec<Job> = jobs
                .iter()
                .filter(|job| job.key.scheduler == scheduler.name())
                .cloned()
                .collect();
            if !own.is_empty() {
                review
                    .finished
                    .extend(scheduler.finished(own).or_warn().unwrap_or_default());
            }
        }
        self.apply_review(review)
    }

    /// Records jobs that began before the hooks were in place.
    pub fn adopt_jobs(&self, unrecorded: Vec<Job>) -> Result<()> {
        self.apply_review(JobReview {
            unrecorded,
            ..JobReview::default()
        })
    }

    fn apply_review(&self, mut review: JobReview) -> Result<()> {
        review.finished.retain(|job| !job.is_manual);
        if review.finished.is_empty() && review.unrecorded.is_empty() && review.completed.is_empty()
        {
            return Ok(());
        }
        self.transact(Command::ReviewJobs(review)).map(drop)
    }

    pub(super) fn cancel_unwanted_placeholders(
        &self,
        world: &World,
        reserving: &Reserving,
    ) -> Result<()> {
        let Some(queue) = self.queue(&world.config) else {
            return Ok(());
        };
        self.cancel_among(
            &queue.controller().review(world)?.placeholders,
            &queue,
            reserving,
        )
    }

    /// `placeholders` has the id and the name of each that is queued.
    fn cancel_among(
        &self,
        placeholders: &[(String, String)],
        queue: &Queue,
        _: &Reserving,
    ) -> Result<()> {
        // A damaged file is an error here, since it cannot show that a placeholder is unwanted.
        let stored = match placeholders {
            [] => self.store.grants().load_if_valid()?.unwrap_or_default(),
            _ => self.store.grants().load()?,
        };
        let (owed, unfinished): (Vec<_>, Vec<_>) = stored
            .cleanups
            .iter()
            .partition(|cleanup| cleanup.step == Step::CancelPlaceholder);
        let mut wanted: BTreeSet<&JobKey> = stored
            .grants
            .iter()
            .filter_map(|grant| grant.placeholder.as_ref())
            .collect();
        wanted.extend(
            unfinished
                .iter()
                .filter_map(|cleanup| cleanup.placeholder()),
        );
        for (id, name) in placeholders {
            let key = JobKey::new(queue.0.name(), id);
            if !wanted.contains(&key) {
                queue.controller().cancel_placeholder(id, name)?;
                tracing::info!("the placeholder job {id} has no grant, and is cancelled");
                self.end_job(&key);
            }
        }
        // One job that cannot be cancelled must not keep the others in the queue.
        let mut outcome = Ok(());
        let mut gone = Vec::new();
        for cleanup in owed {
            if let Some(grant) = &cleanup.grant
                && let (Some(_), Some(job)) = (&grant.borrowed, &grant.placeholder)
                && let Err(error) = queue
                    .controller()
                    .cancel_borrowers_job(&job.id, grant.user.uid)
            {
                outcome = Err(error);
            } else {
                gone.push(cleanup.id);
            }
        }
        if !gone.is_empty() {
            self.transact(Command::PlaceholdersGone(gone))?;
        }
        outcome
    }

    fn forget_placeholders_of_removed_scheduler(&self) -> Result<()> {
        let mut owed = self
            .store
            .grants()
            .load_if_valid()?
            .unwrap_or_default()
            .cleanups;
        owed.retain(|cleanup| cleanup.step == Step::CancelPlaceholder);
        if !owed.is_empty() {
            self.transact(Command::PlaceholdersGone(
                owed.iter().map(|cleanup| cleanup.id).collect(),
            ))?;
        }
        Ok(())
    }

    /// Cancels every placeholder, which ends their grants.
    pub fn cancel_all_placeholders(&self, world: &World) -> Result<()> {
        let Some(queue) = self.queue(&world.config) else {
            return Ok(());
        };
        for (id, name) in queue.controller().review(world)?.placeholders {
            queue.controller().cancel_placeholder(&id, &name)?;
        }
        Ok(())
    }
}
