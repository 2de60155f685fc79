//! `setup`, `pause`, `resume` and `check`.

use std::io::{IsTerminal, Write};
use std::path::Path;

use super::args::{Format, Setup};
use super::table::{BAD, BOLD, DOUBTFUL, GOOD, PLAIN, paint, wrap};
use super::{print_error, print_json, print_line};
use crate::check::{self, Finding, Outcome};
use crate::error::{Cannot, Error, Result};
use crate::gate::Gate;
use crate::host::{self, users};
use crate::policy::config::Mode;
use crate::report::{advice, containers};
use crate::setup::{Options, Plan, Removal};
use crate::text;

pub fn setup(gate: &Gate, args: &Setup) -> Result<()> {
    host::require_root()?;
    if args.undo {
        return undo(gate, args);
    }
    let plan = Plan::make(
        gate,
        Options {
            audit: args.audit,
            borrow: args.borrow,
            docker: args.docker,
        },
    )?;
    if plan.is_empty() {
        print_line("The gate is set up already; there is nothing to change.");
    } else {
        show_steps(&plan.shown()?);
        show_affected(&plan.affected_processes());
    }
    show_notes(plan.notes());
    if plan.is_empty() || !confirmed(args)? {
        return Ok(());
    }
    plan.apply()?;
    print_line(match plan.mode() {
        Mode::Enforce => {
            "\nThe gate is set up. Test it with `gpu-gate check`; undo it with\n\
             `gpu-gate setup --undo`."
        }
        Mode::Audit => {
            "\nThe gate is set up in audit mode. `gpu-gate denials` shows who would be refused."
        }
    });
    print_line(wrap(&plan.closing_words(), 0));
    if plan.mode() == Mode::Enforce {
        show_notes(advice::unconfined_jobs(&gate.world()?));
    }
    Ok(())
}

fn undo(gate: &Gate, args: &Setup) -> Result<()> {
    let Some(removal) = Removal::make(gate)? else {
        print_line("The gate is not set up; there is nothing to undo.");
        return Ok(());
    };
    show_steps(&removal.shown()?);
    show_notes(removal.notes());
    if confirmed(args)? {
        for warning in removal.apply(gate)? {
            print_error(warning);
        }
        print_line("\nThe setup is undone, and every GPU is open to everyone.");
    }
    Ok(())
}

/// Each paragraph is a line about some processes, and then the rule that would spare them.
fn show_affected(paragraphs: &[String]) {
    if paragraphs.is_empty() {
        return;
    }
    print_line(paint(
        BOLD,
        "\nOnce the gate enforces, these keep what they have open, but can open no GPU:",
    ));
    for paragraph in paragraphs {
        if let Some((summary, rule)) = paragraph.split_once('\n') {
            print_line(format!("  {}\n{rule}", wrap(summary, 2)));
        }
    }
}

/// Lines after a note's first are a rule to paste, and are not wrapped.
fn show_notes(notes: impl IntoIterator<Item = String>) {
    for note in notes {
        let (sentence, rule) = note.split_at(note.find('\n').unwrap_or(note.len()));
        print_line(paint(
            DOUBTFUL,
            format!("Note: {}{rule}", wrap(sentence, 6)),
        ));
    }
}

fn show_steps(steps: &str) {
    for line in steps.lines() {
        let style = match line.as_bytes() {
            [b'+', b'+', b'+', ..] | [b'-', b'-', b'-', ..] => BOLD,
            [b'+', ..] => GOOD,
            [b'-', ..] => BAD,
            _ => PLAIN,
        };
        print_line(paint(style, line));
    }
}

/// Whether to go ahead. Declining is a failure, so that a script does not carry on.
fn confirmed(args: &Setup) -> Result<bool> {
    if args.dry_run {
        print_line("\nThis was a dry run; nothing was changed.");
        return Ok(false);
    }
    if args.yes {
        return Ok(true);
    }
    if !std::io::stdin().is_terminal() {
        return Err(
            Error::failed("nothing was changed, because there is no terminal to ask on")
                .fix("add --yes to go ahead"),
        );
    }
    write!(std::io::stderr(), "\nGo ahead? [y/N] ").cannot(|| "ask")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).cannot(|| "ask")?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(true),
        _ => Err(Error::failed("nothing was changed")),
    }
}

pub fn pause(gate: &Gate, reason: String) -> Result<()> {
    host::require_root()?;
    gate.pause(users::operator(), reason)?;
    print_line(
        "The gate is paused: every GPU is open to everyone until `gpu-gate resume` or\n\
         the next boot.",
    );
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

pub fn check(gate: &Gate, config: Option<&Path>, job: bool, format: Format) -> Result<()> {
    let findings = match config {
        Some(path) => check::config_file(gate, path),
        None => {
            host::require_root()?;
            check::host(gate, job)?
        }
    };
    if format.json {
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
