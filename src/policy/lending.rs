//! Whether a grant may be made or extended, and which GPUs it gets.

use std::time::Duration;

use super::inventory::GpuUnit;
use super::occupancy::Occupancy;
use super::records::{Account, Deadline, Grant, JobKey};
use super::rules::Rules;
use super::select::GpuList;
use super::time::show_duration;
use super::world::World;
use crate::error::{Error, Kind, Result};
use crate::text::list;

const MAX_GRANTS: usize = 4096;
const MAX_REASON_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Wanted {
    These(GpuList),
    AnyFree(usize),
    /// Those that this placeholder job was given.
    HeldBy(JobKey),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub user: Account,
    pub wanted: Wanted,
    pub length: Duration,
    pub by: Account,
    pub reason: String,
    pub force: bool,
}

/// Checks all of a request but its GPUs.
pub fn check_terms(request: &Request, world: &World) -> Result<()> {
    let over = |message: String| Error::new(Kind::LimitExceeded, message);
    if request.reason.len() > MAX_REASON_BYTES {
        return Err(over(format!(
            "the reason is longer than {MAX_REASON_BYTES} bytes"
        ))
        .fix("shorten it"));
    }
    if world.grants.len() >= MAX_GRANTS {
        return Err(over(format!("there are {MAX_GRANTS} grants already"))
            .fix("revoke some, or use an [[access]] rule"));
    }
    if request.length.is_zero() {
        return Err(Error::invalid("a grant must last at least one second"));
    }
    check_length(request.length, world)
}

fn check_length(length: Duration, world: &World) -> Result<()> {
    let limit = world.config.max_duration;
    if length > limit {
        let message = format!(
            "{} exceeds the limit of {}",
            show_duration(length),
            show_duration(limit)
        );
        let fix = "ask for less, or raise max_duration under [grants] in the config";
        return Err(Error::new(Kind::LimitExceeded, message).fix(fix));
    }
    Ok(())
}

/// The grant that `request` makes, with the id `id`.
pub fn grant(request: &Request, id: u64, world: &World) -> Result<Grant> {
    check_terms(request, world)?;
    let units = choose(request, world)?;
    let placeholder = match &request.wanted {
        Wanted::HeldBy(job) => Some(job.clone()),
        _ => None,
    };
    let occupancy = Occupancy::of(world);
    let sharing = units
        .iter()
        .flat_map(|&unit| occupancy.jobs_on(unit))
        .map(|job| job.key.clone());
    let grant = Grant {
        id,
        user: request.user.clone(),
        gpus: units
            .iter()
            .map(|&unit| world.inventory.id_with_slice_uuid(unit))
            .collect(),
        end: Deadline::after(request.length, &world.now),
        granted_by: request.by.clone(),
        granted_at: world.now.utc,
        reason: request.reason.clone(),
        shares_with: sharing.filter(|_| request.force).collect(),
        placeholder_started: placeholder
            .as_ref()
            .and_then(|key| world.job(key))
            .map(|job| job.started),
        placeholder,
    };
    let mut after = world.clone();
    after.grants.push(grant.clone());
    Rules::of(&after).check_size()?;
    Ok(grant)
}

fn choose(request: &Request, world: &World) -> Result<Vec<GpuUnit>> {
    let occupancy = Occupancy::of(world);
    let units = match &request.wanted {
        Wanted::These(gpus) => {
            let units = gpus.resolve(&world.inventory)?;
            units
                .iter()
                .filter(|_| !request.force)
                .try_for_each(|&unit| check_free(unit, &request.user, world))?;
            units
        }
        Wanted::AnyFree(count) => {
            // Schedulers hand out the first GPUs first, so the last are the least likely to be taken back.
            let mut free = occupancy.free_gpus();
            let Some(spare) = free.len().checked_sub(*count) else {
                let message = format!(
                    "cannot grant {count} GPUs to {}: {} are free",
                    request.user,
                    free.len()
                );
                return Err(
                    Error::new(Kind::GpuBusy, message).fix(format!("free now: {}", list(free)))
                );
            };
            free.split_off(spare)
        }
        Wanted::HeldBy(key) => world
            .job(key)
            .map(|job| world.inventory.resolve_all(&job.gpus))
            .unwrap_or_default(),
    };
    if units.is_empty() {
        return Err(Error::invalid("a grant needs at least one GPU"));
    }
    Ok(units)
}

fn check_free(unit: GpuUnit, user: &Account, world: &World) -> Result<()> {
    let occupancy = Occupancy::of(world);
    let grant = occupancy.grants_on(unit).next();
    let job = occupancy
        .jobs_on(unit)
        .find(|job| grant.is_none_or(|grant| !grant.is_held_by(job)));
    let Some(holder) = job
        .map(ToString::to_string)
        .or(grant.map(ToString::to_string))
    else {
        return Ok(());
    };
    let fix = match grant {
        Some(orphan) if job.is_none() && world.is_orphaned(orphan) => {
            format!(
                "that account is gone or renamed; free the GPU with `gpu-gate revoke {}`",
                orphan.id
            )
        }
        Some(own) if job.is_none() && own.user.uid == user.uid => {
            format!("lengthen it with `gpu-gate extend {} --by 1h`", own.id)
        }
        _ => format!(
            "free now: {}; or share it with --force",
            list(occupancy.free_gpus())
        ),
    };
    let message = format!(
        "cannot grant {} to {user}: {holder} holds it",
        world.inventory.describe(unit)
    );
    Err(Error::new(Kind::GpuBusy, message).fix(fix))
}

pub fn find(id: u64, world: &World) -> Result<&Grant> {
    world
        .live_grants()
        .find(|grant| grant.id == id)
        .ok_or_else(|| {
            Error::new(
                Kind::UnknownGrant,
                format!("there is no grant {id}; it may have ended"),
            )
            .fix("`gpu-gate grants` lists them")
        })
}

/// Grant `id`, lasting `by` longer. The limit is on the time that is then left.
pub fn extend(id: u64, by: Duration, world: &World) -> Result<Grant> {
    let grant = find(id, world)?;
    if by.is_zero() {
        return Err(Error::invalid("an extension must last at least one second"));
    }
    let left = grant.end.left(&world.now).saturating_add(by);
    check_length(left, world).map_err(|error| error.context(format!("cannot extend {grant}")))?;
    Ok(Grant {
        end: Deadline::after(left, &world.now),
        ..grant.clone()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    #[test]
    fn a_held_gpu_is_refused_with_its_holder_and_the_free_ones() {
        let mut world = world("");
        start(&mut world, "41", BOB, "2");
        let refusal = grant(&request(ALICE, "1-2"), 1, &world).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "cannot grant GPU 2 (/dev/nvidia0) to alice: Slurm job 41 of bob holds it\n  free now: 0, 1, 3; or share it with --force"
        );
        lend(&mut world, BOB, "MIG-a");
        assert!(
            grant(&request(ALICE, "3"), 2, &world)
                .unwrap_err()
                .message
                .contains("grant 1 to bob")
        );
        assert!(grant(&request(ALICE, "MIG-b"), 2, &world).is_ok());
    }

    #[test]
    fn a_count_takes_the_last_free_gpus() {
        let mut world = world("");
        start(&mut world, "41", BOB, "2");
        let any = |count| {
            grant(
                &Request {
                    wanted: Wanted::AnyFree(count),
                    ..request(ALICE, "0")
                },
                1,
                &world,
            )
        };
        assert_eq!(
            list(world.inventory.resolve_all(&any(2).unwrap().gpus)),
            "1, 3"
        );
        assert_eq!(any(4).unwrap_err().kind, Kind::GpuBusy);
        assert_eq!(any(0).unwrap_err().kind, Kind::InvalidArgument);
    }

    #[test]
    fn one_limit_governs_grants_and_extensions() {
        const DAY: Duration = Duration::from_secs(86_400);
        let mut world = world("");
        let lasting = |length, world: &World| {
            grant(
                &Request {
                    length,
                    ..request(ALICE, "0")
                },
                1,
                world,
            )
        };
        assert!(lasting(30 * DAY, &world).is_ok());
        assert_eq!(
            lasting(31 * DAY, &world).unwrap_err().message,
            "31d exceeds the limit of 30d"
        );
        assert_eq!(
            lasting(Duration::MAX, &world).unwrap_err().kind,
            Kind::LimitExceeded
        );
        world.grants.push(lasting(3 * DAY, &world).unwrap());
        assert_eq!(
            extend(1, HOUR, &world).unwrap().end.left(&world.now),
            3 * DAY + HOUR
        );
        assert_eq!(
            extend(1, 28 * DAY, &world).unwrap_err().kind,
            Kind::LimitExceeded
        );
        assert_eq!(
            extend(2, HOUR, &world).unwrap_err().kind,
            Kind::UnknownGrant
        );
    }
}
