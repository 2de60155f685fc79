//! One web page of a period's usage. It needs no other file, and runs no script.

use super::Usage;
use super::charts::{self, escape, hours, percent};
use crate::policy::history::sums::HOUR;
use crate::policy::time::show_time;

const STYLE: &str = include_str!("page.css");

pub fn page(usage: &Usage) -> String {
    let period = &usage.sums.period;
    let host = escape(&usage.host);
    let [since, until] =
        [period.since, period.until].map(|time| escape(&show_time(time, period.zone.clone())));
    let log_begins = usage.log_begins().map(super::log_begins_note);
    let log_begins = escape(&log_begins.unwrap_or_default());
    let content = if usage.sums.by_user.is_empty() {
        "<p>The log shows no GPU held in this period.</p>".to_owned()
    } else {
        [figures(usage), sections(usage)].concat()
    };
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>GPU use on {host}</title>
<style>
{STYLE}</style>
</head>
<body>
<h1>GPU use on {host}</h1>
<p class="note">{since} to {until}. {log_begins}</p>
{content}
<p class="note">A GPU is <em>held</em> while a job or a grant has it, and <em>busy</em> while it shows
any load. The load is sampled once a minute. People who share a GPU share its hours. Made by
gpu-gate.</p>
</body>
</html>
"#
    )
}

fn figures(usage: &Usage) -> String {
    let sums = &usage.sums;
    let total = sums.total;
    let gpus = usage.inventory.gpus.len().max(sums.by_gpu.len());
    let start = sums
        .period
        .start()
        .max(sums.first_event.unwrap_or_default());
    let capacity = (sums.period.end() - start) as f64 / HOUR * gpus as f64;
    let figures = [
        (hours(total.held()), "GPU-hours held".to_owned()),
        (
            percent(total.held(), capacity),
            format!("of what {} can give", crate::text::count(gpus, "GPU")),
        ),
        (
            percent(total.busy, total.busy + total.idle),
            "of the sampled hours were busy".to_owned(),
        ),
        (usage.by_user().len().to_string(), "people".to_owned()),
    ];
    let figures = figures.map(|(number, text)| format!("<li><b>{number}</b> {text}</li>\n"));
    format!("<ul class=\"figures\">\n{}</ul>\n", figures.concat())
}

fn sections(usage: &Usage) -> String {
    let sections = [
        ("Who had each GPU", charts::timeline(usage)),
        ("Hours by person", charts::people(usage)),
        ("Held against busy, in GPU-hours a day", charts::days(usage)),
    ];
    let sections =
        sections.map(|(title, chart)| format!("<section>\n<h2>{title}</h2>\n{chart}</section>\n"));
    sections.concat()
}
