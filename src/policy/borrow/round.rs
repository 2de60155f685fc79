//! One decision about everything that is borrowed: ends, newcomers, and who is served next.

use std::collections::BTreeSet;
use std::time::Duration;

use super::idle::{self, Spell};
use super::limits::Limits;
use super::serve::{Service, Turn, serve};
use super::{Hold, Kind, Survey, Waiter, leftovers, run_key, slurm, start};
use crate::error::{self, Error, Result};
use crate::policy::cleanup::{self, Step};
use crate::policy::deadline::Deadline;
use crate::policy::drain;
use crate::policy::event::{JobEndCause, LoggedJob, WaitEnd, What};
use crate::policy::expiry::WARN_BEFORE;
use crate::policy::inventory::GpuUnit;
use crate::policy::lending::check_reason;
use crate::policy::occupancy::Occupancy;
use crate::policy::processes::check_enforcing;
use crate::policy::records::{Account, Grant, Job};
use crate::policy::world::World;
use crate::text::{self, count};

pub const MAX_WAITERS: usize = 2048;
pub const MAX_WAITERS_PER_USER: usize = 256;

#[derive(Default)]
pub struct Round {
    /// The tickets of the runs whose last process had ended before the survey.
    pub finished_runs: BTreeSet<u64>,
    /// The tickets of the waiters who have gone or given up.
    pub gone: BTreeSet<u64>,
    pub newcomer: Option<Newcomer>,
    pub survey: Option<Survey>,
    pub idle: Vec<Spell>,
}

#[derive(Clone)]
pub struct Newcomer {
    /// It has no ticket yet.
    pub waiter: Waiter,
    pub may_wait: bool,
    /// Whether it has named a partition or an account.
    pub is_for_slurm: bool,
}

/// A newcomer gets the list's last ticket. If afterwards nothing has that ticket, it is to ask
/// Slurm.
pub fn play(world: &mut World, round: Round) -> Result<Vec<What>> {
    let mut events = finish_runs(world, &round);
    events.extend(warn_runs(world));
    events.extend(drop_waiters(world, &round.gone));
    if let Some(newcomer) = &round.newcomer {
        enlist(world, newcomer)?;
    }
    let service = serve(world, round.survey.as_ref());
    let waiters = std::mem::take(&mut world.waiting.waiters);
    let mut is_sent_to_slurm = false;
    // Nobody loses their place to a reload of the driver.
    let knows_every_gpu =
        !world.inventory.gpus.is_empty() && world.inventory.unidentified.is_empty();
    for (waiter, turn) in waiters.into_iter().zip(&service.turns) {
        let newcomer = if waiter.ticket == world.waiting.last_ticket {
            round.newcomer.as_ref()
        } else {
            None
        };
        match (turn, newcomer) {
            (Turn::Starts { units, length }, _) => {
                events.extend(start::start(&waiter, units, *length, world)?);
                if newcomer.is_none() {
                    events.push(What::StopWaiting {
                        waiter,
                        cause: WaitEnd::Served,
                    });
                }
            }
            (_, Some(newcomer)) => {
                if must_wait_here(newcomer, turn, world)? {
                    events.push(What::Wait {
                        waiter: waiter.clone(),
                    });
                    world.waiting.waiters.push(waiter);
                } else {
                    is_sent_to_slurm = true;
                }
            }
            (Turn::Objected(objection), None) if !objection.is_for_now && knows_every_gpu => {
                events.push(What::StopWaiting {
                    waiter,
                    cause: WaitEnd::Refused,
                });
            }
            _ => world.waiting.waiters.push(waiter),
        }
    }
    // `service` counted the newcomer as waiting here. If it has gone to Slurm, no process may be
    // ended for its sake.
    if !is_sent_to_slurm {
        end_leftovers(world, &service);
        events.extend(idle::act(world, &round.idle, &service.wanted_by));
    }
    Ok(events)
}

fn finish_runs(world: &mut World, round: &Round) -> Vec<What> {
    let is_finished = |job: &mut Job| {
        job.run
            .as_ref()
            .is_some_and(|run| round.finished_runs.contains(&run.ticket))
    };
    let finished: Vec<Job> = world.jobs.extract_if(.., is_finished).collect();
    let mut events = Vec::new();
    for job in finished {
        // A process can leave the scope, and take its open GPUs along.
        if let (Some(run), Some(survey)) = (&job.run, &round.survey) {
            let grant = start::as_grant(&job, run, world);
            if let Some(step) = cleanup::linger(&grant, &survey.processes, world) {
                cleanup::add(world, Some(grant), "gpu-gate", step, Duration::ZERO);
            }
        }
        events.push(What::JobEnd {
            job: LoggedJob::of(&job, &world.inventory),
            cause: JobEndCause::Ended,
        });
    }
    events
}

/// `None` for a job that is no run, or whose owner has been warned.
pub fn time_to_warning(job: &Job, world: &World) -> Option<Duration> {
    let run = job.run.as_ref().filter(|run| !run.is_warned)?;
    let length = run.end.since_boot.saturating_sub(job.started);
    Some(
        run.end
            .left(&world.now)
            .saturating_sub(WARN_BEFORE.min(length / 2)),
    )
}

fn warn_runs(world: &mut World) -> Vec<What> {
    let mut events = Vec::new();
    for at in 0..world.jobs.len() {
        if time_to_warning(&world.jobs[at], world) != Some(Duration::ZERO) {
            continue;
        }
        let job = LoggedJob::of(&world.jobs[at], &world.inventory);
        if let Some(run) = &mut world.jobs[at].run {
            run.is_warned = true;
            events.push(What::RunEndsSoon {
                job,
                end: run.end.clone(),
            });
        }
    }
    events
}

fn drop_waiters(world: &mut World, gone: &BTreeSet<u64>) -> Vec<What> {
    let served: BTreeSet<_> = Hold::all(world)
        .map(|hold| (hold.ticket(), hold.requester().process))
        .collect();
    let mut events = Vec::new();
    for waiter in std::mem::take(&mut world.waiting.waiters) {
        // A crash can come between storing a hold and storing the list.
        if served.contains(&(waiter.ticket, waiter.requester.process)) {
            events.push(What::StopWaiting {
                waiter,
                cause: WaitEnd::Served,
            });
        } else if gone.contains(&waiter.ticket) {
            events.push(What::StopWaiting {
                waiter,
                cause: WaitEnd::Left,
            });
        } else {
            world.waiting.waiters.push(waiter);
        }
    }
    events
}

pub fn check_request(waiter: &Waiter) -> Result<()> {
    check_reason(&waiter.reason)?;
    if waiter.count == 0 {
        return Err(Error::invalid("ask for at least one GPU"));
    }
    if waiter.length == Some(Duration::ZERO) {
        return Err(Error::invalid("ask for at least one second"));
    }
    Ok(())
}

pub fn take_ticket(world: &mut World) -> u64 {
    let in_use = Hold::all(world).map(Hold::ticket);
    let mut ticket = in_use.fold(world.waiting.last_ticket, u64::max) + 1;
    // `job start` can make a record of any name.
    while world.job(&run_key(ticket)).is_some() {
        ticket += 1;
    }
    world.waiting.last_ticket = ticket;
    ticket
}

fn enlist(world: &mut World, newcomer: &Newcomer) -> Result<()> {
    check_request(&newcomer.waiter)?;
    let ticket = take_ticket(world);
    if newcomer.is_for_slurm {
        slurm::length_for(&newcomer.waiter, world)?;
        return Ok(());
    }
    world.waiting.waiters.push(Waiter {
        ticket,
        ..newcomer.waiter.clone()
    });
    Ok(())
}

/// For a newcomer who cannot start. False if it is to ask Slurm.
fn must_wait_here(newcomer: &Newcomer, turn: &Turn, world: &World) -> Result<bool> {
    let waiter = &newcomer.waiter;
    if slurm::has_enough_for(waiter, world) {
        slurm::length_for(waiter, world)?;
        return Ok(false);
    }
    match turn {
        // A batch of runs takes turns with itself. Two borrows in a row would only dodge a limit.
        Turn::Objected(objection)
            if objection.is_for_now && waiter.kind == Kind::Run && newcomer.may_wait => {}
        Turn::Objected(objection) => return Err(objection.error.clone()),
        Turn::Waits { eligible, .. } if !newcomer.may_wait => {
            let which = if waiter.gpus.is_empty() {
                count(waiter.count, "GPU")
            } else {
                text::gpus(eligible)
            };
            let message = format!("{which} cannot be had at once");
            let fix = "`gpu-gate status` shows who holds what; without --no-wait you join the \
                       waiting list";
            return Err(Error::new(error::Kind::GpuBusy, message).fix(fix));
        }
        Turn::Waits { eligible, .. } if waiter.kind == Kind::Borrow => {
            check_waiting_borrow(waiter, eligible, world)?;
        }
        _ => {}
    }
    check_room(&waiter.user, &world.waiting.waiters)?;
    Ok(true)
}

/// Borrows that queue up behind each other would be one grant with no `max_duration`.
fn check_waiting_borrow(waiter: &Waiter, eligible: &[GpuUnit], world: &World) -> Result<()> {
    let uid = waiter.user.uid;
    let mut others = world.waiting.waiters.iter();
    if others.any(|other| other.user.uid == uid && other.kind == Kind::Borrow) {
        return Err(Error::new(
            error::Kind::LimitExceeded,
            "you are waiting to borrow already",
        )
        .fix("`gpu-gate queue` shows your place; to ask for more, leave it and ask again"));
    }
    let (own, rest): (Vec<GpuUnit>, Vec<GpuUnit>) = eligible.iter().partition(|unit| {
        Hold::all(world).any(|hold| {
            hold.user().uid == uid && hold.is_current(world) && hold.units(world).contains(unit)
        })
    });
    if rest.len() < waiter.count {
        let message = format!("that would wait for {}, which you hold", text::gpus(&own));
        return Err(Error::new(error::Kind::LimitExceeded, message)
            .fix("`gpu-gate extend` makes a grant longer, and `gpu-gate release` gives it back"));
    }
    Ok(())
}

fn check_room(user: &Account, waiters: &[Waiter]) -> Result<()> {
    let own = waiters
        .iter()
        .filter(|waiter| waiter.user.uid == user.uid)
        .count();
    let message = if own >= MAX_WAITERS_PER_USER {
        format!("you have {own} requests waiting, which is the most that anyone may")
    } else if waiters.len() >= MAX_WAITERS {
        format!("the waiting list is full, with {MAX_WAITERS} requests")
    } else {
        return Ok(());
    };
    Err(Error::new(error::Kind::LimitExceeded, message).fix("try again when some have started"))
}

/// Starts ending the leftover processes that are in a waiter's way, or on a GPU that is someone
/// else's by now.
fn end_leftovers(world: &mut World, service: &Service) {
    let occupancy = Occupancy::of(world);
    let mut to_end = service.to_end.clone();
    for left in leftovers::all(world) {
        let uid = left.grant.user.uid;
        let is_anothers = |&unit| {
            occupancy.jobs_on(unit).any(|job| job.user.uid != uid)
                || occupancy.grants_on(unit).any(|grant| grant.user.uid != uid)
        };
        if matches!(left.cleanup.step, Step::Linger { may_end: true, .. })
            && left.units.iter().any(is_anothers)
        {
            to_end.insert(left.cleanup.id);
        }
    }
    if to_end.is_empty() || check_enforcing(world).is_err() {
        return;
    }
    for cleanup in world
        .cleanups
        .iter_mut()
        .filter(|cleanup| to_end.contains(&cleanup.id))
    {
        cleanup.step = Step::Terminate;
        cleanup.by = "gpu-gate".to_owned();
        cleanup.due = Deadline::after(Duration::ZERO, &world.now);
    }
}

/// Whether its holder may make `grant` last as long as `longer`.
pub fn check_own_extension(grant: &Grant, longer: &Grant, world: &World) -> Result<()> {
    Limits::of(world).check_extension(grant, longer)?;
    let units = world.inventory.resolve_all(&grant.gpus);
    drain::check_none(&units, world)?;
    let turns = serve(world, None).turns;
    for (waiter, turn) in world.waiting.waiters.iter().zip(turns) {
        if let Turn::Waits { eligible, .. } = turn
            && waiter.user.uid != grant.user.uid
            && eligible.iter().any(|unit| units.contains(unit))
        {
            return Err(
                Error::new(error::Kind::GpuBusy, "someone is waiting for a GPU")
                    .fix("`gpu-gate queue` shows who; try again when nobody is"),
            );
        }
    }
    Ok(())
}
