//! The time that a report covers.

use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};

use super::Milliseconds;
use crate::error::{Error, Kind, Result};
use crate::policy::time::{parse_duration, parse_time_of_day, show_time};
use crate::text::quoted;

const FORMS: &str = "write it like 30d, 22:00, 2031-03, 2031-03-04 or \"2031-03-04 17:00\"";
const MAX_DAYS: u64 = 3660;

#[derive(Clone, Debug)]
pub struct Period {
    pub since: Timestamp,
    pub until: Timestamp,
    pub zone: TimeZone,
}

impl Period {
    /// `since` counts back from the period's end, and `until` from now.
    pub fn parse(since: &str, until: Option<&str>, now: &ZonedDateTime) -> Result<Self> {
        let zone = now.time_zone().clone();
        let until = match until {
            Some(text) => parse_past(text, now).map_err(|error| error.context("--until"))?,
            None => now.timestamp(),
        };
        let until = until.min(now.timestamp());
        let since = parse_past(since, &until.to_zoned_datetime(zone.clone()))
            .map_err(|error| error.context("--since"))?;
        if since >= until {
            let [since, until] = [since, until].map(|time| show_time(time, zone.clone()));
            return Err(
                Error::invalid(format!("the period from {since} to {until} is empty"))
                    .fix("--since must be in the past, and before --until"),
            );
        }
        if until.duration_since(since).unsigned_abs() > Duration::from_secs(MAX_DAYS * 86_400) {
            let message = format!("the period is longer than {MAX_DAYS} days");
            return Err(Error::new(Kind::LimitExceeded, message).fix("give a later --since"));
        }
        Ok(Self { since, until, zone })
    }

    pub fn start(&self) -> Milliseconds {
        self.since.as_millisecond()
    }

    pub fn end(&self) -> Milliseconds {
        self.until.as_millisecond()
    }

    /// Each local day that it touches, with the time at which its part of that day begins.
    pub fn days(&self) -> Vec<(civil::Date, Milliseconds)> {
        let mut date = self.since.to_zoned_datetime(self.zone.clone()).date();
        let mut days = vec![(date, self.start())];
        while let Ok(next) = date.tomorrow()
            && let Some(start) = local(next.into(), &self.zone).filter(|start| *start < self.until)
        {
            days.push((next, start.as_millisecond()));
            date = next;
        }
        days
    }
}

/// A time that a change of the clocks repeats is the first, and one that it skips is the next.
fn local(time: civil::DateTime, zone: &TimeZone) -> Option<Timestamp> {
    zone.to_ambiguous_timestamp(time).compatible().ok()
}

fn parse_past(text: &str, from: &ZonedDateTime) -> Result<Timestamp> {
    let text = text.trim();
    let zone = from.time_zone();
    let time = if let Ok(exact) = text.parse() {
        Some(exact)
    } else if text.find('-') == Some(4) {
        let day = if text.len() == "2031-03".len() {
            "-01"
        } else {
            ""
        };
        let time = format!("{text}{day}").parse().ok();
        time.and_then(|time| local(time, zone))
    } else if text.contains(':') {
        last_occurrence(text, from)
    } else {
        let length = parse_duration(text).map_err(|error| error.fix(FORMS))?;
        from.timestamp().checked_sub(length).ok()
    };
    time.ok_or_else(|| Error::invalid(format!("there is no time {}", quoted(text))).fix(FORMS))
}

fn last_occurrence(text: &str, before: &ZonedDateTime) -> Option<Timestamp> {
    let time = parse_time_of_day(text)?;
    let day = if time < before.time() {
        before.date()
    } else {
        before.date().yesterday().ok()?
    };
    local(day.to_datetime(time), before.time_zone())
}
