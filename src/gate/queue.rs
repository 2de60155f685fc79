//! Keeping the records in step with a scheduler's queue, and cancelling placeholders.
//!
//! No list of owed cancellations is kept, since the queue itself is that list: every placeholder of
//! ours in it that no grant names is cancelled. That holds after a crash, a reboot or an outage alike.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Turn;
use crate::error::Result;
use crate::policy::config::Config;
use crate::policy::records::JobKey;
use crate::policy::world::World;
use crate::scheduler::{self, Controller, Pace, Review};
use crate::store;

/// Held from before a placeholder is asked for until its grant is stored, and while any is cancelled.
static RESERVING: Mutex<()> = Mutex::new(());
/// The placeholders of grants that have ended, but whose processes are still being dealt with.
static WINDING_UP: Mutex<BTreeSet<JobKey>> = Mutex::new(BTreeSet::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn reserving() -> MutexGuard<'static, ()> {
    lock(&RESERVING)
}

/// Keeps a placeholder in the queue after its grant has gone, until this is dropped.
pub(super) struct Kept(JobKey);

impl Kept {
    pub(super) fn new(job: &JobKey) -> Self {
        lock(&WINDING_UP).insert(job.clone());
        Self(job.clone())
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        lock(&WINDING_UP).remove(&self.0);
    }
}

/// Runs `work` on the controller of the scheduler here that has one, with that scheduler's name.
pub(super) fn with_controller<T>(
    config: &Config,
    work: impl FnOnce(&str, &dyn Controller) -> T,
) -> Option<T> {
    let schedulers = scheduler::all(config);
    let scheduler = schedulers
        .iter()
        .find(|scheduler| scheduler.controller().is_some() && scheduler.is_in_use())?;
    Some(work(scheduler.name(), scheduler.controller()?))
}

/// `None` if there is no queue to ask.
pub fn pace(config: &Config) -> Option<Pace> {
    with_controller(config, |_, controller| controller.pace())
}

/// Returns whether all is settled. It is not while a placeholder has yet to be judged, or if a job was
/// found that no hook had reported: it may have ended before its record was written.
pub fn review() -> Result<bool> {
    let world = super::look_closely(crate::gpu::discover)?;
    let reviewed = with_controller(&world.config, |name, controller| {
        // A placeholder that is being made has no grant yet.
        let reserving = RESERVING.try_lock().ok();
        let review = controller.review(&world)?;
        let has_unjudged = reserving.is_none() && !review.placeholders.is_empty();
        let is_settled = !has_unjudged && review.unrecorded.is_empty();
        let cancelled = if reserving.is_some() {
            cancel_unwanted(name, controller, &review)
        } else {
            Ok(())
        };
        drop(reserving);
        apply(review)?;
        cancelled.map(|()| is_settled)
    });
    reviewed.unwrap_or(Ok(true))
}

fn apply(review: Review) -> Result<()> {
    for job in super::jobs::end_unchanged(review.finished)?
        .iter()
        .filter(|job| !job.from_queue)
    {
        tracing::warn!("{job} ended without its end hook; its rule is removed");
    }
    if !review.unrecorded.is_empty() {
        let turn = Turn::take()?;
        review
            .unrecorded
            .iter()
            .try_for_each(store::jobs::save_if_absent)?;
        turn.reconcile()?;
    }
    super::jobs::replace_unchanged(&review.completed)
}

fn cancel_unwanted(scheduler: &str, controller: &dyn Controller, review: &Review) -> Result<()> {
    if review.placeholders.is_empty() {
        return Ok(());
    }
    // In this order, since a placeholder is kept before its grant is removed.
    let mut wanted: BTreeSet<JobKey> = store::GRANTS
        .load()?
        .grants
        .into_iter()
        .filter_map(|grant| grant.placeholder)
        .collect();
    wanted.extend(lock(&WINDING_UP).iter().cloned());
    for (id, name) in &review.placeholders {
        let key = JobKey::new(scheduler, id);
        if !wanted.contains(&key) {
            controller.cancel_placeholder(id, name)?;
            tracing::info!("the placeholder job {id} has no grant, and is cancelled");
            super::jobs::end(&key);
        }
    }
    Ok(())
}

/// Cancels the placeholders that no grant names, now. The caller must hold [`reserving`].
pub(super) fn release_unwanted(world: &World) -> Result<()> {
    let released = with_controller(&world.config, |name, controller| {
        cancel_unwanted(name, controller, &controller.review(world)?)
    });
    released.unwrap_or(Ok(()))
}

/// Cancels every placeholder, which ends their grants.
pub fn release_all(world: &World) -> Result<()> {
    let released = with_controller(&world.config, |_, controller| {
        let placeholders = controller.review(world)?.placeholders;
        placeholders
            .iter()
            .try_for_each(|(id, name)| controller.cancel_placeholder(id, name))
    });
    released.unwrap_or(Ok(()))
}
