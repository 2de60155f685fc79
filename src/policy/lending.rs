//! Whether a grant may be made or extended, and which GPUs it gets.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::deadline::Deadline;
use super::drain;
use super::inventory::{GpuId, GpuUnit};
use super::occupancy::Occupancy;
use super::records::{Account, Grant, GroupGrant, JobKey};
use super::select::GpuList;
use super::time::{show_duration, show_seconds};
use super::world::World;
use crate::error::{Error, Kind, Result};
use crate::text::{self, list, printable};

const MAX_GRANTS: usize = 4096;
const MAX_REASON_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Wanted {
    These(GpuList),
    AnyFree(usize),
    /// Those that this placeholder job was given.
    HeldBy(JobKey),
}

/// What the driver showed of a GPU just before a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Unreachable,
    Reachable { has_load: bool, processes: usize },
}

#[derive(Clone, Debug)]
pub struct Request {
    /// For a group, its first member.
    pub user: Account,
    pub group: Option<Group>,
    pub wanted: Wanted,
    pub length: Duration,
    pub by: Account,
    pub reason: String,
    pub force: bool,
    /// Guides the choice among free GPUs. A GPU that is not listed counts as empty.
    pub conditions: Vec<(GpuId, Condition)>,
}

#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    pub other_members: Vec<Account>,
}

impl Request {
    pub fn users(&self) -> impl Iterator<Item = &Account> {
        let others = self.group.iter().flat_map(|group| &group.other_members);
        std::iter::once(&self.user).chain(others)
    }

    /// `alice` or `@class`
    pub fn recipient(&self) -> String {
        match &self.group {
            Some(group) => format!("@{}", printable(&group.name)),
            None => self.user.to_string(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Extension {
    By(Duration),
    /// So that this much time is left.
    To(Duration),
}

pub fn check_reason(reason: &str) -> Result<()> {
    if reason.len() > MAX_REASON_BYTES {
        let message = format!("the reason is longer than {MAX_REASON_BYTES} bytes");
        return Err(Error::new(Kind::LimitExceeded, message).fix("shorten it"));
    }
    Ok(())
}

/// Checks all of a request but its GPUs.
pub fn check_terms(request: &Request, world: &World) -> Result<()> {
    check_reason(&request.reason)?;
    if world.grants.len() + request.users().count() > MAX_GRANTS {
        let message = format!("there would be more than {MAX_GRANTS} grants");
        return Err(
            Error::new(Kind::LimitExceeded, message).fix("revoke some, or use an [[access]] rule")
        );
    }
    if request.length.is_zero() {
        return Err(Error::invalid("a grant must last at least one second"));
    }
    check_length(request.length, world)
}

fn check_length(length: Duration, world: &World) -> Result<()> {
    let limit = world.config.max_duration;
    if length <= limit {
        return Ok(());
    }
    let seconds = length.as_secs().max(limit.as_secs().saturating_add(1));
    let message = format!(
        "{} exceeds the limit of {}",
        show_seconds(seconds),
        show_seconds(limit.as_secs())
    );
    let fix = "ask for less, or raise max_duration under [grants] in the config";
    Err(Error::new(Kind::LimitExceeded, message).fix(fix))
}

/// The grant that `request` makes to its first user, with the id `id`.
pub fn grant(request: &Request, id: u64, world: &World) -> Result<Grant> {
    check_terms(request, world)?;
    let occupancy = Occupancy::of(world);
    let units = choose(request, &occupancy, world)?;
    let placeholder = match &request.wanted {
        Wanted::HeldBy(key) => world.job(key),
        _ => None,
    };
    let mut shares_with = Vec::new();
    if request.force {
        let jobs = units.iter().flat_map(|&unit| occupancy.jobs_on(unit));
        shares_with.extend(jobs.map(|job| job.key.clone()));
    }
    Ok(Grant {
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
        shares_with,
        placeholder: placeholder.map(|job| job.key.clone()),
        placeholder_started: placeholder.map(|job| job.started),
        is_warned: false,
        live_in_boot: None,
        borrowed: None,
        group: request.group.as_ref().map(|group| GroupGrant {
            name: group.name.clone(),
            first_id: id,
        }),
    })
}

fn choose(request: &Request, occupancy: &Occupancy, world: &World) -> Result<Vec<GpuUnit>> {
    let units = match &request.wanted {
        Wanted::These(gpus) => {
            let units = gpus.resolve(&world.inventory)?;
            drain::check_none(&units, world)?;
            if !request.force {
                for &unit in &units {
                    check_free(unit, request, occupancy, world)?;
                }
            }
            units
        }
        Wanted::AnyFree(count) => choose_emptiest(*count, request, occupancy, world)?,
        Wanted::HeldBy(key) => {
            let ids = world.job(key).map(|job| job.gpus.as_slice());
            let units = world.inventory.resolve_all(ids.unwrap_or_default());
            drain::check_picked(&units, world)?;
            units
        }
    };
    if units.is_empty() {
        return Err(Error::invalid("a grant needs at least one GPU"));
    }
    Ok(units)
}

fn choose_emptiest(
    count: usize,
    request: &Request,
    occupancy: &Occupancy,
    world: &World,
) -> Result<Vec<GpuUnit>> {
    let services_gpus = gpus_of_services(world);
    let mut named_by_rules = BTreeSet::new();
    for rule in &world.config.access {
        if rule.gpus.is_specific() {
            named_by_rules.extend(world.access_units(rule).iter().map(|unit| unit.gpu));
        }
    }
    let mut ranked = Vec::new();
    let mut unreachable = Vec::new();
    for unit in occupancy.free_gpus() {
        let mut conditions = request.conditions.iter();
        let found = conditions.find(|(id, _)| world.inventory.resolve(id) == Some(unit));
        let busyness = match found.map(|(_, condition)| *condition) {
            Some(Condition::Unreachable) => {
                unreachable.push(unit);
                continue;
            }
            Some(Condition::Reachable {
                has_load,
                processes,
            }) => (has_load, processes),
            None => (false, 0),
        };
        // Schedulers hand out the first GPUs first, so the last are the least likely to be taken
        // back.
        ranked.push((
            services_gpus.contains(&unit),
            busyness,
            named_by_rules.contains(&unit.gpu),
            Reverse(unit),
        ));
    }
    ranked.sort();
    let mut chosen: Vec<GpuUnit> = ranked.iter().take(count).map(|(.., unit)| unit.0).collect();
    chosen.sort();
    if chosen.len() == count {
        return Ok(chosen);
    }
    let verb = if chosen.len() == 1 { "is" } else { "are" };
    let message = format!(
        "cannot grant {} to {}: {} {verb} free",
        text::count(count, "GPU"),
        request.recipient(),
        chosen.len()
    );
    let mut refusal = Error::new(Kind::GpuBusy, message).fix(format!("free now: {}", list(chosen)));
    if !unreachable.is_empty() {
        refusal = refusal.add_hint(format!(
            "the driver cannot reach {}",
            text::gpus(unreachable)
        ));
    }
    for drain in &world.drains {
        refusal = refusal.add_hint(drain.describe(world));
    }
    Err(refusal)
}

/// The GPUs that a cgroup rule names. A rule for `all` sets none aside.
pub fn gpus_of_services(world: &World) -> Vec<GpuUnit> {
    let rules = world.config.access.iter();
    let specific = rules.filter(|rule| rule.is_for_places() && rule.gpus.is_specific());
    specific
        .flat_map(|rule| world.access_units(rule))
        .map(|unit| GpuUnit::whole(unit.gpu))
        .collect()
}

fn check_free(
    unit: GpuUnit,
    request: &Request,
    occupancy: &Occupancy,
    world: &World,
) -> Result<()> {
    let grant = occupancy.grants_on(unit).next();
    let job = occupancy
        .jobs_on(unit)
        .find(|job| grant.is_none_or(|grant| !grant.is_held_by(job)));
    let holder = match (job, grant) {
        (Some(job), _) => job.to_string(),
        (None, Some(grant)) => grant.shared_name(),
        (None, None) => return Ok(()),
    };
    let fix = match (job, grant.filter(|grant| grant.group.is_none())) {
        (None, Some(orphan)) if world.is_orphaned(orphan) => format!(
            "that account is gone or renamed; free the GPU with `gpu-gate revoke {}`",
            orphan.id
        ),
        (None, Some(own)) if request.group.is_none() && own.user.uid == request.user.uid => {
            format!("lengthen it with `gpu-gate extend {} --by 1h`", own.id)
        }
        _ => format!(
            "free now: {}; or share it with --force",
            list(occupancy.free_gpus())
        ),
    };
    let gpu = world.inventory.describe(unit);
    let recipient = request.recipient();
    let message = format!("cannot grant {gpu} to {recipient}: {holder} holds it");
    Err(Error::new(Kind::GpuBusy, message).fix(fix))
}

pub fn unknown_grant(id: u64) -> Error {
    let message = format!("there is no grant {id}; it may have ended");
    Error::new(Kind::UnknownGrant, message).fix("`gpu-gate grants` lists them")
}

/// Grant `id`, lasting longer. The limit is on the time that is then left.
pub fn extend(id: u64, extension: Extension, world: &World) -> Result<Grant> {
    let grant = world
        .live_grants()
        .find(|grant| grant.answers_to(id))
        .ok_or_else(|| unknown_grant(id))?;
    let left = grant.end.left(&world.now);
    let longer = match extension {
        Extension::By(Duration::ZERO) => {
            return Err(Error::invalid("an extension must last at least one second"));
        }
        Extension::By(more) => left.saturating_add(more),
        Extension::To(wanted) if wanted <= left => {
            let message = format!("{grant} already lasts {} more", show_duration(left));
            return Err(Error::invalid(message).fix("to shorten it, revoke it and grant again"));
        }
        Extension::To(wanted) => wanted,
    };
    if let (Some(_), Some(job)) = (&grant.borrowed, &grant.placeholder) {
        let message = format!(
            "{grant} ends with Slurm job {}, and cannot be extended",
            job.id
        );
        return Err(Error::invalid(message).fix("borrow again"));
    }
    check_length(longer, world).map_err(|error| error.context(format!("cannot extend {grant}")))?;
    let mut borrowed = grant.borrowed.clone();
    if let Some(borrowed) = &mut borrowed {
        borrowed.length += longer - left;
    }
    Ok(Grant {
        borrowed,
        end: Deadline::after(longer, &world.now),
        is_warned: false,
        live_in_boot: None,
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
            "cannot grant GPU 2 (/dev/nvidia0) to alice: Slurm job 41 of bob holds it\n  \
             free now: 0, 1, 3; or share it with --force"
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
    fn a_count_leaves_the_gpu_of_a_users_rule_for_last() {
        let world = world("[[access]]\nusers = 'bob'\ngpus = '3'");
        let request = Request {
            wanted: Wanted::AnyFree(2),
            ..request(ALICE, "0")
        };
        let gpus = grant(&request, 1, &world).unwrap().gpus;
        assert_eq!(list(world.inventory.resolve_all(&gpus)), "1, 2");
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
            extend(1, Extension::By(HOUR), &world)
                .unwrap()
                .end
                .left(&world.now),
            3 * DAY + HOUR
        );
        assert_eq!(
            extend(1, Extension::By(28 * DAY), &world).unwrap_err().kind,
            Kind::LimitExceeded
        );
        assert_eq!(
            extend(2, Extension::By(HOUR), &world).unwrap_err().kind,
            Kind::UnknownGrant
        );
    }

    #[test]
    fn a_refusal_never_rounds_a_length_down_to_the_limit() {
        let length = Duration::from_secs(30 * 86_400 + 600);
        let refusal = grant(
            &Request {
                length,
                ..request(ALICE, "0")
            },
            1,
            &world(""),
        )
        .unwrap_err();
        assert_eq!(refusal.message, "30d10m exceeds the limit of 30d");
    }

    #[test]
    fn two_extensions_to_one_end_do_not_add_up() {
        let mut world = world("");
        lend(&mut world, ALICE, "0");
        world.grants[0] = extend(1, Extension::To(3 * HOUR), &world).unwrap();
        assert_eq!(world.grants[0].end.left(&world.now), 3 * HOUR);
        let second = extend(1, Extension::To(3 * HOUR), &world).unwrap_err();
        assert_eq!(second.message, "grant 1 to alice already lasts 3h more");
    }

    #[test]
    fn a_count_avoids_a_services_gpu_and_a_busy_one_and_never_takes_a_lost_one() {
        let world = world("[[access]]\ncgroups = 'system.slice/a.service'\ngpus = '3'");
        let busy = Condition::Reachable {
            has_load: false,
            processes: 1,
        };
        let ids: Vec<GpuId> = world
            .inventory
            .whole_gpus()
            .map(|gpu| world.inventory.id(gpu))
            .collect();
        let chosen = |count| {
            let request = Request {
                wanted: Wanted::AnyFree(count),
                conditions: vec![
                    (ids[1].clone(), busy),
                    (ids[2].clone(), Condition::Unreachable),
                ],
                ..request(ALICE, "0")
            };
            grant(&request, 1, &world).map(|grant| list(world.inventory.resolve_all(&grant.gpus)))
        };
        assert_eq!(
            [1, 2, 3].map(|count| chosen(count).unwrap()),
            ["0", "0, 1", "0, 1, 3"]
        );
        assert!(
            chosen(4)
                .unwrap_err()
                .to_string()
                .ends_with("the driver cannot reach GPU 2")
        );
    }
}
