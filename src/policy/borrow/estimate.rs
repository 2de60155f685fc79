//! When each waiter will start if everyone uses all their time.

use std::collections::BTreeMap;
use std::time::Duration;

use super::limits::check_size;
use super::pool::Pool;
use super::serve::{Turn, serve};
use super::{Hold, Waiter};
use crate::policy::drain;
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::world::World;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Estimate {
    Within(Duration),
    /// It needs a GPU whose holder has no known end.
    Unknown,
    /// Its user is at this limit of their own.
    AtLimit(String),
}

/// One for each waiter.
pub fn starts(world: &World) -> Vec<Estimate> {
    if world.waiting.waiters.is_empty() {
        return Vec::new();
    }
    let mut plan = Plan::of(world);
    let mut estimates = Vec::new();
    for (waiter, turn) in world.waiting.waiters.iter().zip(serve(world, None).turns) {
        estimates.push(match turn {
            Turn::Starts { units, length }
            | Turn::Waits {
                eligible: units,
                length,
            } => match plan.book_earliest(waiter, units, length) {
                Duration::MAX => Estimate::Unknown,
                start => Estimate::Within(start),
            },
            Turn::Objected(objection) => {
                if objection.is_for_now {
                    plan.book_after_own(waiter, world);
                }
                Estimate::AtLimit(objection.error.message)
            }
        });
    }
    estimates
}

/// How each GPU is booked, as far down the list as we have come.
struct Plan {
    free_in: BTreeMap<GpuUnit, Duration>,
    last_uid: BTreeMap<GpuUnit, u32>,
    /// The GPUs of each rule, by its line.
    pools: BTreeMap<usize, Vec<GpuUnit>>,
}

impl Plan {
    fn of(world: &World) -> Self {
        let mut last_uid = BTreeMap::new();
        for hold in Hold::all(world).filter(|hold| hold.is_current(world)) {
            let uid = hold.user().uid;
            last_uid.extend(hold.units(world).into_iter().map(|unit| (unit, uid)));
        }
        let rules = world.config.borrow.iter();
        Self {
            free_in: times_until_free(world),
            last_uid,
            pools: rules
                .map(|rule| (rule.scope.line, Pool::of(rule, world).own))
                .collect(),
        }
    }

    /// Returns the start.
    fn book_earliest(
        &mut self,
        waiter: &Waiter,
        mut units: Vec<GpuUnit>,
        length: Duration,
    ) -> Duration {
        units.sort_by_key(|unit| self.free_in[unit]);
        self.book(waiter, &units, length)
    }

    /// Someone at their limit goes next on the GPUs that they give back, before anyone behind them.
    fn book_after_own(&mut self, waiter: &Waiter, world: &World) {
        let named = world.inventory.resolve_all(&waiter.gpus);
        for rule in world.borrow_rules_of(waiter.user.uid) {
            let mut units = self.pools[&rule.scope.line].clone();
            units.retain(|unit| waiter.gpus.is_empty() || named.contains(unit));
            if let Ok(length) = check_size(waiter, rule)
                && units.len() >= waiter.count
            {
                let is_own = |unit: &GpuUnit| self.last_uid.get(unit) == Some(&waiter.user.uid);
                units.sort_by_key(|unit| (!is_own(unit), self.free_in[unit]));
                self.book(waiter, &units, length);
                return;
            }
        }
    }

    /// `units` has the best first. Returns the start.
    fn book(&mut self, waiter: &Waiter, units: &[GpuUnit], length: Duration) -> Duration {
        let units = &units[..waiter.count];
        let times = units.iter().map(|unit| self.free_in[unit]);
        let start = times.max().unwrap_or_default();
        for &unit in units {
            self.free_in.insert(unit, start.saturating_add(length));
            self.last_uid.insert(unit, waiter.user.uid);
        }
        start
    }
}

fn times_until_free(world: &World) -> BTreeMap<GpuUnit, Duration> {
    let occupancy = Occupancy::of(world);
    let mut times = BTreeMap::new();
    for unit in world.inventory.whole_gpus() {
        let grants = occupancy
            .grants_on(unit)
            .map(|grant| grant.end.left(&world.now));
        let jobs = occupancy.jobs_on(unit).map(|job| match &job.run {
            Some(run) => run.end.left(&world.now),
            None => Duration::MAX,
        });
        let drained = drain::of(unit, world).map(|_| Duration::MAX);
        let time = grants.chain(jobs).chain(drained).max();
        times.insert(unit, time.unwrap_or_default());
    }
    times
}
