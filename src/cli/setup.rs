//! `setup`: showing a plan, asking, and saying what was done.

use std::io::{IsTerminal, Write};
use std::path::Path;

use serde::Serialize;

use super::args::Setup;
use super::table::{BAD, BOLD, DOUBTFUL, GOOD, PLAIN, paint, wrap};
use super::{print_error, print_json, print_line};
use crate::error::{Cannot, Error, Result};
use crate::gate::Gate;
use crate::host;
use crate::policy::config::Mode;
use crate::report::advice;
use crate::setup::image::{Image, ImagePlan};
use crate::setup::{Options, Plan, Preview, Removal};

/// What a setup or an undo has to say once it is done.
#[derive(Default)]
struct Done {
    words: String,
    notes: Vec<String>,
    /// Failures that did not stop it.
    warnings: Vec<Error>,
}

/// What `--json` prints.
#[derive(Serialize)]
struct Report {
    /// After a dry run, whether a real one would change anything.
    changed: bool,
    dry_run: bool,
    steps: Vec<String>,
    affected: Vec<String>,
    notes: Vec<String>,
    warnings: Vec<Error>,
}

pub fn host(gate: &Gate, args: &Setup) -> Result<()> {
    host::require_root()?;
    if args.undo {
        let removal = Removal::make(gate)?;
        return carry_out(args, removal.preview()?, || {
            Ok(Done {
                warnings: removal.apply(gate)?,
                words: "The setup is undone, and every GPU is open to everyone.".to_owned(),
                ..Done::default()
            })
        });
    }
    let options = Options {
        audit: args.audit,
        borrow: args.borrow,
        docker: args.docker,
    };
    let plan = Plan::make(gate, options)?;
    carry_out(args, plan.preview()?, || {
        plan.apply()?;
        let mut done = Done::default();
        let state = match plan.mode() {
            Mode::Enforce => {
                done.notes.extend(advice::unconfined_jobs(&gate.world()?));
                "The gate is set up. Test it with `gpu-gate check`; undo it with\n\
                 `gpu-gate setup --undo`."
            }
            Mode::Audit => {
                "The gate is set up in audit mode. `gpu-gate denials` shows who would be refused."
            }
        };
        done.words = format!("{state}\n{}", wrap(&plan.closing_words(), 0));
        Ok(done)
    })
}

pub fn image(root: &Path, args: &Setup) -> Result<()> {
    host::require_root()?;
    let image = Image::enter(root)?;
    if args.undo {
        return carry_out(args, image.undo_preview()?, || {
            Ok(Done {
                warnings: image.undo()?,
                words: "The setup is undone. A node that boots from this image is open.".to_owned(),
                ..Done::default()
            })
        });
    }
    let plan = ImagePlan::make(&image, args.audit)?;
    carry_out(args, plan.preview()?, || {
        plan.apply()?;
        Ok(Done {
            words:
                "The image is set up. Boot a node from it, and run `gpu-gate check --job` there."
                    .to_owned(),
            ..Done::default()
        })
    })
}

fn carry_out(args: &Setup, preview: Preview, apply: impl FnOnce() -> Result<Done>) -> Result<()> {
    if args.format.json {
        return carry_out_with_json(args, preview, apply);
    }
    if preview.steps.is_empty() {
        print_line(if args.undo {
            "The gate is not set up; there is nothing to undo."
        } else {
            "The gate is set up already; there is nothing to change."
        });
        show_notes(preview.notes);
        return Ok(());
    }
    show_steps(&preview.numbered(if args.undo {
        "Undoing the setup will:"
    } else {
        "Setup will:"
    }));
    show_affected(&preview.affected);
    show_notes(preview.notes);
    if args.dry_run {
        print_line("\nThis was a dry run; nothing was changed.");
        return Ok(());
    }
    if !args.yes {
        ask()?;
    }
    let done = apply()?;
    done.warnings.iter().for_each(print_error);
    print_line(format!("\n{}", done.words));
    show_notes(done.notes);
    Ok(())
}

fn carry_out_with_json(
    args: &Setup,
    preview: Preview,
    apply: impl FnOnce() -> Result<Done>,
) -> Result<()> {
    let changed = !preview.steps.is_empty();
    let mut done = Done::default();
    if changed && !args.dry_run {
        if !args.yes {
            return Err(
                Error::failed("nothing was changed, because --json cannot ask")
                    .fix("add --yes to go ahead, or --dry-run to see the plan"),
            );
        }
        done = apply()?;
    }
    print_json(&Report {
        changed,
        dry_run: args.dry_run,
        steps: preview.steps,
        affected: preview.affected,
        notes: [preview.notes, done.notes].concat(),
        warnings: done.warnings,
    })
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
pub fn show_notes(notes: impl IntoIterator<Item = String>) {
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

/// Declining is a failure, so that a script does not carry on.
fn ask() -> Result<()> {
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
        "y" | "yes" => Ok(()),
        _ => Err(Error::failed("nothing was changed")),
    }
}
