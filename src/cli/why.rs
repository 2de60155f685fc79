//! `why`: what a process may open, by which rule, and what to do about it.

use std::collections::BTreeSet;

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::args::Format;
use super::status::state_style;
use super::table::{BAD, BOLD, GOOD, paint, wrap};
use super::{print_json, print_line};
use crate::error::{Error, Kind, Result};
use crate::gate::Gate;
use crate::host::{process::Process, users};
use crate::policy::processes::name_program;
use crate::report::services;
use crate::report::status::State;
use crate::report::why::{Answer, Why};
use crate::text::{self, printable};

pub fn why(gate: &Gate, pid: Option<u32>, format: Format) -> Result<()> {
    let process = read_process(pid.unwrap_or_else(std::process::id))?;
    let world = gate.world()?;
    let why = Why::of(
        &process,
        &users::by_uid(process.uid),
        State::of(&world),
        &services::ask([process.cgroup.as_str()]),
        &world,
    );
    if format.json {
        return print_json(&why);
    }
    let subject = if pid.is_some() {
        let program = name_program(&why.program, why.container.as_deref());
        format!("Process {} ({program})", why.pid)
    } else {
        "This process".to_owned()
    };
    print_summary(&subject, &why);
    print_answers(&why.gpus);
    print_advice(&why.advice);
    Ok(())
}

fn read_process(pid: u32) -> Result<Process> {
    match Process::read(pid) {
        Err(_) if is_another_users(pid) => {
            let message = format!("/proc hides process {pid}, which is another user's");
            Err(Error::new(Kind::NotAuthorized, message).fix("run it again with sudo"))
        }
        read => read,
    }
}

/// Signal 0 delivers nothing, and finds a process even where `/proc` is mounted with `hidepid`.
fn is_another_users(pid: u32) -> bool {
    let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else {
        return false;
    };
    test_kill_process(pid) == Err(Errno::PERM)
}

fn print_summary(subject: &str, why: &Why) {
    let opens = why.gpus.iter().filter(|answer| answer.opens);
    let gpus = text::gpus(opens.map(|answer| answer.gpu.label()));
    let headline = format!("{subject} of {} may open {gpus}.", why.user);
    print_line(paint(BOLD, printable(&headline)));
    print_line(printable(&format!("Its cgroup is {}.", why.cgroup)));
    if why.state != State::Enforcing {
        let state = format!("The gate is {}.", why.state.describe());
        print_line(paint(state_style(why.state), state));
        print_line("If it were enforcing:");
    }
}

/// One line for all the GPUs that have the same answer.
fn print_answers(answers: &[Answer]) {
    if answers.is_empty() {
        print_line("No GPU was found; is the driver loaded?");
    }
    let mut printed = BTreeSet::new();
    for answer in answers {
        if !printed.insert((answer.allowed, &answer.explanation)) {
            continue;
        }
        let alike = answers.iter().filter(|other| {
            other.allowed == answer.allowed && other.explanation == answer.explanation
        });
        let gpus = text::gpus(alike.map(|other| other.gpu.label()));
        let verdict = if answer.allowed {
            paint(GOOD, "allowed")
        } else {
            paint(BAD, "refused")
        };
        let explanation = wrap(&format!("{gpus}: {}", answer.explanation), 11);
        print_line(format!("  {verdict}  {explanation}"));
    }
}

fn print_advice(advice: &[String]) {
    if !advice.is_empty() {
        print_line("What to do:");
    }
    for item in advice {
        // An item of several lines holds a rule to paste, which wrapping would break.
        if item.contains('\n') {
            print_line(format!("  - {item}"));
        } else {
            print_line(format!("  - {}", wrap(item, 4)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_does_not_exist_is_not_said_to_be_hidden() {
        for pid in [0, i32::MAX as u32, u32::MAX] {
            let error = read_process(pid).unwrap_err();
            assert!(error.message.contains("there is no process"), "{error}");
        }
    }
}
