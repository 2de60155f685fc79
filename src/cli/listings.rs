//! `grants`, `jobs`, `denials` and `metrics`. All of them work while the daemon is down.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use jiff::tz::TimeZone;

use super::args::Format;
use super::table::{Table, width};
use super::{print_json, print_line};
use crate::bus::client;
use crate::error::Result;
use crate::gate::{self, config_file::CONFIG};
use crate::host::disk;
use crate::policy::time::{parse_duration, show_duration};
use crate::report::{GpuView, GrantView, JobView, metrics};
use crate::store;
use crate::text::list;

/// Prints `items` as JSON, as a table, or as the sentence for none.
fn show<T: serde::Serialize, const N: usize>(
    items: &[T],
    format: Format,
    none: &str,
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if format.json {
        return print_json(&items);
    }
    let mut table = Table::new(headings);
    items.iter().for_each(|item| table.row(row(item)));
    print_line(if items.is_empty() {
        none.to_owned()
    } else {
        table.render(width())
    });
    Ok(())
}

fn duration(seconds: u64) -> String {
    show_duration(Duration::from_secs(seconds))
}

fn local(time: jiff::Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system())
        .strftime("%b %d %H:%M")
        .to_string()
}

pub fn grants(format: Format) -> Result<()> {
    store::GRANTS.load()?;
    show(
        &GrantView::all(&gate::look()),
        format,
        "There are no grants.",
        ["ID", "USER", "GPUS", "UNTIL", "LEFT", "BY", "REASON"],
        |grant| {
            let label = |gpu: &GpuView| {
                if grant.suspended.contains(gpu) {
                    format!("{} (suspended)", gpu.label())
                } else {
                    gpu.label()
                }
            };
            let gpus = list(grant.gpus.iter().map(label));
            [
                grant.id.to_string(),
                if grant.orphaned {
                    format!("{} (orphaned)", grant.user)
                } else {
                    grant.user.clone()
                },
                gpus,
                local(grant.until),
                duration(grant.seconds_left),
                grant.granted_by.clone(),
                grant.reason.clone(),
            ]
        },
    )
}

pub fn jobs(format: Format) -> Result<()> {
    client::update_jobs();
    show(
        &JobView::all(&gate::look()),
        format,
        "No job is running.",
        ["SCHEDULER", "ID", "USER", "GPUS", "RUNNING"],
        |job| {
            [
                job.scheduler.clone(),
                job.id.clone(),
                job.user.clone(),
                list(job.gpus.iter().map(GpuView::label))
                    + if job.unconfined { " (unconfined)" } else { "" },
                duration(job.seconds_running),
            ]
        },
    )
}

pub fn denials(since: &str, format: Format) -> Result<()> {
    let period = parse_duration(since)?;
    let denials = client::denials(period)?;
    let none = format!("No open was refused in the last {}.", show_duration(period));
    show(
        &denials,
        format,
        &none,
        ["USER", "UNIT", "PROGRAM", "REFUSED", "AUDITED", "LAST"],
        |row| {
            [
                row.user.clone(),
                row.unit.clone(),
                row.program.clone(),
                row.refused.to_string(),
                row.audited.to_string(),
                local(row.last),
            ]
        },
    )?;
    let rules: BTreeSet<&String> = denials.iter().filter_map(|row| row.rule.as_ref()).collect();
    if !format.json && !rules.is_empty() {
        print_line(format!(
            "\nTo let a service in, add its rule to {CONFIG} and run\n`systemctl reload gpu-gate`:"
        ));
        rules
            .into_iter()
            .for_each(|rule| print_line(format!("\n{rule}")));
    }
    Ok(())
}

pub fn metrics(output: Option<&Path>, format: Format) -> Result<()> {
    let families = metrics::families(&client::status());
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
