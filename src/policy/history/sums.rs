//! GPU time added up by user, GPU and day, and for a picture of each GPU over time.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use jiff::civil::Date;

use super::period::Period;
use super::{Load, Milliseconds, Share, Sink};
use crate::policy::records::Account;

pub const HOUR: f64 = 3_600_000.0;
const CONTAINERS_NAMED: usize = 5;

/// GPU-hours.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub busy: f64,
    pub idle: f64,
    /// Held while the load was not sampled.
    pub unknown: f64,
}

impl Sum {
    pub fn held(self) -> f64 {
        self.busy + self.idle + self.unknown
    }

    /// The part of `share` that lies between two times.
    fn of(share: &Share, from: Milliseconds, to: Milliseconds) -> Self {
        let length = share.to.min(to) - share.from.max(from);
        let hours = length.max(0) as f64 * share.fraction / HOUR;
        let mut sum = Self::default();
        match share.load {
            Load::Busy => sum.busy = hours,
            Load::Idle => sum.idle = hours,
            Load::Unknown => sum.unknown = hours,
        }
        sum
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.busy += other.busy;
        self.idle += other.idle;
        self.unknown += other.unknown;
    }
}

/// Divides a share among the stretches of time between `bounds`, giving the number of each.
fn divide(share: &Share, bounds: &[Milliseconds], mut add: impl FnMut(usize, Sum)) {
    let first = bounds.partition_point(|&bound| bound <= share.from).max(1) - 1;
    for (at, pair) in bounds.windows(2).enumerate().skip(first) {
        if pair[0] >= share.to {
            break;
        }
        add(at, Sum::of(share, pair[0], pair[1]));
    }
}

pub struct Sums {
    pub period: Period,
    /// Nothing is known of the time before.
    pub first_event: Option<Milliseconds>,
    pub total: Sum,
    pub by_user: BTreeMap<Account, Sum>,
    /// By its stored name.
    pub by_gpu: BTreeMap<String, Sum>,
    pub by_day: Vec<(Date, Sum)>,
    /// For each GPU's stored name, who held it in each of some equal steps of the period.
    pub timeline: BTreeMap<String, Vec<BTreeMap<Account, Sum>>>,
    /// For each user's name, the last few containers that they started with GPUs, latest first.
    pub containers: BTreeMap<String, Vec<String>>,
    day_bounds: Vec<Milliseconds>,
    step_bounds: Vec<Milliseconds>,
}

impl Sums {
    /// With no `steps` there is no timeline.
    pub fn new(period: Period, steps: usize) -> Self {
        let days = period.days();
        let starts = days.iter().map(|(_, start)| *start);
        let length = period.end() - period.start();
        let step_bound = |step| period.start() + length * step as i64 / steps.max(1) as i64;
        Self {
            first_event: None,
            total: Sum::default(),
            by_user: BTreeMap::new(),
            by_gpu: BTreeMap::new(),
            by_day: days.iter().map(|(day, _)| (*day, Sum::default())).collect(),
            timeline: BTreeMap::new(),
            containers: BTreeMap::new(),
            day_bounds: starts.chain([period.end()]).collect(),
            step_bounds: (0..=steps).map(step_bound).collect(),
            period,
        }
    }
}

impl Sink for Sums {
    fn event(&mut self, at: Milliseconds) {
        self.first_event.get_or_insert(at);
    }

    fn container(&mut self, name: &str, user: &Account, at: Milliseconds) {
        if (self.period.start()..self.period.end()).contains(&at) {
            let names = self.containers.entry(user.name.clone()).or_default();
            names.retain(|other| other != name);
            names.insert(0, name.to_owned());
            names.truncate(CONTAINERS_NAMED);
        }
    }

    fn share(&mut self, share: Share) {
        let sum = Sum::of(&share, self.period.start(), self.period.end());
        if sum.held() == 0.0 {
            return;
        }
        self.total += sum;
        *self.by_user.entry(share.user.clone()).or_default() += sum;
        *self.by_gpu.entry(share.gpu.to_owned()).or_default() += sum;
        divide(&share, &self.day_bounds, |day, sum| {
            self.by_day[day].1 += sum
        });
        let count = self.step_bounds.len() - 1;
        divide(&share, &self.step_bounds, |step, sum| {
            let steps = self.timeline.entry(share.gpu.to_owned()).or_default();
            steps.resize_with(count, BTreeMap::new);
            *steps[step].entry(share.user.clone()).or_default() += sum;
        });
    }
}
