//! `grant`, `extend`, `revoke`, `drain` and `undrain`. These only ask the daemon, and report.

use std::time::Duration;

use jiff::ZonedDateTime;

use super::args::{Extend, Grant, Revoke};
use super::table::wrap;
use super::{print_json, print_line, reclaim};
use crate::bus::client::{self, Options};
use crate::error::{Kind, Result};
use crate::gate::Gate;
use crate::policy::lending::Extension;
use crate::policy::time::{parse_duration, parse_until};
use crate::report::outcome::CleanupOutcome;
use crate::report::{GpuView, GrantView, term};
use crate::text::{self, printable};

fn time_until(text: &str) -> Result<Duration> {
    let now = ZonedDateTime::now();
    let left = parse_until(text, &now)?.duration_since(now.timestamp());
    Ok(Duration::from_secs(left.unsigned_abs().as_secs() + 1))
}

/// `alice`, or `@class` for a grant to a group.
pub fn recipient(user: &str, group: Option<&str>) -> String {
    group.map_or(user.to_owned(), |group| format!("@{group}"))
}

/// `GPU 0`, or `GPUs 0, 2`.
pub fn labels(gpus: &[GpuView]) -> String {
    text::gpus(gpus.iter().map(GpuView::label))
}

fn print_grant(grant: &GrantView) {
    print_line(format!(
        "Grant {}: {} may use {} {}.",
        grant.shared_id(),
        printable(&recipient(&grant.user, grant.group.as_deref())),
        labels(&grant.gpus),
        term(grant.until, grant.seconds_left)
    ));
}

pub fn grant(args: &Grant) -> Result<()> {
    let length = match &args.until {
        Some(time) => time_until(time)?,
        None => parse_duration(args.length.as_deref().unwrap_or_default())?,
    };
    let mut options = Options::from([
        ("reason", args.reason.clone().into()),
        ("force", args.force.into()),
        ("reserve", args.reserve.into()),
    ]);
    if let Some(count) = args.count {
        options.insert("count", count.into());
    }
    let outcome = client::grant(&args.user, args.gpus.as_slice(), length, &options)?;
    if args.format.json {
        return print_json(&outcome.grant);
    }
    print_grant(&outcome.grant);
    for gpu in &outcome.grant.gpus {
        let node = gpu.node.as_deref().unwrap_or("-");
        let uuid = gpu.uuid.as_deref().unwrap_or("-");
        print_line(format!("  GPU {}  {node}  {uuid}", gpu.label()));
    }
    for note in &outcome.notes {
        print_line(wrap(note, 0));
    }
    Ok(())
}

pub fn extend(args: &Extend) -> Result<()> {
    let extension = match &args.until {
        Some(time) => Extension::To(time_until(time)?),
        None => Extension::By(parse_duration(args.by.as_deref().unwrap_or_default())?),
    };
    let grant = client::extend(args.id, extension)?.grant;
    if args.format.json {
        return print_json(&grant);
    }
    print_grant(&grant);
    Ok(())
}

pub fn revoke(gate: &Gate, args: &Revoke) -> Result<()> {
    let mut options = Options::from([
        ("reason", args.reason.clone().into()),
        ("reclaim", args.reclaim.into()),
    ]);
    if !args.ids.is_empty() {
        options.insert("ids", args.ids.clone().into());
    }
    if let Some(user) = &args.user {
        options.insert("user", user.clone().into());
    }
    let grace = if args.reclaim {
        gate.settings()?.grace
    } else {
        Duration::ZERO
    };
    let outcome = client::revoke(&options, grace).map_err(|error| match error.kind {
        Kind::NotAuthorized => {
            error.add_hint("to give back a grant of your own, run `gpu-gate release`")
        }
        _ => error,
    })?;
    if args.format.json {
        print_json(&outcome)?;
    } else {
        print_revoked(&outcome);
    }
    reclaim::check_finished(&outcome)
}

fn print_revoked(outcome: &CleanupOutcome) {
    for grant in &outcome.revoked {
        let gpus = labels(&grant.gpus);
        let user = printable(&grant.user);
        print_line(match &grant.group {
            Some(group) => format!("{user} no longer shares {gpus} with @{}.", printable(group)),
            None => format!("Grant {} of {gpus} to {user} is revoked.", grant.id),
        });
    }
    for process in &outcome.ended {
        print_line(wrap(&format!("Ended {process}."), 0));
    }
    for process in &outcome.left {
        print_line(wrap(
            &format!("Still running: {process}. `gpu-gate reclaim --yes` ends it."),
            0,
        ));
    }
    for note in &outcome.notes {
        print_line(wrap(note, 0));
    }
}

pub fn drain(gpus: &str, reason: &str) -> Result<()> {
    let outcome = client::drain(gpus, reason)?;
    let gpus = labels(&outcome.gpus);
    print_line(format!(
        "Drained {gpus}: not lent again until `gpu-gate undrain`."
    ));
    for note in &outcome.notes {
        print_line(wrap(note, 0));
    }
    Ok(())
}

pub fn undrain(gpus: &str) -> Result<()> {
    let outcome = client::undrain(gpus)?;
    let gpus = labels(&outcome.gpus);
    print_line(format!("Undrained {gpus}."));
    Ok(())
}
