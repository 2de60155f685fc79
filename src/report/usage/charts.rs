//! The page's three charts. Their marks are boxes sized in percent, so that they fit any width.

use std::collections::BTreeMap;

use super::Usage;
use crate::policy::history::sums::{HOUR, Sum};
use crate::text::{printable, shorten};

/// The number of equal steps into which the timeline divides the period.
pub const STEPS: usize = 360;
/// The style sheet has a colour for each of these, and one for everyone else.
const COLOURED_PEOPLE: usize = 8;
const MOST_DATES_SHOWN: usize = 5;

const LOAD_LEGEND: &str = r#"<ul class="legend">
<li><i class="busy"></i>busy</li><li><i class="idle"></i>held, but idle</li>
<li><i class="unknown"></i>held, load unknown</li>
</ul>
"#;

pub fn escape(text: &str) -> String {
    html_escape::encode_quoted_attribute(&printable(text)).into_owned()
}

pub fn hours(hours: f64) -> String {
    let decimals = if hours < 10.0 { 1 } else { 0 };
    format!("{hours:.decimals$}")
}

pub fn percent(part: f64, whole: f64) -> String {
    if whole > 0.0 {
        format!("{:.0}%", part / whole * 100.0)
    } else {
        "unknown".to_owned()
    }
}

/// Three boxes whose `dimension` is that of each part of `sum`, where `full` is 100%.
fn stack(sum: Sum, full: f64, dimension: &str) -> String {
    let parts = [
        ("busy", sum.busy),
        ("idle", sum.idle),
        ("unknown", sum.unknown),
    ];
    let mut boxes = String::new();
    for (class, part) in parts.into_iter().filter(|(_, part)| *part > 0.0) {
        let size = part / full * 100.0;
        boxes += &format!(r#"<i class="{class}" style="{dimension}:{size:.2}%"></i>"#);
    }
    boxes
}

/// Some of the days, each at the place that `place_of` gives its number, from 0 to 1.
fn date_axis(usage: &Usage, place_of: impl Fn(usize) -> f64) -> String {
    let days = &usage.sums.by_day;
    let format = if days.len() > 366 { "%b %Y" } else { "%b %-d" };
    let mut labels = String::new();
    let mut last_place = f64::MIN;
    let every = days.len().div_ceil(MOST_DATES_SHOWN);
    for (at, (day, _)) in days.iter().enumerate().step_by(every) {
        let place = place_of(at) * 100.0;
        // Any closer, and it would run into its neighbour or off the edge on a phone.
        if place >= last_place + 16.0 && place <= 86.0 {
            let date = day.strftime(format);
            labels += &format!(r#"<span style="left:{place:.2}%">{date}</span>"#);
            last_place = place;
        }
    }
    format!("<span></span><div class=\"axis\">{labels}</div>\n")
}

/// Who held a GPU most in one step, and whether it was mostly idle. `None` if it was mostly free.
fn main_holder<'a>(holders: &BTreeMap<&'a str, Sum>, step_hours: f64) -> Option<(&'a str, bool)> {
    let held: f64 = holders.values().map(|sum| sum.held()).sum();
    let (name, sum) = holders
        .iter()
        .max_by(|(_, one), (_, other)| one.held().total_cmp(&other.held()))?;
    (held >= step_hours / 4.0).then_some((name, sum.idle > sum.held() / 2.0))
}

fn lane(usage: &Usage, label: &str, colours: &BTreeMap<&str, usize>) -> String {
    let sums = &usage.sums;
    let mut steps = vec![BTreeMap::<&str, Sum>::new(); STEPS];
    let own = sums.timeline.iter();
    for (_, stored) in own.filter(|(name, _)| usage.label_of(name) == label) {
        for (step, holders) in steps.iter_mut().zip(stored) {
            for (user, sum) in holders {
                *step.entry(&user.name).or_default() += *sum;
            }
        }
    }
    let step_hours = (sums.period.end() - sums.period.start()) as f64 / HOUR / STEPS as f64;
    let holders: Vec<_> = steps
        .iter()
        .map(|step| main_holder(step, step_hours))
        .collect();
    let mut marks = String::new();
    let mut at = 0;
    for run in holders.chunk_by(PartialEq::eq) {
        if let Some((name, is_idle)) = run[0] {
            let colour = colours.get(name).unwrap_or(&COLOURED_PEOPLE);
            let (class, remark) = if is_idle {
                (" pale", ", idle")
            } else {
                ("", "")
            };
            let [left, width] = [at, run.len()].map(|steps| steps as f64 / STEPS as f64 * 100.0);
            marks += &format!(
                r#"<i class="c{colour}{class}" style="left:{left:.2}%;width:{width:.2}%" title="{}{remark}"></i>"#,
                escape(name)
            );
        }
        at += run.len();
    }
    let label = escape(&shorten(label.trim_start_matches("GPU-"), 6));
    format!("<span>GPU {label}</span><div class=\"lane\">{marks}</div>\n")
}

pub fn timeline(usage: &Usage) -> String {
    let people = usage.by_user();
    let mut colours = BTreeMap::new();
    let mut legend = String::new();
    for (colour, (name, _)) in people.iter().take(COLOURED_PEOPLE).enumerate() {
        colours.insert(name.as_str(), colour);
        legend += &format!("<li><i class=\"c{colour}\"></i>{}</li>\n", escape(name));
    }
    if people.len() > COLOURED_PEOPLE {
        legend += &format!("<li><i class=\"c{COLOURED_PEOPLE}\"></i>everyone else</li>\n");
    }
    let gpus = usage.by_gpu();
    let lanes: String = gpus
        .iter()
        .map(|(label, _)| lane(usage, label, &colours))
        .collect();
    let period = &usage.sums.period;
    let days = period.days();
    let length = (period.end() - period.start()) as f64;
    let axis = date_axis(usage, |day| (days[day].1 - period.start()) as f64 / length);
    format!(
        "<div class=\"chart\">\n{lanes}{axis}</div>\n<ul class=\"legend\">\n{legend}\
         <li>pale: held, but idle</li>\n</ul>\n"
    )
}

pub fn people(usage: &Usage) -> String {
    let people = usage.by_user();
    let most = people.first().map_or(0.0, |(_, sum)| sum.held());
    let mut rows = String::new();
    for (name, sum) in &people {
        let is_sampled = sum.busy + sum.idle > 0.0;
        let busy = if is_sampled {
            hours(sum.busy)
        } else {
            "unknown".to_owned()
        };
        rows += &format!(
            "<tr><th scope=\"row\">{}</th><td><div class=\"bar\">{}</div></td>\
             <td>{}</td><td>{busy}</td></tr>\n",
            escape(name),
            stack(*sum, most, "width"),
            hours(sum.held())
        );
    }
    format!(
        "<table>\n<thead><tr><th>Person</th><td></td><th>Held</th><th>Busy</th></tr></thead>\n\
         <tbody>\n{rows}</tbody>\n</table>\n{LOAD_LEGEND}"
    )
}

pub fn days(usage: &Usage) -> String {
    let days = &usage.sums.by_day;
    let most = days.iter().map(|(_, sum)| sum.held()).fold(0.0, f64::max);
    let mut columns = String::new();
    for (day, sum) in days {
        columns += &format!(
            "<div title=\"{day}: {} held, {} busy, {} unknown\">{}</div>\n",
            hours(sum.held()),
            hours(sum.busy),
            hours(sum.unknown),
            stack(*sum, most, "height")
        );
    }
    let axis = date_axis(usage, |day| day as f64 / days.len() as f64);
    format!(
        "<div class=\"chart\">\n<div class=\"scale\"><span>{}</span><span>0</span></div>\n\
         <div class=\"columns\">\n{columns}</div>\n{axis}</div>\n{LOAD_LEGEND}",
        hours(most)
    )
}
