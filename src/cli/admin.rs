//! `pause`, `resume`, `reload` and `check`.

use super::args::{Check, Format, Pause};
use super::setup::show_notes;
use super::table::{BAD, DOUBTFUL, GOOD, paint, wrap};
use super::{print_error, print_json, print_line};
use crate::bus;
use crate::check::{self, Finding, Outcome};
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::host::{self, systemd, users};
use crate::policy::time::parse_duration;
use crate::report::{advice, containers, term};
use crate::setup::assets::BINARY;
use crate::text;

pub fn pause(gate: &Gate, args: Pause) -> Result<()> {
    let length = args.length.as_deref().map(parse_duration).transpose()?;
    host::require_root()?;
    gate.pause(users::operator(), args.reason, length)?;
    let mut how_long = "until `gpu-gate resume` or the next boot".to_owned();
    if let Some(end) = gate.pause_end().ok().flatten() {
        let now = host::now()?;
        let command = [BINARY, "resume-if-due"];
        if let Err(error) = systemd::run_later(end.left(&now), "GPU gate: end the pause", &command)
        {
            gate.store.pause_end().remove()?;
            return Err(error
                .context("the gate is paused, but will not resume by itself")
                .fix("run `gpu-gate resume` when you are done"));
        }
        how_long = term(end.utc, end.seconds_left(&now));
    }
    let said = format!("The gate is paused: every GPU is open to everyone {how_long}.");
    print_line(wrap(&said, 0));
    let world = gate.readable_part_of_world()?;
    show_notes(advice::disturbed_jobs(&world));
    show_notes(containers::widened(&world));
    Ok(())
}

pub fn resume(gate: &Gate) -> Result<()> {
    host::require_root()?;
    if !gate.resume(users::operator())? {
        print_line("The gate was not paused.");
        return Ok(());
    }
    print_line("The gate is back. `gpu-gate reclaim` lists who opened a GPU meanwhile.");
    show_notes(advice::unconfined_jobs(&gate.world()?));
    Ok(())
}

pub fn resume_if_due(gate: &Gate) -> Result<()> {
    host::require_root()?;
    gate.resume_if_due(users::operator())
}

pub fn reload(format: Format) -> Result<()> {
    let warnings = bus::client::reload()?;
    if format.json {
        return print_json(&serde_json::json!({ "notes": warnings }));
    }
    for warning in warnings {
        print_error(warning);
    }
    print_line("The config is in force.");
    Ok(())
}

pub fn check(gate: &Gate, args: &Check) -> Result<()> {
    if args.config.is_none() || args.host {
        host::require_root()?;
    }
    let findings = match &args.config {
        Some(path) if args.host => check::config_file_on_host(gate, path),
        Some(path) => check::config_file(gate, path),
        None => check::host(gate, args.job)?,
    };
    if args.format.json {
        print_json(&findings)?;
    } else {
        for finding in &findings {
            show_finding(finding);
        }
    }
    let failed = findings
        .iter()
        .filter(|finding| finding.outcome == Outcome::Failed)
        .count();
    if failed > 0 {
        let all = text::count(findings.len(), "check");
        return Err(Error::failed(format!("{failed} of {all} failed")));
    }
    Ok(())
}

fn show_finding(finding: &Finding) {
    let mark = match finding.outcome {
        Outcome::Ok => paint(GOOD, "ok  "),
        Outcome::Warning => paint(DOUBTFUL, "warn"),
        Outcome::Failed => paint(BAD, "FAIL"),
    };
    print_line(format!("{mark}  {}: {}", finding.check, finding.message));
    if let Some(fix) = &finding.fix {
        for line in fix.lines() {
            print_line(format!("      {line}"));
        }
    }
}
