//! How long each user has held borrowed GPUs during the last week.
//!
//! Every decision first charges the time since the one before, so a reboot or a dead daemon loses
//! little. Nothing is counted on a host with no `hours_per_week`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Hold, leftovers};
use crate::policy::deadline::Deadline;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::Account;
use crate::policy::time::Now;
use crate::policy::world::World;

const HOURS_IN_A_WEEK: i64 = 168;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hours {
    /// Absent while nothing is held.
    charged_until: Option<Deadline>,
    users: Vec<UsersHours>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct UsersHours {
    user: Account,
    /// Each hour since 1970 in which they held GPUs, with the milliseconds summed over those.
    by_hour: Vec<(i64, u64)>,
}

fn hour_of(now: &Now) -> i64 {
    now.utc.as_second().div_euclid(3600)
}

/// One far in the future does not, or a clock that was once ahead would block someone for years.
fn still_counts(hour: i64, current: i64) -> bool {
    (current - hour).abs() < HOURS_IN_A_WEEK
}

impl Hours {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn of(&self, user: &Account, now: &Now) -> impl Iterator<Item = (i64, Duration)> {
        let current = hour_of(now);
        let own = self.users.iter().filter(move |entry| entry.user == *user);
        own.flat_map(|entry| &entry.by_hour)
            .filter(move |(hour, _)| still_counts(*hour, current))
            .map(|&(hour, milliseconds)| (hour, Duration::from_millis(milliseconds)))
    }

    pub fn used_by(&self, user: &Account, now: &Now) -> Duration {
        self.of(user, now).map(|(_, time)| time).sum()
    }

    /// How long it is until at least `amount` of their use is over a week old.
    pub fn time_to_regain(&self, amount: Duration, user: &Account, now: &Now) -> Option<Duration> {
        let mut regained = Duration::ZERO;
        for (hour, time) in self.of(user, now) {
            regained += time;
            if regained >= amount {
                let seconds = (hour + HOURS_IN_A_WEEK) * 3600 - now.utc.as_second();
                return Some(Duration::from_secs(seconds.unsigned_abs()));
            }
        }
        None
    }

    fn add(&mut self, user: &Account, time: Duration, now: &Now) {
        if time.is_zero() {
            return;
        }
        if !self.users.iter().any(|entry| entry.user == *user) {
            self.users.push(UsersHours {
                user: user.clone(),
                by_hour: Vec::new(),
            });
        }
        let hour = hour_of(now);
        let milliseconds = u64::try_from(time.as_millis()).unwrap_or(u64::MAX);
        for entry in self.users.iter_mut().filter(|entry| entry.user == *user) {
            match entry.by_hour.binary_search_by_key(&hour, |(hour, _)| *hour) {
                Ok(at) => entry.by_hour[at].1 += milliseconds,
                Err(at) => entry.by_hour.insert(at, (hour, milliseconds)),
            }
        }
    }

    fn forget_other_weeks(&mut self, now: &Now) {
        let current = hour_of(now);
        for entry in &mut self.users {
            entry
                .by_hour
                .retain(|(hour, _)| still_counts(*hour, current));
        }
        self.users.retain(|entry| !entry.by_hour.is_empty());
    }
}

/// Call this before a decision changes who holds what.
pub fn charge(world: &mut World) {
    let Some(until) = world.hours.charged_until.take() else {
        return;
    };
    let now = &world.now;
    // The time for which the host was down is free.
    let from = if until.is_from_this_boot(now) {
        until.since_boot
    } else {
        Duration::ZERO
    };
    let mut hours = std::mem::take(&mut world.hours);
    // A GPU that its user both holds and has left open is charged once.
    let open = seen_open(world).into_iter();
    let mut kept_from: BTreeMap<_, Duration> = open.map(|gpu| (gpu, from)).collect();
    for hold in Hold::all(world).filter(|hold| hold.is_current(world)) {
        let end = hold.end();
        let to = if end.is_from_this_boot(now) {
            end.since_boot.min(now.since_boot)
        } else {
            now.since_boot
        };
        let time = to.saturating_sub(from) * hold.gpus().len() as u32;
        hours.add(hold.user(), time, now);
        for unit in hold.units(world) {
            if let Some(start) = kept_from.get_mut(&(hold.user(), unit)) {
                *start = to.max(*start);
            }
        }
    }
    for ((user, _), start) in kept_from {
        hours.add(user, now.since_boot.saturating_sub(start), now);
    }
    hours.forget_other_weeks(now);
    world.hours = hours;
}

/// Each GPU that a user has given back and was seen to have open.
fn seen_open(world: &World) -> BTreeSet<(&Account, GpuUnit)> {
    let mut open = BTreeSet::new();
    for left in leftovers::all(world) {
        if left.cleanup.has_looked() {
            open.extend(left.units.iter().map(|&unit| (&left.grant.user, unit)));
        }
    }
    open
}

/// Call this after the decision. A clean-up costs nothing until it has looked, so the processes that
/// it has just found are charged for the time that it took.
pub fn charge_newly_found(before: &World, world: &mut World) {
    let cleanups = before.cleanups.iter();
    let unexamined: BTreeMap<u64, Duration> = cleanups
        .filter(|cleanup| !cleanup.has_looked())
        .map(|cleanup| (cleanup.id, cleanup.due.since_boot))
        .collect();
    if unexamined.is_empty() || !is_limited(world) {
        return;
    }
    let mut charged = seen_open(before);
    for hold in Hold::all(before) {
        let units = hold.units(before).into_iter();
        charged.extend(units.map(|unit| (hold.user(), unit)));
    }
    let mut hours = std::mem::take(&mut world.hours);
    for left in leftovers::all(world) {
        let Some(&due) = unexamined.get(&left.cleanup.id) else {
            continue;
        };
        let user = &left.grant.user;
        for &unit in &left.units {
            if left.cleanup.has_looked() && charged.insert((user, unit)) {
                hours.add(user, world.now.since_boot.saturating_sub(due), &world.now);
            }
        }
    }
    world.hours = hours;
}

fn is_limited(world: &World) -> bool {
    let mut rules = world.config.borrow.iter();
    rules.any(|rule| rule.time_per_week.is_some())
}

/// Call this after the decision.
pub fn restart_clock(world: &mut World) {
    let is_held = || Hold::all(world).next().is_some() || !leftovers::all(world).is_empty();
    if is_limited(world) && is_held() {
        world.hours.charged_until = Some(Deadline::after(Duration::ZERO, &world.now));
    }
}
