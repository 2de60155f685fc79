//! Borrowing GPUs that Slurm manages. The user's own job waits in Slurm's queue, and a grant is
//! then tied to it.

use std::time::Duration;

use super::limits::{Limits, check_size, no_rule};
use super::pool::{Pool, SLURM};
use super::round::{check_request, take_ticket};
use super::{Kind, Waiter, start};
use crate::error::{self, Error, Result};
use crate::policy::config::BorrowRule;
use crate::policy::drain;
use crate::policy::event::What;
use crate::policy::records::{Grant, JobKey};
use crate::policy::world::World;
use crate::text::{count, printable};

fn rules_for<'a>(waiter: &Waiter, world: &'a World) -> impl Iterator<Item = &'a BorrowRule> {
    let rules = world.borrow_rules_of(waiter.user.uid);
    rules.filter(|rule| {
        waiter.gpus.is_empty() && Pool::of(rule, world).in_slurm.len() >= waiter.count
    })
}

pub fn has_enough_for(waiter: &Waiter, world: &World) -> bool {
    rules_for(waiter, world).next().is_some()
}

/// For how long the request may ask Slurm.
pub fn length_for(waiter: &Waiter, world: &World) -> Result<Duration> {
    let limits = Limits::of(world);
    let mut refusal = None;
    for rule in rules_for(waiter, world) {
        let judged = match waiter.kind {
            Kind::Borrow => limits
                .judge(waiter, rule, 0)
                .map_err(|objection| objection.error),
            // It is a job like any other, and Slurm counts those.
            Kind::Run => check_size(waiter, rule),
        };
        match judged {
            Ok(length) => return Ok(length),
            Err(error) => {
                refusal.get_or_insert(error);
            }
        }
    }
    if let Some(refusal) = refusal {
        return Err(refusal);
    }
    if world.borrow_rules_of(waiter.user.uid).next().is_none() {
        return Err(no_rule(&waiter.user, world));
    }
    let wanted = count(waiter.count, "GPU");
    let message = format!("you cannot have {wanted} from Slurm on this host");
    Err(Error::invalid(message).fix("leave out --partition and --account"))
}

/// Gives the GPUs of the user's own job to all their processes.
pub fn tie(world: &mut World, mut waiter: Waiter, job_id: &str) -> Result<What> {
    check_request(&waiter)?;
    waiter.ticket = take_ticket(world);
    let length = length_for(&waiter, world)?;
    // A job that was only found in the queue has had no Prolog, and so would get no Epilog.
    let job = world.job(&JobKey::new(SLURM, job_id));
    let Some(job) = job.filter(|job| job.user.uid == waiter.user.uid && !job.from_queue) else {
        let message = format!(
            "Slurm job {} is not one of yours that has run a step on this host",
            printable(job_id)
        );
        return Err(Error::new(error::Kind::NotAuthorized, message));
    };
    if let Some(other) = world.grants.iter().find(|grant| grant.is_held_by(job)) {
        return Err(Error::invalid(format!(
            "{other} is tied to that job already"
        )));
    }
    let units = world.inventory.resolve_all(&job.gpus);
    let Some(units) = units.get(..waiter.count) else {
        return Err(Error::invalid(format!(
            "{job} has {} here",
            count(units.len(), "GPU")
        )));
    };
    drain::check_picked(units, world)?;
    let grant = Grant {
        placeholder: Some(job.key.clone()),
        placeholder_started: Some(job.started),
        ..start::grant_for(&waiter, units, length, world)
    };
    Ok(start::add_grant(grant, world))
}
