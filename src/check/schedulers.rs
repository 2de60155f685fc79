//! Whether a scheduler runs our hooks, and whether a real job of its gets just its GPUs.

use std::path::Path;

use super::probe::Probe;
use super::{Finding, SET_UP_AGAIN};
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::policy::world::World;
use crate::report::status::State;
use crate::scheduler::Scheduler;
use crate::setup::{assets::BINARY, ledger::Ledger};
use crate::text::list;
use crate::wiring::{Change, Undo};

pub fn check_wiring(scheduler: &dyn Scheduler, gate: &Gate, world: &World) -> Vec<Finding> {
    let name = scheduler.name();
    let warnings = match warnings_if_wired(scheduler, gate, world) {
        Ok(warnings) => warnings,
        Err(fault) => return vec![Finding::failed(name, fault)],
    };
    let mut findings = vec![Finding::ok(name, "runs our hooks")];
    findings.extend(
        warnings
            .into_iter()
            .map(|warning| Finding::warning(name, warning)),
    );
    findings
}

fn warnings_if_wired(scheduler: &dyn Scheduler, gate: &Gate, world: &World) -> Result<Vec<Error>> {
    if let Some(hook) = scheduler
        .hooks()
        .iter()
        .find(|hook| !Path::new(&hook.path()).exists())
    {
        return Err(Error::failed(format!("{} is missing", hook.path())).fix(SET_UP_AGAIN));
    }
    let mut wiring = scheduler.wiring(&world.config, &world.inventory)?;
    if let Some(fault) = wiring.fault {
        return Err(fault);
    }
    match wiring.spare {
        Some(spare) => wiring.warnings.push(spare),
        None => check_made(scheduler, gate, &wiring.changes)?,
    }
    if scheduler.tree()?.cgroup.is_none() {
        let message = format!("{} is wired, but is not running", scheduler.title());
        return Err(Error::failed(message).fix("start it"));
    }
    Ok(wiring.warnings)
}

fn check_made(scheduler: &dyn Scheduler, gate: &Gate, wanted: &[Change]) -> Result<()> {
    let title = scheduler.title();
    for change in wanted {
        let Some(shown) = change.pending()? else {
            continue;
        };
        let place = match change.path() {
            Some(path) => format!(" in {}", path.display()),
            None => format!(": {}", shown.lines().next().unwrap_or_default()),
        };
        return Err(
            Error::failed(format!("{title} is not wired to the gate{place}")).fix(SET_UP_AGAIN),
        );
    }
    for entry in Ledger::load(&gate.store)?.entries {
        if entry.is_obsolete(scheduler.name(), wanted)
            && let Some(path) = entry.undo.iter().find_map(Undo::path)
        {
            let stale = format!(
                "{} is left from an earlier configuration of {title}",
                path.display()
            );
            return Err(Error::failed(stale).fix(SET_UP_AGAIN));
        }
    }
    Ok(())
}

pub fn run_test_job(scheduler: &dyn Scheduler, state: State) -> Result<String> {
    let printed = match scheduler.run_test_job(&[BINARY, "probe"]) {
        Err(error) if error.fix.is_none() => return Err(error.fix("try again when a GPU is free")),
        other => other?,
    };
    let Probe {
        opened,
        allocated,
        visible,
        ..
    } = Probe::parse(&printed)?;
    let Some(allocated) = allocated else {
        let fix = format!(
            "{SET_UP_AGAIN}; if a script of yours is meant to call the hook, see why it does not"
        );
        return Err(Error::failed("the job had no record, so our hook did not run").fix(fix));
    };
    // An exclusive partition gives a job more than the one GPU that it asked for.
    let is_right = if state == State::Enforcing {
        opened == allocated
            && visible
                .as_deref()
                .is_none_or(|visible| names_only(visible, &allocated))
    } else {
        allocated.iter().all(|gpu| opened.contains(gpu))
    };
    if allocated.is_empty() || !is_right {
        let found = format!(
            "a job was allocated {}, opened {}, and had CUDA_VISIBLE_DEVICES={}",
            list(allocated),
            list(opened),
            visible.unwrap_or_default()
        );
        let fix = format!(
            "restart {}, and see the other lines here",
            scheduler.title()
        );
        return Err(Error::failed(found).fix(fix));
    }
    let what = if state == State::Enforcing {
        "was allocated, opened and saw only"
    } else {
        "was allocated, and opened,"
    };
    Ok(format!("{what} {}", list(allocated)))
}

/// Whether a confined job's `CUDA_VISIBLE_DEVICES` names some of its GPUs, and no others.
fn names_only(visible: &str, allocated: &[String]) -> bool {
    visible.split(',').all(|name| match name.parse::<usize>() {
        Ok(number) => number < allocated.len(),
        Err(_) => name.len() > 4 && allocated.iter().any(|uuid| uuid.starts_with(name)),
    })
}
