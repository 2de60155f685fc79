//! Whether a request fits a `[[borrow]]` rule, beside what its user holds already.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Hold, Kind, Waiter, leftovers};
use crate::error::{self, Error, Result};
use crate::policy::config::BorrowRule;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::{Account, Grant};
use crate::policy::time::{show_duration, show_seconds};
use crate::policy::world::World;
use crate::text::{self, count};

const DEFAULT_BORROW: Duration = Duration::from_secs(2 * 3600);
/// A default length is cut to fit the week's hours, but not to less than this.
const SHORTEST_DEFAULT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    pub error: Error,
    /// Whether the end of the user's own holds would lift it.
    pub is_for_now: bool,
}

impl Objection {
    pub fn lasting(error: Error) -> Self {
        Self {
            error,
            is_for_now: false,
        }
    }

    fn for_now(error: Error) -> Self {
        Self {
            error,
            is_for_now: true,
        }
    }
}

fn exceeded(message: String) -> Error {
    Error::new(error::Kind::LimitExceeded, message)
}

#[derive(Default)]
struct Holding {
    /// The time left on each of their borrowed GPUs.
    times_left: Vec<Duration>,
    /// Those that they have given back and still have open.
    kept_open: BTreeSet<GpuUnit>,
    /// How many their earlier places on the waiting list are collecting.
    claimed: usize,
}

pub struct Limits<'a> {
    world: &'a World,
    holdings: BTreeMap<u32, Holding>,
}

impl<'a> Limits<'a> {
    pub fn of(world: &'a World) -> Self {
        let mut holdings: BTreeMap<u32, Holding> = BTreeMap::new();
        for left in leftovers::all(world) {
            holdings
                .entry(left.grant.user.uid)
                .or_default()
                .kept_open
                .extend(left.units);
        }
        let mut limits = Self { world, holdings };
        for hold in Hold::all(world).filter(|hold| hold.is_current(world)) {
            limits.add(hold.user(), &hold.units(world), hold.end().left(&world.now));
        }
        limits
    }

    pub fn add(&mut self, user: &Account, units: &[GpuUnit], time_left: Duration) {
        let holding = self.holdings.entry(user.uid).or_default();
        for unit in units {
            holding.times_left.push(time_left);
            holding.kept_open.remove(unit);
        }
    }

    /// Counts the GPUs that a waiter collects, so that nobody keeps more from others by waiting than
    /// they could by holding.
    pub fn claim(&mut self, waiter: &Waiter) {
        self.holdings.entry(waiter.user.uid).or_default().claimed += waiter.count;
    }

    /// The length that the request gets. `regained` of its GPUs are ones that its user kept open.
    pub fn judge(
        &self,
        waiter: &Waiter,
        rule: &BorrowRule,
        regained: usize,
    ) -> Result<Duration, Objection> {
        let length = check_size(waiter, rule).map_err(Objection::lasting)?;
        let length = self.check_hours(waiter, length, rule)?;
        self.check_count(waiter, rule, regained)
            .map_err(Objection::for_now)?;
        Ok(length)
    }

    fn check_count(&self, waiter: &Waiter, rule: &BorrowRule, regained: usize) -> Result<()> {
        let (Some(limit), Some(holding)) = (rule.max_gpus, self.holdings.get(&waiter.user.uid))
        else {
            return Ok(());
        };
        let held = holding.times_left.len() + holding.kept_open.len().saturating_sub(regained);
        let excess = (held + holding.claimed + waiter.count).saturating_sub(limit);
        if excess == 0 {
            return Ok(());
        }
        let so_far = match (held, holding.claimed) {
            (_, 0) => format!("you have {} already", count(held, "GPU")),
            (0, claimed) => format!("you are waiting for {} already", count(claimed, "GPU")),
            (_, claimed) => format!(
                "you have {} and are waiting for {claimed} more",
                count(held, "GPU")
            ),
        };
        let mut error = exceeded(format!("{so_far}, and max_gpus is {limit}"));
        let mut times_left = holding.times_left.clone();
        times_left.sort();
        if let Some(time) = times_left.get(excess - 1) {
            error = error.add_hint(format!(
                "that lifts in {}, or when you give some back",
                show_duration(*time)
            ));
        }
        if !holding.kept_open.is_empty() {
            error = error.add_hint(format!(
                "you still have {} open, which counts until you stop the programs that \
                 `gpu-gate reclaim` lists",
                text::gpus(&holding.kept_open)
            ));
        }
        Err(error)
    }

    fn check_hours(
        &self,
        waiter: &Waiter,
        length: Duration,
        rule: &BorrowRule,
    ) -> Result<Duration, Objection> {
        let Some(allowed) = rule.time_per_week else {
            return Ok(length);
        };
        let gpus = waiter.count as u32;
        let mut length = length;
        if waiter.length.is_none() {
            let fit = |room: Duration| length.min(Duration::from_secs((room / gpus).as_secs()));
            let unused = allowed.saturating_sub(self.used_by(&waiter.user));
            let unbooked = unused.saturating_sub(self.promised_to(&waiter.user));
            // Runs mostly end early and give their booking back. One that got only the scraps beside
            // them would be killed soon after its start, so it had better wait.
            let shortest = match waiter.kind {
                Kind::Run => fit(unused) / 2,
                Kind::Borrow => Duration::ZERO,
            };
            length = length.min(fit(unbooked).max(shortest).max(SHORTEST_DEFAULT));
        }
        self.check_time(length.saturating_mul(gpus), allowed, &waiter.user)?;
        Ok(length)
    }

    fn used_by(&self, user: &Account) -> Duration {
        self.world.hours.used_by(user, &self.world.now)
    }

    fn promised_to(&self, user: &Account) -> Duration {
        let holding = self.holdings.get(&user.uid);
        holding.map_or(Duration::ZERO, |holding| holding.times_left.iter().sum())
    }

    fn check_time(
        &self,
        wanted: Duration,
        allowed: Duration,
        user: &Account,
    ) -> Result<(), Objection> {
        let (used, promised) = (self.used_by(user), self.promised_to(user));
        let excess = (used + promised)
            .saturating_add(wanted)
            .saturating_sub(allowed);
        if excess.is_zero() {
            return Ok(());
        }
        let mut message = format!(
            "that is {} of GPU time, and hours_per_week is {}, of which you have used {}",
            show_duration(wanted),
            show_seconds(allowed.as_secs()),
            show_duration(used)
        );
        if !promised.is_zero() {
            message += &format!(" and booked {} more", show_duration(promised));
        }
        let mut error = exceeded(message);
        if let Some(time) = self
            .world
            .hours
            .time_to_regain(excess, user, &self.world.now)
        {
            error = error.add_hint(format!("that lifts in {}", show_duration(time)));
        }
        error = error.add_hint("you can ask for less with --for");
        if excess <= promised {
            return Err(Objection::for_now(error.add_hint(
                "or give back what you hold; only the time that you held it counts",
            )));
        }
        Err(Objection::lasting(error))
    }

    /// Whether some rule's limits let its holder make `grant` last as long as `longer`.
    pub fn check_extension(&self, grant: &Grant, longer: &Grant) -> Result<()> {
        let world = self.world;
        let Some(borrowed) = &longer.borrowed else {
            return Err(Error::new(
                error::Kind::NotAuthorized,
                format!(
                    "{} made {grant}, so only an admin can extend it",
                    grant.granted_by
                ),
            ));
        };
        let units = world.inventory.resolve_all(&grant.gpus);
        let more = longer.end.left(&world.now) - grant.end.left(&world.now);
        let mut refusal = None;
        for rule in world.borrow_rules_of(grant.user.uid) {
            let offered = world.access_units(&rule.scope);
            if !units.iter().all(|unit| offered.contains(unit)) {
                continue;
            }
            let error = if borrowed.length > rule.max_duration {
                let room = rule.max_duration.saturating_sub(borrowed.length - more);
                exceeded(format!(
                    "that makes {} from its start, and max_duration is {}",
                    show_seconds(borrowed.length.as_secs()),
                    show_seconds(rule.max_duration.as_secs())
                ))
                .fix(format!(
                    "you can add {} at most; once it has ended you can borrow again",
                    show_seconds(room.as_secs())
                ))
            } else if let Some(allowed) = rule.time_per_week
                && let Err(objection) =
                    self.check_time(more * units.len() as u32, allowed, &grant.user)
            {
                objection.error
            } else {
                return Ok(());
            };
            refusal.get_or_insert(error);
        }
        Err(refusal.unwrap_or_else(|| no_rule(&grant.user, world)))
    }
}

/// The limits that no waiting can lift. Returns the length that the request gets if the hours
/// allow.
pub fn check_size(waiter: &Waiter, rule: &BorrowRule) -> Result<Duration> {
    if let Some(limit) = rule.max_gpus.filter(|&limit| waiter.count > limit) {
        let message = format!(
            "that is {}, and max_gpus is {limit}",
            count(waiter.count, "GPU")
        );
        return Err(exceeded(message).fix("ask for fewer, or ask an admin for a grant"));
    }
    match (waiter.length, waiter.kind) {
        (Some(length), _) if length > rule.max_duration => Err(exceeded(format!(
            "that is {}, and max_duration is {}",
            show_seconds(length.as_secs()),
            show_seconds(rule.max_duration.as_secs())
        ))
        .fix("ask for less, or ask an admin for a grant")),
        (Some(length), _) => Ok(length),
        (None, Kind::Borrow) => Ok(DEFAULT_BORROW.min(rule.max_duration)),
        (None, Kind::Run) => Ok(rule.max_duration),
    }
}

pub fn no_rule(user: &Account, world: &World) -> Error {
    let refusal = |message: String| Error::new(error::Kind::NotAuthorized, message);
    if world.config.borrow.is_empty() {
        return refusal("borrowing is not turned on for this host".to_owned()).fix(
            "`gpu-gate why` says how to get a GPU here; an admin can run `gpu-gate setup --borrow`",
        );
    }
    refusal(format!("no [[borrow]] rule lets {user} have those GPUs")).fix("ask an admin")
}
