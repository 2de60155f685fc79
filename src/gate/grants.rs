//! Making, extending and ending grants. Each is on disk before it is acknowledged, is in the
//! journal, and is told to its holder.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::{Turn, holders};
use crate::error::{Error, Result};
use crate::gpu;
use crate::host::{journal::OrWarn, terminals};
use crate::policy::config::OnExpiry;
use crate::policy::lending::{self, Request, Wanted};
use crate::policy::records::{Account, Grant, JobKey};
use crate::policy::time::{show_duration, show_time};
use crate::policy::world::World;
use crate::scheduler::{self, Placeholders};
use crate::text::{self, list, printable};

/// `GPUs 0, 2`. One that is missing goes by its stored name.
pub fn gpus_of(grant: &Grant, world: &World) -> String {
    text::gpus(
        grant.gpus.iter().map(|id| world.inventory.resolve(id).map_or_else(|| id.gpu.clone(), |unit| unit.to_string())),
    )
}

/// `until 2031-03-04 17:00 CET (1h30m)`
pub fn term_of(grant: &Grant, world: &World) -> String {
    let left = Duration::from_secs(grant.end.seconds_left(&world.now));
    let end = show_time(grant.end.on_the_wall(&world.now), TimeZone::system());
    format!("until {end} ({})", show_duration(left))
}

fn record(event: &str, grant: &Grant, by: &str, reason: &str, world: &World, what: &str) {
    let gpus =
        grant.gpus.iter().map(|id| id.slice_uuid.as_ref().unwrap_or(&id.gpu).as_str()).collect::<Vec<_>>().join(",");
    let reason = printable(reason);
    let because = if reason.is_empty() { String::new() } else { format!(": {reason}") };
    tracing::info!(
        event, grant = grant.id, by, user = %grant.user, uid = grant.user.uid, gpus, reason, until = %grant.end.utc,
        "{grant} of {} {what}{because}", gpus_of(grant, world)
    );
}

fn placeholders(name: &str) -> Result<&'static dyn Placeholders> {
    scheduler::named(name)
        .and_then(|scheduler| scheduler.placeholders())
        .ok_or_else(|| Error::failed(format!("{name} cannot reserve GPUs")))
}

fn release(job: &JobKey) -> Result<()> {
    placeholders(&job.scheduler)?.cancel(&job.id)
}

pub fn make(request: &Request) -> Result<Grant> {
    gpu::nvml::learn_names(&super::surroundings().inventory);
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
    lending::check_terms(&request, &super::look())?;
    let none = || Error::invalid("GPUs can be reserved only where Slurm runs").fix("leave out --reserve");
    let (name, holder) = scheduler::in_use()
        .find_map(|scheduler| Some((scheduler.name(), scheduler.placeholders()?)))
        .ok_or_else(none)?;
    let job = JobKey::new(name, &holder.start(count, request.length, &request.user.to_string())?);
    request.wanted = Wanted::HeldBy(job.clone());
    make(&request).inspect_err(|_| _ = release(&job).or_warn())
}

pub fn extend(id: u64, by: Duration, who: &Account) -> Result<Grant> {
    let world = super::look();
    let longer = lending::extend(id, by, &world)?;
    if let Some(job) = &longer.placeholder {
        placeholders(&job.scheduler)?.set_time_left(&job.id, longer.end.left(&world.now))?;
    }
    let (grant, world) = Turn::take()?.change_grants(|grants, world| {
        let longer = lending::extend(id, by, world)?;
        grants.grants.iter_mut().filter(|grant| grant.id == id).for_each(|grant| *grant = longer.clone());
        Ok(longer)
    })?;
    let term = term_of(&grant, &world);
    record("extend", &grant, &who.to_string(), &grant.reason, &world, &format!("extended by {who}, {term}"));
    terminals::tell(grant.user.uid, &format!("{who} extended your grant of {} {term}.", gpus_of(&grant, &world)));
    Ok(grant)
}

pub fn revoke(id: u64, who: &Account, reason: &str, reclaim: bool) -> Result<()> {
    if reclaim {
        holders::check_enforcing(&super::look())?;
    }
    let (grant, world) = Turn::take()?.change_grants(|grants, world| {
        let grant = lending::find(id, world)?.clone();
        grants.grants.retain(|other| other.id != id);
        Ok(grant)
    })?;
    let reason = if reason.is_empty() { &grant.reason } else { reason };
    record("revoke", &grant, &who.to_string(), reason, &world, &format!("revoked by {who}"));
    terminals::tell(grant.user.uid, &format!("{who} ended your grant of {}.", gpus_of(&grant, &world)));
    wind_up(&grant, &who.to_string(), reclaim, &world)
}

/// Drops the grants that the kernel no longer honours, and ties the others to both clocks.
/// Each that is returned must be given to [`after_expiry`].
pub fn expire() -> Result<(Vec<Grant>, World)> {
    let (ended, world) = Turn::take()?.change_grants(|grants, world| {
        let ended: Vec<Grant> = grants.grants.extract_if(.., |grant| !world.is_live(grant)).collect();
        grants.correct_ends(&world.now);
        Ok(ended)
    })?;
    for grant in &ended {
        let how =
            if grant.end.left(&world.now).is_zero() { "has expired" } else { "has ended with its placeholder job" };
        record("expire", grant, "gpu-gate", &grant.reason, &world, how);
        terminals::tell(grant.user.uid, &format!("your grant of {} {how}.", gpus_of(grant, &world)));
    }
    Ok((ended, world))
}

/// May take the whole grace period.
pub fn after_expiry(grant: &Grant, world: &World) -> Result<()> {
    let terminate = world.config.on_expiry == OnExpiry::Terminate && holders::check_enforcing(world).is_ok();
    wind_up(grant, "gpu-gate", terminate, world)
}

/// Ends or reports the processes that a grant leaves behind, and then frees its GPUs in the queue.
fn wind_up(grant: &Grant, by: &str, terminate: bool, world: &World) -> Result<()> {
    let left = holders::left_by(&grant.user, &world.inventory.resolve_all(&grant.gpus), world);
    let mut outcome = Ok(());
    if terminate {
        outcome = holders::end(&left, by, &format!("{grant} has ended")).map(drop);
    } else if !left.is_empty() {
        let pids = list(left.iter().map(|holder| holder.process.id.pid));
        tracing::warn!(event = "left", grant = grant.id, user = %grant.user, pids, "{grant} has ended, but pid {pids} still has its GPU open; `gpu-gate reclaim` ends it");
        terminals::tell(grant.user.uid, &format!("pid {pids} still has the GPU open. Please stop it."));
    }
    let still_held = grant.placeholder.as_ref().filter(|job| world.job(job).is_some());
    still_held.map_or(Ok(()), release).and(outcome)
}

/// Cancels every placeholder job, which ends their grants.
pub fn release_placeholders() -> Result<()> {
    let world = super::look();
    world
        .grants
        .iter()
        .filter_map(|grant| grant.placeholder.as_ref())
        .filter(|job| world.job(job).is_some())
        .try_for_each(release)
}
