//! `grants`, `queue`, `jobs`, `denials` and `metrics`. All of them work while the daemon is down.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use jiff::tz::TimeZone;

use super::args::Format;
use super::lending::recipient;
use super::table::{Table, width};
use super::{print_json, print_line};
use crate::bus::client;
use crate::error::Result;
use crate::gate::Gate;
use crate::host::{disk, journal::OrWarn};
use crate::policy::denials::Tally;
use crate::policy::time::{parse_duration, show_duration};
use crate::report::borrowing::WaiterView;
use crate::report::denials::Summary;
use crate::report::{GpuView, GrantView, JobView, metrics};
use crate::store::CONFIG;
use crate::text;

const DENIAL_HEADINGS: [&str; 7] = [
    "USER", "WHERE", "PROGRAM", "GPUS", "REFUSED", "AUDITED", "LAST",
];

/// Prints `items` as JSON, as a table, or as the sentence for none.
pub fn show<T: serde::Serialize, const N: usize>(
    items: &[T],
    format: Format,
    none: &str,
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if format.json {
        return print_json(&items);
    }
    if items.is_empty() {
        print_line(none);
        return Ok(());
    }
    let mut table = Table::new(headings);
    for item in items {
        table.row(row(item));
    }
    print_line(table.render(width()));
    Ok(())
}

pub fn duration(seconds: u64) -> String {
    show_duration(Duration::from_secs(seconds))
}

pub fn local(time: jiff::Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system())
        .strftime("%b %d %H:%M")
        .to_string()
}

pub fn grants(gate: &Gate, format: Format) -> Result<()> {
    gate.store.grants().load()?;
    let mut grants = GrantView::all(&gate.world()?);
    if !format.json {
        grants.dedup_by_key(|grant| grant.shared_id());
    }
    show(
        &grants,
        format,
        "There are no grants.",
        ["ID", "USER", "GPUS", "UNTIL", "LEFT", "BY", "REASON"],
        grant_row,
    )
}

fn grant_row(grant: &GrantView) -> [String; 7] {
    let mut user = recipient(&grant.user, grant.group.as_deref());
    if grant.orphaned && grant.group.is_none() {
        user += " (orphaned)";
    }
    let mut gpus = Vec::new();
    for gpu in &grant.gpus {
        if grant.suspended.contains(gpu) {
            gpus.push(format!("{} (suspended)", gpu.label()));
        } else {
            gpus.push(gpu.label());
        }
    }
    [
        grant.shared_id().to_string(),
        user,
        text::gpu_list(gpus),
        local(grant.until),
        duration(grant.seconds_left),
        grant.granted_by.clone(),
        grant.reason.clone(),
    ]
}

pub fn queue(gate: &Gate, format: Format) -> Result<()> {
    show(
        &WaiterView::all(&gate.world()?),
        format,
        "Nobody is waiting.",
        WAITER_HEADINGS,
        waiter_row,
    )
}

pub const WAITER_HEADINGS: [&str; 7] = [
    "PLACE",
    "USER",
    "WANTS",
    "FOR",
    "WAITED",
    "STARTS IN",
    "REASON",
];

pub fn waiter_row(waiter: &WaiterView) -> [String; 7] {
    let wants = match waiter.gpus.as_slice() {
        [] => text::count(waiter.count, "GPU"),
        gpus => text::gpus(gpus.iter().map(GpuView::label)),
    };
    let start = match (&waiter.limit, waiter.starts_in_seconds) {
        (Some(_), _) => "at own limit".to_owned(),
        (None, Some(0) | None) => "?".to_owned(),
        (None, Some(seconds)) => duration(seconds),
    };
    [
        waiter.place.to_string(),
        waiter.user.clone(),
        wants,
        waiter.seconds.map_or("-".to_owned(), duration),
        duration(waiter.seconds_waited),
        start,
        waiter.reason.clone(),
    ]
}

pub fn jobs(gate: &Gate, format: Format) -> Result<()> {
    client::update_jobs();
    show(
        &JobView::all(&gate.world()?),
        format,
        "No job is running.",
        ["SCHEDULER", "ID", "USER", "GPUS", "RUNNING"],
        job_row,
    )
}

fn job_row(job: &JobView) -> [String; 5] {
    let mut gpus = text::gpu_list(job.gpus.iter().map(GpuView::label));
    if job.unconfined {
        gpus += " (unconfined)";
    }
    [
        job.scheduler.clone(),
        job.id.clone(),
        job.user.clone(),
        gpus,
        duration(job.seconds_running),
    ]
}

pub fn denials(gate: &Gate, since: &str, format: Format) -> Result<()> {
    let period = parse_duration(since)?;
    let denials = match client::denials(period) {
        Ok(denials) => denials,
        // These are as the daemon last stored them.
        Err(_) => gate
            .store
            .denials::<Tally>()
            .load()?
            .summaries(period, &gate.world()?),
    };
    let none = format!("No open was refused in the last {}.", show_duration(period));
    show(&denials, format, &none, DENIAL_HEADINGS, denial_row)?;
    let rules: BTreeSet<&String> = denials.iter().filter_map(|row| row.rule.as_ref()).collect();
    if !format.json && !rules.is_empty() {
        print_line(format!(
            "\nTo let a service in, add its rule to {CONFIG} and run\n`sudo gpu-gate reload`:"
        ));
        for rule in rules {
            print_line(format!("\n{rule}"));
        }
    }
    Ok(())
}

fn denial_row(denial: &Summary) -> [String; 7] {
    // During an upgrade, the daemon may still be a release that sends no `place`.
    let place = if denial.place.is_empty() {
        &denial.unit
    } else {
        &denial.place
    };
    [
        denial.user.clone(),
        denial
            .container
            .as_ref()
            .map_or(place.clone(), |name| format!("docker:{name}")),
        denial.program.clone(),
        denied_gpus(denial),
        denial.refused.to_string(),
        denial.audited.to_string(),
        local(denial.last),
    ]
}

/// `0-3,6`, `0,missing`, or `-` if only nodes that belong to no GPU were tried.
fn denied_gpus(denial: &Summary) -> String {
    let mut parts = Vec::new();
    if !denial.gpus.is_empty() {
        parts.push(text::ranges(&denial.gpus));
    }
    if !denial.missing_gpus.is_empty() {
        parts.push("missing".to_owned());
    }
    if parts.is_empty() {
        return "-".to_owned();
    }
    parts.join(",")
}

pub fn metrics(gate: &Gate, output: Option<&Path>, format: Format) -> Result<()> {
    let gpu_seconds = gate.gpu_seconds().or_warn().unwrap_or_default();
    let families = metrics::families(&super::current_status(gate)?, gpu_seconds);
    if format.json {
        return print_json(&families);
    }
    let text: String = families.iter().map(ToString::to_string).collect();
    if let Some(path) = output {
        return disk::replace(&Path::new(".").join(path), text.as_bytes(), 0o644);
    }
    print_line(text.trim_end());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_denials_table_shows_the_gpus_and_fits_80_columns() {
        let denial: Summary = serde_json::from_value(serde_json::json!({
            "user": "alice", "uid": 1000, "unit": "docker-*", "place": "Docker container",
            "program": "pt_main_thread", "refused": 123_456, "audited": 0,
            "gpus": [0, 1, 2, 3, 4, 5, 7], "last": "2031-03-04T12:00:00Z",
        }))
        .unwrap();
        let mut table = Table::new(DENIAL_HEADINGS);
        table.row(denial_row(&denial));
        let shown = anstream::adapter::strip_str(&table.render(80)).to_string();
        assert!(
            shown.contains("Docker container  pt_main_thread  0-5,7  123456"),
            "{shown}"
        );
        assert!(!shown.contains('…') && shown.lines().all(|line| line.len() <= 80));
    }
}
