//! `history` and `usage`. Both read the event log themselves, and so need no daemon.

use std::collections::BTreeSet;

use jiff::tz::TimeZone;

use super::args;
use super::listings::{duration, local, show};
use super::table::{BOLD, DIM, GOOD, PLAIN, Table, paint, width, wrap};
use super::{print_json, print_line};
use crate::error::{Cannot, Result};
use crate::gate::Gate;
use crate::policy::history::Ending;
use crate::policy::time::show_time;
use crate::report::GpuView;
use crate::report::history::{self, HistoryEntry, HistoryQuery};
use crate::report::usage::{self, By, Hours, Usage, UsageReport};
use crate::text::{self, printable};

/// In characters. It leaves room for the other columns in 80.
const LONGEST_BAR: f64 = 30.0;

pub fn history(gate: &Gate, args: &args::History) -> Result<()> {
    let query = HistoryQuery {
        since: &args.since,
        until: args.until.as_deref(),
        user: args.user.as_deref(),
        gpus: args.gpu_ids.as_deref(),
    };
    show(
        &history::history(gate, &query)?,
        args.format,
        "The event log has nothing of the kind in that period.",
        ["FROM", "UNTIL", "FOR", "GPUS", "USER", "AS", "ENDED"],
        history_row,
    )
}

fn history_row(entry: &HistoryEntry) -> [String; 7] {
    let ended = match entry.ended {
        None => "",
        Some(Ending::Finished) => "finished",
        Some(Ending::Unreported) => "unreported",
        Some(Ending::Expired) => "expired",
        Some(Ending::Revoked) => "revoked",
        Some(Ending::Released) => "released",
        Some(Ending::PlaceholderEnded) => "with job",
        Some(Ending::Suspended) => "suspended",
        Some(Ending::HostDown) => "host down",
    };
    let kind = match &entry.group {
        Some(group) => format!("@{group}"),
        None => entry.scheduler.as_deref().unwrap_or(entry.kind).to_owned(),
    };
    // The day is clear from the length, and a job's id needs the room.
    let until = entry.until.map(|time| {
        let time = time.to_zoned_datetime(TimeZone::system());
        time.strftime("%H:%M").to_string()
    });
    [
        local(entry.from),
        until.unwrap_or("now".to_owned()),
        duration(entry.seconds),
        gpu_cell(&entry.gpus),
        entry.user.clone(),
        format!("{kind} {}", entry.id),
        ended.to_owned(),
    ]
}

/// `0-3,6`, unless there are slices or missing GPUs among them.
fn gpu_cell(gpus: &[GpuView]) -> String {
    let mut indexes = BTreeSet::new();
    for gpu in gpus {
        let (Some(index), None) = (gpu.index, &gpu.slice) else {
            return text::gpu_list(gpus.iter().map(GpuView::label));
        };
        indexes.insert(index.0);
    }
    text::ranges(&indexes)
}

pub fn usage(gate: &Gate, args: &args::Usage) -> Result<()> {
    let is_for_page = args.html.is_some();
    let usage = Usage::gather(gate, &args.since, args.until.as_deref(), is_for_page)?;
    if let Some(path) = &args.html {
        let written = std::fs::write(path, usage::page(&usage));
        return written.cannot(|| format!("write {}", path.display()));
    }
    let report = usage.report(args.by)?;
    if args.format.json {
        return print_json(&report);
    }
    if args.csv {
        print_line(report.csv()?.trim_end());
    } else {
        print_line(render(&report));
    }
    Ok(())
}

fn render(report: &UsageReport) -> String {
    let [since, until] =
        [report.since, report.until].map(|time| show_time(time, TimeZone::system()));
    let title = format!(
        "GPU-hours on {}, {since} to {until}",
        printable(&report.host)
    );
    let mut title = paint(BOLD, wrap(&title, 0));
    if let Some(time) = report.log_begins {
        title += &format!("\n{}", wrap(&usage::log_begins_note(time), 0));
    }
    if report.total.hours_held == 0.0 {
        return format!("{title}\nThe log shows no GPU held in this period.");
    }
    let held = report.rows.iter().map(|row| row.hours.hours_held);
    let most = held.fold(0.0, f64::max);
    let heading = report.by.name().to_uppercase();
    let mut table = Table::new([&heading, "   HELD", "   BUSY", "UNKNOWN", ""]);
    for row in &report.rows {
        let [held, busy, unknown] = figures(row.hours).map(|figure| (PLAIN, figure));
        let bar = (GOOD, bar(row.hours, most));
        table.styled_row([(PLAIN, row.name.clone()), held, busy, unknown, bar]);
    }
    let [held, busy, unknown] = figures(report.total);
    let total = ["total".to_owned(), held, busy, unknown, String::new()];
    table.styled_row(total.map(|cell| (BOLD, cell)));
    let mut legend = "█ busy  ░ held, but idle  · held, load unknown".to_owned();
    if report.by == By::User {
        for (user, names) in &report.containers {
            let line = format!("The latest containers of {user}: {}", text::list(names));
            legend += &format!("\n{}", wrap(&printable(&line), 2));
        }
    }
    if report.by == By::Group {
        legend += "\nSomeone in several groups counts under each, and once in the total.";
    }
    format!("{title}\n{}\n{}", table.render(width()), paint(DIM, legend))
}

fn figures(hours: Hours) -> [String; 3] {
    let figure = |hours: f64| {
        if hours > 0.0 && hours < 0.05 {
            "   <0.1".to_owned()
        } else {
            format!("{hours:7.1}")
        }
    };
    [
        figure(hours.hours_held),
        hours.hours_busy.map_or("unknown".to_owned(), figure),
        figure(hours.hours_unknown),
    ]
}

fn bar(hours: Hours, most: f64) -> String {
    let parts = [
        ('█', hours.hours_busy.unwrap_or(0.0)),
        ('░', hours.hours_idle.unwrap_or(0.0)),
        ('·', hours.hours_unknown),
    ];
    let mut bar = Vec::new();
    let mut sum = 0.0;
    for (mark, part) in parts {
        sum += part;
        bar.resize((sum / most * LONGEST_BAR).round() as usize, mark);
    }
    String::from_iter(bar)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::history::sums::Sum;
    use crate::report::usage::Row;

    #[test]
    fn bars_are_to_scale_unsampled_hours_say_unknown_and_all_fits_80_columns() {
        let row = |name: &str, busy, idle, unknown| Row {
            name: name.to_owned(),
            hours: Sum {
                busy,
                idle,
                unknown,
            }
            .into(),
        };
        let report = UsageReport {
            host: "gpu01".to_owned(),
            since: jiff::Timestamp::UNIX_EPOCH,
            until: jiff::Timestamp::UNIX_EPOCH,
            log_begins: None,
            by: By::User,
            containers: Default::default(),
            rows: vec![row("alice", 20.0, 8.0, 2.0), row("bob", 0.0, 0.0, 5.0)],
            total: row("", 20.0, 8.0, 7.0).hours,
        };
        let shown = anstream::adapter::strip_str(&render(&report)).to_string();
        let lines: Vec<&str> = shown.lines().collect();
        assert_eq!(
            lines[2..4],
            [
                "alice     30.0     20.0      2.0  ████████████████████░░░░░░░░··",
                "bob        5.0  unknown      5.0  ·····"
            ]
        );
        assert!(lines.iter().all(|line| line.chars().count() <= 80));
    }
}
