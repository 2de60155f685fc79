//! Going down the waiting list once.
//!
//! A waiter who cannot start yet collects the GPUs that are free, so that later and smaller
//! requests cannot starve them. Someone at their own limit collects nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::limits::{Limits, Objection, check_size, no_rule};
use super::pool::Pool;
use super::supply::{State, Supply};
use super::{Kind, Survey, Waiter};
use crate::error::{self, Error};
use crate::policy::config::BorrowRule;
use crate::policy::drain;
use crate::policy::inventory::GpuUnit;
use crate::policy::world::World;
use crate::text::{self, count};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Turn {
    Starts {
        units: Vec<GpuUnit>,
        length: Duration,
    },
    /// It could start on as many of these as it has asked for.
    Waits {
        eligible: Vec<GpuUnit>,
        length: Duration,
    },
    Objected(Objection),
}

/// The outcome of one pass down the list.
#[derive(Default)]
pub struct Service {
    /// One for each waiter.
    pub turns: Vec<Turn>,
    /// The clean-ups whose processes are in a waiter's way.
    pub to_end: BTreeSet<u64>,
    /// Each held GPU that a waiter could use, with the uids of those waiters.
    pub wanted_by: BTreeMap<GpuUnit, BTreeSet<u32>>,
}

struct Server<'a> {
    world: &'a World,
    /// By the line of their rule.
    pools: BTreeMap<usize, Pool>,
    limits: Limits<'a>,
    supply: Supply,
    service: Service,
}

pub fn serve(world: &World, survey: Option<&Survey>) -> Service {
    let pools = world
        .config
        .borrow
        .iter()
        .map(|rule| (rule.scope.line, Pool::of(rule, world)));
    let mut server = Server {
        world,
        pools: pools.collect(),
        limits: Limits::of(world),
        supply: Supply::of(world, survey),
        service: Service::default(),
    };
    for waiter in &world.waiting.waiters {
        let turn = server.best_turn(waiter);
        match &turn {
            Turn::Starts { units, length } => server.hand_out(units, *length, waiter),
            Turn::Waits { eligible, .. } => server.collect(eligible, waiter),
            Turn::Objected(_) => {}
        }
        server.service.turns.push(turn);
    }
    server.service
}

impl Turn {
    fn rank(&self) -> u8 {
        match self {
            Self::Starts { .. } => 0,
            Self::Waits { .. } => 1,
            Self::Objected(objection) if objection.is_for_now => 2,
            Self::Objected(objection) if objection.error.kind == error::Kind::LimitExceeded => 3,
            Self::Objected(_) => 4,
        }
    }
}

impl Server<'_> {
    fn best_turn(&self, waiter: &Waiter) -> Turn {
        let rules = self.world.borrow_rules_of(waiter.user.uid);
        let turns = rules.map(|rule| self.turn_under(rule, waiter).unwrap_or_else(Turn::Objected));
        turns.min_by_key(Turn::rank).unwrap_or_else(|| {
            Turn::Objected(Objection::lasting(no_rule(&waiter.user, self.world)))
        })
    }

    fn turn_under(&self, rule: &BorrowRule, waiter: &Waiter) -> Result<Turn, Objection> {
        check_size(waiter, rule).map_err(Objection::lasting)?;
        let mut eligible = self
            .eligible(&self.pools[&rule.scope.line], waiter)
            .map_err(Objection::lasting)?;
        eligible.sort_by_key(|&unit| (!self.is_own(unit, waiter), self.supply.states[&unit], unit));
        let chosen = &eligible[..waiter.count];
        let regained = chosen
            .iter()
            .filter(|&&unit| self.is_own(unit, waiter))
            .count();
        let length = self.limits.judge(waiter, rule, regained)?;
        if chosen
            .iter()
            .all(|&unit| self.supply.states[&unit] == State::Empty || self.is_own(unit, waiter))
        {
            let mut units = chosen.to_vec();
            units.sort();
            return Ok(Turn::Starts { units, length });
        }
        Ok(Turn::Waits { eligible, length })
    }

    /// Whether this is a GPU that the waiter's own programs are still on, and that nobody before
    /// them has claimed. Borrowing it again lets those programs go on.
    fn is_own(&self, unit: GpuUnit, waiter: &Waiter) -> bool {
        waiter.kind == Kind::Borrow
            && self.supply.kept_open_by.get(&unit) == Some(&waiter.user.uid)
            && matches!(
                self.supply.states[&unit],
                State::Empty | State::Lingering(_)
            )
    }

    fn eligible(&self, pool: &Pool, waiter: &Waiter) -> error::Result<Vec<GpuUnit>> {
        if waiter.gpus.is_empty() {
            if pool.own.len() < waiter.count {
                let message = format!(
                    "this host has {} that you can borrow",
                    count(pool.own.len(), "GPU")
                );
                return Err(Error::new(error::Kind::GpuBusy, message).fix("see `gpu-gate status`"));
            }
            return Ok(pool.own.clone());
        }
        let named = self.world.inventory.resolve_all(&waiter.gpus);
        if named.len() == waiter.count && named.iter().all(|unit| pool.own.contains(unit)) {
            drain::check_none(&named, self.world)?;
            return Ok(named);
        }
        let mut error = Error::new(
            error::Kind::NotAuthorized,
            format!("you cannot borrow {}", text::gpus(&named)),
        );
        if !pool.own.is_empty() {
            error = error.add_hint(format!("you can choose among {}", text::gpus(&pool.own)));
        }
        if named.iter().any(|unit| pool.in_slurm.contains(unit)) {
            error = error.add_hint("Slurm picks among its own GPUs, so ask for those with --count");
        }
        Err(error)
    }

    fn hand_out(&mut self, units: &[GpuUnit], length: Duration, waiter: &Waiter) {
        for &unit in units {
            self.supply.states.insert(unit, State::Held);
        }
        self.limits.add(&waiter.user, units, length);
    }

    /// `eligible` has the best first.
    fn collect(&mut self, eligible: &[GpuUnit], waiter: &Waiter) {
        let chosen = &eligible[..waiter.count];
        let states: Vec<State> = chosen.iter().map(|unit| self.supply.states[unit]).collect();
        // It may never start, so it must not keep the other GPUs from everyone.
        if states.contains(&State::Blocked) {
            return;
        }
        self.limits.claim(waiter);
        if states.contains(&State::Held) {
            for &unit in eligible
                .iter()
                .filter(|unit| self.supply.states[unit] == State::Held)
            {
                self.service
                    .wanted_by
                    .entry(unit)
                    .or_default()
                    .insert(waiter.user.uid);
            }
        }
        for (&unit, state) in chosen.iter().zip(states) {
            if let State::Lingering(cleanup) = state
                && !self.is_own(unit, waiter)
            {
                self.service.to_end.insert(cleanup);
            }
            self.supply.states.insert(unit, State::Held);
        }
    }
}
