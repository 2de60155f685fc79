//! Making, extending and ending grants. Each is on disk before it is acknowledged, is in the
//! journal, and is told to its holder.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::{Turn, holders, queue, standing};
use crate::error::{Error, Result};
use crate::gpu;
use crate::host::{journal::OrWarn, terminals};
use crate::policy::config::OnExpiry;
use crate::policy::lending::{self, Request, Wanted};
use crate::policy::records::{Account, Grant};
use crate::policy::time::{show_duration, show_time};
use crate::policy::world::World;
use crate::text::{self, list, printable};

/// `GPUs 0, 2`. One that is missing goes by its stored name.
pub fn gpus_of(grant: &Grant, world: &World) -> String {
    text::gpus(grant.gpus.iter().map(|id| {
        world
            .inventory
            .resolve(id)
            .map_or_else(|| id.gpu.clone(), |unit| unit.to_string())
    }))
}

/// `until 2031-03-04 17:00 CET (1h30m)`
pub fn term_of(grant: &Grant, world: &World) -> String {
    let left = Duration::from_secs(grant.end.seconds_left(&world.now));
    let end = show_time(grant.end.wall_clock_end(&world.now), TimeZone::system());
    format!("until {end} ({})", show_duration(left))
}

fn record(event: &str, grant: &Grant, by: &str, reason: &str, world: &World, what: &str) {
    let gpus = grant
        .gpus
        .iter()
        .map(|id| id.slice_uuid.as_ref().unwrap_or(&id.gpu).as_str())
        .collect::<Vec<_>>()
        .join(",");
    let reason = printable(reason);
    let because = if reason.is_empty() {
        String::new()
    } else {
        format!(": {reason}")
    };
    tracing::info!(
        event, grant = grant.id, by, user = %grant.user, uid = grant.user.uid, gpus, reason, until = %grant.end.utc,
        "{grant} of {} {what}{because}", gpus_of(grant, world)
    );
}

/// An orphan's uid is someone else's.
pub fn tell_holder(grant: &Grant, world: &World, message: &str) {
    if !world.is_orphaned(grant) {
        terminals::tell(grant.user.uid, message);
    }
}

pub fn make(request: &Request) -> Result<Grant> {
    gpu::nvml::learn_names(&super::surroundings().inventory);
    // The user may have the uid of someone who was deleted, or be someone who has come back.
    standing::refresh_user(&request.user.name).or_warn();
    let (grant, world) = Turn::take()?.change_grants(|grants, world| {
        grants.last_id += 1;
        let grant = lending::grant(request, grants.last_id, world)?;
        grants.grants.push(grant.clone());
        Ok(grant)
    })?;
    let term = term_of(&grant, &world);
    record(
        "grant",
        &grant,
        &grant.granted_by.to_string(),
        &grant.reason,
        &world,
        &format!("made by {}, {term}", grant.granted_by),
    );
    terminals::tell(
        grant.user.uid,
        &format!(
            "{} lent you {} {term}. Programs started from now on can use it.",
            grant.granted_by,
            gpus_of(&grant, &world)
        ),
    );
    Ok(grant)
}

/// Has a scheduler hold `count` GPUs, and grants those that it picks.
pub fn reserve(mut request: Request, count: usize) -> Result<Grant> {
    let world = super::look();
    lending::check_terms(&request, &world)?;
    let _reserving = queue::reserving();
    let started = queue::with_controller(&world.config, |_, controller| {
        controller.start_placeholder(count, request.length, &request.user.to_string(), &world)
    });
    let job = started.ok_or_else(|| {
        Error::invalid("GPUs can be reserved only where Slurm runs").fix("leave out --reserve")
    })??;
    request.wanted = Wanted::HeldBy(job.key.clone());
    let made = super::jobs::start(&job).and_then(|()| make(&request));
    if made.is_err() {
        queue::release_unwanted(&world).or_warn();
    }
    made
}

pub fn extend(id: u64, by: Duration, who: &Account) -> Result<Grant> {
    let world = super::look();
    let longer = lending::extend(id, by, &world)?;
    if let Some(job) = world.jobs.iter().find(|job| longer.is_held_by(job)) {
        let left = longer.end.left(&world.now);
        let extended = queue::with_controller(&world.config, |_, controller| {
            controller.set_time_left(job, left)
        });
        extended.ok_or_else(|| {
            Error::failed("Slurm is not running, so the placeholder job cannot be extended")
        })??;
    }
    let (grant, world) = Turn::take()?.change_grants(|grants, world| {
        let longer = lending::extend(id, by, world)?;
        grants
            .grants
            .iter_mut()
            .filter(|grant| grant.id == id)
            .for_each(|grant| *grant = longer.clone());
        Ok(longer)
    })?;
    let term = term_of(&grant, &world);
    record(
        "extend",
        &grant,
        &who.to_string(),
        &grant.reason,
        &world,
        &format!("extended by {who}, {term}"),
    );
    tell_holder(
        &grant,
        &world,
        &format!(
            "{who} extended your grant of {} {term}.",
            gpus_of(&grant, &world)
        ),
    );
    Ok(grant)
}

pub fn revoke(id: u64, who: &Account, reason: &str, reclaim: bool) -> Result<()> {
    if reclaim {
        holders::check_enforcing(&super::look())?;
    }
    let (ended, world) = Turn::take()?.change_grants(|grants, world| {
        let ended = Ended::new(lending::find(id, world)?.clone());
        grants.grants.retain(|other| other.id != id);
        Ok(ended)
    })?;
    let grant = &ended.grant;
    let reason = if reason.is_empty() {
        &grant.reason
    } else {
        reason
    };
    record(
        "revoke",
        grant,
        &who.to_string(),
        reason,
        &world,
        &format!("revoked by {who}"),
    );
    tell_holder(
        grant,
        &world,
        &format!("{who} ended your grant of {}.", gpus_of(grant, &world)),
    );
    wind_up(ended, &who.to_string(), reclaim, &world)
}

/// A grant that is gone from the records. Its placeholder stays queued until this is dropped.
pub struct Ended {
    grant: Grant,
    placeholder: Option<queue::Kept>,
}

impl Ended {
    fn new(grant: Grant) -> Self {
        Self {
            placeholder: grant.placeholder.as_ref().map(queue::Kept::new),
            grant,
        }
    }

    pub fn has_placeholder(&self) -> bool {
        self.placeholder.is_some()
    }
}

/// Drops the grants that the kernel no longer honours, and ties the others to both clocks.
/// Each that is returned must be given to [`after_expiry`].
pub fn expire() -> Result<(Vec<Ended>, World)> {
    let (ended, world) = Turn::take()?.change_grants(|grants, world| {
        let ended: Vec<Ended> = grants
            .grants
            .extract_if(.., |grant| !world.is_live(grant))
            .map(Ended::new)
            .collect();
        grants.rebase_deadlines(&world.now);
        Ok(ended)
    })?;
    for Ended { grant, .. } in &ended {
        let how = if grant.end.left(&world.now).is_zero() {
            "has expired"
        } else {
            "has ended with its placeholder job"
        };
        record("expire", grant, "gpu-gate", &grant.reason, &world, how);
        tell_holder(
            grant,
            &world,
            &format!("your grant of {} {how}.", gpus_of(grant, &world)),
        );
    }
    Ok((ended, world))
}

/// May take the whole grace period.
pub fn after_expiry(ended: Ended, world: &World) -> Result<()> {
    let terminate =
        world.config.on_expiry == OnExpiry::Terminate && holders::check_enforcing(world).is_ok();
    wind_up(ended, "gpu-gate", terminate, world)
}

/// Ends or reports the processes that a grant leaves behind, and then frees its GPUs in the queue.
fn wind_up(
    Ended { grant, placeholder }: Ended,
    by: &str,
    terminate: bool,
    world: &World,
) -> Result<()> {
    let left = holders::left_by(
        &grant.user,
        &world.inventory.resolve_all(&grant.gpus),
        world,
    );
    let mut outcome = Ok(());
    if terminate {
        outcome = holders::end(&left, by, &format!("{grant} has ended")).map(drop);
    } else if !left.is_empty() {
        let pids = list(left.iter().map(|holder| holder.process.id.pid));
        tracing::warn!(event = "left", grant = grant.id, user = %grant.user, pids, "{grant} has ended, but pid {pids} still has its GPU open; `gpu-gate reclaim` ends it");
        tell_holder(
            &grant,
            world,
            &format!("pid {pids} still has the GPU open. Please stop it."),
        );
    }
    if let Some(kept) = placeholder {
        drop(kept);
        let _reserving = queue::reserving();
        // If Slurm does not answer, a later review cancels it.
        queue::release_unwanted(world).or_warn();
    }
    outcome
}
