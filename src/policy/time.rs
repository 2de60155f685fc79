//! Durations and times as people type and read them.

use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp, ZonedDateTime, civil};

use crate::error::{Error, Result};
use crate::text::quoted;

const DURATIONS: &str = "write it like 45s, 90m, 1h30m, 1.5h, 2d or 2-00:00:00";
const TIMES: &str =
    "write it like 17:00, \"2031-03-04 17:00\" (local time) or 2031-03-04T16:00:00Z";

/// One reading of both clocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Now {
    /// The clock that the filter reads. Nothing steps it.
    pub since_boot: Duration,
    pub boot_id: String,
    pub utc: Timestamp,
}

/// A duration of zero or more whole seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let text = text.trim();
    let refuse =
        |why| Error::invalid(format!("the duration {} {why}", quoted(text))).fix(DURATIONS);
    let bare = !text.is_empty()
        && text
            .bytes()
            .all(|b| b.is_ascii_digit() || b == b':' || b == b'.');
    if bare && text.matches(':').count() < 2 {
        return Err(refuse("is ambiguous without a unit"));
    }
    if text
        .split(|c: char| !c.is_ascii_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err(refuse("is ambiguous: M can be minutes or months"));
    }
    let spelled = match text.split_once('-') {
        Some((days, clock)) if clock.matches(':').count() == 2 => format!("{days}d {clock}"),
        _ => text.to_lowercase(),
    };
    let span: Span = spelled.parse().map_err(|_| refuse("is not understood"))?;
    let exact = span.to_duration(SpanRelativeTo::days_are_24_hours());
    let exact = exact.map_err(|_| refuse("has no fixed length"))?;
    let length = Duration::try_from(exact).map_err(|_| refuse("is negative"))?;
    Ok(Duration::from_secs(length.as_secs()))
}

/// A time after `now`. A time of day alone is its next occurrence.
pub fn parse_until(text: &str, now: &ZonedDateTime) -> Result<Timestamp> {
    let text = text.trim();
    let refuse = |why| Error::invalid(format!("the time {} {why}", quoted(text))).fix(TIMES);
    let local = |time: civil::DateTime| {
        let exact = now.time_zone().to_ambiguous_timestamp(time).unambiguous();
        exact.map_err(|_| refuse("is skipped or repeated by a change of the clocks"))
    };
    let end = if let Ok(exact) = text.parse::<Timestamp>() {
        exact
    } else if !text.contains(':') || text.contains('[') {
        return Err(refuse("is ambiguous or not understood"));
    } else if text.bytes().all(|b| b.is_ascii_digit() || b == b':') {
        let time = parse_time_of_day(text).ok_or_else(|| refuse("is not a time of day"))?;
        let day = if time > now.time() {
            Ok(now.date())
        } else {
            now.date().tomorrow()
        };
        local(
            day.map_err(|_| refuse("is out of range"))?
                .to_datetime(time),
        )?
    } else {
        local(text.parse().map_err(|_| refuse("is not understood"))?)?
    };
    if end <= now.timestamp() {
        return Err(refuse("is in the past"));
    }
    Ok(end)
}

pub fn parse_time_of_day(text: &str) -> Option<civil::Time> {
    let padding = if text.find(':') == Some(1) { "0" } else { "" };
    format!("{padding}{text}").parse().ok()
}

/// The two largest units, rounded: `2d3h`, `1h30m`, `45s`.
pub fn show_duration(length: Duration) -> String {
    let step = match length.as_secs() {
        0..600 => 1,
        600..86_400 => 60,
        _ => 3600,
    };
    show_seconds(length.as_secs().saturating_add(step / 2) / step * step)
}

/// Every unit that it takes: `30d10m`.
pub fn show_seconds(seconds: u64) -> String {
    if seconds == 0 {
        return "0s".to_owned();
    }
    let parts = [
        (seconds / 86_400, 'd'),
        (seconds / 3600 % 24, 'h'),
        (seconds / 60 % 60, 'm'),
        (seconds % 60, 's'),
    ];
    let parts = parts.iter().filter(|(count, _)| *count > 0);
    parts
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect()
}

/// `2031-03-04 17:00 CET`
pub fn show_time(time: Timestamp, zone: TimeZone) -> String {
    time.to_zoned_datetime(zone)
        .strftime("%Y-%m-%d %H:%M %Z")
        .to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_duration_is_read_as_meant() {
        for (text, seconds) in [
            ("45s", 45),
            ("2h", 7200),
            ("2H", 7200),
            ("30d", 30 * 86_400),
            ("90m", 5400),
            ("1h30m", 5400),
            ("1.5h", 5400),
            ("1:30:00", 5400),
            ("2 days", 172_800),
            ("2-00:00:00", 172_800),
            ("1w", 604_800),
        ] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_secs(seconds)),
                "{text}"
            );
        }
    }

    #[test]
    fn a_doubtful_duration_is_refused_with_the_reason() {
        for (text, cause) in [
            ("90", "ambiguous"),
            ("1:30", "ambiguous"),
            ("1M", "ambiguous"),
            ("1 month", "no fixed length"),
            ("-1h", "negative"),
            ("2-12", "not understood"),
            ("", "not understood"),
        ] {
            let message = parse_duration(text).unwrap_err().message;
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    fn until(text: &str) -> Result<String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let noon = "2031-03-03T11:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(berlin);
        parse_until(text, &noon).map(|end| end.to_string())
    }

    #[test]
    fn times_are_local_unless_they_say_otherwise() {
        assert_eq!(until("17:00").unwrap(), "2031-03-03T16:00:00Z");
        assert_eq!(until("9:00").unwrap(), "2031-03-04T08:00:00Z");
        assert_eq!(until("2031-03-04 17:00").unwrap(), "2031-03-04T16:00:00Z");
        assert_eq!(
            until("2031-03-04T16:00:00Z").unwrap(),
            "2031-03-04T16:00:00Z"
        );
    }

    #[test]
    fn a_doubtful_time_is_refused_with_the_reason() {
        for (text, cause) in [
            ("17", "ambiguous"),
            ("2031-03-04", "ambiguous"),
            ("17:00+02:00", "not understood"),
            ("25:00", "not a time of day"),
            ("2031-03-30 02:30", "change of the clocks"),
            ("2030-01-01 10:00", "in the past"),
        ] {
            let message = until(text).unwrap_err().message;
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn a_duration_is_shown_in_its_two_largest_units() {
        let shown = [0, 45, 3597, 5420, 183_900].map(|s| show_duration(Duration::from_secs(s)));
        assert_eq!(shown, ["0s", "45s", "1h", "1h30m", "2d3h"]);
    }
}
