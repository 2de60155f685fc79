//! The tables `[[borrow]]`, `[idle]` and `[notify]`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Value;

use super::file::{BorrowKeys, IdleKeys};
use super::value::{Lines, string, strings};
use super::{Access, duration, gpu_list};
use crate::error::{Error, Result};
use crate::policy::select::GpuList;
use crate::text::quoted;

pub const DEFAULT_MAX_DURATION: Duration = Duration::from_secs(24 * 3600);

/// What some users may take for themselves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BorrowRule {
    /// Who may borrow which GPUs. With no users and no groups, everyone may.
    pub scope: Access,
    pub max_gpus: Option<usize>,
    pub max_duration: Duration,
    /// The sum over all of a user's GPUs.
    pub time_per_week: Option<Duration>,
}

impl BorrowRule {
    pub(super) fn read(keys: &BorrowKeys, line: usize, lines: &Lines) -> Result<Self> {
        let users = lines.read("users", &keys.users, names)?;
        let groups = lines.read("groups", &keys.groups, names)?;
        let gpus = match lines.read("gpus", &keys.gpus, gpu_list)? {
            Some(gpus) => gpus,
            None => GpuList::parse("all")?,
        };
        Ok(Self {
            scope: Access {
                line,
                users: users.unwrap_or_default(),
                groups: groups.unwrap_or_default(),
                cgroups: Vec::new(),
                containers: Vec::new(),
                gpus,
            },
            max_gpus: lines.read("max_gpus", &keys.max_gpus, count)?,
            max_duration: lines
                .read("max_duration", &keys.max_duration, positive_duration)?
                .unwrap_or(DEFAULT_MAX_DURATION),
            time_per_week: lines.read("hours_per_week", &keys.hours_per_week, hours)?,
        })
    }

    pub fn is_for_everyone(&self) -> bool {
        self.scope.users.is_empty() && self.scope.groups.is_empty()
    }
}

/// An empty list must not come to mean everyone.
fn names(value: &Value) -> Result<Vec<String>> {
    let names = strings(value)?;
    if names.is_empty() {
        return Err(Error::invalid("the list is empty").fix("name someone, or leave the key out"));
    }
    Ok(names)
}

fn count(value: &Value) -> Result<usize> {
    let text = string(value)?;
    match text.parse() {
        Ok(count) if count > 0 => Ok(count),
        _ => Err(
            Error::invalid(format!("{} is not a whole number above 0", quoted(&text)))
                .fix("write it like 2; for no limit, leave the key out"),
        ),
    }
}

fn hours(value: &Value) -> Result<Duration> {
    let hours = match value {
        Value::Float(hours) => Some(*hours),
        _ => string(value)?.parse().ok(),
    };
    match hours.map(|hours: f64| Duration::try_from_secs_f64((hours * 3600.0).round())) {
        Some(Ok(time)) if !time.is_zero() => Ok(time),
        _ => Err(Error::invalid("expected a number of hours above 0")
            .fix("write it like 200; for no limit, leave the key out")),
    }
}

fn positive_duration(value: &Value) -> Result<Duration> {
    let length = duration(value)?;
    if length.is_zero() {
        return Err(Error::invalid("it must be at least one second"));
    }
    Ok(length)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleConfig {
    pub release_unused_after: Option<Duration>,
    pub warn_after: Option<Duration>,
    pub end_after: Option<Duration>,
}

impl IdleConfig {
    pub(super) fn read(keys: &IdleKeys, lines: &Lines) -> Result<Self> {
        Ok(Self {
            release_unused_after: lines.read(
                "release_unused_after",
                &keys.release_unused_after,
                positive_duration,
            )?,
            warn_after: lines.read("warn_after", &keys.warn_after, positive_duration)?,
            end_after: lines.read("end_after", &keys.end_after, positive_duration)?,
        })
    }
}

/// A program and its arguments.
pub(super) fn command(value: &Value) -> Result<Vec<String>> {
    let words = strings(value)?;
    if !words
        .first()
        .is_some_and(|program| program.starts_with('/'))
    {
        return Err(
            Error::invalid("it does not start with a program's full path")
                .fix("write it like [\"/usr/local/bin/tell-the-lab\", \"--quiet\"]"),
        );
    }
    Ok(words)
}
