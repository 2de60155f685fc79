//! GPU-hours held, and of those the hours busy.

mod charts;
mod csv;
mod page;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use serde::Serialize;

pub use self::page::page;
use super::whole_seconds;
use crate::error::Result;
use crate::gate::Gate;
use crate::host::{self, users};
use crate::policy::history::period::Period;
use crate::policy::history::sums::{Sum, Sums};
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::Account;
use crate::policy::time::show_time;

pub const DEFAULT_SINCE: &str = "30d";
const NO_GROUP: &str = "(none)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum By {
    User,
    Group,
    Gpu,
    Day,
}

impl By {
    pub fn name(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Group => "group",
            Self::Gpu => "gpu",
            Self::Day => "day",
        }
    }
}

#[derive(Serialize)]
pub struct UsageReport {
    pub host: String,
    pub since: Timestamp,
    pub until: Timestamp,
    /// The time of the log's first event, if that is after `since`.
    pub log_begins: Option<Timestamp>,
    pub by: By,
    pub rows: Vec<Row>,
    pub total: Hours,
    /// For each user, the last few containers that they started with GPUs.
    pub containers: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize)]
pub struct Row {
    /// A user, a group, a date, or a GPU's index. A GPU that is missing goes by its stored name.
    pub name: String,
    #[serde(flatten)]
    pub hours: Hours,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Hours {
    pub hours_held: f64,
    /// Absent, like `hours_idle`, if GPUs were held and their load was never sampled.
    pub hours_busy: Option<f64>,
    pub hours_idle: Option<f64>,
    pub hours_unknown: f64,
}

impl From<Sum> for Hours {
    fn from(sum: Sum) -> Self {
        let round = |hours: f64| (hours * 1e4).round() / 1e4;
        let is_known = sum.busy + sum.idle > 0.0 || sum.unknown == 0.0;
        Self {
            hours_held: round(sum.held()),
            hours_busy: is_known.then(|| round(sum.busy)),
            hours_idle: is_known.then(|| round(sum.idle)),
            hours_unknown: round(sum.unknown),
        }
    }
}

/// The sums of one period, with what is needed to name their parts.
pub struct Usage {
    host: String,
    inventory: Inventory,
    sums: Sums,
}

impl Usage {
    pub fn gather(
        gate: &Gate,
        since: &str,
        until: Option<&str>,
        is_for_page: bool,
    ) -> Result<Self> {
        let period = Period::parse(since, until, &ZonedDateTime::now())?;
        let inventory = gate.world_for_hooks()?.inventory;
        let steps = if is_for_page { charts::STEPS } else { 0 };
        let mut sums = Sums::new(period, steps);
        gate.replay_history(&mut sums)?;
        Ok(Self {
            host: host::name(),
            inventory,
            sums,
        })
    }

    pub fn report(&self, by: By) -> Result<UsageReport> {
        let sums = &self.sums;
        let rows = match by {
            By::User => self.by_user(),
            By::Group => self.by_group(users::people_groups_of)?,
            By::Gpu => self.by_gpu(),
            By::Day => {
                let begins = self.log_begins().unwrap_or(sums.period.since);
                let first = begins.to_zoned_datetime(sums.period.zone.clone()).date();
                let days = sums.by_day.iter();
                days.filter(|(day, sum)| *day >= first || sum.held() > 0.0)
                    .map(|(day, sum)| (day.to_string(), *sum))
                    .collect()
            }
        };
        let row = |(name, sum): (String, Sum)| Row {
            name,
            hours: sum.into(),
        };
        Ok(UsageReport {
            host: self.host.clone(),
            since: whole_seconds(sums.period.since),
            until: whole_seconds(sums.period.until),
            log_begins: self.log_begins(),
            by,
            rows: rows.into_iter().map(row).collect(),
            total: sums.total.into(),
            containers: sums.containers.clone(),
        })
    }

    fn log_begins(&self) -> Option<Timestamp> {
        let first = self.sums.first_event?;
        let time = Timestamp::from_millisecond(first).ok()?;
        (first > self.sums.period.start()).then(|| whole_seconds(time))
    }

    fn by_user(&self) -> Vec<(String, Sum)> {
        let mut by_name: BTreeMap<String, Sum> = BTreeMap::new();
        for (user, sum) in &self.sums.by_user {
            *by_name.entry(user.name.clone()).or_default() += *sum;
        }
        largest_first(by_name)
    }

    /// Someone who is in two groups counts under both.
    fn by_group(
        &self,
        groups_of: impl Fn(&Account) -> Result<Vec<String>>,
    ) -> Result<Vec<(String, Sum)>> {
        let mut by_name: BTreeMap<String, Sum> = BTreeMap::new();
        for (user, sum) in &self.sums.by_user {
            let mut groups = groups_of(user)?;
            if groups.is_empty() {
                groups.push(NO_GROUP.to_owned());
            }
            for group in groups {
                *by_name.entry(group).or_default() += *sum;
            }
        }
        Ok(largest_first(by_name))
    }

    /// Today's GPUs in their order, and then those that are missing.
    fn by_gpu(&self) -> Vec<(String, Sum)> {
        let today = self.inventory.whole_gpus();
        let mut rows: Vec<_> = today.map(|gpu| (gpu.to_string(), Sum::default())).collect();
        for (name, sum) in &self.sums.by_gpu {
            match self.inventory.index_of(name) {
                Some(index) => rows[index.0].1 += *sum,
                None => rows.push((name.clone(), *sum)),
            }
        }
        rows
    }

    /// What [`Usage::by_gpu`] calls the GPU with this stored name.
    fn label_of(&self, name: &str) -> String {
        match self.inventory.index_of(name) {
            Some(index) => GpuUnit::whole(index).to_string(),
            None => name.to_owned(),
        }
    }
}

pub fn log_begins_note(time: Timestamp) -> String {
    let time = show_time(time, TimeZone::system());
    format!("The log begins at {time}, and nothing is known of the time before.")
}

fn largest_first(sums: BTreeMap<String, Sum>) -> Vec<(String, Sum)> {
    let mut rows = Vec::from_iter(sums);
    rows.sort_by(|(_, one), (_, other)| other.held().total_cmp(&one.held()));
    rows
}
